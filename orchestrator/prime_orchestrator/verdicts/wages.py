"""What validators earn: the same for each token replayed, whatever the verdict, so that no outcome is worth more."""

from collections import Counter

import structlog
from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from prime_common.protocol.base import Address
from prime_common.protocol.verdict import Verdict
from prime_orchestrator.context import Run
from prime_orchestrator.store.database import count_rows
from prime_orchestrator.store.memory import remembered_value
from prime_orchestrator.store.tables import ReplayRow, SubmissionRow, ValidatorRow
from prime_orchestrator.verdicts.spot_checks import payable_tokens
from prime_orchestrator.verdicts.states import IN_QUEUE

log = structlog.get_logger()

IS_HELD = ReplayRow.epoch.is_(None) & ReplayRow.forfeited.is_(False)
# While a submission is undecided, the next verdict on it may bar the validators that have voted.
_IS_PAYABLE = IS_HELD & ReplayRow.submission.not_in(select(SubmissionRow.hash).where(IN_QUEUE))
_REPLAYED = select(func.sum(ValidatorRow.replayed_tokens))


def credit_replay(db: Session, run: Run, row: SubmissionRow, validator: Address, verdict: Verdict, now: float) -> None:
    """Call it before the verdict is weighed, which may delete the vote or bar the validator."""
    if not run.rules.validator_price_per_token or verdict.statistics is None:
        return
    tokens = min(verdict.statistics.tokens, payable_tokens(run, row, verdict))
    if (earlier := db.get(ReplayRow, (row.hash, validator))) is not None:
        # After a sample, it may be asked for the whole group.
        if tokens > earlier.tokens and earlier.epoch is None and not earlier.forfeited:
            db.get_one(ValidatorRow, validator).replayed_tokens += tokens - earlier.tokens
            earlier.tokens = tokens
        return
    if count_rows(db, (ReplayRow.submission == row.hash) & ~ReplayRow.forfeited) >= run.paid_replays:
        log.warning("a replay goes unpaid: no escrow was reserved for it", submission=row.hash, validator=validator)
        return
    db.add(ReplayRow(submission=row.hash, validator=validator, tokens=tokens, done_at=now))
    db.get_one(ValidatorRow, validator).replayed_tokens += tokens


def forfeit_held(db: Session, validator: ValidatorRow) -> None:
    """What it loses goes back to the escrow, and to no other validator. Restoring it does not bring the pay back."""
    held = IS_HELD & (ReplayRow.validator == validator.address)
    tokens = int(db.scalar(select(func.sum(ReplayRow.tokens)).where(held)) or 0)
    db.execute(update(ReplayRow).where(held).values(forfeited=True))
    validator.replayed_tokens -= tokens
    validator.forfeited_tokens += tokens


def oldest_held_at(db: Session) -> float | None:
    return db.scalar(select(ReplayRow.done_at).where(_IS_PAYABLE).order_by(ReplayRow.done_at).limit(1))


def release_held(db: Session, epoch: int, done_by: float) -> Counter[Address]:
    """Gives those replays to the epoch, and returns each validator's tokens."""
    released = _IS_PAYABLE & (ReplayRow.done_at <= done_by)
    query = select(ReplayRow.validator, func.sum(ReplayRow.tokens)).where(released).group_by(ReplayRow.validator)
    tokens = Counter({validator: int(total) for validator, total in db.execute(query)})
    db.execute(update(ReplayRow).where(released).values(epoch=epoch), execution_options={"synchronize_session": False})
    return tokens


def read_wages(db: Session, run: Run) -> int:
    """All that validators have earned, held or settled."""
    return run.rules.wage(remembered_value(db, _REPLAYED))
