"""The trainer's side: policy versions, batches, and whether the run is over."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import structlog
from prometheus_client import Gauge
from sqlalchemy import bindparam, case, func, select, update
from sqlalchemy.orm import Session, selectinload

from prime_common import shardcast
from prime_common.environments.grading import mean_parts
from prime_common.p2p.frames import Refused
from prime_common.protocol.base import Address, Hash
from prime_common.protocol.episode import mean_counts
from prime_common.protocol.filtering import has_signal, should_give_up
from prime_common.protocol.group import PolicyVersion
from prime_common.protocol.messages import (
    AnnouncePolicy,
    Batch,
    RefusalCode,
    ReportEvaluation,
    RequestBatch,
    TrainingGroup,
)
from prime_common.protocol.verdict import Verdict
from prime_common.protocol.work import SignedAssignment
from prime_common.runtime.metrics import counter_by, reading
from prime_orchestrator.context import Run
from prime_orchestrator.store.database import get_fact, set_fact
from prime_orchestrator.store.groups import LostFile
from prime_orchestrator.store.memory import remembered, remembered_rows, remembered_value
from prime_orchestrator.store.tables import (
    IS_KEPT,
    BatchRow,
    GameRow,
    GameState,
    LeaseRow,
    NodeRow,
    PolicyRow,
    SubmissionRow,
    Use,
)
from prime_orchestrator.training.pages import GroupOutline, Outline, TurnOutline
from prime_orchestrator.training.rollouts import accepting_verdict, ungraded_group
from prime_orchestrator.verdicts import states
from prime_orchestrator.verdicts.games import turns_up_to
from prime_orchestrator.verdicts.queue import barred_validators
from prime_orchestrator.verdicts.redo import pass_on_stale

log = structlog.get_logger()

_OWN_REWARD = "own reward function"
_GROUPS = counter_by("prime_orchestrator_groups", "Accepted groups, by what a batch did with them.", "use", Use)
_TASK_REWARD = reading("prime_orchestrator_task_reward", "The last batch's mean task reward, before filtering.")
_EPISODE_MEANS = Gauge("prime_orchestrator_episode_means", "Of the last batch's episodes, before filtering.", ["name"])
# Built once, since these run after every write, and building a query takes longer than running it.
_NEWEST_POLICY = select(PolicyRow.document).order_by(PolicyRow.version.desc()).limit(1)
_LAST_STEP = select(func.max(BatchRow.step))
_COUNT_UNUSED = select(
    func.count(),
    func.count(case((SubmissionRow.has_signal & (SubmissionRow.policy_version >= bindparam("oldest")), 1))),
    func.count(case((~SubmissionRow.has_signal, 1))),
    func.avg(SubmissionRow.task_reward),
).where(states.IS_UNUSED)
_decode_policy = lru_cache(maxsize=1)(PolicyVersion.decode)


@dataclass(frozen=True)
class Progress:
    policy: PolicyVersion | None
    next_step: int  # the first without a batch
    oldest_version: int  # that the next step may train on
    ready: int  # groups that the next step can use
    stop_reason: str
    finished: bool
    ungraded: Hash | None  # the submission on which the run's own reward failed
    failed_part: str = _OWN_REWARD  # or its environment

    @property
    def state(self) -> Literal["starting", "training", "finished"]:
        return "finished" if self.finished else "training" if self.policy else "starting"


def read_progress(db: Session, run: Run) -> Progress:
    return remembered(db, _read_progress, run)


def _read_progress(db: Session, run: Run) -> Progress:
    policy = _decode_policy(document) if (document := remembered_value(db, _NEWEST_POLICY)) else None
    lost_until = _lost_until(db)
    next_step = max(remembered_value(db, _LAST_STEP) or 0, lost_until) + 1
    oldest_version = next_step - 1 - run.rules.max_lag
    if lost_until:  # a lost batch may have held any older group
        oldest_version = max(oldest_version, lost_until)
    unused, ready, flat, reward = remembered_rows(db, _COUNT_UNUSED, oldest=oldest_version)[0]
    wanted, factor = run.plan.groups_per_step, run.settings.give_up_factor
    # Once the trainer has been told to stop, groups that arrive later do not start the run again.
    told = get_fact(db, "gave_up")
    stop_reason = told["reason"] if told and (told["step"], told["factor"]) == (next_step, factor) else ""
    # A failed reward halts the run, unless it comes after the last batch, when it can do no harm.
    failed = get_fact(db, "reward_error") if next_step <= run.plan.steps and not stop_reason else None
    if failed:
        stop_reason = f"{failed['summary']}. To leave that group out and go on: prime-orchestrator resume"
    if not stop_reason and next_step <= run.plan.steps and should_give_up(ready, flat, wanted, factor):
        cause = "solves too few of these problems" if reward < 0.5 else "already solves nearly all of these problems"
        if run.rules.grading and run.rules.grading.rewards:
            cause = "gets the same reward for all its completions of a problem"
        stop_reason = (
            f"Step {next_step} cannot fill its batch: {ready} of {unused} verified groups had mixed rewards, and it "
            f"needs {wanted}. The model {cause} (mean task reward {reward:.2f}). "
            "Change the problems or the model, or raise [orchestrator] give_up_factor."
        )
    after = get_fact(db, "evaluation.after")
    evaluated = policy is not None and after is not None and after["version"] == policy.version == next_step - 1
    finished = evaluated and (next_step > run.plan.steps or bool(stop_reason)) and not failed
    ungraded, part = (failed["submission"], failed.get("part", _OWN_REWARD)) if failed else (None, _OWN_REWARD)
    return Progress(policy, next_step, oldest_version, ready, stop_reason, finished, ungraded, part)


def _lost_until(db: Session) -> int:
    """The last step whose batch a restore lost, or 0."""
    return int(get_fact(db, "lost_until") or 0)


def skip_lost_steps(db: Session, published_version: int) -> int:
    """Goes on after the origin's newest version, if that had no batch here. Gives the number of steps skipped."""
    lost = max(published_version - max(db.scalar(_LAST_STEP) or 0, _lost_until(db)), 0)
    if lost:
        set_fact(db, "lost_until", published_version)
    return lost


def announce_policy(db: Session, run: Run, request: AnnouncePolicy, now: float) -> None:
    policy = request.policy
    if policy.version == 0 and policy.hash != run.rules.model.hash:
        raise Refused(RefusalCode.INVALID, "Version 0 is not the model that the rules name.")
    if policy.version > _lost_until(db) and db.get(BatchRow, policy.version) is None:
        # The trainer may have been at work on a lost batch while the orchestrator started.
        published = shardcast.Store(run.plan.store_path).manifest(policy.version)
        has_served = db.scalar(_NEWEST_POLICY) is not None
        if not (has_served and published and published.content_hash == policy.hash):
            raise Refused(
                RefusalCode.INVALID, f"Step {policy.version} has had no batch. Is this another run's trainer?"
            )
        skip_lost_steps(db, policy.version)
    known = db.get(PolicyRow, policy.version)
    if known is None:
        sizes = request.model_dump(include={"seconds", "weights_bytes_sent", "weights_bytes_full"})
        db.add(PolicyRow(version=policy.version, document=policy.encode(), **sizes))
        set_fact(db, "policy_at", now)
        log.info("new policy", version=policy.version)
    elif PolicyVersion.decode(known.document).hash != policy.hash:
        raise Refused(RefusalCode.INVALID, f"Version {policy.version} was announced with other weights.")
    spent = (BatchRow.step <= request.checkpoint_step) & IS_KEPT
    db.execute(update(BatchRow).where(spent).values(document=None, outline=None))


def record_evaluation(db: Session, request: ReportEvaluation) -> None:
    set_fact(db, f"evaluation.{request.stage}", {"version": request.version, **request.evaluation.model_dump()})


def stop_early(db: Session, run: Run, step: int, reason: str) -> None:
    """That step gets no batch, so the trainer evaluates the policy that it has and writes it as the final model."""
    set_fact(db, "gave_up", {"step": step, "factor": run.settings.give_up_factor, "reason": reason})


def get_batch(db: Session, run: Run, request: RequestBatch, now: float) -> Batch | Outline:
    step = request.step
    if (row := db.get(BatchRow, step)) is not None:
        if row.outline is not None:
            return Outline.decode(row.outline)
        if row.document is None:
            raise Refused(RefusalCode.INVALID, f"The batch of step {step} was dropped after a later checkpoint.")
        return Batch.decode(row.document)
    if step <= _lost_until(db):
        return Batch(lost=True)
    progress = read_progress(db, run)
    if step > run.plan.steps:
        return Batch(stop_reason=f"The orchestrator's run has {run.plan.steps} steps.")
    if step > progress.next_step and request.offset is not None:
        # After a restore, the origin may be behind the trainer too. The announcement mends both, or is refused.
        return Batch(retry_seconds=run.settings.poll_seconds, announce=True)
    if step != progress.next_step:
        raise Refused(RefusalCode.INVALID, f"The next step is {progress.next_step}, not {step}.")
    if progress.ungraded:
        try:
            group = ungraded_group(run, db.get_one(SubmissionRow, progress.ungraded))
        except LostFile:
            raise Refused(RefusalCode.INVALID, progress.stop_reason) from None
        return Batch(stop_reason=progress.stop_reason, ungraded=group)
    if progress.stop_reason:
        stop_early(db, run, step, progress.stop_reason)
        return Batch(stop_reason=progress.stop_reason)
    if progress.ready < run.plan.groups_per_step or _withhold_unfit(db, run, progress):
        unheard = progress.policy is not None and progress.policy.version < step - 1
        return Batch(retry_seconds=run.settings.poll_seconds, announce=unheard or None)
    return _build_batch(db, run, progress, now)


def _withhold_unfit(db: Session, run: Run, progress: Progress) -> bool:
    """Whether a ready group had to be kept from the trainer, because its files are gone or no accept of it will do.

    The pool may have stopped sampling trained groups, or barred the validator that graded it or replayed it whole.
    """
    ready = states.IS_UNUSED & SubmissionRow.has_signal & (SubmissionRow.policy_version >= progress.oldest_version)
    withheld, barred = False, barred_validators(db)
    for row in db.scalars(select(SubmissionRow).where(ready).options(selectinload(SubmissionRow.votes))).all():
        accepts = {turn: accepting_verdict(turn, barred) for turn in turns_up_to(db, row)}
        verdict = accepts[row]
        if verdict.sample and not (run.settings.spot_check_trained and has_signal(verdict.task_rewards)):
            log.warning("not training on a group that was not replayed whole", submission=row.hash)
        elif not all(_is_vouched_for(turn, accept, barred) for turn, accept in accepts.items()):
            log.warning("not training on a group that no validator vouches for", submission=row.hash)
        elif not all(_has_files(run, turn, accept) for turn, accept in accepts.items()):
            log.error("not training on a group whose files are missing", submission=row.hash)
        else:
            continue
        states.withhold(row)
        withheld = True
    return withheld


def _is_vouched_for(row: SubmissionRow, accept: Verdict, barred: set[Address]) -> bool:
    """A barred validator's accept stays on work that was already settled."""
    return accept.grading_error is None and any(vote.validator not in barred for vote in row.votes)


def _has_files(run: Run, row: SubmissionRow, accept: Verdict) -> bool:
    tokens = row.record_hash if row.grades else row.payload_hash
    return all(run.groups.has(row.hash, name) for name in (tokens, accept.logprobs_hash))


def _build_batch(db: Session, run: Run, progress: Progress, now: float) -> Outline:
    """Goes through accepted groups, oldest first, until the batch is full. Each counts once in a step's reward."""
    step = progress.next_step
    seen: list[SubmissionRow] = []
    trained: list[SubmissionRow] = []
    query = (
        select(SubmissionRow).where(states.IS_UNUSED).order_by(SubmissionRow.policy_version, SubmissionRow.received_at)
    )
    leases = selectinload(SubmissionRow.lease).undefer(LeaseRow.document)
    for row in db.scalars(query.options(selectinload(SubmissionRow.votes), leases)).all():
        use = states.use(row, step, progress.oldest_version)
        _GROUPS.labels(use).inc()
        seen.append(row)
        if use is Use.TRAINED:
            trained.append(row)
            if len(trained) == run.plan.groups_per_step:
                break
    turns = {row.hash: turns_up_to(db, row) for row in seen}
    for row in seen:
        for turn in turns[row.hash][:-1]:
            states.share_use(turn, row)
    taken = [turn for row in seen for turn in turns[row.hash]]
    games = [db.get_one(GameRow, row.game) for row in seen if row.game]
    means = mean_counts(counts for game in games for counts in game.counts or ())
    shares = Counter(node for row in trained for node in {turn.node for turn in turns[row.hash]})
    for node in db.scalars(select(NodeRow).where(NodeRow.address.in_(shares))):
        node.trained += shares[node.address]
    task_reward = sum(row.task_reward or 0 for row in seen) / len(seen)
    barred = barred_validators(db)
    parts = mean_parts(accepting_verdict(row, barred).reward_parts or {} for row in seen) if run.rules.grading else {}
    groups = tuple(_outline_group(turns[row.hash], barred) for row in trained)
    outline = Outline(groups=groups, task_reward=task_reward, reward_parts=parts, episode_means=means)
    states.show_refused(db, step)
    pass_on_stale(db, run, [row for row in taken if row.use == Use.STALE], progress.oldest_version + 1, now)
    for game in games:
        if game.state == GameState.ENDED and game in db:  # it was neither passed on nor given up
            db.delete(game)
    db.add(
        BatchRow(
            step=step,
            made_at=now,
            task_reward=task_reward,
            mean_tokens=sum(row.tokens for row in taken) / len(seen) / run.rules.group_size,
            max_lag=step - 1 - trained[0].policy_version,
            no_signal=sum(row.use == Use.NO_SIGNAL for row in seen),
            stale=sum(row.use == Use.STALE for row in seen),
            episode_means=means,
            outline=outline.model_dump_json().encode(),
        )
    )
    _TASK_REWARD.set(task_reward)
    for name, mean in (means or {}).items():
        _EPISODE_MEANS.labels(name).set(mean)
    shown = {name: round(mean, 2) for name, mean in (means or {}).items()}
    log.info("batch", step=step, task_reward=round(task_reward, 3), considered=len(seen), **shown)
    return outline


def _outline_group(turns: list[SubmissionRow], barred: set[Address]) -> GroupOutline:
    verdict = accepting_verdict(row := turns[-1], barred)
    group = TrainingGroup(
        submission_hash=row.hash,
        policy_version=row.policy_version,
        prompt_tokens=SignedAssignment.decode(row.lease.document or b"").assignment.sampling.prompt_tokens,
        completions=(),
        logprobs=b"",
        task_rewards=verdict.task_rewards,
        rewards=verdict.rewards,
        target_tokens=row.lease.target_tokens,
        sample=verdict.sample,
    )
    assert row.payload_hash and verdict.logprobs_hash
    earlier = [
        TurnOutline(
            submission_hash=it.hash,
            logprobs_hash=accepting_verdict(it, barred).logprobs_hash,
            payload_hash=it.payload_hash,
        )
        for it in turns[:-1]
    ]
    files = {"payload_hash": row.payload_hash, "logprobs_hash": verdict.logprobs_hash, "record_hash": row.record_hash}
    return GroupOutline(group=group, earlier=tuple(earlier) or None, **files)
