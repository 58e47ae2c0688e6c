"""Carries a stewarded pool's pay on from epochs that a stolen key posted.

The steward keeps every leaf claimable, so a thief cannot make anyone's settled pay fall short. It can take escrow, and
the numbers of epochs. So unposted epochs move behind the thief's, and leases stop counting on what it took.
"""

from collections import Counter

import structlog
from sqlalchemy import select, update
from sqlalchemy.orm import Session

from prime_common.protocol.base import Address
from prime_common.protocol.merkle import Leaves
from prime_contracts.client import Chain
from prime_contracts.records import Epoch, Pool
from prime_contracts.units import format_tokens
from prime_orchestrator.context import Run
from prime_orchestrator.store.database import Database, get_fact, set_fact
from prime_orchestrator.store.tables import EpochRow, PaymentRow, ReplayRow, WageRow
from prime_orchestrator.verdicts.advances import advance, read_roll, total_diverted
from prime_orchestrator.verdicts.states import renumber_epoch

log = structlog.get_logger()

_NEWEST = 2**31 - 1


def is_own(row: EpochRow | None, posted: Epoch | None) -> bool:
    """The hash alone does not show it: a thief can post any hash beside its own root."""
    if row is None or posted is None or row.leaves_hash != posted.leaves_hash:
        return False
    return Leaves.decode(row.leaves).tree().root == posted.root


def by_former_key(pool: Pool, index: int) -> bool:
    return any(index <= key.last_epoch for key in pool.former_keys)


def is_known(db: Session, posted: Epoch) -> bool:
    return is_own(db.get(EpochRow, posted.index), posted) or get_fact(db, "foreign_epoch") == posted.index


def carry_on(database: Database, run: Run, chain: Chain, pool: Pool, newest: Epoch) -> None:
    """Puts the ledger's whole pay roll next in line after `newest`, which the ledger does not have.

    That epoch may be the pool's own, and lost in a restore. So no address that works here is left below what it was
    promised, or its next pay would vanish in the difference. That is an advance, or its earlier work is paid twice.
    """
    with database.transaction() as db:
        indexes = db.scalars(select(EpochRow.index).order_by(EpochRow.index.desc())).all()
        known = set(read_roll(db, _NEWEST))
    waiting = []
    for index in indexes:
        posted = chain.epoch(pool.id, index)
        with database.transaction() as db:
            if is_own(db.get(EpochRow, index), posted):
                break
        waiting.append(index)
    known |= {node.owner for node in chain.nodes(pool.id)} | {one.address for one in chain.validators(pool.id)}
    promised = Counter(chain.promises(pool.id, sorted(known)))
    with database.transaction() as db:
        owed = read_roll(db, _NEWEST)
        if lifted := promised - owed:
            advance(db, lifted, run.started_at)
        set_fact(db, "promised", None)  # so that the loss is measured again
        set_fact(db, "foreign_epoch", newest.index)
        shift = newest.index + 1 - waiting[-1] if waiting else 0
        for index in sorted(waiting, reverse=shift > 0):  # so that none lands on another
            _move(db, pool, index, index + shift, promised)
        if not waiting:  # an owner's newest readable roll would otherwise lie behind all of the thief's
            nothing = {"owners": 0, "groups": 0, "tokens": 0, "leaves_hash": "", "leaves": b""}
            db.add(row := EpochRow(index=newest.index + 1, run=run.number, closed_at=run.started_at, **nothing))
            _write_roll(row, pool, owed | promised)
    log.warning("carrying on from epochs that this ledger did not post", last=newest.index, moved=len(waiting))


def _move(db: Session, pool: Pool, old: int, new: int, promised: Counter[Address]) -> None:
    row, owed = db.get_one(EpochRow, old), read_roll(db, old)
    row.index, row.posted, row.tx_hash = new, False, None
    _write_roll(row, pool, owed | promised)
    db.flush()
    renumber_epoch(db, old, new)
    for table in (PaymentRow, ReplayRow, WageRow):
        db.execute(update(table).where(table.epoch == old).values(epoch=new))


def _write_roll(row: EpochRow, pool: Pool, owed: Counter[Address]) -> None:
    leaves = Leaves.of(pool.id, row.index, owed or {pool.operator: 0})  # a root needs a leaf
    row.leaves, row.leaves_hash = leaves.encode(), leaves.hash()


def measure_loss(database: Database, chain: Chain, pool: Pool) -> None:
    """Notes how much of the escrow is promised for no work. A thief needs no epoch for that."""
    total = chain.allowance(pool.id).promised
    with database.transaction() as db:
        if get_fact(db, "promised") == str(total):
            return
        owed = read_roll(db, _NEWEST)
    earned = owed & Counter(chain.promises(pool.id, list(owed)))
    if chain.allowance(pool.id).promised != total:
        return
    with database.transaction() as db:
        if (loss := total - earned.total()) > total_diverted(db):
            log.error("escrow was promised for no work: was the key stolen?", swarm=format_tokens(loss))
        set_fact(db, "promised", str(total))
        set_fact(db, "diverted", str(loss))
