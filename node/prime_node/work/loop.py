"""The work loop: keeps the engine fed with leases and submits each group as it ends, while nothing is in the way."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import structlog

from prime_common.engines import OutOfMemory
from prime_common.errors import Cancelled, PrimeError
from prime_common.p2p.client import Refused, Unreachable
from prime_common.protocol.group import PolicyVersion
from prime_common.runtime.retrying import Backoff
from prime_common.shardcast import Unavailable
from prime_node.pool.rules import needs_upgrade
from prime_node.stake import Stake
from prime_node.state.activity import State
from prime_node.work.asking import Asker
from prime_node.work.generator import Generator
from prime_node.work.hand import Hand
from prime_node.work.leases import Leases
from prime_node.work.weights import Weights

log = structlog.get_logger()

OBSTACLE_SECONDS = 1  # how often a waiting loop looks whether an obstacle has come or gone
_POLICY_SECONDS = 0.1  # likewise, whether the heartbeat has brought the first policy version
STOP_SECONDS = 20  # for the groups that have started. The pool repeats the others' leases at the next start.
# These may end at any moment, so the model stays loaded.
PASSING = (State.UNPAID, State.WRONG_CLOCK, State.REFUSING)
# Leases in hand are worked off: one that is left to expire would hold up the pool's last pay, and its next run.
_STILL_PAID = (State.PAUSED, State.FINISHED)


@dataclass
class WorkLoop:
    stake: Stake
    leases: Leases
    asker: Asker
    hand: Hand
    generator: Generator
    weights: Weights
    leaving: threading.Event
    stop: threading.Event  # of this shift alone
    _backoff: Backoff = field(default_factory=Backoff)
    _update_seconds: float = 0  # what the last change of weights took

    def run(self) -> None:
        while not self.stop.is_set() and not self._has_left():
            self._guarded(self._round)
        self.stake.reports.awaits_turns = False
        until = time.monotonic() + STOP_SECONDS
        while self.hand.running_groups and time.monotonic() < until:
            self._guarded(self._generate)

    def prefetch(self) -> None:
        """Downloads the next version while the engine works on the last. It runs on another thread."""
        newest = self.stake.policies.newest
        if newest and newest != self.generator.loaded and not self._obstacle() and not self.leaving.is_set():
            self.weights.prefetch(newest.version, newest.hash)

    def _round(self) -> None:
        """One turn of the protocol. While groups run, it is one step of the engine's, and waits for nothing else."""
        if work := self.asker.collect():
            self.hand.take(work)
        self.stake.reports.awaits_turns = bool(self.hand.episodes)
        if (obstacle := self._obstacle()) and not self._works_on(obstacle[0]):
            self._stand_by(*obstacle)
        # The first download can take longer than a lease lasts, so it comes before the first request.
        elif self.generator.loaded is None and not self._load_newest():
            self.stop.wait(_POLICY_SECONDS)
        else:
            self._start_groups()
            self._ask(for_groups=not (obstacle or self.leaving.is_set()))
            if self.hand.running_groups:
                self._generate()
            elif not self.hand and not self._has_left():
                self._idle(obstacle)

    def _works_on(self, obstacle: State) -> bool:
        """Episodes are finished even if pay is late, since a turn that expired would count against the node."""
        if self.hand.episodes:
            return obstacle in (*_STILL_PAID, State.UNPAID)
        return bool(self.hand) and obstacle in _STILL_PAID

    def _ask(self, for_groups: bool) -> None:
        if (due := self.asker.is_due()) or self.asker.is_out_of_line():
            capacity = self._capacity() if for_groups else 0
            if capacity or (due and self.hand.episodes):
                self.asker.ask(capacity, self.hand.names(), self.hand.episodes.expecting())

    def _start_groups(self) -> None:
        """A lease of another version waits until the engine is empty, and so do all that came after it."""
        self.leases.decline(*self.hand.drop_hopeless())
        while (lease := self.hand.next) and (self.hand.next_follows or (self.hand.room() and self._allowance() != 0)):
            version = self.stake.policies.find(lease.assignment)
            if version and version == self.generator.loaded:
                self.leases.refusal = ""
                self.stake.activity.set(State.WORKING)
                self.hand.start_next()
                continue
            if not self.hand.running_groups and not (version and self._load_for_leases(version)):
                self.leases.decline(*self.hand.drop_version(lease.assignment.policy_version))
            return

    def _generate(self) -> None:
        ended = self.hand.step(self.stake.guard.accused)
        for lease, group in ended:
            if self.stake.guard.accused.is_set() or not self.stake.outbox.put(lease, group):
                self.leases.decline(lease)
        if ended:
            tokens = sum(len(completion.tokens) for _, group in ended for completion in group)
            seconds = self.hand.take_busy_seconds()
            self.stake.activity.count_tokens(tokens, seconds)
            self.stake.speed.count_tokens(tokens, seconds)
            self.stake.activity.set(State.WORKING)
            self._backoff.reset()

    def _capacity(self) -> int:
        """The leases to ask for: only those that can start at once, since the pool times a lease from its issue."""
        outdated = self.stake.policies.newest != self.generator.loaded
        if self.hand.next or (outdated and self.hand):
            return 0
        groups, allowance = self.hand.spare_room(self._update_seconds if outdated else 0), self._allowance()
        return groups if allowance is None else min(groups, allowance)

    def _allowance(self) -> int | None:
        """The groups that a node on trial may still start. A pause that has just begun is seen in the next round."""
        if (allowance := self.stake.pay.losses.allowance()) is None:
            return None
        running = self.hand.running_groups
        return max(allowance - running, 0 if running else 1)

    def _idle(self, obstacle: tuple[State, str] | None) -> None:
        if obstacle:
            self.stake.activity.set(*obstacle)
        elif isinstance(why := self.asker.why_idle, Exception):
            self.stake.activity.set(_state_after(why), str(why))
        elif self.hand.episodes:
            self.stake.activity.set(State.WORKING)
        elif why:
            self.stake.activity.set(State.IDLE, self.leases.refusal + why)
            self._backoff.reset()
        self.asker.wait(OBSTACLE_SECONDS)

    def _load_for_leases(self, version: PolicyVersion) -> bool:
        started = time.monotonic()
        try:
            self._load(version)
        except Unavailable as error:
            if version == self.stake.policies.newest:
                raise
            # The relays may have dropped an old version, and its leases must not hold up the newer ones.
            log.warning("leases declined", version=version.version, cause=str(error))
            return False
        self._update_seconds = time.monotonic() - started
        return True

    def _load_newest(self) -> bool:
        if newest := self.stake.policies.newest:
            self._load(newest)
        elif fault := self.stake.heart.fault:
            self.stake.activity.set(_state_after(fault), str(fault))
        else:
            self.stake.activity.set(State.WAITING, "Waiting to hear the pool's policy version.")
        return newest is not None

    def _load(self, version: PolicyVersion) -> None:
        if version != self.generator.loaded:
            self.stake.activity.set(State.DOWNLOADING, f"Fetching and loading policy version {version.version}.")
            self.generator.load(version, self.weights)
            self.stake.activity.policy_version = version.version

    def _obstacle(self) -> tuple[State, str] | None:
        if obstacle := self.stake.obstacle():
            return obstacle
        return (State.REFUSING, complaint) if (complaint := self.leases.complaint()) else None

    def _has_left(self) -> bool:
        return self.leaving.is_set() and not (self.hand or self.hand.episodes or self.asker.is_asking())

    def _stand_by(self, state: State, detail: str) -> None:
        """Groups that have started are finished first, unless the node is accused."""
        self.hand.forget_waiting()
        self.asker.hurry()
        if self.hand.running_groups:
            self.leases.decline(*self.hand.drop_hopeless())
            self._generate()
            return
        self.hand.episodes.end(self.hand.episodes.names())
        self.stake.activity.set(state, detail)
        if state is State.WRONG_CLOCK:
            self.leases.forget_refusals()
        self.stop.wait(OBSTACLE_SECONDS if state in PASSING else _POLICY_SECONDS)  # or else the daemon ends the shift

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Cancelled:  # by a stop or a case, which the next round sees
            self._start_afresh()
        except Exception as error:  # a CUDA error too: ending the process would end its appeals
            expected = isinstance(error, PrimeError | OSError)
            if not expected:
                log.exception("the engine failed")
            self.stake.activity.set(_state_after(error), str(error) if expected else f"{type(error).__name__}: {error}")
            # Memory may come back, and the engine still has every token.
            if not (isinstance(error, OutOfMemory) and self.hand.running_groups and not self.stop.is_set()):
                self._start_afresh(release=not expected)
            self._rest(self._backoff.delay())

    def _start_afresh(self, release: bool = False) -> None:
        """The pool repeats the leases that are forgotten here."""
        self.asker.hurry()
        try:
            self.hand.forget_all()
        except Exception:
            log.exception("the engine did not drop its groups")
            release = True
        try:
            if release:
                self.generator.release()
        except Exception:
            log.exception("the engine did not close")

    def _rest(self, seconds: float) -> None:
        """A stop ends the wait, and so does an obstacle that comes or goes, such as a new case."""
        until, obstacle = time.monotonic() + seconds, self._obstacle()
        while (left := until - time.monotonic()) > 0 and self._obstacle() == obstacle:
            if self.stop.wait(min(left, OBSTACLE_SECONDS)):
                return


def _state_after(error: Exception) -> State:
    if needs_upgrade(error):
        return State.OUTDATED
    return State.WAITING if isinstance(error, Unreachable | Refused | Unavailable) else State.ENGINE_FAULT
