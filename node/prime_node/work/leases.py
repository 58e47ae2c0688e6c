"""Asks the pool for leases, and keeps those that the node may work on."""

import threading
import time
from collections.abc import Sequence

import structlog

from prime_common.p2p.client import Link
from prime_common.protocol.base import Hash
from prime_common.protocol.leases import LeaseFault, check_assignment, check_offer
from prime_common.protocol.messages import RequestWork, Work
from prime_common.protocol.rules import Rules
from prime_common.protocol.work import SignedAssignment
from prime_node import metrics
from prime_node.pool.clock import Clock
from prime_node.pool.heartbeat import Policies
from prime_node.pool.membership import PoolMember, format_period
from prime_node.state.ledger import Ledger

log = structlog.get_logger()

# A request may name 4,096 leases: half for those in hand or in the outbox, and half for those that the node declined.
_MAX_HELD = 2048
_MOST_LEASES = 1024  # in a reply
# A refused lease expires, which counts against the node. So it soon stops asking, and then tries one lease at a time.
_REFUSALS_BEFORE_PAUSING = 2
FIRST_PAUSE_SECONDS = 60
_LONGEST_PAUSE_SECONDS = 3600
_NO_RECORD = "it is older than this node's records, as happens once ledger.sqlite is lost or restored from a backup"


class Leases:
    """`request` runs on a thread of its own, one call at a time."""

    def __init__(
        self, member: PoolMember, rules: Rules, link: Link, ledger: Ledger, policies: Policies, clock: Clock
    ) -> None:
        self.refusal = ""  # for the status: why the last lease was refused
        self._member, self._link, self._ledger, self._policies, self._clock = member, link, ledger, policies, clock
        self._rules, self._skew_seconds = rules, member.parameters.clock_skew
        self._declined: dict[Hash, int] = {}  # assignment hash -> deadline
        self._lock = threading.Lock()
        self._refusals = 0  # replies in a row whose leases were all refused
        self._paused_until, self._complaint = 0.0, ""

    def request(self, capacity: int, in_hand: Sequence[Hash]) -> Work:
        """The reply, with only the leases that are valid and new. Asks for none unless the clock is right.

        A `capacity` of 0 asks only for next turns.
        """
        self._clock.look()
        if not self._clock.is_right():
            return Work()
        expired = time.time() - self._skew_seconds
        with self._lock:
            self._declined = dict([item for item in self._declined.items() if item[1] > expired][-_MAX_HELD:])
            declined = tuple(self._declined)
        held = (*[*in_hand, *self._ledger.outbox()][:_MAX_HELD], *declined)
        on_trial = self._refusals >= _REFUSALS_BEFORE_PAUSING
        only_turns = None if capacity else True
        capacity = _MOST_LEASES if only_turns else 1 if on_trial else capacity
        work = self._link.call(RequestWork(capacity=capacity, held=held, only_turns=only_turns))
        self._policies.learn(work.policy, work.rules_hash, work.older or ())
        if work.rules_hash != self._member.terms_of(self._rules).rules_hash:
            return Work(idle_reason="The pool has gone on to another run.", episodes=())  # which has its own shift
        sound, faults = self._sort(work.leases, set(in_hand))
        if sound:
            self._refusals = 0
        elif lasting := [fault for fault in faults if fault != _NO_RECORD]:
            self._count_refusal(lasting[-1])
        return work.model_copy(update={"leases": tuple(sound)})

    def complaint(self) -> str | None:
        """Why the node must not ask for leases now."""
        return self._complaint if time.monotonic() < self._paused_until else None

    def forget_refusals(self) -> None:
        """A wrong clock explains them. Once it is right, the node can still work on those leases that are open."""
        with self._lock:
            self.refusal, self._declined, self._refusals, self._paused_until = "", {}, 0, 0.0

    def decline(self, *leases: SignedAssignment) -> None:
        """Requests name them as held until they expire, so that the orchestrator does not send them again."""
        with self._lock:
            self._declined |= {lease.assignment.hash(): lease.assignment.deadline for lease in leases}

    def _sort(self, leases: Sequence[SignedAssignment], in_hand: set[Hash]) -> tuple[list[SignedAssignment], list[str]]:
        sound, faults = [], []
        for name, lease in {lease.assignment.hash(): lease for lease in leases}.items():
            if name in in_hand:
                continue
            if fault := self._fault(lease):
                faults.append(fault)
                metrics.LEASES_REFUSED.inc()
                log.warning("lease refused", assignment=name, cause=fault)
                advice = "New leases are not affected." if fault == _NO_RECORD else "Run prime-worker check."
                self.refusal = f"The node refused its last lease: {fault}. {advice} "
            if fault or self._ledger.has_answered(name):
                self.decline(lease)
            else:
                sound.append(lease)
        return sound, faults

    def _count_refusal(self, fault: str) -> None:
        if fault in (LeaseFault.POSTDATED, LeaseFault.EXPIRED):
            fault += f", which is {self._clock.read().describe()}"
        self._refusals += 1
        if (pauses := self._refusals - _REFUSALS_BEFORE_PAUSING) >= 0:
            seconds = min(FIRST_PAUSE_SECONDS * 2 ** min(pauses, 32), _LONGEST_PAUSE_SECONDS)
            self._paused_until = time.monotonic() + seconds
            self._complaint = (
                f"The node refused every lease of {self._refusals} offers in a row. The last: {fault}. It asks for "
                f"none for {format_period(round(seconds))}, and then tries one. Run prime-worker check, and if "
                "that finds nothing, tell the pool's operator."
            )

    def _fault(self, lease: SignedAssignment) -> str | None:
        assignment = lease.assignment
        fault = check_assignment(lease, self._member.terms_of(self._rules)) or check_offer(
            assignment, self._member.key.address, time.time(), self._skew_seconds
        )
        if fault or self._policies.find(assignment):
            return fault
        # Without the version's reference, the node could not check its engine before it signs.
        missed = self._policies.has_missed(assignment.policy_version)
        return _NO_RECORD if missed else "its policy version was never announced"
