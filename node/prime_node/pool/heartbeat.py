"""The heartbeat, and what its replies tell the node: results, the newest policy version and the run's end."""

import math
import threading
import time
from collections.abc import Callable, Sequence

import structlog

from prime_common.p2p.client import Link
from prime_common.protocol.base import Address, Hash
from prime_common.protocol.group import PolicyVersion
from prime_common.protocol.leases import MAX_PACE_SECONDS, Terms
from prime_common.protocol.messages import Gap, Heartbeat, Result
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.work import Assignment
from prime_common.text import printable
from prime_contracts.units import TOKEN
from prime_node import metrics
from prime_node.pay.earnings import amount_owed, fate_of, follows_own_fault, was_settled
from prime_node.state.efforts import Effort, Fate
from prime_node.state.ledger import Ledger

log = structlog.get_logger()

HEARTBEAT_SECONDS = 3  # with an orchestrator that holds none
_BETWEEN_HOLDS_SECONDS = 0.1
_FULL_PAGE = 100
_POLICIES_KEPT = 16
_MAX_GROUP_TOKENS = 2**32
_MAX_RESULT_BYTES = 2**17  # nine verdicts on the largest group


class Policies:
    """The last few versions that the orchestrator announced, with their references.

    They are kept on disk, because a lease that is repeated after a restart may name a version that is no longer the
    newest.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._known = [PolicyVersion.decode(text) for text in ledger.note("policies") or ()]
        self._lock = threading.Lock()
        self.newest: PolicyVersion | None = None
        self.run: Hash | None = ledger.note("policies_run")  # that they are of, as a lease names it

    def learn(self, policy: PolicyVersion | None, run: Hash | None = None, older: Sequence[PolicyVersion] = ()) -> None:
        with self._lock:
            if run != self.run:  # each run numbers its versions afresh
                self._known, self.newest, self.run = [], None, run
                self._ledger.set_note("policies", [])
                self._ledger.set_note("policies_run", run)
            self.newest = policy or self.newest
            for told in (*older, policy):
                if told and told not in self._known:
                    others = [known for known in self._known if known.version != told.version]
                    self._known = [*others, told][-_POLICIES_KEPT:]
                    self._ledger.set_note("policies", [known.encode().decode() for known in self._known])

    def find(self, assignment: Assignment) -> PolicyVersion | None:
        named = assignment.policy_version, assignment.policy_hash
        return next((known for known in self._known if (known.version, known.hash) == named), None)

    def has_missed(self, version: int) -> bool:
        """Whether the version is older than the newest, and the node has no record of it."""
        older = self.newest is not None and version < self.newest.version
        return older and all(known.version != version for known in self._known)


class Reports:
    def __init__(
        self,
        link: Link,
        ledger: Ledger,
        terms_of: Callable[[Hash], Terms],
        policies: Policies,
        is_validator: Callable[[Address], bool],
        final_seconds: float = math.inf,
    ) -> None:
        """After `final_seconds`, nobody can take a settled accept back: old pay would then cover for new debts."""
        self.finished = False
        self.owed = ledger.totals().owed
        self.called = threading.Event()  # the pool may have work for this node. The work loop clears it.
        self.awaits_turns = False  # news may then follow news, and each pause would leave the engine idle
        self._news = ""
        self.gaps: tuple[Gap, ...] = ()
        self.epoch_seconds: float | None = None
        self._link, self._ledger, self._terms_of, self._policies = link, ledger, terms_of, policies
        self._is_validator, self._final_seconds = is_validator, final_seconds

    def beat(self) -> float:
        """Returns the seconds until the next beat."""
        before, news = self._ledger.totals().sequence, self._news
        self._news = ""  # after a failure, the next one is answered at once
        report = self._link.call(Heartbeat(results_after=before, filled_until=self._ledger.filled_until(), news=news))
        self.finished, self.gaps = report.finished, report.gaps or ()
        self._policies.learn(report.policy, report.rules_hash)
        for result in report.results:
            if result.sequence > self._ledger.totals().sequence:
                self._take(result)
        # Set last, since the pay checks wait for it: work must not look overdue while its result is still unread.
        self.epoch_seconds = max(report.epoch_seconds, 0)
        totals = self._ledger.totals()
        self.owed = totals.owed
        metrics.EARNED.set(self, totals.owed / TOKEN)
        if report.news is not None:
            if not news or report.news != news:
                self.called.set()
            self._news = report.news
            return 0 if self.awaits_turns and report.news != news else _BETWEEN_HOLDS_SECONDS
        if len(report.results) >= _FULL_PAGE and totals.sequence > before:
            return 0
        return max(min(report.next_seconds, MAX_PACE_SECONDS), HEARTBEAT_SECONDS)

    def _take(self, result: Result) -> None:
        name, now = result.submission_hash, time.time()
        final = self._ledger.was_accepted_before(name, now - self._final_seconds) and was_settled(self._ledger, name)
        # Unsettled results are never pruned, so invented ones could fill the disk.
        if final or not self._ledger.expects(name):
            self._ledger.skip(result)
            return
        result = result.model_copy(update={"detail": printable(result.detail[:500])})
        if len(result.encode()) > _MAX_RESULT_BYTES:
            result = result.model_copy(update={"verdicts": ()})
        terms = self._terms_of(name)
        rules = terms.rules
        fate, cause = fate_of(result, terms, self._is_validator), str(result.reason or result.outcome)
        if fate is Fate.WITHHELD and follows_own_fault(self._ledger, result):
            fate = Fate.EXCUSED
        effort, owed_before = self._ledger.effort(name), self._ledger.owed_for(name)
        owed = amount_owed(result, fate, owed_before, effort.tokens if effort else 0, rules)
        if effort is None and owed_before:  # an accept that is taken back is a loss, even if its row was pruned
            effort = Effort(0, 0, min(owed_before // max(rules.price_per_token, 1), _MAX_GROUP_TOKENS), Fate.ACCEPTED)
        if effort:
            if fate is Fate.WITHHELD and (effort.fate, effort.cause) == (Fate.EXCUSED, Reason.LATE):
                fate = Fate.EXCUSED  # by its receipt
            self._ledger.set_effort(name, effort.after(fate, cause, now))
        self._ledger.record(result, owed, now)
        # One label for all unknown reasons, or an orchestrator could fill the memory with series.
        reason = "other" if result.reason and not result.reason.is_known else result.reason
        metrics.RESULTS.labels(result.outcome, reason or "").inc()
        if result.outcome is not Outcome.ACCEPT:
            facts = {"outcome": result.outcome, "reason": result.reason, "detail": result.detail}
            log.warning("submission not accepted", submission=result.submission_hash, **facts)
