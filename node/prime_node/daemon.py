"""The daemon: it guards every stake all the time, and lends the machine to one pool at a time."""

import threading
from contextlib import ExitStack

import structlog

from prime_common.errors import PrimeError
from prime_common.runtime.retrying import Backoff, Chore
from prime_node import metrics
from prime_node.pool.membership import PoolMember
from prime_node.stake import Stake
from prime_node.state.activity import State
from prime_node.state.disk import Disk
from prime_node.work import loop
from prime_node.work.generator import EngineFactory
from prime_node.work.outbox import Packer
from prime_node.work.shift import Shift

log = structlog.get_logger()


class Daemon:
    """Only `stop` ends it, whatever a peer says or fails to say: it must be running to answer a false accusation."""

    def __init__(self, disk: Disk, engine_factory: EngineFactory, packer: Packer, stack: ExitStack) -> None:
        self.stakes: list[Stake] = []
        self._disk, self._engine_factory, self._packer, self._stack = disk, engine_factory, packer, stack
        self._shift: Shift | None = None
        self._lock = threading.Lock()

    def guard(self, member: PoolMember) -> None:
        """From now on, and so before `serve`."""
        if not self.stakes:
            metrics.forget_stakes()
        self.stakes.append(Stake(member, self._disk, self._packer, self._stack))

    def serve(self, stop: threading.Event) -> None:
        backoff = Backoff()
        with Chore("review", lambda: self._review(stop)):
            while not stop.is_set():
                for stake in self.stakes:
                    stake.guard.replay_case(stop)
                if (shift := self._begin_shift()) is None:
                    stop.wait(loop.OBSTACLE_SECONDS / 4)
                    continue
                try:
                    shift.work(self._disk)
                    backoff.reset()
                except Exception as error:  # such as a full disk, or an engine that does not close
                    log.warning(
                        "the shift failed", cause=str(error), exc_info=not isinstance(error, PrimeError | OSError)
                    )
                    shift.stake.activity.set(State.ENGINE_FAULT, str(error))
                    stop.wait(backoff.delay())
                finally:
                    self._shift = None
        for stake in self.stakes:
            stake.outbox.drain()

    def _begin_shift(self) -> Shift | None:
        with self._lock:
            if (stake := self._choose()) and (rules := stake.runs.current):
                self._shift = Shift(stake, rules, self._engine_factory)
            return self._shift

    def _choose(self) -> Stake | None:
        """The newest stake that has nothing in its way."""
        return next((stake for stake in reversed(self.stakes) if not stake.obstacle()), None)

    def _review(self, stop: threading.Event) -> float:
        """Ends a shift that should give way, and says of each other stake why it is not served."""
        with self._lock:
            shift, chosen = self._shift, self._choose()
            if shift and stop.is_set():
                shift.ended.set()
            elif shift and (chosen not in (None, shift.stake) or any(one.guard.wants_replay() for one in self.stakes)):
                shift.leaving.set()
            for stake in self.stakes:
                if shift and stake is shift.stake:
                    continue
                if obstacle := stake.obstacle():
                    stake.activity.set(*obstacle)
                elif shift:
                    stake.activity.set(State.STANDBY, f"The machine is serving pool {shift.stake.member.pool.id}.")
        return loop.OBSTACLE_SECONDS / 4
