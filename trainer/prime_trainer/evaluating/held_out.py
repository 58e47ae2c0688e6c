"""A run's evaluations on its held-out problems: each version's is made once, and resumes where it stopped."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import structlog
from pydantic import TypeAdapter, ValidationError

from prime_common.errors import Cancelled, FatalError, PrimeError
from prime_common.protocol.messages import Evaluation
from prime_common.protocol.signing import hash_bytes
from prime_common.runtime.files import write_atomically
from prime_trainer.evaluating.evaluation import Examiner, SavedEvaluation, Trial, summarize_trials
from prime_trainer.job import Job
from prime_trainer.learning.ranks import Ranks

log = structlog.get_logger()

_TRIAL = TypeAdapter(Trial)


class HeldOut:
    """Every rank calls `evaluate`, and takes a share of the problems."""

    def __init__(self, job: Job, ranks: Ranks, stop: threading.Event) -> None:
        self._job, self._ranks, self._stop = job, ranks, stop
        self._folder = job.run.dir / "trainer" / "evaluations"

    def versions(self) -> set[int]:
        """Those that have their result."""
        return {int(path.stem) for path in self._folder.glob("*.json") if path.stem.isdecimal()}

    def saved(self, version: int) -> Evaluation | None:
        path = self._folder / f"{version}.json"
        return SavedEvaluation.decode(path.read_bytes(), str(path)).evaluation if path.is_file() else None

    def evaluate(self, version: int, load: Callable[[], Examiner]) -> Evaluation:
        evaluation = self._ranks.share(self.saved(version) if self._ranks.leads else None)
        if evaluation is None:
            evaluation = self._examine(version, load)
            if self._ranks.leads:
                write_atomically(self._folder / f"{version}.json", SavedEvaluation(evaluation=evaluation).encode())
                for journal in self._folder.glob(f"{version}.*.part"):
                    journal.unlink()
        log.info("held-out evaluation", version=version, **evaluation.model_dump())
        return evaluation

    def mark_last(self, version: int | None) -> None:
        """Says which version `final-model/` holds, or that training goes on. Raising `[run] steps` voids the mark."""
        for path in self._folder.glob("*.last-of-*"):
            path.unlink()
        if version is not None:
            write_atomically(self._folder / f"{version}.last-of-{self._job.run.steps}", b"")

    def last_version(self) -> int | None:
        return next((int(path.stem) for path in self._folder.glob(f"*.last-of-{self._job.run.steps}")), None)

    def _examine(self, version: int, load: Callable[[], Examiner]) -> Evaluation:
        held_out, ranks = self._job.dataset.held_out, self._ranks
        name = f"{version}.{self._name_settings()}"
        trials = ranks.share({(each.index, each.target_tokens): each for each in self._read_journals(name)})
        if trials and ranks.leads:
            log.info("resuming an evaluation", version=version, trials_done=len(trials))

        def is_due(index: int, target_tokens: int | None) -> bool:
            return index % ranks.count == ranks.rank and (index, target_tokens) not in trials

        def run(examiner: Examiner) -> Iterator[Trial]:
            self._folder.mkdir(parents=True, exist_ok=True)
            with (self._folder / f"{name}.{ranks.rank}.part").open("ab", buffering=0) as journal:
                for whole in examiner.examine(held_out, self._job.data.budgets, self._stop, is_due):
                    trial = replace(whole, prompt="", completions=(), messages=())
                    journal.write(b"\n" + _TRIAL.dump_json(trial))  # a kill may have cut the last line short
                    yield trial

        own: list[Trial] | PrimeError = []
        if held_out:
            examiner = load()  # on every rank, since it may gather the learner's weights
            try:
                own = list(run(examiner))
            except Cancelled as cancelled:
                own = cancelled
            except FatalError as error:
                own = FatalError(str(error))
        everything = list(trials.values())
        for share in ranks.gather(own):
            if isinstance(share, PrimeError):
                raise share
            everything += share
        if not everything:
            log.warning("no held-out problem was evaluated", held_out=len(held_out))
            return Evaluation(problems=0, accuracy=0, lenient_accuracy=0)
        return Evaluation.model_validate(summarize_trials(everything))

    def _read_journals(self, name: str) -> Iterator[Trial]:
        """They only save time, so a line that cannot be read is tried again."""
        for journal in self._folder.glob(f"{name}.*.part") if self._ranks.leads else ():
            for line in journal.read_bytes().splitlines():
                with suppress(ValidationError):
                    yield _TRIAL.validate_json(line)

    def _name_settings(self) -> str:
        """Trials that were made under other settings do not count."""
        sampling = self._job.settings.model_dump(include={"eval_samples", "eval_greedy", "eval_max_tokens"})
        return hash_bytes(json.dumps([sampling, self._job.dataset.digest]).encode())[2:18]
