"""The work loop: asks for leases, generates their groups and submits them, while nothing stands in the way."""

import threading
import time
from dataclasses import dataclass

import structlog

from prime_common.errors import Cancelled, PrimeError
from prime_common.p2p.client import Refused, Unreachable
from prime_common.protocol.group import PolicyVersion
from prime_common.protocol.leases import MAX_PACE_SECONDS
from prime_common.protocol.work import SignedAssignment
from prime_common.runtime.retrying import Backoff, Chore
from prime_common.shardcast import Unavailable
from prime_node.defence.guard import StakeGuard
from prime_node.pay.watch import PayWatch
from prime_node.pool.clock import Clock
from prime_node.pool.heartbeat import Policies, Reports
from prime_node.pool.rules import needs_upgrade
from prime_node.pool.standing import Standing
from prime_node.state.activity import Activity, State
from prime_node.work.generator import Generator
from prime_node.work.leases import Leases
from prime_node.work.outbox import Outbox
from prime_node.work.weights import Weights

log = structlog.get_logger()

OBSTACLE_SECONDS = 1  # how often a waiting loop looks whether an obstacle has come or gone
LEAST_PAUSE_SECONDS = 0.2
# These may end at any moment, so the model stays loaded.
_PASSING = (State.UNPAID, State.WRONG_CLOCK, State.REFUSING)


@dataclass
class WorkLoop:
    leases: Leases
    generator: Generator
    weights: Weights
    outbox: Outbox
    policies: Policies
    standing: Standing
    clock: Clock
    reports: Reports
    heart: Chore
    guard: StakeGuard
    pay: PayWatch
    activity: Activity
    stop: threading.Event

    def run(self) -> None:
        backoff = Backoff()
        while not self.stop.is_set():
            self.reports.called.clear()
            obstacle = self._obstacle()
            try:
                pause_seconds = self._stand_by(*obstacle) if obstacle else self._work()
                backoff.reset()
            except Cancelled:  # by a stop or a case, which the next round sees
                continue
            except Exception as error:  # a CUDA error too: ending the process would end its appeals
                self._note_fault(error)
                pause_seconds = backoff.delay()
            self._rest(pause_seconds, obstacle)
        self.outbox.drain()

    def prefetch(self) -> None:
        """Downloads the next version while the engine works on the last. It runs on another thread."""
        newest = self.policies.newest
        if newest and newest != self.generator.loaded and not self._obstacle():
            self.weights.prefetch(newest.version, newest.hash)

    def _work(self) -> float:
        """One round of the protocol. Returns the seconds to wait before the next."""
        # The first download can take longer than a lease lasts, so it comes before the first request.
        if self.generator.loaded is None and not self._load_newest():
            return LEAST_PAUSE_SECONDS
        work = self.leases.request(self._capacity())
        if not (leases := list(work.leases)):
            if self._obstacle():  # the request found one
                return 0
            reason = work.idle_reason or "The pool needs no work just now."
            self.activity.set(State.IDLE, self.leases.refusal + reason)
            return min(max(work.retry_seconds, LEAST_PAUSE_SECONDS), MAX_PACE_SECONDS)
        while leases and not self.stop.is_set() and not self._obstacle():
            leases = self.leases.screen(self._work_on(leases))
        return 0

    def _work_on(self, leases: list[SignedAssignment]) -> list[SignedAssignment]:
        """Generates one batch of the first lease's policy version, and returns the leases that are left."""
        if (version := self.policies.find(leases[0].assignment)) is None:
            return leases
        batch = [lease for lease in leases if self.policies.find(lease.assignment) == version]
        try:
            self._load(version)
        except Unavailable as error:
            if version == self.policies.newest:
                raise
            # The relays may have dropped an old version, and its leases must not hold up the newer ones.
            log.warning("leases declined", version=version.version, cause=str(error))
            self.leases.decline(*batch)
            return [lease for lease in leases if lease not in batch]
        self.leases.refusal = ""
        self.activity.set(State.WORKING)
        batch, started = batch[: self._capacity()], time.monotonic()
        groups = self.generator.generate([lease.assignment.sampling for lease in batch], self.guard.accused)
        self.activity.count_batch(sum(len(one.tokens) for group in groups for one in group), time.monotonic() - started)
        for lease, group in zip(batch, groups, strict=False):
            if self.guard.accused.is_set() or not self.outbox.put(lease, group):
                self.leases.decline(lease)
        return [lease for lease in leases if lease not in batch[: len(groups)]]

    def _capacity(self) -> int:
        """The groups to make next. A pause that has just begun is seen at the next look for an obstacle."""
        groups, allowance = self.generator.batch_groups(), self.pay.losses.allowance()
        return groups if allowance is None else max(min(groups, allowance), 1)

    def _load_newest(self) -> bool:
        if newest := self.policies.newest:
            self._load(newest)
        elif fault := self.heart.fault:
            self.activity.set(_state_after(fault), str(fault))
        else:
            self.activity.set(State.WAITING, "Waiting to hear the pool's policy version.")
        return newest is not None

    def _load(self, version: PolicyVersion) -> None:
        if version != self.generator.loaded:
            self.activity.set(State.DOWNLOADING, f"Fetching and loading policy version {version.version}.")
            self.generator.load(version, self.weights)
            self.activity.policy_version = version.version

    def _obstacle(self) -> tuple[State, str] | None:
        if obstacle := self.standing.obstacle():
            return obstacle
        if complaint := self.clock.complaint():
            return State.WRONG_CLOCK, complaint
        if complaint := self.pay.complaint():
            return State.UNPAID, complaint
        if self.reports.finished:
            return State.FINISHED, "The run is finished. Use prime-worker claim, then leave, then withdraw."
        if complaint := self.leases.complaint():
            return State.REFUSING, complaint
        return None

    def _stand_by(self, state: State, detail: str) -> float:
        self.activity.set(state, detail)
        if state is State.WRONG_CLOCK:
            self.leases.forget_refusals()
        if state not in _PASSING:
            self.generator.release()
        self.guard.replay_case()
        return OBSTACLE_SECONDS

    def _note_fault(self, error: Exception) -> None:
        if isinstance(error, PrimeError | OSError):
            self.activity.set(_state_after(error), str(error))
            return
        log.exception("the engine failed")
        self.activity.set(State.ENGINE_FAULT, f"{type(error).__name__}: {error}")
        try:
            self.generator.release()
        except Exception:
            log.exception("the engine did not close")

    def _rest(self, seconds: float, obstacle: tuple[State, str] | None) -> None:
        """The pool may ask for minutes. Its call ends the wait, as does a stop, or an obstacle that comes or goes."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and self._obstacle() == obstacle and not self.stop.is_set():
            if self.reports.called.wait(min(left, OBSTACLE_SECONDS)):
                return


def _state_after(error: Exception) -> State:
    if needs_upgrade(error):
        return State.OUTDATED
    return State.WAITING if isinstance(error, Unreachable | Refused | Unavailable) else State.ENGINE_FAULT
