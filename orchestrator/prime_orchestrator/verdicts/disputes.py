"""Counts the contradictions between validators that no majority settled. Only the operator can end those."""

from collections.abc import Set

import structlog
from sqlalchemy import select
from sqlalchemy.orm import Session

from prime_common.protocol.base import Address
from prime_common.protocol.messages import Dispute
from prime_common.protocol.reasons import Outcome
from prime_orchestrator.store.tables import DisputeRow
from prime_orchestrator.verdicts.decision import Decision

log = structlog.get_logger()

_FORGET_SECONDS = 86400
_GROUPS_TO_TELL = 3  # honest validators differ now and then on work at the edge of a limit, but never on a fraud


def count_disputes(db: Session, decision: Decision, now: float) -> None:
    for votes in decision.contradictions:
        first, second = sorted(vote.validator for vote in votes)
        row = db.get(DisputeRow, (first, second))
        if row is None or row.last_at < now - _FORGET_SECONDS:
            row = db.merge(DisputeRow(first=first, second=second, since=now, last_at=now, groups=0, frauds=0))
        row.last_at = now
        row.groups += 1
        row.frauds += any(vote.outcome is Outcome.FRAUD for vote in votes)
        log.warning("validators contradict each other", validators=[first, second], groups=row.groups)


def read_disputes(db: Session, voters: Set[Address], now: float) -> tuple[Dispute, ...]:
    """Those that the operator must look into. Banning or barring either validator ends one."""
    serious = (DisputeRow.frauds > 0) | (DisputeRow.groups >= _GROUPS_TO_TELL)
    query = select(DisputeRow).where(serious, DisputeRow.last_at >= now - _FORGET_SECONDS)
    return tuple(
        Dispute(validators=(row.first, row.second), since=int(row.since), groups=row.groups, frauds=row.frauds)
        for row in db.scalars(query.order_by(DisputeRow.since))
        if row.first in voters and row.second in voters
    )


def describe_dispute(dispute: Dispute) -> str:
    first, second = dispute.validators
    return (
        f"Validators {first} and {second} keep contradicting each other. Groups left unpaid: {dispute.groups}. "
        f"Accepted by one and called fraud by the other: {dispute.frauds}. Admit another validator, or ban one."
    )
