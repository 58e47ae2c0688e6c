"""When each peer was last heard, and how often it must call. It is kept in memory, so a heartbeat writes nothing."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from sqlalchemy import bindparam, update

from prime_common.protocol.base import Address
from prime_common.protocol.leases import MAX_PACE_SECONDS
from prime_orchestrator.store.database import Database
from prime_orchestrator.store.tables import NodeRow

HEARTBEATS_PER_SECOND = 100  # of all nodes together
BEATS_TO_MISS = 3
_SAVE_SECONDS = 60  # a crash loses up to this much of each node's uptime
_SAVED_AT_ONCE, _SAVE_PAUSE_SECONDS = 500, 0.02  # every request waits for a write
_ADD_UPTIME = (
    update(NodeRow)
    .where(NodeRow.address == bindparam("node"))
    .values(last_seen=bindparam("seen"), online_seconds=NodeRow.online_seconds + bindparam("more"))
)


def pace_seconds(nodes: int, requests_per_second: float) -> float:
    """How long each node must wait between requests, to keep all of them together under that rate."""
    return min(nodes / requests_per_second, MAX_PACE_SECONDS)


class _Heard(NamedTuple):
    at: float  # by the orchestrator's clock
    patience_seconds: float
    silent_at: float  # monotonic


class Presence:
    """A peer is silent after `silence_seconds`, or later if its heartbeat is held or it was asked for fewer."""

    def __init__(self, silence_seconds: float, clock: Callable[[], float], staked: int = 0) -> None:
        self._silence_seconds, self._clock = silence_seconds, clock
        # Until its first heartbeat, a node may be keeping the slowest pace that the last process could have given it.
        self.reconnect_seconds = max(silence_seconds, BEATS_TO_MISS * pace_seconds(staked, HEARTBEATS_PER_SECOND))
        self._at_start = _Heard(0, 0, time.monotonic() + self.reconnect_seconds)
        self._heard: OrderedDict[Address, _Heard] = OrderedDict()  # heard longest ago first
        self._unsaved: dict[Address, tuple[float, float]] = {}  # when it was last heard, and its seconds online
        self._saved_at = 0.0
        self._lock = threading.Lock()

    def hear(self, peer: Address, within_seconds: float | None = None) -> None:
        """With `within_seconds`, it must call again that soon. Without, what it was last allowed stays in force."""
        with self._lock:
            now, moment, last = self._clock(), time.monotonic(), self._heard.get(peer, self._at_start)
            allowed = last.silent_at - moment if within_seconds is None else within_seconds
            patience_seconds = max(self._silence_seconds, allowed)
            self._heard[peer] = _Heard(now, patience_seconds, moment + patience_seconds)
            self._heard.move_to_end(peer)
            online_seconds = now - last.at if 0 < now - last.at <= last.patience_seconds else 0
            self._unsaved[peer] = (now, self._unsaved.get(peer, (0, 0))[1] + online_seconds)

    def expect(self, peer: Address, within_seconds: float) -> None:
        """It has no reason to stay quiet for longer, whatever it was allowed."""
        with self._lock:
            if heard := self._heard.get(peer):
                self._heard[peer] = heard._replace(silent_at=min(heard.silent_at, time.monotonic() + within_seconds))

    def __contains__(self, peer: Address) -> bool:
        return (heard := self._heard.get(peer)) is not None and heard.silent_at >= time.monotonic()

    def may_be_present(self, peer: Address) -> bool:
        """It is, or the orchestrator has only just started and has not heard from it yet."""
        return self._heard.get(peer, self._at_start).silent_at >= time.monotonic()

    def __len__(self) -> int:
        """Cheap enough for every request. Just after the pace has quickened, it may still count some silent peers."""
        with self._lock:
            while self._heard and (quietest := next(iter(self._heard))) not in self:
                del self._heard[quietest]
            return len(self._heard)

    def present(self) -> frozenset[Address]:
        with self._lock:
            return frozenset(peer for peer in self._heard if peer in self)

    def unsaved_seconds(self) -> float:
        """How far the stored uptime of a present node may be behind."""
        with self._lock:
            return _SAVE_SECONDS + max((heard.patience_seconds for heard in self._heard.values()), default=0)

    def save_uptime(self, database: Database) -> None:
        """Writes what has been counted, if the last write is old enough."""
        with self._lock:
            if not self._unsaved or 0 <= self._clock() - self._saved_at < _SAVE_SECONDS:
                return
            rows = [{"node": node, "seen": seen, "more": more} for node, (seen, more) in self._unsaved.items()]
            self._unsaved, self._saved_at = {}, self._clock()
        for start in range(0, len(rows), _SAVED_AT_ONCE):
            time.sleep(_SAVE_PAUSE_SECONDS if start else 0)  # the database's lock does not make threads take turns
            with database.transaction() as db:
                db.connection().execute(_ADD_UPTIME, rows[start : start + _SAVED_AT_ONCE])
