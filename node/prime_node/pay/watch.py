"""The three reasons to stop working for a pool: an unsafe root, a short settlement and unpaid work. And the claims."""

import time

from prime_common.runtime.retrying import Chore
from prime_node.pay.check import PayCheck
from prime_node.pay.collecting import Collector
from prime_node.pay.losses import LossCheck, saved_pause
from prime_node.pay.pacing import Haste
from prime_node.pay.roots import RootAudit, RootCheck
from prime_node.pool.clock import Clock
from prime_node.pool.heartbeat import Reports
from prime_node.pool.membership import PoolMember
from prime_node.pool.standing import Standing
from prime_node.state.ledger import Ledger

SETTLEMENT_SLACK_SECONDS = 60
LEAST_PAUSE_SECONDS = 0.5


class PayWatch:
    """Each check has its own thread, so that a peer who stalls one cannot stall the others."""

    def __init__(self, member: PoolMember, standing: Standing, reports: Reports, clock: Clock, ledger: Ledger) -> None:
        self.settlements = PayCheck(member.chain, ledger, member.node)
        self.losses = LossCheck(ledger)
        self._roots = RootCheck(RootAudit(member.chain, member.state), ledger)
        self._standing, self._reports, self._clock = standing, reports, clock
        self._limit_seconds = member.settings.max_unsettled_seconds
        self.chores: tuple[Chore, ...] = (
            Chore("check-pay", self._check_settlements),
            Chore("check-roots", self._check_roots),
            Chore("check-losses", self._check_losses),
            *Collector(member, standing, ledger, self._haste).chores,
        )

    def complaint(self) -> str | None:
        """Why the node must not work now."""
        spent = self.losses.allowance() == 0
        return self._roots.complaint or self.settlements.complaint or (self.losses.complaint if spent else None)

    def _haste(self) -> Haste:
        return Haste.DANGER if self._roots.complaint else Haste.ENDING if self._reports.finished else Haste.ROUTINE

    def _grace_seconds(self) -> float:
        """The pool gets two epochs for a verdict, and two for a settlement."""
        if (epoch_seconds := self._reports.epoch_seconds) is None:
            return self._limit_seconds
        return min(self._limit_seconds, 2 * epoch_seconds + SETTLEMENT_SLACK_SECONDS)

    def _pause_seconds(self, longest: float) -> float:
        return min(max(self._grace_seconds() / 8, LEAST_PAUSE_SECONDS), longest)

    def _can_judge(self) -> bool:
        """No work begins before a heartbeat is answered, or with a wrong clock, by which any pay may look overdue."""
        return self._reports.epoch_seconds is not None and self._clock.is_right()

    def _check_settlements(self) -> float:
        if not self._can_judge():
            return LEAST_PAUSE_SECONDS
        self.settlements.run(self._standing.pool, self._grace_seconds(), self._limit_seconds)
        return self._pause_seconds(60)

    def _check_losses(self) -> float:
        if not self._can_judge():
            return LEAST_PAUSE_SECONDS
        self.losses.run(time.time(), self._grace_seconds())
        return self._pause_seconds(5)

    def _check_roots(self) -> float:
        more = self._roots.run(self._standing.pool, self._grace_seconds())
        return 0 if more else min(self._pause_seconds(60), self._standing.poll_seconds)


def saved_complaint(ledger: Ledger) -> str | None:
    return ledger.note("root_complaint") or ledger.note("complaint") or saved_pause(ledger).complaint
