"""Evaluates a pool's versions in a process of its own, so that the trainer's ranks never wait for it."""

import shutil
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import structlog
import torch

from prime_common.errors import Cancelled, PrimeError
from prime_common.protocol.messages import Evaluation, ReportEvaluation
from prime_common.shardcast import Store
from prime_trainer.evaluating.evaluation import open_examiner
from prime_trainer.evaluating.held_out import HeldOut
from prime_trainer.job import Job
from prime_trainer.learning.ranks import Ranks
from prime_trainer.origin import Origin
from prime_trainer.records.metrics import HELD_OUT_ACCURACY
from prime_trainer.supply.interface import Stage
from prime_trainer.supply.publisher import Orchestrator

log = structlog.get_logger()

_POLL_SECONDS = 1


class RunFollower:
    """It learns of the trainer's progress from `[run] dir` alone. The caller owns `folder`."""

    def __init__(self, job: Job, folder: Path, orchestrator: Orchestrator, stop: threading.Event) -> None:
        self._job, self._folder, self._orchestrator, self._stop = job, folder, orchestrator, stop
        self._held_out = HeldOut(job, Ranks(torch.device("cpu")), stop)
        self._gone: set[int] = set()

    def run(self) -> None:
        """Returns once the final model's evaluation is reported. Raises Cancelled on a stop."""
        self._report("before", 0, self._job.run.base_model_path)
        for model in self._folder.glob("version-*"):  # a stop cut it short, and the store may have pruned it since
            self._evaluate_copy(int(model.name.removeprefix("version-")))
        while (last := self._held_out.last_version()) is None:
            if version := self._newest_due():
                self._evaluate_copy(version)
            elif self._stop.wait(_POLL_SECONDS):
                raise Cancelled
        self._report("after", last, self._job.run.dir / "final-model")

    def _newest_due(self) -> int | None:
        """One that evaluation is too slow for is passed over."""
        every, versions = self._job.settings.eval_every, Store(self._job.run.store_path).versions()
        newest = max((version for version in versions if every and version % every == 0), default=0)
        return newest if newest > max(self._held_out.versions() | self._gone) else None

    def _evaluate_copy(self, version: int) -> None:
        model = self._folder / f"version-{version}"
        if not model.is_dir():
            try:
                Origin(self._job.run).export(version, model)
            except PrimeError as error:
                log.warning("a version is not evaluated", version=version, cause=str(error))
                self._gone.add(version)
                return
        self._evaluate(version, model)
        shutil.rmtree(model)

    def _evaluate(self, version: int, model: Path) -> Evaluation:
        with ExitStack() as stack:
            return self._held_out.evaluate(
                version, lambda: stack.enter_context(closing(open_examiner(model, self._job)))
            )

    def _report(self, stage: Stage, version: int, model: Path) -> None:
        request = ReportEvaluation(stage=stage, version=version, evaluation=self._evaluate(version, model))
        HELD_OUT_ACCURACY.labels(stage).set(request.evaluation.accuracy)
        if self._orchestrator.call_until(request, self._stop) is None:
            raise Cancelled
