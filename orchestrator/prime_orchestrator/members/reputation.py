"""How a node's record changes the work that it gets. None of this touches its stake."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import String, bindparam, func, select
from sqlalchemy.orm import Session

from prime_common.protocol.base import Address, Hash
from prime_common.protocol.bias import Bias
from prime_common.protocol.rules import Rules
from prime_common.protocol.verdict import Verdict
from prime_contracts.records import Node
from prime_orchestrator.store.memory import remember_of, remembered_of
from prime_orchestrator.store.tables import LeaseRow, LeaseState, NodeRow, ResultRow

_MAX_WINDOW = 1024
_BIAS_PAUSE_SECONDS = 6 * 3600

_NODE = bindparam("node", type_=String)
_RECORDS = select(
    NodeRow.address,
    NodeRow.window,
    NodeRow.turnaround_seconds,
    NodeRow.paused_until,
    NodeRow.paused_for,
    NodeRow.fraud,
    NodeRow.accepted_tokens,
    NodeRow.earlier_pay,
    select(func.coalesce(func.max(ResultRow.sequence), 0)).where(ResultRow.node == NodeRow.address).scalar_subquery(),
)
_RECORD = _RECORDS.where(NodeRow.address == _NODE)
_LEASES = (
    select(LeaseRow.hash, LeaseRow.deadline)
    .where(LeaseRow.state == LeaseState.OPEN, LeaseRow.node == _NODE)
    .order_by(LeaseRow.issued_at)
)


class Record(NamedTuple):
    """What answering an idle node needs. It is remembered, so that such a node's requests run no query."""

    address: Address
    window: int
    turnaround_seconds: float
    paused_until: float
    paused_for: str
    fraud: int
    accepted_tokens: int
    earlier_pay: int
    last_result: int


def enrol(db: Session, node: Node, now: float) -> Record:
    """The node's record, which its first request creates."""
    if (record := read_record(db, node.address)) is not None:
        return record
    db.add(NodeRow(address=node.address, owner=node.owner, first_seen=now, last_seen=now))
    return enrol(db, node, now)


def recall_records(db: Session) -> None:
    """After a start all nodes call at once, and two queries for each would hold them up."""
    holders = set(db.scalars(select(LeaseRow.node).where(LeaseRow.state == LeaseState.OPEN)))
    for row in db.execute(_RECORDS):
        remember_of(db, _read_record, row.address, Record(*row))
        if row.address not in holders:
            remember_of(db, _read_leases, row.address, {})


def read_record(db: Session, node: Address) -> Record | None:
    return remembered_of(db, _read_record, node)


def _read_record(db: Session, node: Address) -> Record | None:
    row = db.execute(_RECORD, {"node": node}).one_or_none()
    return None if row is None else Record(*row)


def held_leases(db: Session, node: Address, now: float) -> list[Hash]:
    """Oldest first."""
    return [name for name, deadline in remembered_of(db, _read_leases, node).items() if deadline >= int(now)]


def _read_leases(db: Session, node: Address) -> dict[Hash, int]:
    return {row.hash: row.deadline for row in db.execute(_LEASES, {"node": node})}


def widen_window(node: NodeRow) -> None:
    node.window = min(node.window + 1, _MAX_WINDOW)


def narrow_window(node: NodeRow, pause_until: float, cause: str) -> None:
    """Halves it. A node that fails with a window of one is paused, so junk cannot crowd out other nodes' work."""
    if node.window == 1:
        _pause(node, pause_until, cause)
    node.window = max(node.window // 2, 1)


def read_bias(node: NodeRow) -> Bias:
    return Bias.decode(node.bias) if node.bias else Bias()


def add_to_bias(node: NodeRow, verdicts: Sequence[Verdict], rules: Rules, now: float) -> None:
    bias = read_bias(node).add_verdicts(verdicts, rules)
    if cause := bias.cause(rules):
        _pause(node, now + _BIAS_PAUSE_SECONDS, cause)
        bias = Bias()
    node.bias = bias.encode()


def _pause(node: NodeRow, until: float, cause: str) -> None:
    if until > node.paused_until:
        node.paused_until, node.paused_for = until, cause
