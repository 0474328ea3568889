"""The tokens of the run's clients."""

import time

from tests.harness import credentials

LASTING = (86_400, 86_400)
BRIEF = (1, 4)


class Token:
    """A client keeps it until the relay says that it has expired, so that both ways of saying so are met."""

    def __init__(self, scope, session, rng, seconds=BRIEF):
        self._scope, self._session, self._rng, self._seconds = scope, session, rng, seconds
        self._mint()

    def renew(self, slack=0.0):
        """Only a token that has really expired is renewed. Returns whether it had."""
        if expired := time.time() + slack >= self.expires_at:
            self._mint()
        return expired

    def _mint(self):
        self.expires_at = time.time() + self._rng.uniform(*self._seconds)
        self.headers = credentials.bearer(self._scope, [self._session], exp=self.expires_at)
