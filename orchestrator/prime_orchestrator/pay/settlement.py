"""Turns accepted work and validators' replays into one cumulative Merkle root an epoch."""

import math
from collections import Counter
from collections.abc import Set

import structlog
from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from prime_common import shardcast
from prime_common.protocol.base import Address
from prime_common.protocol.merkle import Leaves
from prime_contracts.client import Chain
from prime_contracts.records import PoolStatus
from prime_contracts.units import format_tokens
from prime_orchestrator.context import Context, Run
from prime_orchestrator.pay.cap import fit_roll
from prime_orchestrator.pay.outcome import restore_shares
from prime_orchestrator.pay.outstanding import read_outstanding
from prime_orchestrator.pay.theft import is_known, measure_loss
from prime_orchestrator.pay.waits import NeedsOperator
from prime_orchestrator.store.database import Database
from prime_orchestrator.store.tables import EpochRow, PaymentRow, SubmissionRow, WageRow
from prime_orchestrator.training.batches import read_progress
from prime_orchestrator.verdicts.advances import awaits_reclaims, draw_advances, read_roll, restored_at
from prime_orchestrator.verdicts.states import IS_UNPAID, pay_all
from prime_orchestrator.verdicts.wages import oldest_held_at, release_held

log = structlog.get_logger()


def settle(context: Context, origin: shardcast.Store) -> None:
    """Closes an epoch if one is due, posts what the chain lacks, and finalizes a closed pool that owes nothing."""
    if context.members.view.finalized:
        return
    run, chain, closed = context.run, context.chain, context.members.view.pool.status is PoolStatus.CLOSED
    if run.charter:
        measure_loss(context.database, chain, context.members.view.pool)
    with context.database.transaction() as db:
        work = read_outstanding(db, context)
        ending = closed or bool(context.next_run) or read_progress(db, run).finished or context.mode == "draining"
        early = ending and not work.queue and not work.leases_coming
        close_epoch(db, run, context.members.view.funded, context.clock(), early)
        last_epoch = last_epoch_index(db)
        reclaiming = awaits_reclaims(db, run, context.clock())
    post_epochs(context.database, run, chain, origin)
    # Finalizing lets the operator take back the rest, so nothing may be left that could still earn.
    if closed and work.nothing_owed and not reclaiming and not _is_finalized(chain, run):
        chain.finalize(run.key, run.pool_id, last_epoch)
        log.info("pool finalized", epochs=last_epoch)


def _is_finalized(chain: Chain, run: Run) -> bool:
    """With a steward, the orchestrator only signs off, and the operator's refund does the rest."""
    return chain.escrow(run.pool_id).finalized or bool(run.charter and chain.allowance(run.pool_id).signed_off)


def last_epoch_index(db: Session) -> int:
    """Posted or not. 0 if there is none."""
    return db.scalar(select(func.max(EpochRow.index))) or 0


def epoch_due_at(db: Session, run: Run, now: float) -> float | None:
    """When the oldest unpaid work will have waited an epoch, or the oldest held replay two. None if there is neither.

    A replay is held for one. Were an epoch due as soon as that ends, each replay could get a root of its own.
    Nor is one due within an epoch of the last: after a long stop, every accept of the backlog is of old work.
    """
    waits = ((db.scalar(select(func.min(SubmissionRow.received_at)).where(IS_UNPAID)), 1), (oldest_held_at(db), 2))
    due = [since + epochs * run.settings.epoch_seconds for since, epochs in waits if since is not None]
    last_closed_at = db.scalar(select(EpochRow.closed_at).order_by(EpochRow.index.desc()).limit(1)) or 0
    if last_closed_at > now:  # the clock has been set back, perhaps by years
        last_closed_at = 0
    return max(min(due), last_closed_at + run.settings.epoch_seconds) if due else None


def close_epoch(db: Session, run: Run, funded: int, now: float, early: bool) -> None:
    """Fixes the next pay roll when it is due, or at once if `early`.

    `early` also ends the hold on replays, so pass it only when no verdict is to come that could bar a validator.
    """
    if (due_at := epoch_due_at(db, run, now)) is None or (now < due_at and not early):
        return
    index = last_epoch_index(db) + 1
    owed = read_roll(db, index - 1)
    by_owner = select(SubmissionRow.owner, func.count(), func.sum(SubmissionRow.tokens)).where(IS_UNPAID)
    payments = [
        PaymentRow(owner=owner, epoch=index, groups=groups, tokens=int(tokens))
        for owner, groups, tokens in db.execute(by_owner.group_by(SubmissionRow.owner))
    ]
    for payment in payments:
        owed[payment.owner] += run.rules.pay(payment.tokens)
    for validator, tokens in release_held(db, index, math.inf if early else now - run.settings.epoch_seconds).items():
        db.add(WageRow(validator=validator, epoch=index, tokens=tokens))
        owed[validator] += run.rules.wage(tokens)
    pay_all(db, index)
    owed.subtract(draw_advances(db, run, index))
    if owed.total() > funded and restored_at(db) and not run.charter:  # with a steward, `fit_roll` sees to it
        short = format_tokens(owed.total() - funded)
        log.error("the escrow cannot pay for all restored work", epoch=index, short_swarm=short)
        _cut_to_escrow(owed, read_roll(db, index - 1), {payment.owner for payment in payments}, funded)
    leaves = Leaves.of(run.pool_id, index, owed)
    epoch = EpochRow(
        index=index,
        closed_at=now,
        owners=len(payments),
        groups=sum(payment.groups for payment in payments),
        tokens=sum(payment.tokens for payment in payments),
        leaves_hash=leaves.hash(),
        leaves=leaves.encode(),
    )
    db.add_all([epoch, *payments])


def _cut_to_escrow(owed: Counter[Address], before: Counter[Address], owners: Set[Address], funded: int) -> None:
    """Lost epochs may have spent what the backup had reserved, and a closed pool can never be given the rest.

    Validators go short first: a node that is short stops working.
    """
    left = max(funded - before.total(), 0)
    for address in sorted(owed, key=lambda address: address not in owners):
        added = min(owed[address] - before[address], left)
        owed[address], left = before[address] + added, left - added


def check_ledger(database: Database, run: Run, chain: Chain) -> int:
    """Gives the number of epochs on chain. Paying on from another ledger would shortchange every owner."""
    posted = chain.latest_epoch(run.pool_id)
    if posted is None:
        return 0
    with database.transaction() as db:
        if not is_known(db, posted):
            remedy = "replace it now, with prime-contracts pool replace-key" if run.charter else "add no funds"
            raise NeedsOperator(
                f"Pool {run.pool_id}'s epoch {posted.index} is on chain but not in this database. "
                "Start from a backup of the pool's own database, with that epoch's pay roll in its folder. If this "
                f"pool's orchestrator never posted that epoch, its key is stolen: {remedy}.",
                "the chain has an epoch that it did not post, so its key may be stolen",
            )
    return posted.index


def restore_pay_rolls(database: Database, origin: shardcast.Store) -> None:
    """A worker reads the pay roll of every epoch, and will not work or stake while one is missing."""
    with database.transaction() as db:
        served = set(origin.documents())
        for index, leaves_hash in db.execute(select(EpochRow.index, EpochRow.leaves_hash)).all():
            if leaves_hash not in served:
                origin.put_document(db.get_one(EpochRow, index).leaves)
                log.info("restored a pay roll", epoch=index)
        restore_shares(db, origin)


def post_epochs(database: Database, run: Run, chain: Chain, origin: shardcast.Store) -> None:
    """Sends whatever the chain lacks. The contract takes each index once, so a crash or a reorg pays nothing twice."""
    posted = check_ledger(database, run, chain)
    with database.transaction() as db:
        db.execute(update(EpochRow).where(EpochRow.index <= posted, ~EpochRow.posted).values(posted=True))
        db.execute(update(EpochRow).where(EpochRow.index > posted, EpochRow.posted).values(posted=False, tx_hash=None))
        missing = db.scalars(select(EpochRow.leaves).where(EpochRow.index > posted).order_by(EpochRow.index)).all()
    for document in missing:
        leaves = Leaves.decode(document)
        if run.charter and (fitted := fit_roll(chain, run, chain.choose_pool(run.pool_id), leaves)) != leaves:
            short = format_tokens(leaves.total() - fitted.total())
            log.error("the closed pool's escrow cannot pay for all its work", epoch=leaves.epoch, short_swarm=short)
            leaves, document = fitted, fitted.encode()
            with database.transaction() as db:
                row = db.get_one(EpochRow, leaves.epoch)
                row.leaves, row.leaves_hash = document, leaves.hash()
        origin.put_document(document)  # before the root, so that no root is ever without its leaves
        receipt = chain.settle(run.key, leaves)
        with database.transaction() as db:
            db.get_one(EpochRow, leaves.epoch).tx_hash = receipt.tx_hash
        log.info("settled", epoch=leaves.epoch, total_swarm=format_tokens(leaves.total()), owners=len(leaves.leaves))
