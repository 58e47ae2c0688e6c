"""What epochs that a restore lost have already paid each address.

Their pay rolls do not say for which work. So pay for any work from before the restore is first set against the
advance. No work is paid twice, and once all of it is back, each address has exactly what it earned.
"""

from collections import Counter
from collections.abc import Sequence

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from prime_common.protocol.base import Address
from prime_common.protocol.merkle import Leaves
from prime_orchestrator.context import Run
from prime_orchestrator.store.database import get_fact, set_fact
from prime_orchestrator.store.tables import EpochRow, LeaseRow, ReplayRow, SubmissionRow
from prime_orchestrator.verdicts.states import paid_in


def read_advances(db: Session) -> Counter[Address]:
    return Counter(get_fact(db, "advances") or {})


def total_advanced(db: Session) -> int:
    """A fact of its own, since every lease needs it, and there may be an advance for each of thousands of owners."""
    return int(get_fact(db, "advanced") or 0)


def total_diverted(db: Session) -> int:
    """The escrow that a stolen key has promised for no work."""
    return int(get_fact(db, "diverted") or 0)


def _write_advances(db: Session, advances: Counter[Address]) -> None:
    set_fact(db, "advances", dict(advances))
    set_fact(db, "advanced", str(advances.total()))  # SQLite would round a bare number above 2**63


def restored_at(db: Session) -> float:
    """When a start last found epochs or steps that the database lacked. 0 if none has."""
    return float(get_fact(db, "restored_at") or 0)


def awaits_reclaims(db: Session, run: Run, now: float) -> bool:
    """Nodes have a lease's time after a restore to bring their work back. A restart within it begins it again."""
    if (waiting := bool(get_fact(db, "awaits_reclaims"))) and now >= run.started_at + run.settings.lease_seconds:
        set_fact(db, "awaits_reclaims", waiting := False)
    return waiting


def read_roll(db: Session, epoch: int) -> Counter[Address]:
    """Each address's cumulative pay, as of that epoch. The ledger has none for the numbers that a thief took."""
    rolls = select(EpochRow.leaves).where(EpochRow.index <= epoch).order_by(EpochRow.index.desc())
    document = db.scalar(rolls.limit(1))
    leaves = Leaves.decode(document).leaves if document else ()
    return Counter({leaf.owner: leaf.cumulative for leaf in leaves})


def add_advances(db: Session, lost_epochs: Sequence[int], now: float) -> None:
    paid = read_roll(db, lost_epochs[-1]) - read_roll(db, lost_epochs[0] - 1) if lost_epochs else Counter()
    advance(db, paid, now)


def advance(db: Session, paid: Counter[Address], now: float) -> None:
    if paid:
        _write_advances(db, read_advances(db) + paid)
    set_fact(db, "restored_at", now)
    set_fact(db, "awaits_reclaims", True)


def draw_advances(db: Session, run: Run, epoch: int) -> Counter[Address]:
    """The part of that epoch's pay that each address has had already. Call it once the epoch has taken its work."""
    if not (advances := read_advances(db)):
        return Counter()
    before = restored_at(db)
    work = select(SubmissionRow.owner, func.sum(SubmissionRow.tokens)).join(LeaseRow).group_by(SubmissionRow.owner)
    work = work.where(paid_in([epoch]), LeaseRow.issued_at < before)
    replays = select(ReplayRow.validator, func.sum(ReplayRow.tokens)).group_by(ReplayRow.validator)
    replays = replays.where(ReplayRow.epoch == epoch, ReplayRow.done_at < before)
    pay = Counter({owner: run.rules.pay(tokens) for owner, tokens in db.execute(work)})
    pay += Counter({validator: run.rules.wage(tokens) for validator, tokens in db.execute(replays)})
    _write_advances(db, advances - pay)
    return advances & pay
