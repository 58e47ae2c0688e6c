"""Hands a fraud decision to a validator to send to the chain, unless the breaker holds it back."""

import structlog
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from prime_common.protocol.base import Address
from prime_common.protocol.verdict import Accusation, SignedVerdict
from prime_orchestrator.cases.breaker import hold_accusations
from prime_orchestrator.context import Run
from prime_orchestrator.store.groups import LostFile
from prime_orchestrator.store.memory import remembered_value
from prime_orchestrator.store.tables import AccusationRow, AccusationState, SubmissionRow

log = structlog.get_logger()

_OFFER_SECONDS = 15
_MAX_DOUBLINGS = 5
_IS_PENDING = AccusationRow.state == AccusationState.PENDING
_COUNT_PENDING = select(func.count()).where(_IS_PENDING)


def next_accusation(db: Session, run: Run, peer: Address, now: float) -> Accusation | None:
    """It is offered until a case opens or the evidence expires, so that a short outage or pause frees no cheater."""
    if not remembered_value(db, _COUNT_PENDING):
        return None
    hold_accusations(db, now)
    pending = db.scalars(select(AccusationRow).where(_IS_PENDING)).all()
    last_offer: dict[Address, float] = {}
    for row in pending:
        last_offer[row.node] = max(last_offer.get(row.node, 0), row.offered_at)
    for row in pending:
        due = now >= row.found_at + run.settings.accusation_delay_seconds
        ready_at = last_offer[row.node] + _OFFER_SECONDS * 2 ** min(row.offers // 2, _MAX_DOUBLINGS)
        submission = db.get_one(SubmissionRow, row.submission)
        accusers = sorted(vote.validator for vote in submission.votes)
        # After the first offer they take turns, or the one that asks most often could take every offer and send none.
        if row.offers and now < ready_at + run.settings.check_seconds:
            accusers = [accusers[row.offers % len(accusers)]]
        if due and now >= ready_at and peer in accusers:
            row.offered_at, row.offers = now, row.offers + 1
            try:
                votes = tuple(SignedVerdict.decode(vote.document) for vote in submission.votes)
                return Accusation(submission=run.groups.read_submission(submission), verdicts=votes)
            except LostFile as lost:
                log.error("an accusation cannot be offered", node=row.node, cause=str(lost))
    return None
