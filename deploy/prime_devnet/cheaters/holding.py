"""Outboxes that keep finished groups, and send them when it suits the cheater."""

import time
from collections.abc import Sequence
from typing import Any

from prime_common.protocol.group import Completion
from prime_common.protocol.messages import Heartbeat
from prime_common.protocol.work import Assignment, SignedAssignment
from prime_node.pool.membership import PoolMember
from prime_node.work.outbox import Outbox

_LOOK_SECONDS = 0.5
_LATE_SECONDS = 2
_HELD_SHARE = 0.7  # of a lease, at most. The rest is for sending on a busy machine.


def dislikes(group: Sequence[Completion]) -> bool:
    """A worker sees no rewards, so a coin that the tokens decide stands for its taste."""
    return sum(sum(completion.tokens) for completion in group) % 2 == 1


class HoldingOutbox(Outbox):
    def __init__(self, member: PoolMember, *others: Any) -> None:
        super().__init__(member, *others)
        self._held: list[tuple[SignedAssignment, Sequence[Completion]]] = []

    def holds(self, group: Sequence[Completion]) -> bool:
        raise NotImplementedError

    def is_due(self, assignment: Assignment) -> bool:
        raise NotImplementedError

    def put(self, lease: SignedAssignment, group: Sequence[Completion]) -> bool:
        if not self.holds(group):
            return super().put(lease, group)
        self._held.append((lease, group))
        return False

    def _send_next(self) -> float:
        for held in [held for held in self._held if self.is_due(held[0].assignment)]:
            super().put(*held)
            self._held.remove(held)
        return min(super()._send_next(), _LOOK_SECONDS)


class Sitter(HoldingOutbox):
    """Answers no lease before it has expired, to make the pool's usual turnaround look long."""

    def holds(self, group: Sequence[Completion]) -> bool:
        return True

    def is_due(self, assignment: Assignment) -> bool:
        return time.time() > assignment.deadline + _LATE_SECONDS


class Selector(HoldingOutbox):
    """Wants pay for every group, and the trainer to see only those that it likes."""

    def holds(self, group: Sequence[Completion]) -> bool:
        return dislikes(group)

    def is_due(self, assignment: Assignment) -> bool:
        if time.time() - assignment.issued_at > _HELD_SHARE * (assignment.deadline - assignment.issued_at):
            return True
        report = self._link.call(Heartbeat(results_after=self._ledger.totals().sequence))
        lag = report.policy.version - assignment.policy_version if report.policy else 0
        return report.finished or lag > (rules.max_lag if (rules := self._runs.current) else 0)
