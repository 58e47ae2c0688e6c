"""A pool: verified batches from its orchestrator, and signed weights back to its workers."""

import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import structlog

from prime_common.environments import Grader, Prompter
from prime_common.environments.episodes.play import Play
from prime_common.errors import FatalError, PrimeError
from prime_common.p2p.frames import Refused
from prime_common.policy import Cancelled, Policy, make_reference
from prime_common.protocol.group import Reference
from prime_common.protocol.messages import (
    Batch,
    Evaluation,
    RefusalCode,
    ReportEvaluation,
    RequestBatch,
    RequestRollouts,
    RolloutGroup,
    TrainingGroup,
    UngradedGroup,
)
from prime_common.text import printable
from prime_trainer.evaluating.playing import open_environment
from prime_trainer.job import Job
from prime_trainer.learning.learner import Learner
from prime_trainer.learning.ranks import Ranks
from prime_trainer.learning.reference import folder_reference
from prime_trainer.origin import Note, Origin
from prime_trainer.supply.interface import Stage
from prime_trainer.supply.publisher import Leader, Orchestrator, Publisher
from prime_trainer.weights import published_weights

log = structlog.get_logger()

_REFERENCE_TOKENS = 32


def read_pages(orchestrator: Orchestrator, step: int, stop: threading.Event) -> Batch | None:
    groups: list[TrainingGroup] = []
    offset, first = 0, None
    while page := orchestrator.call_until(RequestBatch(step=step, offset=offset), stop):
        groups += page.groups
        heading = page.model_copy(update={"groups": (), "next_offset": None})
        first = first or heading
        if heading != first or len({group.submission_hash for group in groups}) < len(groups):
            raise PrimeError(f"The orchestrator's pages of step {step} are not of one batch. Start the trainer again.")
        if page.next_offset is None:
            return page.model_copy(update={"groups": tuple(groups)})
        if page.next_offset <= offset:
            raise PrimeError(f"The orchestrator's pages of step {step} do not advance.")
        offset = page.next_offset
    return None


class PoolSupply:
    """The leader alone talks, publishes and decides to stop."""

    def __init__(self, job: Job, ranks: Ranks, leader: Leader | None, stop: threading.Event) -> None:
        self._job = job
        self._ranks = ranks
        self._leader = leader
        self._stop = stop
        self._origin = Origin(job.run)
        self._prompter = Prompter.for_data(job.run.base_model_path, job.data)
        self._reference_prompt = self._prompter.encode(job.dataset.draw(0).problem)[:_REFERENCE_TOKENS]
        self._publisher = Publisher(self._origin, leader, job.dataset.digest, stop) if leader else None
        self._has_rollouts = True
        self.run_hash = job.rules.hash()
        self.version = ranks.share(self._origin.newest().version if leader else 0)

    def begin(self, checkpoint_step: int, base_policy: Callable[[], Policy]) -> None:
        """Workers hear of the newest version before the first evaluation, so that they start during it."""
        if checkpoint_step > self.version:
            raise PrimeError(
                f"{self._job.run.store_path} is older than the checkpoint. Restore the whole of [run] dir."
            )
        lacking = self._leader is not None and not self._origin.has_note(self.version)
        # Where the ranks evaluate nothing, the model may be too large for one of them.
        together = self._job.settings.eval_apart and self._ranks.count > 1
        if self._ranks.share(lacking) if together else lacking:
            reference = self._share_reference() if together else self._remake_reference(base_policy)
            if self._leader:
                self._origin.write_note(self.version, Note(reference=reference))
        self.announce(checkpoint_step)

    def _remake_reference(self, base_policy: Callable[[], Policy]) -> Reference:
        """A later version lacks its note if the store was copied back from the orchestrator."""
        if not self.version:
            return make_reference(base_policy(), self._reference_prompt)
        folder = self._job.run.dir / "trainer" / "published"
        self._origin.export(self.version, folder, replace=True)
        reference = make_reference(Policy(folder, (str(self._ranks.device),)), self._reference_prompt)
        shutil.rmtree(folder)
        return reference

    def _share_reference(self) -> Reference:
        if not self.version:
            return folder_reference(self._job.run.base_model_path, self._reference_prompt, self._ranks)
        folder = self._job.run.dir / "trainer" / "published"
        self._ranks.lead(lambda: self._origin.export(self.version, folder, replace=True))
        reference = folder_reference(folder, self._reference_prompt, self._ranks)
        self._ranks.lead(lambda: shutil.rmtree(folder))
        return reference

    def next_batch(self, learner: Learner) -> Batch:
        step, max_lag = learner.step + 1, self._job.rules.max_lag
        while not (batch := self._take_batch(step)).groups and not (
            batch.stop_reason or batch.lost or batch.files_lost
        ):
            if self._publisher:
                with suppress(Cancelled):  # the next request finds the stop, and tells every rank
                    if not self._publisher.is_busy() and batch.announce:
                        self._publisher.announce()
                self._stop.wait(min(max(batch.retry_seconds, 0.02), 10))
        if batch.ungraded:
            self._fail(batch.ungraded, printable(batch.stop_reason))
        lags = [step - 1 - group.policy_version for group in batch.groups]
        if not all(0 <= lag <= max_lag for lag in lags):
            raise PrimeError(
                f"The batch of step {step} has lags from {min(lags)} to {max(lags)}, and the rules allow 0 to "
                f"{max_lag}. Check that the orchestrator serves this run."
            )
        return batch

    def _take_batch(self, step: int) -> Batch:
        """Only the leader's groups have their tokens. The learner sends the other ranks their shares."""
        batch = None
        try:
            batch = read_pages(self._leader.orchestrator, step, self._stop) if self._leader else None
        except Refused as refused:
            if refused.code is not RefusalCode.INVALID or not self._is_published(step):
                raise
            log.error("a step cannot be repeated", step=step, cause=refused.detail)
            batch = Batch(lost=True)
        bare = {"prompt_tokens": (), "completions": (), "packed": None, "logprobs": b"", "mask": None, "routes": None}
        outline = batch and batch.model_copy(update={"groups": [each.model_copy(update=bare) for each in batch.groups]})
        if (outline := self._ranks.share(outline)) is None:
            raise Cancelled("The trainer was stopped.")
        return batch or outline

    def _is_published(self, step: int) -> bool:
        return step <= self.version

    def catch_up(self) -> None:
        pass

    def rollouts(self, step: int) -> Iterator[RolloutGroup]:
        assert self._leader
        offset = 0 if self._has_rollouts else None
        while offset is not None:
            try:
                page = self._leader.orchestrator.call_until(RequestRollouts(step=step, offset=offset), self._stop)
            except Refused as refused:
                if refused.code is not RefusalCode.INVALID:
                    raise
                log.warning("rollouts are not kept, because the orchestrator is too old to give them")
                self._has_rollouts = False
                return
            if page is None:
                raise Cancelled("The trainer was stopped.")
            yield from page.groups
            offset = page.next_offset

    def publish(self, learner: Learner, began: float, checkpoint_step: int) -> None:
        # After a crash, steps whose versions are already out are repeated only to rebuild the learner's state.
        if learner.step <= self.version:
            return
        reference = learner.reference(self._reference_prompt)
        weights = published_weights(learner)
        if self._publisher:
            self._origin.stage(weights)
            self._publisher.checkpoint_step = checkpoint_step
            self._publisher.publish(learner.step, Note(reference=reference, seconds=time.monotonic() - began))
        else:
            for _ in weights:  # takes part in gathering each one
                pass
        self.version = learner.step

    def wait_until_stored(self) -> None:
        if self._publisher:
            self._publisher.wait_until_stored()

    def wait_until_announced(self) -> None:
        if self._publisher:
            self._publisher.wait()

    def announce(self, checkpoint_step: int) -> None:
        def tell() -> None:
            assert self._publisher
            self._publisher.checkpoint_step = checkpoint_step
            self._publisher.announce()

        self._ranks.lead(tell)

    def close(self) -> None:
        if self._publisher:
            self._publisher.close()

    def export(self, folder: Path, learner: Learner | None) -> None:
        if self._leader:
            self._origin.export(self.version, folder, replace=True)
        self._ranks.meet()

    def report(self, stage: Stage, version: int, evaluation: Evaluation) -> None:
        def tell() -> None:
            assert self._leader
            request = ReportEvaluation(stage=stage, version=version, evaluation=evaluation)
            if self._leader.orchestrator.call_until(request, self._stop) is None:
                raise Cancelled

        self._ranks.lead(tell)

    def _fail(self, group: UngradedGroup, stop_reason: str) -> NoReturn:
        """Validators say only where a reward failed. Grading the group here gives the whole traceback."""
        if self._job.rules.episodes and not group.episodes:  # it was the orchestrator's own environment that failed
            raise FatalError(f"The pool is halted. {stop_reason}")
        try:
            self._grade(group)
        except PrimeError as error:
            raise FatalError(f"{error}\nThe pool is halted. {stop_reason}") from None
        raise FatalError(f"The pool is halted by a fault that does not occur on this machine. {stop_reason}")

    def _grade(self, group: UngradedGroup) -> None:
        job, stop_tokens = self._job, self._job.rules.model.stop_tokens
        if group.episodes:
            with open_environment(job, job.run.base_model_path) as environment:
                play = Play(environment, job.rules.episode_limits, stop_tokens, group.problem, group.target_tokens)
                with play.resume(group.episodes):
                    play.score()
            return
        replies = [self._prompter.reply(tokens, stop_tokens, group.prompt_tokens) for tokens in group.completions]
        with Grader(job.rewards) as grader:
            grader.score(group.problem, replies, group.completions)
