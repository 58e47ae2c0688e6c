"""What the HTTP API says: the run, its steps and its nodes."""

from typing import Any, Literal, NamedTuple, Self

from pydantic import ConfigDict
from sqlalchemy import ColumnElement, Double, cast, func, select
from sqlalchemy.orm import InstrumentedAttribute, Session
from starlette.exceptions import HTTPException

from prime_common.protocol.admin import Mode
from prime_common.protocol.base import Address, Amount, Hash
from prime_common.protocol.messages import Evaluation, Message
from prime_common.protocol.reasons import Outcome, Reason
from prime_contracts.records import CaseStatus, Hardware, NodeStatus
from prime_orchestrator.api.view import RunTerms, WriterView
from prime_orchestrator.store.tables import BatchRow, NodeRow, PolicyRow, ReasonRow, SubmissionRow
from prime_orchestrator.verdicts.states import trained_in

PAGE = 500
_CURVE_POINTS = 200
_DECIDED = func.nullif(NodeRow.accepted + NodeRow.rejected + NodeRow.fraud, 0)
_SORT_KEYS: dict[str, ColumnElement[Any] | InstrumentedAttribute[Any]] = {
    "first_seen": NodeRow.first_seen,
    "earned": NodeRow.accepted_tokens,
    "tokens_per_second": NodeRow.tokens_per_second,
    "acceptance": func.coalesce(cast(NodeRow.accepted, Double) / _DECIDED, 0),
}
_UPTIME_COLUMNS = NodeRow.address, NodeRow.first_seen, NodeRow.last_seen, NodeRow.online_seconds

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


def case_reports(view: WriterView, only: Filter, page: Page) -> list[CaseReport]:
    if (cases := view.cases) is None:
        raise HTTPException(503, "The orchestrator has not read the cases from the chain yet.")
    owners = {address: node.owner for address, node in view.nodes.items()}
    cases = [it for it in reversed(cases) if only.node in (None, it.node) and only.owner in (None, owners.get(it.node))]
    return [CaseReport.of(case, submission=case.submission_hash) for case in cases[page.offset :][: page.limit]]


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


def node_summaries(db: Session, view: WriterView, only: Filter, sort: NodeOrder, page: Page) -> list[NodeSummary]:
    chosen, by_age = only.on(owner=NodeRow.owner, node=NodeRow.address), (NodeRow.first_seen, NodeRow.address)
    name, descending = sort.removeprefix("-"), sort.startswith("-")
    if name == "uptime":  # it depends on who is present, which the database does not know
        times = db.execute(select(*_UPTIME_COLUMNS).where(*chosen).order_by(*by_age))
        ranked = sorted(times, key=lambda each: _uptime(view, *each), reverse=descending)
        places = {each.address: place for place, each in enumerate(ranked[page.offset :][: page.limit])}
        rows = sorted(db.scalars(select(NodeRow).where(NodeRow.address.in_(places))), key=lambda it: places[it.address])
    else:
        key = _SORT_KEYS[name]
        query = select(NodeRow).where(*chosen).order_by(key.desc() if descending else key, *by_age)
        rows = list(db.scalars(query.offset(page.offset).limit(page.limit)))
    return [_summary(view, row) for row in rows]


def _uptime(view: WriterView, node: Address, first_seen: float, last_seen: float, online_seconds: float) -> float:
    unsaved_seconds = min(view.time - last_seen, view.unsaved_seconds) if node in view.present else 0
    return min(max(online_seconds + unsaved_seconds, 0) / max(view.time - first_seen, 1e-3), 1)


def _summary(view: WriterView, row: NodeRow) -> NodeSummary:
    staked, decided = view.nodes.get(row.address), row.accepted + row.rejected + row.fraud
    return NodeSummary.of(
        row,
        present=row.address in view.present,
        banned=row.address in view.banned or row.owner in view.banned,
        uptime=_uptime(view, row.address, row.first_seen, row.last_seen, row.online_seconds),
        acceptance=row.accepted / decided if decided else None,
        trained_groups=row.trained,
        earned=view.terms.rules.pay(row.accepted_tokens),
        status=staked.status if staked else None,
        stake=staked.stake if staked else 0,
        open_case=(staked.open_case or None) if staked else None,
        self_reported_hardware=staked.self_reported_hardware if staked else None,
    )
