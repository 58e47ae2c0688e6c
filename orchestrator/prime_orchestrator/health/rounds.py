"""Notices background duties that keep failing, or hang."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import TypeVar

from sqlalchemy.exc import SQLAlchemyError

from prime_contracts.errors import ChainUnavailable, OutOfGasFunds
from prime_orchestrator.health.facts import FailingDuty
from prime_orchestrator.pay.waits import NeedsOperator

T = TypeVar("T")

FAILURES_TO_TELL = 3  # in a row
CHAIN_PATIENCE_SECONDS = 120  # RPC providers have short outages, and the pool rides them out
HUNG_SECONDS = 600


def name_fault(error: Exception) -> str:
    """Only its kind. An error's own text may hold a path, a URL or a peer's words, and the answer is public."""
    if isinstance(error, SQLAlchemyError):
        return f"the database gives an error ({type(error).__name__})"
    if isinstance(error, ChainUnavailable):
        return "the chain does not answer"
    if isinstance(error, OutOfGasFunds):
        return "its key has too little ETH for gas"
    if isinstance(error, NeedsOperator):
        return error.public
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return f"an error of the kind {type(error).__name__}"


@dataclass(frozen=True)
class _Streak:
    since: float
    failures: int
    fault: str
    patience_seconds: float


class Rounds:
    """Each duty's thread replaces only its own entries, so no reader waits for a lock."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._began_at: dict[str, float | None] = {}  # of the round that is under way
        self._streaks: dict[str, _Streak] = {}

    @property
    def names(self) -> list[str]:
        return list(self._began_at)

    def watch(self, duty: Callable[[], T]) -> Callable[[], T]:
        name = duty.__name__
        self._began_at[name] = None

        @wraps(duty)
        def watched() -> T:
            self._began_at[name] = began_at = self._clock()
            try:
                result = duty()
            except Exception as error:
                last = self._streaks.get(name) or _Streak(began_at, 0, "", 0)
                patience_seconds = CHAIN_PATIENCE_SECONDS if isinstance(error, ChainUnavailable) else 0
                self._streaks[name] = _Streak(last.since, last.failures + 1, name_fault(error), patience_seconds)
                raise
            else:
                self._streaks.pop(name, None)
                return result
            finally:
                self._began_at[name] = None

        return watched

    def failing(self, now: float) -> tuple[FailingDuty, ...]:
        found = []
        for name, began_at in self._began_at.copy().items():
            streak = self._streaks.get(name)
            if streak and streak.failures >= FAILURES_TO_TELL and now - streak.since >= streak.patience_seconds:
                found.append(FailingDuty(name, streak.since, streak.fault))
            elif began_at is not None and now - began_at > HUNG_SECONDS:
                found.append(FailingDuty(name, began_at, "it hangs"))
        return tuple(found)
