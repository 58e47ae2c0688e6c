"""Ends the run of a pool that is closed on chain, or that has opened its next run."""

from sqlalchemy.orm import Session

from prime_contracts.records import PoolStatus
from prime_orchestrator.context import Context
from prime_orchestrator.pay.outstanding import read_outstanding
from prime_orchestrator.training.batches import read_progress, stop_early


def stop_if_closed(db: Session, context: Context) -> None:
    """Only once the last work is decided and fills no batch, so that the trainer gets all that was paid for."""
    closed = context.members.view.pool.status is PoolStatus.CLOSED
    if not (closed or context.next_run):
        return
    run, progress = context.run, read_progress(db, context.run)
    if progress.stop_reason or progress.next_step > run.plan.steps or progress.ready >= run.plan.groups_per_step:
        return
    work = read_outstanding(db, context)
    if not (work.queue or work.leases_coming):
        event = "was closed" if closed else "opened its next run"
        reason = f"The pool {event} after {progress.next_step - 1} of {run.plan.steps} steps."
        stop_early(db, run, progress.next_step, reason)
