"""What a writer's caller has still to be told. No I/O.

| Loss     | Raised by             | How often |
|----------|-----------------------|-----------|
| `refuse` | every call            | for ever  |
| `lose`   | the next call         | once      |
| `omit`   | the next `flush` only | once      |
"""

from relay.protocol.errors import RelayError


class Losses:
    def __init__(self) -> None:
        self.refusal: RelayError | None = None
        self._lost: RelayError | None = None
        self._omitted: RelayError | None = None

    @property
    def are_untold(self) -> bool:
        return self._lost is not None

    def refuse(self, error: RelayError) -> None:
        """Nothing more can be stored."""
        self.refusal = error

    def lose(self, error: RelayError) -> None:
        """Frames were given up, or the turn was taken away."""
        self._lost = error

    def omit(self, error: RelayError) -> None:
        """One frame was refused for what it is, and the others go on."""
        self._omitted = error

    def tell(self, *, omissions: bool = False) -> None:
        error, self._lost = self.refusal or self._lost, None
        if omissions and not error:
            error, self._omitted = self._omitted, None
        if error:
            raise RelayError(error.code, error.detail)
