"""Epochs, what each paid to whom, and the newest pay roll on chain."""

from collections import Counter

from sqlalchemy import func, select
from sqlalchemy.orm import Session
from starlette.exceptions import HTTPException

from prime_common.protocol.base import Address, Amount, Hash
from prime_orchestrator.api.reports.base import Filter, Page, Report, run_rules
from prime_orchestrator.store.tables import EpochRow, PaymentRow, WageRow
from prime_orchestrator.verdicts.advances import read_roll

_EPOCHS = select(EpochRow, select(func.sum(WageRow.tokens)).where(WageRow.epoch == EpochRow.index).scalar_subquery())
_NEWEST_POSTED = select(EpochRow).where(EpochRow.posted).order_by(EpochRow.index.desc()).limit(1)
_decoded: dict[Hash, Counter[Address]] = {}  # the last roll that was read, since one may hold megabytes


class EpochReport(Report):
    epoch: int
    run: int
    """The run whose work it pays for, from 1."""
    closed_at: float
    posted: bool
    """Whether its root is on chain."""
    tx_hash: Hash | None
    """Null until it is sent, and if the orchestrator was stopped before the receipt came."""
    leaves_hash: Hash
    """On chain beside the root. Relays serve the pay roll at /documents/HASH."""
    owners: int
    groups: int
    tokens: int
    amount: Amount
    """For the owners' accepted work."""
    validators_amount: Amount
    """For replays, on top of `amount`."""


class Payment(Report):
    epoch: int
    owner: Address
    closed_at: float
    posted: bool
    tx_hash: Hash | None
    groups: int
    tokens: int
    amount: Amount
    """`tokens` times the price of the epoch's run."""


def epoch_reports(db: Session, page: Page) -> list[EpochReport]:
    query = _EPOCHS.order_by(EpochRow.index.desc()).offset(page.offset).limit(page.limit)
    return [_epoch(db, *row) for row in db.execute(query).all()]


def epoch_report(db: Session, index: int) -> EpochReport:
    if row := db.execute(_EPOCHS.where(EpochRow.index == index)).first():
        return _epoch(db, *row)
    newest = db.scalar(select(func.max(EpochRow.index)))
    if 0 < index < (newest or 0):
        raise HTTPException(404, f"Epoch {index} is not in this pool's books: a key that was since replaced posted it.")
    known = f"Its newest is epoch {newest}." if newest else "It has closed none yet."
    raise HTTPException(404, f"This pool has no epoch {index}. {known}")


def _epoch(db: Session, row: EpochRow, replayed_tokens: int | None) -> EpochReport:
    rules = run_rules(db, row.run)
    amount, wages = rules.pay(row.tokens), rules.wage(replayed_tokens)
    return EpochReport.of(row, epoch=row.index, amount=amount, validators_amount=wages)


def payments(db: Session, only: Filter, page: Page) -> list[Payment]:
    query = select(PaymentRow, EpochRow).join(EpochRow, EpochRow.index == PaymentRow.epoch)
    query = query.where(*only.on(owner=PaymentRow.owner, epoch=PaymentRow.epoch))
    query = query.order_by(PaymentRow.epoch.desc(), PaymentRow.tokens.desc(), PaymentRow.owner)
    rows = db.execute(query.offset(page.offset).limit(page.limit)).all()
    return [
        Payment.of(
            row,
            closed_at=it.closed_at,
            posted=it.posted,
            tx_hash=it.tx_hash,
            amount=run_rules(db, it.run).pay(row.tokens),
        )
        for row, it in rows
    ]


def newest_roll(db: Session) -> Counter[Address]:
    """Each address's leaf in the newest root on chain. After a restore, the payments may add up to another figure."""
    if (row := db.scalar(_NEWEST_POSTED)) is None:
        return Counter()
    if (roll := _decoded.get(row.leaves_hash)) is None:
        _decoded.clear()
        roll = _decoded[row.leaves_hash] = read_roll(db, row.index)
    return roll
