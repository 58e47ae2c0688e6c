"""What the next-token loop needs of its data."""

from collections.abc import Sequence
from typing import Protocol

from prime_trainer.learning.packing import TrainingSample


class Batches(Protocol):
    """Only the leader rank has one."""

    digest: str  # names the data and the settings that fix its order. It is the same on every host.

    def held_out(self) -> Sequence[TrainingSample]: ...

    def batch(self, step: int, cursor: str | None) -> tuple[Sequence[TrainingSample], str | None]:
        """The whole batch of that step, counted from 1, and the cursor after it.

        `cursor` is the one after the step before. Calls may come in any order.
        """
