"""Sets the orchestrator's gauges from its database and its view of the chain."""

import time

from sqlalchemy import func, select

from prime_common.runtime.metrics import WEI_PER_ETH, reading
from prime_contracts.units import TOKEN
from prime_orchestrator.cases.breaker import breaker_tripped, next_expiry, read_held
from prime_orchestrator.context import Context
from prime_orchestrator.pay.outstanding import read_outstanding
from prime_orchestrator.pay.settlement import epoch_due_at
from prime_orchestrator.store.database import count_rows
from prime_orchestrator.store.runs import read_earlier_pay
from prime_orchestrator.store.tables import UNRESOLVED, EpochRow, NodeRow
from prime_orchestrator.training.batches import read_progress
from prime_orchestrator.verdicts.disputes import read_disputes
from prime_orchestrator.verdicts.queue import count_stranded, read_panel, voters
from prime_orchestrator.verdicts.wages import read_wages

_GAS_SECONDS = 60

# No metric of the orchestrator has an address as a label, so their number does not grow with the pool.
_POLICY_VERSION = reading("prime_orchestrator_policy_version", "The newest policy version.")
_STEPS = reading("prime_orchestrator_planned_steps", "The run's length.")
_QUEUE = reading("prime_orchestrator_queue", "Submissions that wait for a verdict.")
_QUORUM = reading("prime_orchestrator_quorum", "The validators that an accusation needs.")
_BREAKER = reading("prime_orchestrator_breaker_tripped", "1 while many owners with a clean history fail at once.")
_HELD = reading("prime_orchestrator_held_nodes", "Nodes whose accusations wait for the operator.")
_HELD_EXPIRY = reading("prime_orchestrator_held_expiry_seconds", "Time until held evidence next expires, or 0.")
_DISPUTES = reading("prime_orchestrator_disputes", "Pairs of validators that keep contradicting each other.")
_STRANDED = reading("prime_orchestrator_stranded", "Submissions that wait for a validator that is away.")
_ACCUSATIONS = reading("prime_orchestrator_accusations", "Fraud decisions whose case has not closed.")
_UNSETTLED = reading("prime_orchestrator_unsettled", "Accepted submissions that no posted root covers.")
_OVERDUE_SECONDS = reading("prime_orchestrator_settlement_overdue_seconds", "How long the oldest pay has been due.")
_ESCROW = reading("prime_orchestrator_escrow_swarm", "The escrow that nobody has earned yet.")
_EARNED = reading("prime_orchestrator_earned_swarm", "Pay for all accepted work, settled or not.")
_GAS = reading("prime_orchestrator_gas_eth", "The ETH on the orchestrator's key.")


class Vitals:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._gas_due_at = 0.0
        _STEPS.set(context.run.plan.steps)
        _QUORUM.set(context.run.quorum)

    def measure(self) -> None:
        context, view, now = self._context, self._context.members.view, self._context.clock()
        with context.database.snapshot() as db:
            progress, work = read_progress(db, context.run), read_outstanding(db, context)
            earlier = read_earlier_pay(db)
            earned = earlier.work + context.run.rules.pay(db.scalar(select(func.sum(NodeRow.accepted_tokens))))
            wages = earlier.wages + read_wages(db, context.run)
            unposted_since = db.scalar(select(func.min(EpochRow.closed_at)).where(~EpochRow.posted))
            _OVERDUE_SECONDS.set(now - min(now, unposted_since or now, epoch_due_at(db, context.run, now) or now))
            _BREAKER.set(breaker_tripped(db, now))
            held, panel = read_held(db, context.run), read_panel(context)
            _HELD.set(len(held))
            _HELD_EXPIRY.set((next_expiry(held, now) or now) - now)
            _DISPUTES.set(len(read_disputes(db, voters(db, panel), now)))
            _STRANDED.set(count_stranded(db, panel))
            _ACCUSATIONS.set(count_rows(db, UNRESOLVED))
        _POLICY_VERSION.set(progress.policy.version if progress.policy else 0)
        _QUEUE.set(work.queue)
        _UNSETTLED.set(work.unsettled)
        _EARNED.set(earned / TOKEN)
        _ESCROW.set((view.funded - earned - wages) / TOKEN)

    def read_gas(self) -> None:
        """A duty of its own, so that a chain that is out of reach holds up no other gauge."""
        if time.monotonic() >= self._gas_due_at:
            _GAS.set(self._context.chain.gas_balance(self._context.run.key.address) / WEI_PER_ETH)
            self._gas_due_at = time.monotonic() + _GAS_SECONDS
