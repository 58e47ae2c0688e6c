"""What runs for each stake, whichever pool the machine serves: its guard, its pay checks and its outbox."""

from contextlib import ExitStack, closing

from prime_common.p2p.client import Link
from prime_common.protocol.base import Hash
from prime_common.runtime.retrying import Chore
from prime_contracts.records import NodeStatus
from prime_node.defence.guard import CaseWatch, StakeGuard
from prime_node.pay.reclaiming import Reclaimer
from prime_node.pay.watch import PayWatch
from prime_node.pool.clock import Clock
from prime_node.pool.heartbeat import Policies, Reports
from prime_node.pool.membership import PoolMember
from prime_node.state.activity import Activity, State
from prime_node.state.disk import Disk
from prime_node.state.ledger import Ledger
from prime_node.work.outbox import Outbox, Packer
from prime_node.work.speed import Speed


def answer_cases(member: PoolMember, stack: ExitStack) -> None:
    """All that runs for a stake whose ledger does not open."""
    watch = CaseWatch(member, member.standing, stack.enter_context(_link(member)))
    stack.enter_context(watch.watcher)
    stack.enter_context(watch.defender)


def _link(member: PoolMember) -> Link:
    return Link(member.key, lambda: member.standing.pool.orchestrator, lambda: member.standing.pool.endpoints)


class Stake:
    """Its chores run until `stack` closes. Neither the guard nor the outbox needs the pool's rules."""

    def __init__(self, member: PoolMember, disk: Disk, packer: Packer, stack: ExitStack) -> None:
        self.member, self.standing, self.runs, self._disk = member, member.standing, member.runs, disk
        standing = member.standing
        self.ledger = ledger = stack.enter_context(closing(Ledger(member.state.ledger_path)))
        self.activity = stack.enter_context(closing(Activity(ledger)))
        self.link = link = stack.enter_context(_link(member))
        self.policies, self.clock = Policies(ledger), Clock(link, member.parameters.clock_skew)
        self.reports = Reports(
            link,
            ledger,
            lambda name: member.terms_of(self.runs.named(standing.pool, ledger.run_of(name))),
            self.policies,
            member.is_validator,
            member.settings.max_unsettled_seconds,
        )
        self.heart, self._reclaimer = Chore("heartbeat", self._beat, 5), Reclaimer(link, ledger)
        self.guard = StakeGuard(member, standing, link, ledger, disk)
        self.pay = PayWatch(member, standing, self.reports, self.clock, ledger)
        self.outbox = Outbox(member, link, ledger, packer, self._prune_if_full)
        self.speed = Speed(ledger)
        stack.callback(self.speed.save)
        self.prefetcher: Chore | None = None  # of the shift, while this pool is served
        self._pruner = Chore("prune", self._prune, 10)
        self._follower = Chore("follow", self._follow, 15)
        disk.add(member.state, self.runs)
        chores = [self.guard.watcher, self.guard.defender, *self.pay.chores, Chore("report", self.activity.save)]
        if member.node.status is not NodeStatus.WITHDRAWN:
            chores += [self._follower, self.heart, self.outbox.sender, self._reclaimer.sender, self._pruner]
            chores += [Chore("clock", self.clock.look), Chore("speed", self.speed.save, 60)]
        for chore in chores:
            stack.enter_context(chore)

    def obstacle(self) -> tuple[State, str] | None:
        """Why the node must not take this pool's leases now."""
        if obstacle := self.standing.obstacle() or self.runs.obstacle(self.standing.pool, self._served()):
            return obstacle
        if complaint := self.clock.complaint():
            return State.WRONG_CLOCK, complaint
        if complaint := self.pay.complaint():
            return State.UNPAID, complaint
        if self.reports.finished:
            follows = " The node joins the pool's next run by itself." if self.member.pool.steward else ""
            return State.FINISHED, f"The run is finished.{follows} To take the stake back: prime-worker leave"
        return None

    def _served(self) -> Hash | None:
        return None if self.reports.epoch_seconds is None else self.policies.run

    def _follow(self) -> float:
        self.runs.follow(self.standing.pool, self._served())
        return self.standing.poll_seconds / 8

    def _beat(self) -> float:
        run, newest, frauds = self.policies.run, self.policies.newest, self.ledger.totals().fraud
        pause_seconds = self.reports.beat()
        self._reclaimer.take(self.reports.gaps)
        if self.policies.newest != newest and (prefetcher := self.prefetcher):
            prefetcher.wake()
        if self.ledger.totals().fraud > frauds or self.policies.run != run:
            self.guard.watcher.wake()
            self._follower.wake()
        return pause_seconds

    def _prune_if_full(self) -> None:
        if self.ledger.size_bytes() > self._disk.ledger_bytes():
            self._pruner.wake()

    def _prune(self) -> None:
        self.guard.prune_records(self.pay.settlements.settled_before, self._disk.ledger_bytes(), self.clock)
        self._disk.tidy()
