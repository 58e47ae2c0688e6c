"""What the training loop needs from outside."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal, Protocol

from prime_common.policy import Policy
from prime_common.protocol.base import Hash
from prime_common.protocol.messages import Batch, Evaluation, RolloutGroup
from prime_trainer.learning.learner import Learner

Stage = Literal["before", "after"]


class Supply(Protocol):
    """Every rank makes every call but `rollouts` and the waits. After a stop, a call may raise Cancelled."""

    run_hash: Hash  # names the run in its checkpoints
    version: int  # the newest policy version outside the learner, though it may still be on its way

    def begin(self, checkpoint_step: int, base_policy: Callable[[], Policy]) -> None: ...

    def catch_up(self) -> None:
        """Raises `version` to what other islands have published."""

    def next_batch(self, learner: Learner) -> Batch:
        """The batch of the learner's next step. It has groups, or else a `stop_reason`, `lost` or `files_lost`.

        Only the leader's groups need have their tokens.
        """

    def rollouts(self, step: int) -> Iterable[RolloutGroup]:
        """All the groups behind the batch that was just taken. Only the leader asks, on another thread."""

    def publish(self, learner: Learner, began: float, checkpoint_step: int) -> None:
        """Copies the weights, and leaves the rest to the background. The last version must have been announced.

        `began` is when the step did, by the monotonic clock.
        """

    def wait_until_stored(self) -> None:
        """Until `version` would outlive a kill."""

    def wait_until_announced(self) -> None: ...

    def close(self) -> None: ...

    def announce(self, checkpoint_step: int) -> None: ...

    def export(self, folder: Path, learner: Learner | None) -> None:
        """Writes the last version. There is no learner if no step was left to take."""

    def report(self, stage: Stage, version: int, evaluation: Evaluation) -> None: ...
