"""Which of its pools the machine serves. It goes by a pool's word only until it has seen what the pool pays.

It reads no clock and no peer: the daemon tells it the time, the bids and how the shift goes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

MARGIN = 1.25  # by which another pool must be better, since a move costs a load
_PATIENCE = 0.1  # of a stay, with a pool that says that it has no work, or does not answer
_STAYS_REMEMBERED = 3
_LONGEST_MEMORY_SECONDS = 86_400


class Bid(NamedTuple):
    price_per_token: int
    tokens_per_second: float  # that the pool promises this node. 0 if it cannot use the node now.


class _Experience(NamedTuple):
    tokens_per_second: float  # that the pool accepted
    made_at: float
    strikes: int  # visits in a row that brought less than half of the promise


@dataclass
class _Visit:
    pool: int
    since: float  # the start of the stay that is being measured
    strikes_before: int
    promise: float = 0  # the highest
    accepted_before: float = 0
    judged: bool = False
    promised_at: float = 0


class Rota:
    def __init__(self, stay_seconds: float) -> None:
        self._stay_seconds = stay_seconds
        self._records: dict[int, _Experience] = {}
        self._visit: _Visit | None = None

    def best(self, bids: Mapping[int, Bid], now: float) -> int | None:
        """Of pools that were all worth nothing, the one that was tried longest ago."""

        def merit(pool: int) -> tuple[float, bool, float, int]:
            bid, record = bids[pool], self._records.get(pool)
            waited = now - record.made_at if record else float("inf")
            return self._worth(pool, bid, now), bid.tokens_per_second > 0, waited, bid.price_per_token

        return max(bids, key=merit, default=None)

    def arrive(self, pool: int, now: float) -> None:
        record = self._records.get(pool)
        self._visit = _Visit(pool, now, record.strikes if record else 0, promised_at=now)

    def restart_stay(self, now: float) -> None:
        """While the weights load, which is no measure of the pool."""
        if self._visit and not self._visit.judged:
            self._visit.since = now

    def review(self, bids: Mapping[int, Bid], accepted: float, least_seconds: float, now: float) -> int | None:
        """The pool to move to, if any. `accepted` is this visit's tokens. Slow groups need `least_seconds`."""
        visit = self._visit
        assert visit
        own = bids.get(visit.pool, Bid(0, 0))
        if own.tokens_per_second:
            visit.promise, visit.promised_at = max(visit.promise, own.tokens_per_second), now
        if now - visit.since >= max(self._stay_seconds, least_seconds):
            self._judge(visit, accepted, now)
        others = {pool: bid for pool, bid in bids.items() if pool != visit.pool and bid.tokens_per_second}
        if (other := self.best(others, now)) is None:
            return None
        if now - visit.promised_at >= _PATIENCE * self._stay_seconds:
            return other
        if not visit.judged:
            return None
        worth = own.price_per_token * self._records[visit.pool].tokens_per_second
        if not own.tokens_per_second:  # it has a little longer to recover
            return None
        return other if not worth or self._worth(other, others[other], now) > MARGIN * worth else None

    def depart(self, accepted: float, now: float, blameless: bool = False) -> None:
        """A visit that the pool cut short counts too, or a pool could call the node back again and again."""
        visit, self._visit = self._visit, None
        if visit and not visit.judged and not blameless:
            self._judge(visit, accepted, now)

    def _judge(self, visit: _Visit, accepted: float, now: float) -> None:
        rate = max(accepted - visit.accepted_before, 0) / max(now - visit.since, 1)
        if visit.judged and rate:  # one lean stay among good ones is no reason to move
            rate = (rate + self._records[visit.pool].tokens_per_second) / 2
        self._records[visit.pool] = _Experience(rate, now, visit.strikes_before + 1 if rate <= visit.promise / 2 else 0)
        visit.since, visit.accepted_before, visit.judged = now, accepted, True

    def _worth(self, pool: int, bid: Bid, now: float) -> float:
        """Each broken promise doubles the time for which the node believes its own record instead."""
        rate = bid.tokens_per_second
        if rate and (record := self._records.get(pool)):
            memory_seconds = _STAYS_REMEMBERED * self._stay_seconds * 2 ** min(max(record.strikes - 1, 0), 32)
            if now - record.made_at < min(memory_seconds, _LONGEST_MEMORY_SECONDS):
                rate = record.tokens_per_second
        return bid.price_per_token * rate
