"""Gathers the facts in the background, so that asking for the run's health never waits for the database."""

import threading
from collections import deque
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from prime_common.protocol.messages import Health
from prime_orchestrator.context import Context
from prime_orchestrator.health.diagnosis import diagnose, is_resting
from prime_orchestrator.health.facts import Books, Facts, read_books
from prime_orchestrator.health.outlook import Outlooks
from prime_orchestrator.health.rounds import Rounds, name_fault

DATABASE_PATIENCE_SECONDS = 30
SPEED_SECONDS = 60  # the speed of verification is a mean over this long


class _Reading(NamedTuple):
    books: Books | None
    fault: str = ""
    tokens_per_second: float | None = None


class Monitor:
    def __init__(self, context: Context) -> None:
        self.rounds = Rounds(context.clock)
        self._context = context
        self._lock = threading.Lock()
        self._reading_since: float | None = None
        self._transaction: tuple[int | None, float] = (None, 0)  # under way, and when it was first seen
        self._working_since = context.run.started_at
        self._accepted: deque[tuple[float, int]] = deque()  # times, with the tokens accepted until then
        self._outlooks = Outlooks()
        self.answer_afresh()

    def observe(self) -> None:
        """A duty. Its failure is kept for the answer, and then raised for the log."""
        context = self._context
        with self._lock:
            self._reading_since = context.clock()
            if (under_way := context.database.transaction_under_way()) != self._transaction[0]:
                self._transaction = (under_way, self._reading_since)
            if is_resting(context.mode, context.members.view.pool.status):
                self._working_since = self._reading_since
            try:
                with context.database.snapshot() as db:
                    books = read_books(db, context)
                self._last = _Reading(books, tokens_per_second=self._measure_speed(books))
            except Exception as error:
                self._last = _Reading(None, name_fault(error))
                raise
            finally:
                self._reading_since = None
                context.outlook = self._outlooks.read(context.run.plan, self._last.books, self.answer())

    def answer(self) -> Health:
        """What it takes from the database is as old as the last round of `observe`."""
        context, now, since = self._context, self._context.clock(), self._reading_since
        hangs = since is not None and now - since > DATABASE_PATIENCE_SECONDS
        last = _Reading(None, "it does not answer") if hangs else self._last
        number, seen_at = self._transaction
        if number and number == context.database.transaction_under_way() and now - seen_at > DATABASE_PATIENCE_SECONDS:
            last = _Reading(None, "one transaction holds up all others")
        facts = Facts(
            time=now,
            steps=context.run.plan.steps,
            stall_seconds=context.run.settings.stall_seconds,
            mode=context.mode,
            pool_status=context.members.view.pool.status,
            chain_readable=not context.members.stale,
            holdup=context.weights.holdup,
            working_since=self._working_since,
            failing_duties=self.rounds.failing(now),
            books=last.books,
            database_fault=last.fault,
            verified_tokens_per_second=last.tokens_per_second,
            next_run=context.next_run.number if context.next_run else None,
        )
        return diagnose(facts)

    def answer_afresh(self) -> Health:
        with suppress(Exception):  # the answer names the fault, and the duty logs it
            self.observe()
        return self.answer()

    def _measure_speed(self, books: Books) -> float | None:
        """A recheck takes accepted tokens back. That is no negative speed, so only the rises count."""
        samples = self._accepted
        if samples and books.time < samples[-1][0]:  # the clock was set back
            samples.clear()
        samples.append((books.time, books.accepted_tokens))
        while len(samples) > 2 and samples[1][0] <= books.time - SPEED_SECONDS:
            samples.popleft()
        tokens = sum(max(after - before, 0) for (_, before), (_, after) in pairwise(samples))
        return tokens / seconds if (seconds := books.time - samples[0][0]) > 0 else None
