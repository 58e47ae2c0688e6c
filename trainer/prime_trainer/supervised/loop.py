"""The loop of `sft` and `pretrain`: learn from each batch, agree with the other islands, and keep the results."""

import shutil
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import structlog

from prime_common.errors import Cancelled, PrimeError
from prime_common.runtime.run import RunSettings
from prime_trainer.islands.team import Team
from prime_trainer.learning.checkpoints import Checkpoints
from prime_trainer.learning.imitator import Imitator
from prime_trainer.learning.packing import TrainingSample
from prime_trainer.learning.ranks import Ranks
from prime_trainer.origin import Origin
from prime_trainer.records.metrics import HELD_OUT_LOSS, MetricsLog
from prime_trainer.settings import TrainerSettings
from prime_trainer.supervised.batches import Batches
from prime_trainer.weights import published_weights

log = structlog.get_logger()

_MAX_FRUITLESS_STEPS = 5
_PROGRESS_SECONDS = 30
_SUMMED = ("tokens", "learn_seconds", "skipped_updates")


@dataclass
class NextTokenLoop:
    """Every rank runs the same steps in the same order. Only the leader has `batches` and `metrics`."""

    run: RunSettings
    settings: TrainerSettings
    ranks: Ranks
    trainee: Imitator
    team: Team
    checkpoints: Checkpoints
    batches: Batches | None
    metrics: MetricsLog | None

    def __post_init__(self) -> None:
        self._fruitless_steps = 0
        self._logged_at = time.monotonic()
        self._held_out: Sequence[TrainingSample] = ()

    def train(self) -> float | None:
        """Writes the final model, and returns its held-out loss if the data holds anything out."""
        trainee, checkpoints = self.trainee, self.checkpoints
        self._held_out = self.ranks.lead(lambda: self.batches.held_out() if self.batches else ()) or ()
        checkpoints.restore(trainee)
        try:
            self.team.join(trainee)
            loss = self._record({}, evaluate=True)
            while trainee.step < self.run.steps:
                loss = self._take_round()
            checkpoints.save(trainee)
        except Cancelled:
            self._save_if_alone()
            raise
        finally:
            checkpoints.wait()
        self._export()
        return loss

    def _take_round(self) -> float | None:
        """The steps up to the next agreement."""
        trainee, start = self.trainee, self.trainee.step
        steps = [self._take_step()]
        while trainee.step % self.team.inner_steps and trainee.step < self.run.steps:
            if self.ranks.leads and time.monotonic() > self._logged_at + _PROGRESS_SECONDS:
                log.info("learning", step=trainee.step, loss=steps[-1].get("loss"))
                self._logged_at = time.monotonic()
            steps.append(self._take_step())
        self.checkpoints.wait()
        metrics = self.team.agree(trainee, _summarize(steps))

        def crossed(every: int) -> bool:
            return bool(every) and trainee.step // every > start // every

        loss = self._record(metrics, evaluate=crossed(self.settings.eval_every) or trainee.step >= self.run.steps)
        if crossed(self.settings.checkpoint_every):
            self.checkpoints.save(trainee)
        return loss

    def _take_step(self) -> dict[str, float]:
        trainee, began = self.trainee, time.monotonic()
        try:
            batch, cursor = self.ranks.lead(self._fetch) or ((), None)
        except PrimeError:
            self._save_if_alone()
            raise
        metrics = trainee.learn(self.team.take(batch), self.checkpoints.wait)
        trainee.cursor = self.ranks.share(cursor)
        self._fruitless_steps = 0 if metrics["tokens"] else self._fruitless_steps + int(metrics["skipped_updates"])
        if self._fruitless_steps >= _MAX_FRUITLESS_STEPS:
            raise PrimeError(
                f"The gradient was not finite in {self._fruitless_steps} steps in a row. "
                "Check the devices, or lower [trainer] learning_rate, and start again."
            )
        return metrics | {"learn_seconds": time.monotonic() - began}

    def _fetch(self) -> tuple[Sequence[TrainingSample], str | None]:
        return self.batches.batch(self.trainee.step + 1, self.trainee.cursor) if self.batches else ((), None)

    def _record(self, metrics: dict[str, float], evaluate: bool) -> float | None:
        loss = None
        try:
            if evaluate and (loss := self.trainee.measure_loss(self._held_out)) is not None:
                metrics = metrics | {HELD_OUT_LOSS: loss}
        finally:  # a step that a checkpoint will hold is never repeated
            if self.metrics and metrics:
                self.metrics.record(self.trainee.step, metrics)
        return loss

    def _save_if_alone(self) -> None:
        """Between two agreements, an island's weights are not the run's."""
        if self.team.alone:
            self.checkpoints.save(self.trainee)

    def _export(self) -> None:
        weights, folder = published_weights(self.trainee), self.run.dir / "final-model"
        if self.ranks.leads:
            staged = Origin(self.run).stage(weights)
            shutil.rmtree(folder, ignore_errors=True)
            staged.rename(folder)
        else:
            deque(weights, 0)
        self.ranks.meet()


def _summarize(steps: list[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for step in steps for name in step)
    values = {name: [step[name] for step in steps if name in step] for name in names}
    return {name: sum(each) if name in _SUMMED else fmean(each) for name, each in values.items()}
