"""What the moment at which an answer arrives means for its node."""

from sqlalchemy.orm import Session

from prime_common.protocol.work import check_deadline
from prime_orchestrator.context import Context
from prime_orchestrator.leasing.issue import expire_lease
from prime_orchestrator.store.tables import LeaseRow, LeaseState, NodeRow
from prime_orchestrator.training.batches import read_progress
from prime_orchestrator.verdicts.intake import Inspected
from prime_orchestrator.verdicts.pace import read_pace


def note_arrival(db: Session, context: Context, lease: LeaseRow, work: Inspected, now: float) -> None:
    """Call it before the intake and in the same transaction, so that a refused submission changes nothing."""
    if lease.state != LeaseState.OPEN:
        return
    if check_deadline(work.submission.assignment, int(now)):
        expire_lease(db, context.run, lease, now)  # the sweep has not come to it yet
    else:
        lease.held_back = _is_held_back(db, context, lease, work.tokens, now)


def _is_held_back(db: Session, context: Context, lease: LeaseRow, tokens: int, now: float) -> bool:
    """Judged on arrival, so that slow validators count against no node, and by the pace, so that quick steps do not."""
    steps_left = lease.policy_version - read_progress(db, context.run).oldest_version + 1
    if steps_left > 1 or lease.issued_at < context.run.started_at:
        return False
    pace, node = read_pace(db, context.run, context.nodes), db.get_one(NodeRow, lease.node)
    # A node sends each group as it ends, so its short groups set the pace. A long one gets time for its length.
    stretch = max(tokens * node.accepted / node.accepted_tokens, 1) if node.accepted_tokens else 1
    seconds = (now - lease.issued_at) / stretch
    if steps_left == 1:
        # It may yet be passed over. Slow nodes often come this close, so the node is held to its own pace.
        return pace.is_overdue(seconds, node.turnaround_seconds)
    return pace.is_late(seconds)
