"""The daemon: it guards every stake all the time, and lends the machine to one pool at a time."""

import threading
import time
from contextlib import ExitStack

import structlog

from prime_common.errors import PrimeError
from prime_common.runtime.retrying import Backoff, Chore
from prime_contracts.records import NodeStatus
from prime_node import metrics
from prime_node.market.bidding import Bidder
from prime_node.market.rota import Bid, Rota
from prime_node.pool.membership import PoolMember
from prime_node.settings import WorkerSettings
from prime_node.stake import Stake
from prime_node.state.activity import State
from prime_node.state.disk import Disk
from prime_node.state.folder import StateFolder
from prime_node.work.generator import EngineFactory
from prime_node.work.outbox import Packer
from prime_node.work.shift import Shift

log = structlog.get_logger()

REVIEW_SECONDS = 0.25
_FIRST_BIDS_SECONDS = 10  # at the start, for every pool to be heard


class Daemon:
    """Only `stop` ends it, whatever a peer says or fails to say: it must be running to answer a false accusation."""

    def __init__(
        self,
        home: StateFolder,
        settings: WorkerSettings,
        engine_factory: EngineFactory,
        packer: Packer,
        stack: ExitStack,
    ) -> None:
        self._engine_factory, self._packer, self._stack = engine_factory, packer, stack
        self._disk, self._stay_seconds = Disk(home, settings.max_disk_gib), 60 * settings.stay_minutes
        self._stakes: list[Stake] = []
        self._bidders: dict[int, Bidder] = {}  # by their stakes' places in that list. Empty if there is no choice.
        self._rota = Rota(self._stay_seconds)
        self._shift: Shift | None = None
        self._next: int | None = None  # the stake that the shift gives way to
        self._lock = threading.Lock()

    def guard(self, member: PoolMember) -> None:
        """From now on, and so before `serve`."""
        if not self._stakes:
            metrics.forget_stakes()
        self._stakes.append(Stake(member, self._disk, self._packer, self._stack))

    def serve(self, stop: threading.Event) -> None:
        backoff = Backoff()
        with Chore("review", lambda: self._review(stop), REVIEW_SECONDS):
            self._hear_bids(stop)
            while not stop.is_set():
                for stake in self._stakes:
                    stake.guard.replay_case(stop)
                if (shift := self._begin_shift()) is None:
                    stop.wait(REVIEW_SECONDS)
                    continue
                try:
                    shift.work(self._disk)
                    backoff.reset()
                except Exception as error:  # such as a full disk, or an engine that does not close
                    expected = isinstance(error, PrimeError | OSError)
                    log.warning("the shift failed", cause=str(error), exc_info=not expected)
                    shift.stake.activity.set(State.ENGINE_FAULT, str(error))
                    stop.wait(backoff.delay())
                finally:
                    self._end_shift(shift)
        for stake in self._stakes:
            stake.outbox.drain()

    def _hear_bids(self, stop: threading.Event) -> None:
        active = {n: one for n, one in enumerate(self._stakes) if one.member.node.status is NodeStatus.ACTIVE}
        if len(active) < 2:
            return
        self._bidders = {n: Bidder(one, self._stay_seconds) for n, one in active.items()}
        for bidder in self._bidders.values():
            self._stack.enter_context(bidder.chore)
        until = time.monotonic() + _FIRST_BIDS_SECONDS
        while time.monotonic() < until and not all(bidder.is_ready() for bidder in self._bidders.values()):
            if stop.wait(REVIEW_SECONDS):
                return

    def _bids(self) -> dict[int, Bid]:
        """Of the stakes that have nothing in their way."""
        if not self._bidders:
            return {number: Bid(0, 0) for number, stake in enumerate(self._stakes) if not stake.obstacle()}
        known = [throughput for stake in self._stakes if (throughput := stake.speed.throughput)]
        return {number: bid for number, bidder in self._bidders.items() if (bid := bidder.bid(known))}

    def _begin_shift(self) -> Shift | None:
        with self._lock:
            bids, now, wanted, self._next = self._bids(), time.monotonic(), self._next, None
            number = wanted if wanted in bids else self._rota.best(bids, now)
            if number is not None and (rules := (stake := self._stakes[number]).runs.current):
                log.info("serving", pool=stake.member.pool.id)
                self._rota.arrive(number, now)
                self._shift = Shift(stake, rules, self._engine_factory)
            return self._shift

    def _end_shift(self, shift: Shift) -> None:
        with self._lock:
            for_another = any(stake.guard.wants_replay() for stake in self._stakes if stake is not shift.stake)
            self._rota.depart(shift.accepted_tokens(), time.monotonic(), blameless=for_another)
            self._shift = None

    def _review(self, stop: threading.Event) -> None:
        """Ends a shift that should give way, and says of each other stake why it is not served."""
        with self._lock:
            if shift := self._shift:
                if stop.is_set():
                    shift.ended.set()
                elif shift.leaving.is_set() or self._gives_way(shift):
                    shift.leave()
            for stake in self._stakes:
                if shift and stake is shift.stake:
                    continue
                if obstacle := stake.obstacle():
                    stake.activity.set(*obstacle)
                elif shift:
                    stake.activity.set(State.STANDBY, f"The machine is serving pool {shift.stake.member.pool.id}.")

    def _gives_way(self, shift: Shift) -> bool:
        if shift.is_over() or any(stake.guard.wants_replay() for stake in self._stakes):
            return True
        if not self._bidders:
            return False
        now = time.monotonic()
        if shift.is_loading():
            self._rota.restart_stay(now)
        self._next = self._rota.review(self._bids(), shift.accepted_tokens(), shift.least_stay_seconds(), now)
        return self._next is not None
