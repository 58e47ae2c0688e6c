"""How long a lease may take before the pool stops waiting for it.

The quickest node sets the pace, and only with accepted work. So no number of slow or junk answers can slacken it.
"""

from dataclasses import dataclass

from sqlalchemy import bindparam, func, select
from sqlalchemy.orm import Session, aliased

from prime_orchestrator.context import Run
from prime_orchestrator.members.presence import Presence
from prime_orchestrator.store.memory import remembered_rows
from prime_orchestrator.store.tables import NodeRow, SubmissionRow

_TURNAROUNDS_TO_WAIT = 3
_MIN_PATIENCE_SECONDS = 3
_MAX_SLACK = 4  # a node known to be slow is waited for up to this many times the pool's patience

# A short record may be luck, so it gets a wider margin: four times as wide after one group, twice after three.
_PATIENCE = NodeRow.turnaround_seconds * _TURNAROUNDS_TO_WAIT * (1 + 3.0 / NodeRow.accepted)
_LAST_TIMED = select(func.max(aliased(NodeRow).timed_at)).scalar_subquery()
_QUICKEST = (
    select(NodeRow.address, _PATIENCE)
    .where(NodeRow.accepted > 0, NodeRow.timed_at > 0, NodeRow.timed_at > _LAST_TIMED - bindparam("recent_seconds"))
    .order_by(_PATIENCE)
    .limit(64)
)


@dataclass(frozen=True)
class Pace:
    patience_seconds: float

    def is_late(self, seconds: float) -> bool:
        """The quickest node would have answered several times over."""
        return seconds >= self.patience_seconds

    def is_overdue(self, seconds: float, turnaround_seconds: float) -> bool:
        """Late even for a node whose work usually takes `turnaround_seconds`."""
        own = min(_TURNAROUNDS_TO_WAIT * turnaround_seconds, _MAX_SLACK * self.patience_seconds)
        return self.is_late(seconds) and seconds >= own


def read_pace(db: Session, run: Run, present: Presence) -> Pace:
    """A node that has left sets no pace. Nor does one that has long done no work while others have."""
    quickest = remembered_rows(db, _QUICKEST, recent_seconds=2 * run.settings.lease_seconds)
    seconds = next(
        (seconds for node, seconds in quickest if present.may_be_present(node)), run.settings.lease_seconds / 10
    )
    return Pace(max(seconds, _MIN_PATIENCE_SECONDS))


def time_accepted(node: NodeRow, row: SubmissionRow, run: Run) -> None:
    """The turnaround rises at once and falls slowly, so that a few short groups do not make all others late."""
    if row.lease.issued_at < run.started_at:
        return
    seconds = max(row.received_at - row.lease.issued_at, 0.001)
    node.turnaround_seconds = max(seconds, 0.75 * node.turnaround_seconds + 0.25 * seconds)
    node.timed_at = max(node.timed_at, row.received_at)
    node.tokens_per_second += (row.tokens / seconds - node.tokens_per_second) * (0.3 if node.tokens_per_second else 1)
