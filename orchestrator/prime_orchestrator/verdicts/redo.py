"""A lease whose group cannot be trained on goes to another node, with the same problem and seed.

So a node that drops, spoils or holds back a group only delays it. The second lease is made only once the first can no
longer be trained on. Any sooner, a node could have one group trained on twice, or be paid twice for computing it once.
"""

from sqlalchemy import select
from sqlalchemy.orm import Session

from prime_common.protocol.base import Address
from prime_common.protocol.work import SignedAssignment
from prime_orchestrator.context import Run
from prime_orchestrator.members.reputation import narrow_window
from prime_orchestrator.store.tables import LeaseRow, LeaseState, NodeRow, RedoRow, SubmissionRow

MAX_ATTEMPTS = 4  # a problem that no node can finish in time must not go round for ever


def pass_on(db: Session, lease: LeaseRow) -> None:
    """Safe to repeat."""
    if lease.passed_on or lease.attempt >= MAX_ATTEMPTS or not (lease.document and lease.problem):
        return
    lease.passed_on = True
    db.add(
        RedoRow(
            node=lease.node,
            attempt=lease.attempt + 1,
            target_tokens=lease.target_tokens,
            problem=lease.problem,
            sampling=SignedAssignment.decode(lease.document).assignment.sampling.encode(),
        )
    )


def pass_on_stale(db: Session, run: Run, dropped: list[SubmissionRow], oldest_version: int, now: float) -> None:
    """After a batch: the groups that it `dropped` as stale, and the open leases that are too old for the next."""
    for row in dropped:
        if row.has_signal:
            pass_on(db, row.lease)
        if row.lease.held_back:
            _charge_for_holding(db.get_one(NodeRow, row.node), row, run, now)
    too_old = (LeaseRow.state == LeaseState.OPEN) & (LeaseRow.policy_version < oldest_version) & ~LeaseRow.passed_on
    for lease in db.scalars(select(LeaseRow).where(too_old).order_by(LeaseRow.issued_at)).all():
        pass_on(db, lease)


def charge_for_waste(node: NodeRow, row: SubmissionRow, run: Run, now: float, cause: str) -> None:
    """A pause lasts as long as the node kept the lease, so a useless answer at the deadline costs as much as none."""
    seconds = row.received_at - row.lease.issued_at if row.lease.issued_at >= run.started_at else 0
    narrow_window(node, now + max(seconds, run.settings.lease_seconds / 10), cause)


def _charge_for_holding(node: NodeRow, row: SubmissionRow, run: Run, now: float) -> None:
    """The group stays paid, but what its accept added to the window is taken back first."""
    node.window = max(node.window - 1, 1)
    charge_for_waste(node, row, run, now, "This node's work keeps coming too late to be trained on.")


def next_redo(db: Session, node: Address) -> RedoRow | None:
    """The oldest that another node left."""
    return db.scalar(select(RedoRow).where(RedoRow.node != node).order_by(RedoRow.sequence).limit(1))
