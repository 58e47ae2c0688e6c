"""Why pay, or a run's record, waits for the operator."""

from prime_common.errors import PrimeError


class NeedsOperator(PrimeError):
    """`public` is fixed text that only repeats what the chain shows, so the pool's status may give it."""

    def __init__(self, message: str, public: str) -> None:
        super().__init__(message)
        self.public = public
