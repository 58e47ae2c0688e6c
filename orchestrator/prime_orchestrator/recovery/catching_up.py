"""At each start: what the database lacks, if it was restored from a backup.

Nothing tells the orchestrator of a restore. It compares the database with the chain and the origin, and it names the
time since its newest receipt as a gap. After a plain restart no worker holds a receipt from that time.
"""

import structlog
from sqlalchemy import delete, func, insert, select
from sqlalchemy.orm import Session

from prime_common import shardcast
from prime_common.errors import PrimeError
from prime_common.protocol.merkle import Leaves
from prime_common.protocol.messages import MAX_GAPS, Gap
from prime_contracts.client import Chain
from prime_contracts.records import Epoch, Pool
from prime_orchestrator.cases.breaker import hold_after_restore
from prime_orchestrator.context import Run, read_gaps
from prime_orchestrator.pay.settlement import check_ledger, last_epoch_index
from prime_orchestrator.pay.theft import by_former_key, carry_on, is_known
from prime_orchestrator.store.database import Database, count_rows, set_fact
from prime_orchestrator.store.tables import EpochRow, PolicyRow, ResultRow, RunRow, SubmissionRow
from prime_orchestrator.training.batches import skip_lost_steps
from prime_orchestrator.verdicts.advances import add_advances
from prime_orchestrator.verdicts.pruning import give_up_without_weights, lacks_weights, wait_for_node
from prime_orchestrator.verdicts.states import IN_QUEUE

log = structlog.get_logger()


def catch_up(database: Database, run: Run, chain: Chain, origin: shardcast.Store) -> None:
    """A database that has never served the pool is no backup of it, and takes nothing over."""
    with database.transaction() as db:
        has_served = count_rows(db, PolicyRow.version >= 0) or count_rows(db, RunRow.number < run.number)
        last_epoch = last_epoch_index(db)
    if has_served:
        # Unless the database has an epoch to post, a root on its way may be that of a lost one.
        if last_epoch <= (posted.index if (posted := chain.latest_epoch(run.pool_id)) else 0):
            chain.finish_settling(run.key)
        pool = chain.choose_pool(run.pool_id)
        epochs, newest = chain.epochs(pool.id, max(last_epoch - 1, 0)), chain.latest_epoch(pool.id)
        versions = shardcast.Store(run.plan.store_path).versions()
        with database.transaction() as db:
            lost_epochs = _import_epochs(db, pool, epochs, origin)
            lost_steps = skip_lost_steps(db, max(versions, default=0))
            unknown = newest if newest and pool.former_keys and not is_known(db, newest) else None
            # A backup from the time of a theft has epochs that were posted later, under other numbers.
            renumbered = unknown is not None and _read_roll(pool, unknown, origin) is not None
            if restored := bool(lost_epochs or lost_steps or renumbered):
                add_advances(db, lost_epochs, run.started_at)
                hold_after_restore(db)
                log.warning("the database is older than the run", epochs=len(lost_epochs), steps=lost_steps)
            _note_gap(db, run, versions, restored)
            give_up_without_weights(db, run, versions, run.started_at)
            _number_results_from(db, int(run.started_at * 1e6))
        if unknown and (renumbered or by_former_key(pool, unknown.index)):
            carry_on(database, run, chain, pool, unknown)
    check_ledger(database, run, chain)


def _import_epochs(db: Session, pool: Pool, on_chain: list[Epoch], origin: shardcast.Store) -> list[int]:
    """Only from the origin, where a pay roll is put before its root is sent. A stolen key's root has none there."""
    imported = []
    for epoch in on_chain:
        known = db.get(EpochRow, epoch.index)
        if known and known.leaves_hash == epoch.leaves_hash:
            continue
        if (document := None if known else _read_roll(pool, epoch, origin)) is None:
            if known is None and by_former_key(pool, epoch.index):
                continue
            break
        nothing_known = {"owners": 0, "groups": 0, "tokens": 0}
        roll = {"leaves_hash": epoch.leaves_hash, "leaves": document}
        db.add(EpochRow(index=epoch.index, closed_at=epoch.settled_at, posted=True, **nothing_known, **roll))
        imported.append(epoch.index)
    return imported


def _read_roll(pool: Pool, epoch: Epoch, origin: shardcast.Store) -> bytes | None:
    """The contract takes any hash beside a root, even that of an earlier pay roll, or of another kind of document."""
    try:
        roll = Leaves.decode(document := origin.document(epoch.leaves_hash) or b"", "A pay roll")
    except PrimeError:
        return None
    total = roll.total() if pool.steward else epoch.total  # a steward's total also covers what a thief promised
    posted = (epoch.index, epoch.leaves_hash, total, epoch.root)
    return document if (roll.epoch, roll.hash(), roll.total(), roll.tree().root) == posted else None


def _note_gap(db: Session, run: Run, versions: list[int], restored: bool) -> None:
    """Queued work that can no longer be replayed is in the gap too: only its node has the verdict or the payload."""
    stranded = db.scalars(select(SubmissionRow.received_at).where(IN_QUEUE, lacks_weights(versions))).all()
    since = (
        min([*stranded, *_wait_for_lost_payloads(db, run)], default=0)
        or db.scalar(select(func.max(SubmissionRow.received_at)))
        or 0
    )
    gaps = [gap for gap in read_gaps(db) if 0 <= run.started_at - gap.until < run.evidence_seconds]
    if restored:  # the backup may have been made while workers still filled an earlier gap
        since = min([since, *(gap.since for gap in gaps if gap.until > since - run.settings.lease_seconds)])
    gaps = [*(gap for gap in gaps if gap.since < int(since)), Gap(since=int(since), until=run.started_at)]
    set_fact(db, "gaps", [gap.model_dump() for gap in gaps[-MAX_GAPS:]])


def _wait_for_lost_payloads(db: Session, run: Run) -> list[float]:
    """Gives their times of receipt. Such work would be rejected, though a lost verdict may have accepted it."""
    rows = [row for row in db.scalars(select(SubmissionRow).where(IN_QUEUE)) if not run.groups.has_payload(row)]
    for row in rows:
        wait_for_node(run, row)
    return [row.received_at for row in rows]


def _number_results_from(db: Session, sequence: int) -> None:
    """A worker ignores a result whose number it has had, perhaps from a row that is lost. So they follow the clock."""
    if db.get_bind().dialect.name == "postgresql":
        counter = func.pg_get_serial_sequence(ResultRow.__tablename__, ResultRow.sequence.key)
        db.execute(select(func.setval(counter, func.greatest(func.nextval(counter), sequence))))
    elif db.get(ResultRow, sequence) is None:  # SQLite counts on from the highest that it has ever held
        db.execute(insert(ResultRow).values(sequence=sequence, node="", document=b""))
        db.execute(delete(ResultRow).where(ResultRow.sequence == sequence))
