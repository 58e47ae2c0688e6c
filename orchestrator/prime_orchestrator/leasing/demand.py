"""How many more leases the trainer can use and the escrow can pay for."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import bindparam, func, select
from sqlalchemy.orm import Session

from prime_common.protocol.base import Address
from prime_orchestrator.context import Context, Run
from prime_orchestrator.store.database import count_rows
from prime_orchestrator.store.memory import remembered, remembered_rows, remembered_value
from prime_orchestrator.store.runs import read_earlier_pay
from prime_orchestrator.store.tables import (
    FIRST_WINDOW,
    THIS_RUN,
    EpochRow,
    GameRow,
    GameState,
    LeaseRow,
    LeaseState,
    NodeRow,
    SubmissionRow,
)
from prime_orchestrator.training.batches import Progress
from prime_orchestrator.verdicts.advances import total_advanced, total_diverted
from prime_orchestrator.verdicts.pace import Pace, read_pace
from prime_orchestrator.verdicts.states import BETWEEN_VALIDATORS, IN_QUEUE, IS_GROUP, OF_THIS_RUN
from prime_orchestrator.verdicts.wages import read_wages

_RECENT = 64
_MIN_YIELD = 0.25

# Built once, since these run after every write, and building a query takes longer than running it.
_NEWEST = SubmissionRow.received_at.desc()
_IS_FRESH = IN_QUEUE & ~BETWEEN_VALIDATORS & (SubmissionRow.policy_version >= bindparam("oldest"))
_FRESH_IN_QUEUE = select(func.count()).where(_IS_FRESH)
_FRESH_GAMES_IN_QUEUE = select(func.count(SubmissionRow.game.distinct())).where(
    _IS_FRESH, SubmissionRow.game == GameRow.seed, GameRow.state == GameState.ENDED, GameRow.fault.is_(None)
)
_TOKENS_IN_QUEUE = select(func.sum(SubmissionRow.tokens)).where(IN_QUEUE)
_TOKENS_ACCEPTED = select(func.sum(NodeRow.accepted_tokens))
_TOKENS_IN_EPOCHS = select(func.sum(EpochRow.tokens)).where(EpochRow.run == THIS_RUN)
_SIGNALS = select(SubmissionRow.has_signal, OF_THIS_RUN).where(IS_GROUP).order_by(_NEWEST).limit(_RECENT)
_OPEN_LEASES = (
    select(LeaseRow.node, NodeRow.window, NodeRow.turnaround_seconds, LeaseRow.policy_version, LeaseRow.issued_at)
    .join(NodeRow)
    .where(LeaseRow.state == LeaseState.OPEN)
)
_STEPPING = select(GameRow.node, NodeRow.window, NodeRow.turnaround_seconds, GameRow.policy_version).where(
    GameRow.state == GameState.STEPPING, GameRow.node == NodeRow.address
)


@dataclass(frozen=True)
class Demand:
    """A node is proven while accepted work has widened its window, it keeps the pace, and it holds no late lease."""

    for_anyone: int = 0
    for_proven: int = 0  # on top of those
    short_of_escrow: bool = False  # the trainer wants more than `for_anyone`
    late_nodes: frozenset[Address] = frozenset()
    patience_seconds: float = math.inf

    def is_proven(self, node: Address, window: int, turnaround_seconds: float) -> bool:
        return window > FIRST_WINDOW and turnaround_seconds < self.patience_seconds and node not in self.late_nodes


class OpenLease(NamedTuple):
    """Both late and overdue leases are paid until their deadline."""

    node: Address
    window: int
    turnaround_seconds: float
    policy_version: int
    late: bool  # a proven node gets the same amount of work
    overdue: bool  # any node does


def read_demand(db: Session, context: Context, progress: Progress) -> Demand:
    """Escrow is exact, since any write has it read again. Which leases are late may be a second out of date."""
    funded = context.members.view.funded
    return remembered(db, _read_demand, context, progress, funded, key=(funded, int(context.clock())))


def _read_demand(db: Session, context: Context, progress: Progress, funded: int) -> Demand:
    """Nodes that take leases and never return them are unproven. However many they are, they cannot starve the run."""
    if not (needed := _groups_needed(db, context.run, progress)):
        return Demand()
    pace = read_pace(db, context.run, context.nodes)
    leases = open_leases(db, context, pace)
    late_nodes = frozenset(lease.node for lease in leases if lease.late)
    known = Demand(late_nodes=late_nodes, patience_seconds=pace.patience_seconds)
    unproven = [lease for lease in leases if not known.is_proven(lease.node, lease.window, lease.turnaround_seconds)]

    def count_coming(among: list[OpenLease]) -> int:
        return sum(not lease.overdue and lease.policy_version >= progress.oldest_version for lease in among)

    wanted = needed - count_coming(leases)
    # When leases run late, stop relying on as many leases of unproven nodes, and give that work to proven ones too.
    doubled = min(count_coming(unproven), sum(lease.late for lease in leases))
    if wanted + doubled <= 0:
        return known
    covered = _leases_covered(db, context.run, funded)
    total = max(min(wanted + doubled, covered - len(leases)), 0)
    # Unproven nodes together reserve half of the escrow at most.
    for_anyone = max(min(total, wanted, (covered + 1) // 2 - len(unproven)), 0)
    return Demand(for_anyone, total - for_anyone, wanted > for_anyone, late_nodes, pace.patience_seconds)


def _groups_needed(db: Session, run: Run, progress: Progress) -> int:
    """Work made with the newest policy serves the next `max_lag + 1` steps at most. Any more would go stale."""
    if progress.policy is None or progress.policy.version < progress.oldest_version or progress.stop_reason:
        return 0
    last_step = min(progress.policy.version + 1 + run.rules.max_lag, run.plan.steps)
    missing = (last_step - progress.next_step + 1) * run.plan.groups_per_step - progress.ready
    if missing <= 0:
        return 0
    fresh = _FRESH_GAMES_IN_QUEUE if run.rules.episodes else _FRESH_IN_QUEUE
    queued = remembered_value(db, fresh, oldest=progress.oldest_version) or 0
    # Spare groups make up for those without a signal, and one too many goes stale. So there are none once the trainer
    # has gone past the next version, which is then on its way, and fewer while it is a step from needing them.
    if progress.next_step <= progress.policy.version + 2:
        missing = (math.floor if last_step > progress.next_step else math.ceil)(missing / _recent_yield(db))
    return max(missing - queued, 0)


def open_leases(db: Session, context: Context, pace: Pace) -> list[OpenLease]:
    """A silent node's leases are late and overdue at once. A game between two turns keeps the place of a lease."""
    present, now = context.nodes, context.clock()
    reconnecting = now < context.run.started_at + present.reconnect_seconds
    leases = []
    for node, window, turnaround, version, issued_at in remembered_rows(db, _OPEN_LEASES):
        age = now - issued_at if reconnecting or node in present else math.inf
        leases.append(OpenLease(node, window, turnaround, version, pace.is_late(age), pace.is_overdue(age, turnaround)))
    for node, window, turnaround, version in remembered_rows(db, _STEPPING) if context.run.rules.episodes else ():
        leases.append(OpenLease(node, window, turnaround, version, late=False, overdue=False))
    return leases


def _recent_yield(db: Session) -> float:
    """The share of recent accepts that have a signal. Two imagined good groups keep it steady at the start."""
    recent = [has_signal for has_signal, of_this_run in remembered_rows(db, _SIGNALS) if of_this_run]
    return max((sum(recent) + 2) / (len(recent) + 2), _MIN_YIELD)


def can_cover_a_lease(db: Session, context: Context) -> bool:
    view, held = context.members.view, count_rows(db, LeaseRow.state == LeaseState.OPEN)
    return not view.finalized and _leases_covered(db, context.run, view.funded) > held


def _leases_covered(db: Session, run: Run, funded: int) -> int:
    """How many may be open. Each reserves the most that it can cost, so work and its replays are always covered."""
    accepted, queued = (int(remembered_value(db, tokens) or 0) for tokens in (_TOKENS_ACCEPTED, _TOKENS_IN_QUEUE))
    left = funded - sum(read_earlier_pay(db)) - run.rules.pay(accepted + queued) - total_advanced(db)
    left -= total_diverted(db)
    replays = run.rules.wage(run.paid_replays)
    if replays:  # until an epoch takes it, accepted work can be replayed again
        left -= read_wages(db, run) + replays * (queued + accepted - int(remembered_value(db, _TOKENS_IN_EPOCHS) or 0))
    return left // (run.lease_tokens * (run.rules.pay(1) + replays))
