"""Records a finished run's model and its owners' shares with the pool's steward."""

import structlog
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from prime_common import shardcast
from prime_common.protocol.merkle import Shares
from prime_orchestrator.context import Context
from prime_orchestrator.pay.outstanding import read_outstanding
from prime_orchestrator.pay.waits import NeedsOperator
from prime_orchestrator.store.database import get_fact, set_fact
from prime_orchestrator.store.tables import EpochRow, PaymentRow
from prime_orchestrator.training.batches import read_progress
from prime_orchestrator.verdicts.advances import awaits_reclaims

log = structlog.get_logger()


def read_shares(db: Session, context: Context) -> Shares | None:
    """None until the run has finished and all its work is settled, and in a pool with no steward."""
    run, progress = context.run, read_progress(db, context.run)
    if not (run.charter and progress.finished and progress.policy):
        return None
    if not read_outstanding(db, context).nothing_owed or awaits_reclaims(db, run, context.clock()):
        return None
    paid = select(PaymentRow.owner, func.sum(PaymentRow.tokens)).join(EpochRow, EpochRow.index == PaymentRow.epoch)
    tokens = db.execute(paid.where(EpochRow.run == run.number).group_by(PaymentRow.owner))
    model = {"model_hash": progress.policy.hash, "policy_version": progress.policy.version}
    return Shares(pool_id=run.pool_id, run=run.number, tokens={owner: int(count) for owner, count in tokens}, **model)


def outcome_is_due(db: Session, context: Context) -> bool:
    """Whether the run has an outcome that the chain was not yet seen to hold."""
    shares = read_shares(db, context)
    return shares is not None and get_fact(db, "recorded") != shares.hash()


def record_outcome(context: Context, origin: shardcast.Store) -> None:
    """Raises while the chain holds another outcome than the ledger's, as it does once a finished run is extended."""
    run, pool = context.run, context.members.view.pool
    with context.database.transaction() as db:
        shares, due = read_shares(db, context), outcome_is_due(db, context)
    own = pool.run if pool.run and pool.run.number == run.number else None
    if not due and (own is None or own.finished == (shares is not None)):
        return
    recorded = context.chain.runs(pool.id)[run.number - 1]
    if shares and not recorded.finished:
        origin.put_document(shares.encode())  # before the root, so that no root is ever without its leaves
        context.chain.finish_run(run.key, shares)
        log.info("recorded the run's outcome", run=run.number, model=shares.model_hash, owners=len(shares.tokens))
    elif recorded.finished and not (shares and recorded.records(shares)):
        raise NeedsOperator(
            f"The chain has an outcome of run {run.number} that is not this ledger's. If the run has gone on since, "
            f"or once you have replaced a stolen key: prime-contracts pool strike-outcome {run.number}",
            "the chain has another outcome of its run",
        )
    if shares:
        origin.put_document(shares.encode())
        with context.database.transaction() as db:
            set_fact(db, f"shares.{run.number}", shares.encode().decode())
            set_fact(db, "recorded", shares.hash())


def restore_shares(db: Session, origin: shardcast.Store) -> None:
    for number in db.scalars(select(EpochRow.run).distinct()):
        if document := get_fact(db, f"shares.{number}"):
            origin.put_document(document.encode())
