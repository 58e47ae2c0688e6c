"""After a fraud vote, or a refusal of work that another validator accepts, one accept no longer pays a node."""

from collections.abc import Sequence

from prime_common.protocol.reasons import Outcome
from prime_orchestrator.store.tables import NodeRow, SubmissionRow

ACCEPTS_TO_CLEAR = 20


def casts_doubt(outcomes: Sequence[Outcome]) -> bool:
    """Accepts that differ only in their figures do not: each of them says that the node did the work."""
    return Outcome.FRAUD in outcomes or {Outcome.ACCEPT, Outcome.REJECT} <= set(outcomes)


def begin_doubt(node: NodeRow, now: float) -> None:
    if not node.accepts_to_clear:
        node.doubted_at = now
    node.accepts_to_clear = ACCEPTS_TO_CLEAR


def needs_two_accepts(node: NodeRow, row: SubmissionRow) -> bool:
    """Work from before the doubt still does once the node is cleared."""
    return node.accepts_to_clear > 0 or row.received_at <= node.doubted_at


def count_double_accept(node: NodeRow, row: SubmissionRow) -> None:
    """Only new work clears a node. Otherwise the recheck of an honest past would do it at once."""
    if node.accepts_to_clear and row.received_at > node.doubted_at:
        node.accepts_to_clear -= 1
