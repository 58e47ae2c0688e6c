"""The stake guard: watches the chain for a case, answers it, and keeps the evidence that an answer needs."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from prime_common.errors import PrimeError
from prime_common.p2p.client import Link
from prime_common.runtime.retrying import Chore
from prime_node.defence.appeal import Defence, replay_submission
from prime_node.pool.clock import Clock
from prime_node.pool.membership import PoolMember
from prime_node.pool.standing import Standing
from prime_node.state.disk import Disk
from prime_node.state.ledger import Ledger
from prime_node.work.weights import download_seconds

log = structlog.get_logger()

_EVIDENCE_SLACK_SECONDS = 3600


@contextmanager
def _patience(stop: threading.Event, seconds: float) -> Iterator[threading.Event]:
    """Set at a stop, or after that long: one pool's slow relay must not keep the machine from the others."""
    cancel, until = threading.Event(), time.monotonic() + seconds
    with Chore("patience", lambda: cancel.set() if stop.is_set() or time.monotonic() > until else None, 0.25):
        yield cancel


class CaseWatch:
    """Its two chores have their own threads and need no ledger, so neither the engine nor a pool delays an appeal."""

    def __init__(self, member: PoolMember, standing: Standing, link: Link) -> None:
        self.accused = threading.Event()
        self.watcher = Chore("watch", self._watch, standing.poll_seconds)
        self.defender = Chore("defend", self._defend, standing.poll_seconds)
        self._standing = standing
        self._defence = Defence(member.chain, link, member.key, member.state, member.settings.auto_appeal)

    def _watch(self) -> None:
        before = self._standing.case
        try:
            self._standing.refresh()
        finally:
            case = self._standing.case
            (self.accused.set if case else self.accused.clear)()
            if case and case != before:
                log.warning("case", case=case.id, status=case.status, deadline=case.deadline)
                self.defender.wake()

    def _defend(self) -> None:
        if case := self._standing.case:
            self._defence.press(case)


class StakeGuard(CaseWatch):
    def __init__(self, member: PoolMember, standing: Standing, link: Link, ledger: Ledger, disk: Disk) -> None:
        super().__init__(member, standing, link)
        self._member, self._ledger, self._disk = member, ledger, disk

    def wants_replay(self) -> bool:
        case = self._standing.case
        return case is not None and self._defence.wants_replay(case)

    def replay_case(self, stop: threading.Event) -> None:
        """Replays a case's submission, once. The daemon calls it between two shifts, when the device is free."""
        case = self._standing.case
        if case is None or not self.wants_replay() or not self._defence.begin(case):
            return
        try:
            submission = self._ledger.submission(case.submission_hash)
            if submission is None:
                raise PrimeError("This node has no record of the submission. If no record was lost, its key is stolen.")
            rules = self._member.runs.named(self._standing.pool, submission.assignment.rules_hash)
            gpus = self._member.settings.gpus
            with (
                _patience(stop, download_seconds(rules)) as cancel,
                self._disk.weights(self._member, rules, cancel) as weights,
            ):
                self._defence.conclude(case, replay_submission(submission, rules, weights, gpus))
        except Exception as error:  # the replay only informs the owner
            log.warning("cannot replay", case=case.id, cause=str(error), exc_info=not isinstance(error, PrimeError))
            self._defence.conclude(case, str(error) or type(error).__name__)

    def prune_records(self, settled_before: float, max_bytes: int, clock: Clock) -> None:
        """Drops nothing while a case may be open, since its evidence must stay, or by a clock that may be wrong."""
        if self._standing.is_fresh() and not self._standing.case and clock.is_right():
            expired_before = time.time() - self._member.parameters.evidence_max_age - _EVIDENCE_SLACK_SECONDS
            self._ledger.prune(expired_before, settled_before, max_bytes)
