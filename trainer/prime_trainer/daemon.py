"""The training loop: evaluate, learn from each batch and publish, evaluate again."""

import gc
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean

import structlog
import torch

from prime_common.environments import Prompter
from prime_common.errors import FatalError, PrimeError
from prime_common.policy import Cancelled
from prime_common.protocol.messages import Batch, Evaluation
from prime_common.runtime.threads import beside
from prime_trainer.base_model import choose_stop_tokens
from prime_trainer.evaluating.evaluation import Examiner
from prime_trainer.evaluating.held_out import HeldOut
from prime_trainer.islands.settings import IslandSettings
from prime_trainer.islands.team import Team, open_team
from prime_trainer.job import Job
from prime_trainer.learning.checkpoints import Checkpoints
from prime_trainer.learning.learner import Learner
from prime_trainer.learning.ranks import Ranks
from prime_trainer.records.metrics import HELD_OUT_ACCURACY, MetricsLog, flatten_evaluation
from prime_trainer.records.rollouts import RolloutWriter
from prime_trainer.supply.interface import Stage, Supply
from prime_trainer.weights import published_weights

log = structlog.get_logger()

# The pool pays for every batch, so a trainer that cannot learn from any must not go on taking them.
_MAX_FRUITLESS_STEPS = 5


@dataclass(frozen=True)
class Ending:
    before: Evaluation
    after: Evaluation
    steps: int
    stop_reason: str  # empty unless the run ended early


class Trainer:
    """Every rank runs the same steps in the same order. Only the leader has a `metrics` log, and writes records."""

    def __init__(
        self,
        job: Job,
        ranks: Ranks,
        supply: Supply,
        metrics: MetricsLog | None,
        stop: threading.Event,
        islands: IslandSettings | None = None,
    ) -> None:
        self._islands, self._stop = islands, stop
        self._job = job
        self._ranks = ranks
        self._supply = supply
        self._metrics = metrics
        self._folder = job.run.dir / "trainer"
        self._final = job.run.dir / "final-model"
        # A step that a checkpoint holds is never repeated, so its version must be out first.
        self._checkpoints = Checkpoints(self._folder / "checkpoints", supply.run_hash, ranks, supply.wait_until_stored)
        self._held_out = HeldOut(job, ranks, stop)
        self._evaluates_apart = job.settings.eval_apart and job.run.rules_path.exists()  # a local run is one process
        self._charted = self._held_out.versions()
        self._keeping: Future[None] | None = None  # this step's rollouts
        base = job.run.base_model_path
        keeps = ranks.leads and job.settings.keep_rollouts
        self._rollouts = (
            RolloutWriter(job.run.dir, Prompter(base), choose_stop_tokens(job.run, base)) if keeps else None
        )

    def run(self) -> Ending | None:
        """None if the run was stopped and can be resumed, or if another process evaluates it."""
        try:
            before = self._begin()
            stop_reason = self._train()
            self._release_memory()
            version = self._supply.version
            if before is None:
                self._ranks.lead(lambda: self._held_out.mark_last(version))
                log.info("trained; the run ends once `prime-trainer examine` has evaluated it", model=str(self._final))
                return None
            after = self._evaluate_and_report("after", version, lambda: self._examiner(self._final))
        except Cancelled:
            log.info("stopped", checkpoint_step=self._checkpoints.step)
            return None
        finally:
            self._supply.close()
        log.info("finished", version=version, before=before.accuracy, after=after.accuracy, model=str(self._final))
        return Ending(before, after, version, stop_reason)

    def _begin(self) -> Evaluation | None:
        checkpoints = self._checkpoints
        if checkpoints.damage and self._supply.version < self._job.run.steps:
            # A pool has published weights to go on from. Without one, only the first checkpoint falls back on the base.
            if not checkpoints.step and len(checkpoints.damage) > 1 and not self._job.run.rules_path.exists():
                raise FatalError(
                    f"The trainer cannot resume. {self._describe_damage()} Copy one of the last two checkpoints from "
                    f"a backup into {self._folder / 'checkpoints'}, and start again. If there is no backup, delete "
                    "that folder, and the run is repeated from its first step."
                )
            if self._ranks.leads:
                log.warning("falling back", to_step=checkpoints.step, cause=self._describe_damage())
        base = cache(lambda: self._examiner(self._job.run.base_model_path))
        # Even a damaged checkpoint shows that its version was made. A pool's supply refuses a step that is ahead of its
        # store, since it would publish that version a second time.
        reached = max([checkpoints.step, *checkpoints.damage])
        step = reached if reached > self._supply.version else checkpoints.fallback_step
        self._supply.begin(step, lambda: base().policy)
        if self._evaluates_apart:
            self._ranks.lead(lambda: self._held_out.mark_last(None))
            return None
        return self._evaluate_and_report("before", 0, base)

    def _describe_damage(self) -> str:
        damage = self._checkpoints.damage.items()
        return " ".join(f"Checkpoint step-{step} is damaged: {fault}." for step, fault in damage)

    def _train(self) -> str:
        run, checkpoints, learner, stop_reason = self._job.run, self._checkpoints, None, ""
        if self._supply.version < run.steps:
            self._release_memory()
            sizes = {"steps": run.steps, "max_tokens": run.max_tokens}
            learner = Learner(run.base_model_path, self._job.settings, run.temperature, run.seed, self._ranks, **sizes)
            try:
                with open_team(self._islands, learner, self._supply.run_hash, self._ranks, self._stop) as team:
                    checkpoints.restore(learner)
                    if not team.alone:
                        self._join(learner, team)
                    stop_reason = self._take_steps(learner, team)
            except Cancelled:
                if not self._islands:  # an island may be part of the way through a step
                    checkpoints.save(learner)
                raise
            else:
                checkpoints.save(learner)
            finally:
                checkpoints.wait()
        self._supply.announce(checkpoints.fallback_step)
        self._supply.export(self._final, learner)
        return stop_reason

    def _take_steps(self, learner: Learner, team: Team) -> str:
        fruitless_steps = 0
        while (step := learner.step + 1) <= self._job.run.steps:
            began = time.monotonic()
            batch = self._supply.next_batch(learner)
            if batch.lost or (batch.files_lost and step <= self._supply.version):
                self._skip_to_published(learner, team)
                continue
            self._keep_rollouts(step)
            if not (groups := team.take(batch.groups)):
                self._before_update()
            if batch.files_lost:
                log.error("the orchestrator has lost this step's groups, so the weights stay as they are", step=step)
            elif not batch.groups:
                log.warning("the run ends early", steps=learner.step, reason=batch.stop_reason)
                return batch.stop_reason
            received = time.monotonic()
            metrics = learner.learn(groups, self._before_update)
            learned = time.monotonic()
            fruitless_steps = 0 if metrics["updates"] else fruitless_steps + bool(groups)
            if metrics["skipped_updates"]:
                log.warning("skipped updates that were not finite", step=step, updates=metrics["skipped_updates"])
            if fruitless_steps >= _MAX_FRUITLESS_STEPS:
                raise PrimeError(
                    f"The gradient was not finite in {fruitless_steps} steps in a row. "
                    "Check the devices, or lower [trainer] learning_rate, and start again."
                )
            metrics |= {"wait_seconds": received - began, "learn_seconds": learned - received}
            metrics = team.agree(learner, metrics)
            agreed = time.monotonic()
            self._supply.publish(learner, began, self._checkpoints.fallback_step)
            metrics["publish_seconds"] = time.monotonic() - agreed
            try:
                metrics |= self._evaluate_on_the_way(learner)
            finally:  # a step that a checkpoint will hold is never repeated
                if self._metrics:
                    self._metrics.record(step, _describe(batch, step) | metrics)
            if step % self._job.settings.checkpoint_every == 0:
                self._checkpoints.save(learner)
        return ""

    def _skip_to_published(self, learner: Learner, team: Team) -> None:
        """The steps since the checkpoint cannot be repeated, so what they added to the optimiser's moments is lost."""
        self._supply.catch_up()
        if (version := self._supply.version) <= learner.step:
            raise PrimeError(f"The orchestrator knows a later version than {version}. Is another trainer at work?")
        optimiser = "is that of the checkpoint" if learner.updates else "starts afresh, with its warm-up"
        log.error("going on from the published weights", from_step=learner.step, to_step=version, optimiser=optimiser)
        self._join(learner, team)
        self._checkpoints.save(learner)

    def _join(self, learner: Learner, team: Team) -> None:
        """From the newest published weights, unless other islands are at work. No island could repeat a step."""
        began, folder = time.monotonic(), self._folder / "published"
        self._checkpoints.wait()
        if self._supply.version or learner.step:
            self._supply.export(folder, learner)
            learner.take_weights(folder, self._supply.version)
            self._ranks.meet()
            if self._ranks.leads:
                shutil.rmtree(folder)
        team.join(learner, afresh=True)
        self._supply.publish(learner, began, self._checkpoints.fallback_step)

    def _keep_rollouts(self, step: int) -> None:
        if writer := self._rollouts:
            self._keeping = beside("rollouts", lambda: writer.write(step, self._supply.rollouts(step)))

    def _before_update(self) -> None:
        """The background's work ends here. On a stop the learner is unchanged, so the last step is saved."""

        def wait() -> None:
            self._supply.wait_until_announced()
            if self._keeping:
                self._keeping.result()

        self._checkpoints.wait()
        self._ranks.lead(wait)

    def _evaluate_on_the_way(self, learner: Learner) -> dict[str, float]:
        every = self._job.settings.eval_every
        if self._evaluates_apart:
            self._chart_evaluations()
        if self._evaluates_apart or not every or learner.step % every:
            return {}

        def load() -> Examiner:
            examiner = self._examiner(self._job.run.base_model_path)
            examiner.policy.load_weights(published_weights(learner))
            return examiner

        evaluation = self._evaluate(learner.step, load)
        self._release_memory()
        return flatten_evaluation(evaluation)

    def _evaluate_and_report(self, stage: Stage, version: int, load: Callable[[], Examiner]) -> Evaluation:
        evaluation = self._evaluate(version, load)
        HELD_OUT_ACCURACY.labels(stage).set(evaluation.accuracy)
        self._supply.report(stage, version, evaluation)
        return evaluation

    def _evaluate(self, version: int, load: Callable[[], Examiner]) -> Evaluation:
        evaluation = self._held_out.evaluate(version, load)
        self._chart_evaluations()
        return evaluation

    def _chart_evaluations(self) -> None:
        """Those that have ended since the last call, in this process or another."""
        if self._metrics:
            for version in sorted(self._held_out.versions() - self._charted):
                self._charted.add(version)
                if evaluation := self._held_out.saved(version):
                    self._metrics.record_evaluation(version, evaluation)

    def _examiner(self, folder: Path) -> Examiner:
        return Examiner(folder, (str(self._ranks.device),), self._job)

    def _release_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()


def _describe(batch: Batch, step: int) -> dict[str, float]:
    if not batch.groups:
        return {"task_reward": batch.task_reward}
    sampled = sum(sum(group.lengths) - (group.mask or b"").count(0) for group in batch.groups)
    return {
        "task_reward": batch.task_reward,
        **{f"reward/{name}": value for name, value in batch.reward_parts.items()},
        "trained_reward": fmean(reward for group in batch.groups for reward in group.rewards),
        "mean_tokens": sampled / sum(len(group.lengths) for group in batch.groups),
        **(batch.episode_means or {}),
        "max_lag": max(step - 1 - group.policy_version for group in batch.groups),
    }
