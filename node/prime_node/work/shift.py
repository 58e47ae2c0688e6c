"""A shift: the machine's work for one run of one pool, with the engine and the weights that it takes."""

import math
import threading
import time
from contextlib import ExitStack
from functools import partial

from prime_common.protocol.rules import Rules
from prime_common.runtime.retrying import Chore
from prime_node.stake import Stake
from prime_node.state.disk import Disk
from prime_node.work.asking import Asker
from prime_node.work.generator import EngineFactory, Generator, open_engine
from prime_node.work.hand import Hand
from prime_node.work.leases import Leases
from prime_node.work.loop import PASSING, WorkLoop
from prime_node.work.throughput import step_parameters
from prime_node.work.weights import download_seconds

_GROUPS_IN_A_STAY = 4  # one after another, so that a stay of slow groups still shows what the pool pays
_LEAVING_SECONDS = 1800  # a usual lease. A pool cannot hold the machine with longer ones.


class Shift:
    """`work` runs on the engine's thread. The rest is for the daemon's."""

    def __init__(self, stake: Stake, rules: Rules, engine_factory: EngineFactory) -> None:
        self.stake, self._rules = stake, rules
        self.leaving = threading.Event()  # it asks for no more leases, and ends once those in hand are done
        self.ended = threading.Event()  # it ends as at a stop
        settings = stake.member.settings
        self._generator = Generator(partial(open_engine, engine_factory, settings, rules), rules, settings.batch_groups)
        self._hand = Hand(self._generator, stake.speed, stake.clock, rules)
        self._began_at, self._leave_by = time.monotonic(), math.inf
        self._has_loaded = False
        self._owed_before, self._made_before = stake.reports.owed, stake.speed.tokens_made
        stake.speed.use_model(step_parameters(rules))

    def work(self, disk: Disk) -> None:
        stake = self.stake
        with ExitStack() as stack:
            weights = stack.enter_context(disk.weights(stake.member, self._rules, self.ended))
            stack.callback(self._generator.release)
            leases = Leases(stake.member, self._rules, stake.link, stake.ledger, stake.policies, stake.clock)
            asker = Asker(leases, stake.reports.called)
            loop = WorkLoop(stake, leases, asker, self._hand, self._generator, weights, self.leaving, self.ended)
            stake.prefetcher = stack.enter_context(Chore("prefetch", loop.prefetch, 60))
            stack.callback(setattr, stake, "prefetcher", None)  # it holds the loop, and so the engine
            stack.callback(self.ended.set)  # after a crash too, so that no download holds up the end
            loop.run()

    def is_over(self) -> bool:
        """Whether the pool has gone on to another run, or a lasting obstacle has come."""
        obstacle = self.stake.obstacle()
        return self.stake.runs.current is not self._rules or (obstacle is not None and obstacle[0] not in PASSING)

    def is_loading(self) -> bool:
        """Its first weights, for as long as they should take."""
        self._has_loaded |= self._generator.loaded is not None
        return not self._has_loaded and time.monotonic() - self._began_at < download_seconds(self._rules)

    def accepted_tokens(self) -> float:
        """By the pay that results promise, and never more than the node has made."""
        paid = (self.stake.reports.owed - self._owed_before) / max(self._rules.price_per_token, 1)
        return min(paid, self.stake.speed.tokens_made - self._made_before)

    def least_stay_seconds(self) -> float:
        if timings := self.stake.speed.timings:
            return _GROUPS_IN_A_STAY * sum(one.seconds for one in timings) / len(timings)
        return math.inf if self._hand.running_groups else 0

    def leave(self) -> None:
        """Repeat it until the shift ends. It cancels a download that no lease waits for."""
        if not self.leaving.is_set():
            self._leave_by = time.monotonic() + max(_LEAVING_SECONDS, self.least_stay_seconds())
            self.leaving.set()
        elif time.monotonic() > self._leave_by or (self._generator.loaded is None and not self._hand):
            self.ended.set()
