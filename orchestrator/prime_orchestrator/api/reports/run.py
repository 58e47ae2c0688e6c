"""The run: how far it is, its steps and its verdicts."""

from typing import Literal

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from prime_common.protocol.admin import Mode
from prime_common.protocol.base import Hash
from prime_common.protocol.messages import Evaluation
from prime_common.protocol.reasons import Outcome, Reason
from prime_orchestrator.api.reports.base import Page, Report
from prime_orchestrator.api.view import RunTerms
from prime_orchestrator.store.tables import BatchRow, NodeRow, PolicyRow, ReasonRow, SubmissionRow
from prime_orchestrator.verdicts.states import trained_in

_CURVE_POINTS = 200


class RunStatus(Report):
    pool_id: int
    run_hash: Hash
    state: Literal["starting", "training", "finished"]
    mode: Mode
    """Set by the operator. Only a running orchestrator issues leases."""
    stop_reason: str
    policy_version: int | None
    steps: int
    before: Evaluation | None
    after: Evaluation | None
    leases_coming: int
    queue: int
    """Submissions that wait for a verdict."""
    unsettled: int
    """Accepted submissions that no posted root covers yet."""
    unsettled_replays: int
    """Validators' paid replays that no posted root covers yet."""
    accusations: int
    """Fraud decisions whose case has not closed."""
    breaker_tripped: bool
    held_nodes: int
    """Nodes whose accusations wait for the operator to release or dismiss them."""


class StepReport(Report):
    step: int
    task_reward: float
    """The mean before any filtering."""
    mean_tokens: float
    mean_turns: float | None = None
    """Of an episode, before any filtering. This and the next two are null in a run without episodes."""
    mean_tool_calls: float | None = None
    mean_tool_errors: float | None = None
    max_lag: int
    groups: tuple[Hash, ...]
    """A group of episodes is named by its last turn."""
    dropped_no_signal: int
    dropped_stale: int
    seconds: float
    weights_bytes_sent: int
    weights_bytes_full: int


class CurvePoint(Report):
    step: int
    """The last of its steps."""
    time: float
    task_reward: float
    mean_tokens: float
    """Of a completion."""
    max_lag: int
    tokens_per_second: float | None
    """Accepted tokens that these steps used or dropped, over the time since the point before."""


class ReasonCount(Report):
    outcome: Outcome
    reason: Reason | None
    groups: int


def step_reports(db: Session, page: Page) -> list[StepReport]:
    """Only steps whose weights are published."""
    query = select(BatchRow, PolicyRow).join(PolicyRow, PolicyRow.version == BatchRow.step)
    rows = db.execute(query.where(BatchRow.step > page.offset).order_by(BatchRow.step).limit(page.limit)).all()
    groups: dict[int | None, list[Hash]] = {}
    for in_page in trained_in(page.offset + 1, rows[-1][0].step if rows else 0):
        for step, submission in db.execute(select(SubmissionRow.step, SubmissionRow.hash).where(in_page)):
            groups.setdefault(step, []).append(submission)
    return [
        StepReport.of(
            batch,
            groups=tuple(sorted(groups.get(batch.step, ()))),
            dropped_no_signal=batch.no_signal,
            dropped_stale=batch.stale,
            seconds=policy.seconds,
            weights_bytes_sent=policy.weights_bytes_sent,
            weights_bytes_full=policy.weights_bytes_full,
            **batch.episode_means or dict.fromkeys(("mean_turns", "mean_tool_calls", "mean_tool_errors")),
        )
        for batch, policy in rows
    ]


def curve(db: Session, terms: RunTerms) -> list[CurvePoint]:
    width = -(-(db.scalar(select(func.max(BatchRow.step))) or 1) // _CURVE_POINTS)
    groups = terms.groups_per_step + BatchRow.no_signal + BatchRow.stale
    query = select(
        func.max(BatchRow.step),
        func.max(BatchRow.made_at),
        func.avg(BatchRow.task_reward),
        func.avg(BatchRow.mean_tokens),
        func.max(BatchRow.max_lag),
        func.sum(BatchRow.mean_tokens * groups),
    )
    points: list[CurvePoint] = []
    for step, at, reward, length, lag, tokens in sorted(db.execute(query.group_by((BatchRow.step - 1) // width))):
        seconds = at - points[-1].time if points else 0
        speed = tokens * terms.rules.group_size / seconds if seconds > 0 else None
        points.append(
            CurvePoint(step=step, time=at, task_reward=reward, mean_tokens=length, max_lag=lag, tokens_per_second=speed)
        )
    return points


def reason_counts(db: Session) -> list[ReasonCount]:
    counts = [
        ReasonCount(outcome=row.outcome, reason=row.reason or None, groups=row.groups)
        for row in db.scalars(select(ReasonRow))
    ]
    if accepted := db.scalar(select(func.sum(NodeRow.accepted))):
        counts.append(ReasonCount(outcome=Outcome.ACCEPT, reason=None, groups=accepted))
    return sorted(counts, key=lambda count: (-count.groups, count.outcome, count.reason or ""))
