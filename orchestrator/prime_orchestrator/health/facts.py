"""Everything that a diagnosis rests on, as plain data, and how the database's part of it is read."""

from dataclasses import dataclass

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from prime_common.protocol.admin import Mode
from prime_common.protocol.base import Address
from prime_contracts.records import PoolStatus
from prime_orchestrator.context import Context
from prime_orchestrator.leasing.demand import read_demand
from prime_orchestrator.pay.outstanding import read_outstanding
from prime_orchestrator.store.database import count_rows, get_fact
from prime_orchestrator.store.origin import Holdup
from prime_orchestrator.store.tables import UNRESOLVED, AccusationRow, BatchRow, GameState, NodeRow, SubmissionRow
from prime_orchestrator.training.batches import Progress, read_progress
from prime_orchestrator.verdicts.games import live_games
from prime_orchestrator.verdicts.queue import count_stranded, read_panel, voters
from prime_orchestrator.verdicts.states import IN_QUEUE, IS_HELD

_RETURNS_TO_TELL = 2  # one may be a validator's passing fault


@dataclass(frozen=True)
class Books:
    """The database at one moment, and the peers that were present."""

    time: float
    progress: Progress
    policy_at: float | None  # when the newest policy came
    announced_stall_since: float | None  # if no policy has come since. It outlasts a restart.
    trainer_has_batch: bool  # or can have one for the asking
    leases_coming: int
    queue: int  # without the turns that wait for their group's end
    returned: int  # of the queue, those that keep coming back without a verdict
    stranded: int
    out_of_escrow: bool
    accepted_tokens: int
    nodes_needed: int  # for the next lease
    nodes_online: int
    nodes_benched: int  # of those, the ones whose record keeps them from leases
    validators_online: int
    leases_wanted: int = 0  # that any node could have now
    environment_owes: bool = False  # an answer to a turn, or a prompt to lease


@dataclass(frozen=True)
class FailingDuty:
    name: str
    since: float
    fault: str


@dataclass(frozen=True)
class Facts:
    time: float
    steps: int
    stall_seconds: float
    mode: Mode
    pool_status: PoolStatus
    chain_readable: bool
    holdup: Holdup | None
    working_since: float  # the start of the process, or the end of the last pause
    failing_duties: tuple[FailingDuty, ...]
    books: Books | None  # None while the database cannot be read
    database_fault: str
    verified_tokens_per_second: float | None
    next_run: int | None = None  # its number, once the operator has opened it


def read_books(db: Session, context: Context) -> Books:
    run, now = context.run, context.clock()
    progress, work, panel = read_progress(db, run), read_outstanding(db, context), read_panel(context)
    version = progress.policy.version if progress.policy else None
    demand, stall, online = read_demand(db, context, progress), get_fact(db, "stall"), _online_nodes(context)
    goes_on = progress.next_step <= run.plan.steps and not progress.stop_reason
    is_full = goes_on and progress.ready >= run.plan.groups_per_step
    stages = {game.state for game in live_games(db, run)}
    has_no_prompt = bool(run.rules.episodes and demand.for_anyone and online) and GameState.NEW not in stages
    benched = {
        *db.scalars(select(NodeRow.address).where(NodeRow.paused_until > now)),
        *db.scalars(select(AccusationRow.node).where(UNRESOLVED)),
    }
    return Books(
        time=now,
        progress=progress,
        # Release 0.1.0 kept only the time of the step's batch.
        policy_at=get_fact(db, "policy_at") or db.scalar(select(BatchRow.made_at).where(BatchRow.step == version)),
        announced_stall_since=stall["since"] if stall and stall["policy_version"] == version else None,
        trainer_has_batch=progress.next_step - 1 > (version or 0) or is_full,
        leases_coming=work.leases_coming,
        queue=work.queue - (count_rows(db, IS_HELD) if run.rules.episodes else 0),
        returned=count_rows(db, IN_QUEUE & (SubmissionRow.returns >= _RETURNS_TO_TELL)),
        stranded=count_stranded(db, panel),
        out_of_escrow=demand.short_of_escrow and not demand.for_anyone,
        accepted_tokens=int(db.scalar(select(func.sum(NodeRow.accepted_tokens))) or 0),
        nodes_needed=run.settings.min_nodes if get_fact(db, "draws") is None else 1,
        nodes_online=len(online),
        nodes_benched=len(online & benched),
        validators_online=len(panel.present & voters(db, panel)),
        leases_wanted=demand.for_anyone,
        environment_owes=has_no_prompt or GameState.STEPPING in stages,
    )


def _online_nodes(context: Context) -> set[Address]:
    """A node that is slashed, accused, banned or leaving still sends heartbeats, to read its results."""
    staked = context.members.view.nodes
    return {
        address
        for address in context.nodes.present()
        if (node := staked.get(address)) and node.may_work and not context.bans.why_banned(address, node.owner)
    }
