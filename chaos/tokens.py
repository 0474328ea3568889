"""The tokens of the run's clients."""

import time
from functools import cached_property

from tests.harness import credentials

LASTING = (86_400, 86_400)
BRIEF = (1, 4)


class Token:
    """A client keeps it until the relay says that it has expired, so that both ways of saying so are met."""

    def __init__(self, scope, session, rng, seconds=BRIEF):
        self._scope, self._session, self._rng, self._seconds = scope, session, rng, seconds
        self.expires_at = 0.0

    @cached_property
    def headers(self):
        """Made for the request that needs it, or it might expire in the pause before that."""
        self.expires_at = time.time() + self._rng.uniform(*self._seconds)
        return credentials.bearer(self._scope, [self._session], exp=self.expires_at)

    def renew(self, slack=0.0):
        """Only a token that has really expired is renewed. Returns whether it had."""
        if expired := time.time() + slack >= self.expires_at:
            del self.headers
        return expired
