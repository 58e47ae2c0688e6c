"""A shift: the machine's work for one run of one pool, with the engine and the weights that it takes."""

import threading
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
from prime_node.work.loop import WorkLoop


class Shift:
    """It ends by itself when a lasting obstacle comes. Other threads may read it, and end it."""

    def __init__(self, stake: Stake, rules: Rules, engine_factory: EngineFactory) -> None:
        self.stake, self.rules = stake, rules
        self.leaving = threading.Event()  # it asks for no more leases, and ends once those in hand are done
        self.ended = threading.Event()  # it ends as at a stop
        settings = stake.member.settings
        self.generator = Generator(partial(open_engine, engine_factory, settings, rules), rules, settings.batch_groups)
        self.hand = Hand(self.generator, stake.speed, stake.clock, rules.max_tokens)

    def work(self, disk: Disk) -> None:
        stake = self.stake
        with ExitStack() as stack:
            weights = stack.enter_context(disk.weights(stake.member, self.rules, self.ended))
            stack.callback(self.generator.release)
            leases = Leases(stake.member, self.rules, stake.link, stake.ledger, stake.policies, stake.clock)
            asker = Asker(leases, stake.reports.called)
            loop = WorkLoop(stake, leases, asker, self.hand, self.generator, weights, self.leaving, self.ended)
            stake.prefetcher = stack.enter_context(Chore("prefetch", loop.prefetch, 60))
            stack.callback(setattr, stake, "prefetcher", None)  # it holds the loop, and so the engine
            stack.callback(self.ended.set)  # after a crash too, so that no download holds up the end
            loop.run()
