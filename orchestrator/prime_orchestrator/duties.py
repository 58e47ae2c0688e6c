"""The orchestrator's background work. Each duty is safe to repeat, and runs on a thread of its own."""

from collections.abc import Callable

from prime_common import shardcast
from prime_orchestrator.cases.breaker import hold_accusations
from prime_orchestrator.cases.watcher import CaseWatcher
from prime_orchestrator.context import Context
from prime_orchestrator.health.monitor import Monitor
from prime_orchestrator.leasing.issue import expire_leases
from prime_orchestrator.monitoring.announcing import Announcer
from prime_orchestrator.monitoring.reporting import Reporter
from prime_orchestrator.monitoring.webhooks import Webhooks
from prime_orchestrator.pay.gas import GasRepayer
from prime_orchestrator.pay.outcome import record_outcome
from prime_orchestrator.pay.settlement import settle
from prime_orchestrator.runs import list_earlier_runs
from prime_orchestrator.verdicts.advances import awaits_reclaims
from prime_orchestrator.verdicts.pruning import give_up_without_weights, needed_versions, prune_payloads
from prime_orchestrator.verdicts.queue import conclude_overdue, read_panel


class Duties:
    def __init__(self, context: Context, origin: shardcast.Store) -> None:
        self._context, self._origin = context, origin
        self._weights = shardcast.Store(context.run.plan.store_path)
        self.watcher = CaseWatcher(context)
        self.repayer = GasRepayer(context, self.watcher)
        self.webhooks = Webhooks(context.database, context.run.settings.webhook_urls, context.clock)
        self.monitor = Monitor(context)
        self.reporter = Reporter(self.monitor)
        self.announcer = Announcer(context, self.watcher, self.monitor, self.webhooks)

    def all(self) -> list[Callable[[], None]]:
        cases = [self.watcher.read_cases, self.watcher.follow_cases, self.repayer.repay_gas]
        cases.append(self._context.appeals.relay_appeals)
        announcing = [self.announcer.announce_cases, self.announcer.announce_stalls, self.announcer.announce_troubles]
        announcing += [self.webhooks.call_webhooks, self.monitor.observe, self.reporter.report_health]
        return [self.read_chain, self.keep_time, self.settle, self.record_outcome, self.prune, *cases, *announcing]

    def read_chain(self) -> None:
        self._context.members.refresh()

    def keep_time(self) -> None:
        context, versions = self._context, self._context.weights.versions()
        context.nodes.save_uptime(context.database)
        with context.database.transaction() as db:
            expire_leases(db, context.run, context.clock())
            give_up_without_weights(db, context.run, versions, context.clock())
            conclude_overdue(db, context.run, read_panel(context), context.clock())
            hold_accusations(db, context.clock())

    def settle(self) -> None:
        settle(self._context, self._origin)

    def record_outcome(self) -> None:
        record_outcome(self._context, self._origin)

    def prune(self) -> None:
        self._weights.mend()
        if self._context.run.charter:
            self._origin.mend()
        if (cases := self.watcher.of_pool()) is None:
            return  # any submission may be the evidence of a case that is not yet known
        run, in_cases = self._context.run, {case.submission_hash for case in cases if not case.closed}
        with self._context.database.transaction() as db:
            if awaits_reclaims(db, run, self._context.clock()):
                return  # what comes back with no verdict needs its weights
            list_earlier_runs(db, run, self._origin, in_cases)
            needed = needed_versions(db, in_cases)
            prune_payloads(db, run, in_cases, self._context.clock())
        self._weights.prune(max(run.settings.keep_versions, run.rules.max_lag + 2), needed)
