"""Each node: its standing, its reliability and its pay."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, Literal

from sqlalchemy import ColumnDefault, ColumnElement, Double, cast, func, select
from sqlalchemy.orm import InstrumentedAttribute, Session

from prime_common.protocol.base import Address, Amount
from prime_contracts.records import Hardware, NodeStatus
from prime_orchestrator.api.reports.base import Filter, Page, Report
from prime_orchestrator.api.view import WriterView
from prime_orchestrator.store.tables import NodeRow

_DECIDED = func.nullif(NodeRow.accepted + NodeRow.rejected + NodeRow.fraud, 0)
_ON_TIME = NodeRow.submitted - NodeRow.late
_SORT_KEYS: dict[str, ColumnElement[Any] | InstrumentedAttribute[Any]] = {
    "first_seen": NodeRow.first_seen,
    "tokens_per_second": NodeRow.tokens_per_second,
    "acceptance": func.coalesce(cast(NodeRow.accepted, Double) / _DECIDED, 0),
    "leases_returned": func.coalesce(cast(_ON_TIME, Double) / func.nullif(_ON_TIME + NodeRow.missed, 0), 0),
}
_UPTIME_COLUMNS = NodeRow.address, NodeRow.first_seen, NodeRow.last_seen, NodeRow.online_seconds
_NO_RECORD = {it.name: it.default.arg for it in NodeRow.__table__.columns if isinstance(it.default, ColumnDefault)}

NodeOrder = Literal[
    "first_seen", "-first_seen", "earned", "-earned", "tokens_per_second", "-tokens_per_second",
    "uptime", "-uptime", "acceptance", "-acceptance", "leases_returned", "-leases_returned",
]  # fmt: skip


class NodeSummary(Report):
    address: Address
    owner: Address
    present: bool
    banned: bool
    ban_reason: str | None
    """The operator's own text, about the node or its owner. Null unless it is banned."""
    paused_until: float
    """When its last pause from leases ends or ended. 0 if it has had none."""
    paused_for: str
    first_seen: float | None
    """Null only with `unconnected`, for a node that has never connected."""
    uptime: float
    """The share of the time since `first_seen` in which the orchestrator heard from it."""
    submitted: int
    accepted: int
    rejected: int
    fraud: int
    expired: int
    leases_returned: float | None
    """The share of its ended leases that it returned in time. One that it missed across a restart is left out."""
    acceptance: float | None
    """The share of its decided submissions that were accepted."""
    trained_groups: int
    tokens_per_second: float
    """Measured on its accepted groups, each from lease to submission. Recent ones count most."""
    earned: Amount
    last_reason: str | None
    status: NodeStatus | None
    """This and the rest are from the chain. Null if a reorg has removed the node."""
    stake: Amount
    open_case: int | None
    self_reported_hardware: Hardware | None


def node_summaries(
    db: Session, view: WriterView, only: Filter, sort: NodeOrder, page: Page, unconnected: bool = False
) -> list[NodeSummary]:
    chosen, by_age = only.on(owner=NodeRow.owner, node=NodeRow.address), (NodeRow.first_seen, NodeRow.address)
    name, descending = sort.removeprefix("-"), sort.startswith("-")
    if name == "uptime":  # it depends on who is present, which the database does not know
        times = db.execute(select(*_UPTIME_COLUMNS).where(*chosen).order_by(*by_age))
        ranked = sorted(times, key=lambda each: _uptime(view, *each), reverse=descending)
        places = {each.address: place for place, each in enumerate(ranked[page.offset :][: page.limit])}
        rows = sorted(db.scalars(select(NodeRow).where(NodeRow.address.in_(places))), key=lambda it: places[it.address])
    else:
        earned = cast(NodeRow.earlier_pay, Double) + NodeRow.accepted_tokens * float(view.terms.rules.price_per_token)
        key = _SORT_KEYS.get(name, earned)
        query = select(NodeRow).where(*chosen).order_by(key.desc() if descending else key, *by_age)
        rows = list(db.scalars(query.offset(page.offset).limit(page.limit)))
    if unconnected and len(rows) < page.limit:
        rows += _unconnected(db, view, only, Page(page.offset + len(rows), page.limit - len(rows)))
    return [_summary(view, row) for row in rows]


def _unconnected(db: Session, view: WriterView, only: Filter, page: Page) -> list[NodeRow]:
    """Blank rows, outside the database. `page` counts from the first node that has connected."""
    seen = set(db.scalars(select(NodeRow.address).where(*only.on(owner=NodeRow.owner, node=NodeRow.address))))
    staked = (it for it in view.nodes.values() if only.owner in (None, it.owner) and only.node in (None, it.address))
    start = page.offset - len(seen)
    nodes = islice((it for it in staked if it.address not in seen), start, start + page.limit)
    return [NodeRow(address=node.address, owner=node.owner, **_NO_RECORD) for node in nodes]


def leases_returned(rows: Sequence[NodeRow]) -> float | None:
    on_time, missed = sum(row.submitted - row.late for row in rows), sum(row.missed for row in rows)
    return on_time / (on_time + missed) if on_time + missed else None


def _uptime(view: WriterView, node: Address, first_seen: float, last_seen: float, online_seconds: float) -> float:
    unsaved_seconds = min(view.time - last_seen, view.unsaved_seconds) if node in view.present else 0
    return min(max(online_seconds + unsaved_seconds, 0) / max(view.time - first_seen, 1e-3), 1)


def _summary(view: WriterView, row: NodeRow) -> NodeSummary:
    staked, decided = view.nodes.get(row.address), row.accepted + row.rejected + row.fraud
    ban_reason = view.why_banned(row.address, row.owner)
    times = row.first_seen, row.last_seen, row.online_seconds
    return NodeSummary.of(
        row,
        present=row.address in view.present,
        banned=ban_reason is not None,
        ban_reason=ban_reason,
        uptime=0 if row.first_seen is None else _uptime(view, row.address, *times),
        leases_returned=leases_returned([row]),
        acceptance=row.accepted / decided if decided else None,
        trained_groups=row.trained,
        earned=row.earlier_pay + view.terms.rules.pay(row.accepted_tokens),
        status=staked.status if staked else None,
        stake=staked.stake if staked else 0,
        open_case=(staked.open_case or None) if staked else None,
        self_reported_hardware=staked.self_reported_hardware if staked else None,
    )
