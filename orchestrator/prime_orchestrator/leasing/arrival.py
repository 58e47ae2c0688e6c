"""What the moment at which an answer arrives means for its node."""

from sqlalchemy.orm import Session

from prime_common.protocol.work import Assignment, check_deadline
from prime_orchestrator.context import Context
from prime_orchestrator.leasing.issue import expire_lease
from prime_orchestrator.store.tables import LeaseRow, LeaseState, NodeRow
from prime_orchestrator.training.batches import read_progress
from prime_orchestrator.verdicts.pace import read_pace


def note_arrival(db: Session, context: Context, lease: LeaseRow, assignment: Assignment, now: float) -> None:
    """Call it before the intake and in the same transaction, so that a refused submission changes nothing."""
    if lease.state != LeaseState.OPEN:
        return
    if check_deadline(assignment, int(now)):
        expire_lease(db, context.run, lease, now)  # the sweep has not come to it yet
    else:
        lease.held_back = _is_held_back(db, context, lease, now)


def _is_held_back(db: Session, context: Context, lease: LeaseRow, now: float) -> bool:
    """Judged on arrival, so that slow validators count against no node, and by the pace, so that quick steps do not."""
    steps_left = lease.policy_version - read_progress(db, context.run).oldest_version + 1
    if steps_left > 1 or lease.issued_at < context.run.started_at:
        return False
    pace, seconds = read_pace(db, context.run, context.nodes), now - lease.issued_at
    if steps_left == 1:
        # It may yet be passed over. Slow nodes often come this close, so the node is held to its own pace.
        return pace.is_overdue(seconds, db.get_one(NodeRow, lease.node).turnaround_seconds)
    return pace.is_late(seconds)
