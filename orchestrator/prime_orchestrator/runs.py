"""From one run of a pool to the next, in one database.

One run is served at a time. The one before it is first wound up: all its work is decided, and settled at its own price.
So no other module meets two runs' work at once.
"""

import os
from collections.abc import Set
from dataclasses import replace

import structlog
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from prime_common import shardcast
from prime_common.errors import PrimeError
from prime_common.protocol.base import Hash
from prime_common.protocol.rules import Rules
from prime_common.protocol.signing import hash_bytes
from prime_common.runtime.rates import warn_sparingly
from prime_common.runtime.run import RunSettings
from prime_common.shardcast.manifest import MAX_RUNS
from prime_orchestrator.context import Context, Run
from prime_orchestrator.pay.outcome import outcome_is_due
from prime_orchestrator.pay.outstanding import read_outstanding
from prime_orchestrator.store.database import count_rows, set_fact
from prime_orchestrator.store.runs import add_earlier_pay
from prime_orchestrator.store.tables import (
    BatchRow,
    GameRow,
    LeaseRow,
    LeaseState,
    NodeRow,
    PolicyRow,
    RedoRow,
    RunRow,
    ValidatorRow,
)
from prime_orchestrator.verdicts import states
from prime_orchestrator.verdicts.advances import awaits_reclaims
from prime_orchestrator.verdicts.pruning import runs_with_evidence

log = structlog.get_logger()

_FACTS_OF_A_RUN = (
    *("data", "draws", "environment_faults", "evaluation.before", "evaluation.after", "gave_up"),
    *("lost_until", "policy_at", "reward_error", "stall"),
)
_NEWEST = select(RunRow).order_by(RunRow.number.desc()).limit(1)


def record_run(db: Session, run: Run) -> None:
    """At each start, since the run's folder can move and its steps can be raised."""
    folder = os.path.relpath(run.plan.dir, run.plan.pool_path)
    sizes = run.plan.model_dump(include={"steps", "groups_per_step"})
    db.merge(RunRow(number=run.number, rules=run.rules.encode(), folder=folder, **sizes))


def read_earlier_run(db: Session, current: Run) -> Run | None:
    """The run that the database still serves, if that is not the pool's current one."""
    row = db.scalar(_NEWEST)
    if row is None or (row.number, row.rules) == (current.number, current.rules.encode()):
        return None
    if row.number >= current.number:
        raise PrimeError(
            f"This database has served a run {row.number} of pool {current.pool_id} that the chain does not show. "
            "Check that the RPC node is up to date."
        )
    plan = _plan_of(row, current)
    if not _is_folder_of(row, plan) and (
        count_rows(db, states.IN_QUEUE) or count_rows(db, LeaseRow.state == LeaseState.OPEN)
    ):
        raise PrimeError(
            f"Run {row.number} has work that is not decided, and {plan.dir} is no longer its folder. Put it back. If "
            "it is lost, create it with only that run's rules.json: the work that has no verdict yet is then unpaid."
        )
    settings = current.settings.model_copy(update={"trainer_url": None, "island_network": None})
    return replace(current, number=row.number, rules=Rules.decode(row.rules), plan=plan, settings=settings)


def _plan_of(row: RunRow, current: Run) -> RunSettings:
    pool_dir = current.plan.pool_path
    folders = {"dir": (pool_dir / row.folder).resolve(), "pool_dir": pool_dir}
    return current.plan.model_copy(update={**folders, "steps": row.steps, "groups_per_step": row.groups_per_step})


def _is_folder_of(row: RunRow, plan: RunSettings) -> bool:
    return plan.rules_path.is_file() and plan.read_rules().encode() == row.rules


def is_wound_up(context: Context) -> bool:
    with context.database.transaction() as db:
        waits = awaits_reclaims(db, context.run, context.clock()) or outcome_is_due(db, context)
        return read_outstanding(db, context).nothing_owed and not waits


def hand_over(db: Session, earlier: Run, current: Run) -> None:
    """Call it once `earlier` is wound up, while nothing serves it. What it does not touch carries over."""
    rules, work, wages = earlier.rules, 0, 0
    for node in db.scalars(select(NodeRow)):
        work += (pay := rules.pay(node.accepted_tokens))
        node.earlier_pay += pay
        # Its pace and its noise were those of another model, perhaps.
        node.accepted_tokens, node.bias = 0, None
        node.tokens_per_second = node.turnaround_seconds = node.timed_at = 0
    for validator in db.scalars(select(ValidatorRow)):
        wages += (pay := rules.wage(validator.replayed_tokens))
        validator.earlier_pay += pay
        validator.earlier_forfeits += rules.wage(validator.forfeited_tokens)
        validator.replayed_tokens = validator.forfeited_tokens = 0
    add_earlier_pay(db, work, wages)
    states.set_all_aside(db)
    for table in (BatchRow, GameRow, PolicyRow, RedoRow):
        db.execute(delete(table))
    for name in _FACTS_OF_A_RUN:
        set_fact(db, name, None)
    record_run(db, current)
    log.info("the pool goes on to its next run", ended=earlier.number, run=current.number)


def publish_run(origin: shardcast.Store, run: Run) -> None:
    name = origin.put_document(run.rules.encode())
    if run.charter:
        origin.put_document(run.charter.encode())
        run.plan.store_path.mkdir(parents=True, exist_ok=True)
        origin.add_run(name, run.plan.store_path)


def list_earlier_runs(db: Session, run: Run, origin: shardcast.Store, in_cases: Set[Hash]) -> None:
    """Their rules stay on the relays for good, and their weights for as long as an accusation or a case needs them."""
    if run.number == 1:
        return
    # Two places are for the run that is served and the next.
    needed = sorted(runs_with_evidence(db, in_cases) - {run.number})[2 - MAX_RUNS :]
    listed = origin.runs()
    for row in db.scalars(select(RunRow).where(RunRow.number < run.number)):
        if not origin.document(name := hash_bytes(row.rules)):
            origin.put_document(row.rules)
        plan = _plan_of(row, run)
        if row.number in needed and _is_folder_of(row, plan):
            if name not in listed:
                origin.add_run(name, plan.store_path)
            continue
        if row.number in needed:
            warn_sparingly("a case needs the weights of a run whose folder is gone", folder=str(plan.dir))
        if name in listed:
            origin.drop_run(name)
