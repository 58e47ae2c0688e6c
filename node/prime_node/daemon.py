"""Wires the work loop, the stake guard and the pay checks together, and runs them."""

import threading
from contextlib import ExitStack, closing

from prime_common.p2p.client import Link
from prime_common.runtime.retrying import Chore
from prime_node.defence.guard import StakeGuard
from prime_node.pay.reclaiming import Reclaimer
from prime_node.pay.watch import PayWatch
from prime_node.pool.clock import Clock
from prime_node.pool.heartbeat import Policies, Reports
from prime_node.pool.membership import PoolMember
from prime_node.pool.standing import Standing
from prime_node.state.activity import Activity
from prime_node.state.ledger import Ledger
from prime_node.work.asking import Asker
from prime_node.work.generator import Generator
from prime_node.work.hand import Hand
from prime_node.work.leases import Leases
from prime_node.work.loop import WorkLoop
from prime_node.work.outbox import Outbox, Packer
from prime_node.work.speed import Speed
from prime_node.work.weights import Weights, disk_cap, records_budget


def run_daemon(member: PoolMember, generator: Generator, packer: Packer, stop: threading.Event) -> None:
    """Only `stop` ends it, whatever a peer says or fails to say: it must be running to answer a false accusation."""
    rules = member.terms.rules
    cap_bytes = disk_cap(rules, member.settings.max_disk_gib)
    record_bytes = records_budget(rules, cap_bytes)
    standing = Standing(member.chain, member.parameters, member.pool, member.node)
    with ExitStack() as stack:
        ledger = stack.enter_context(closing(Ledger(member.state.ledger_path)))
        activity = stack.enter_context(closing(Activity(ledger)))
        weights = Weights(member.state.weights_path, lambda: standing.pool.relays, rules, cap_bytes, stop)
        stack.callback(weights.close)
        link = stack.enter_context(Link(member.key, member.terms.orchestrator, lambda: standing.pool.endpoints))
        policies, clock = Policies(ledger), Clock(link, member.parameters.clock_skew)
        reports = Reports(
            link, ledger, member.terms, policies, member.is_validator, member.settings.max_unsettled_seconds
        )

        def beat() -> float:
            newest, frauds = policies.newest, ledger.totals().fraud
            pause_seconds = reports.beat()
            reclaimer.take(reports.gaps)
            if policies.newest != newest:
                prefetcher.wake()
            if ledger.totals().fraud > frauds:
                guard.watcher.wake()
            return pause_seconds

        def prune_if_full() -> None:
            if ledger.size_bytes() > record_bytes:
                pruner.wake()

        heart, reclaimer = Chore("heartbeat", beat, 5), Reclaimer(link, ledger)
        guard = StakeGuard(member, standing, link, ledger, weights)
        pay = PayWatch(member, standing, reports, clock, ledger)
        leases = Leases(member, link, ledger, policies, clock)
        outbox = Outbox(member, link, ledger, packer, prune_if_full)
        speed = Speed(ledger)
        stack.callback(speed.save)
        asker, hand = Asker(leases, reports.called), Hand(generator, speed, clock, rules.max_tokens)
        work = leases, asker, hand, generator, weights, outbox
        loop = WorkLoop(*work, policies, standing, clock, reports, heart, guard, pay, activity, stop)
        prefetcher = Chore("prefetch", loop.prefetch, 60)
        pruner = Chore("prune", lambda: guard.prune_records(pay.settlements.settled_before, record_bytes, clock), 10)
        for chore in (guard.watcher, guard.defender, heart, outbox.sender, prefetcher, pruner, *pay.chores):
            stack.enter_context(chore)
        stack.enter_context(reclaimer.sender)
        stack.enter_context(Chore("clock", clock.look))
        stack.enter_context(Chore("speed", speed.save, 60))
        stack.enter_context(Chore("report", activity.save))
        stack.callback(stop.set)  # after a crash too, so that no download holds up the exit
        loop.run()
