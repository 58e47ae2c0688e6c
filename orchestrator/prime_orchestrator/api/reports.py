"""What the HTTP API says: the run, its steps and its nodes."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

from pydantic import ConfigDict
from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import InstrumentedAttribute, Session
from starlette.exceptions import HTTPException

from prime_common.protocol.admin import Mode
from prime_common.protocol.base import Address, Amount, Hash
from prime_common.protocol.messages import Evaluation, Message
from prime_common.protocol.reasons import Outcome, Reason
from prime_contracts.records import CaseStatus, Hardware, NodeStatus
from prime_orchestrator.cases.breaker import breaker_tripped, read_held
from prime_orchestrator.cases.watcher import CaseWatcher
from prime_orchestrator.context import Context
from prime_orchestrator.pay.outstanding import read_outstanding
from prime_orchestrator.store.database import count_rows, get_fact
from prime_orchestrator.store.tables import UNRESOLVED, BatchRow, NodeRow, PolicyRow, ReasonRow, SubmissionRow
from prime_orchestrator.training.batches import read_progress
from prime_orchestrator.verdicts.states import trained_in

PAGE = 500
_CURVE_POINTS = 200

NodeOrder = Literal[
    "first_seen", "-first_seen", "earned", "-earned", "tokens_per_second", "-tokens_per_second",
    "uptime", "-uptime", "acceptance", "-acceptance",
]  # fmt: skip


class Page(NamedTuple):
    offset: int
    limit: int


class Filter(NamedTuple):
    owner: Address | None = None
    node: Address | None = None
    epoch: int | None = None

    def on(self, **columns: InstrumentedAttribute[Any]) -> list[ColumnElement[bool]]:
        return [columns[name] == value for name, value in self._asdict().items() if value is not None]


class Report(Message):
    # The text under a field goes into the OpenAPI document.
    model_config = ConfigDict(use_attribute_docstrings=True)

    @classmethod
    def of(cls, source: object, **given: Any) -> Self:
        """Each field that is not given is the attribute of `source` with the same name."""
        return cls(**{name: getattr(source, name) for name in cls.model_fields if name not in given}, **given)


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
    max_lag: int
    groups: tuple[Hash, ...]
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


class NodeSummary(Report):
    address: Address
    owner: Address
    present: bool
    banned: bool
    paused_until: float
    """When its last pause from leases ends or ended. 0 if it has had none."""
    paused_for: str
    first_seen: float
    uptime: float
    """The share of the time since `first_seen` in which the orchestrator heard from it."""
    submitted: int
    accepted: int
    rejected: int
    fraud: int
    expired: int
    acceptance: float | None
    """The share of its decided submissions that were accepted."""
    trained_groups: int
    tokens_per_second: float
    earned: Amount
    last_reason: str | None
    status: NodeStatus | None
    """This and the rest are from the chain. Null if a reorg has removed the node."""
    stake: Amount
    open_case: int | None
    self_reported_hardware: Hardware | None


class CaseReport(Report):
    id: int
    node: Address
    status: CaseStatus
    opened_at: int
    deadline: int
    """To appeal while it is open, and to rule once it is appealed."""
    penalty: Amount
    """Taken from the stake only if the case is executed or upheld."""
    submission: Hash
    accusers: tuple[Address, ...]


def run_status(db: Session, context: Context) -> RunStatus:
    run, progress = context.run, read_progress(db, context.run)
    return RunStatus.of(
        read_outstanding(db, context),
        pool_id=run.pool_id,
        run_hash=run.run_hash,
        state=progress.state,
        mode=context.mode,
        stop_reason=progress.stop_reason,
        policy_version=progress.policy.version if progress.policy else None,
        steps=run.plan.steps,
        before=get_fact(db, "evaluation.before"),
        after=get_fact(db, "evaluation.after"),
        accusations=count_rows(db, UNRESOLVED),
        breaker_tripped=breaker_tripped(db, context.clock()),
        held_nodes=len(read_held(db, run)),
    )


def case_reports(_: Session, context: Context, watcher: CaseWatcher, only: Filter, page: Page) -> list[CaseReport]:
    if (cases := watcher.of_pool()) is None:
        raise HTTPException(503, "The orchestrator has not read the cases from the chain yet.")
    owners = {address: node.owner for address, node in context.members.view.nodes.items()}
    cases = [it for it in reversed(cases) if only.node in (None, it.node) and only.owner in (None, owners.get(it.node))]
    return [CaseReport.of(case, submission=case.submission_hash) for case in cases[page.offset :][: page.limit]]


def step_reports(db: Session, _: Context, page: Page) -> list[StepReport]:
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
        )
        for batch, policy in rows
    ]


def curve(db: Session, context: Context) -> list[CurvePoint]:
    run = context.run
    width = -(-(db.scalar(select(func.max(BatchRow.step))) or 1) // _CURVE_POINTS)
    groups = run.plan.groups_per_step + BatchRow.no_signal + BatchRow.stale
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
        speed = tokens * run.rules.group_size / seconds if seconds > 0 else None
        points.append(
            CurvePoint(step=step, time=at, task_reward=reward, mean_tokens=length, max_lag=lag, tokens_per_second=speed)
        )
    return points


def reason_counts(db: Session, _: Context) -> list[ReasonCount]:
    counts = [
        ReasonCount(outcome=row.outcome, reason=row.reason or None, groups=row.groups)
        for row in db.scalars(select(ReasonRow))
    ]
    if accepted := db.scalar(select(func.sum(NodeRow.accepted))):
        counts.append(ReasonCount(outcome=Outcome.ACCEPT, reason=None, groups=accepted))
    return sorted(counts, key=lambda count: (-count.groups, count.outcome, count.reason or ""))


def node_summaries(db: Session, context: Context, only: Filter, sort: NodeOrder, page: Page) -> list[NodeSummary]:
    query = select(NodeRow).where(*only.on(owner=NodeRow.owner, node=NodeRow.address))
    rows = list(db.scalars(query.order_by(NodeRow.first_seen, NodeRow.address)))
    now = context.clock()
    keys: dict[str, Callable[[NodeRow], float]] = {
        "first_seen": lambda row: row.first_seen,
        "earned": lambda row: row.accepted_tokens,
        "tokens_per_second": lambda row: row.tokens_per_second,
        "uptime": lambda row: context.nodes.uptime(row, now),
        "acceptance": lambda row: _acceptance(row) or 0,
    }
    rows.sort(key=keys[sort.removeprefix("-")], reverse=sort.startswith("-"))
    return [_summary(context, row, now) for row in rows[page.offset :][: page.limit]]


def _acceptance(row: NodeRow) -> float | None:
    decided = row.accepted + row.rejected + row.fraud
    return row.accepted / decided if decided else None


def _summary(context: Context, row: NodeRow, now: float) -> NodeSummary:
    staked = context.members.view.nodes.get(row.address)
    return NodeSummary.of(
        row,
        present=row.address in context.nodes,
        banned=bool(context.bans.why_banned(row.address, row.owner)),
        uptime=context.nodes.uptime(row, now),
        acceptance=_acceptance(row),
        trained_groups=row.trained,
        earned=context.run.pay(row.accepted_tokens),
        status=staked.status if staked else None,
        stake=staked.stake if staked else 0,
        open_case=(staked.open_case or None) if staked else None,
        self_reported_hardware=staked.self_reported_hardware if staked else None,
    )
