"""What the daemon is doing, for the log, the metrics and `prime-worker status`."""

import json
import threading
import time
from collections import deque
from enum import StrEnum
from typing import Literal

import structlog

from prime_common.errors import PrimeError
from prime_common.protocol.base import Count, Document
from prime_common.text import printable
from prime_node import metrics
from prime_node.state.ledger import Ledger

log = structlog.get_logger()

REPORT_SECONDS = 2
KEEP_ALIVE_SECONDS = 10
_STALE_SECONDS = 35
_RATE_WINDOW_SECONDS = 300


class State(StrEnum):
    STARTING = "starting"
    WORKING = "working"
    DOWNLOADING = "downloading"
    IDLE = "idle"
    STANDBY = "standby"
    WAITING = "waiting"
    UNFIT = "unfit"
    WRONG_CLOCK = "wrong-clock"
    REFUSING = "refusing"
    OUTDATED = "outdated"
    ENGINE_FAULT = "engine-fault"
    UNPAID = "unpaid"
    ACCUSED = "accused"
    PAUSED = "paused"
    FINISHED = "finished"
    UNBONDING = "unbonding"
    SLASHED = "slashed"
    WITHDRAWN = "withdrawn"
    UNREGISTERED = "unregistered"
    STOPPED = "stopped"


# The states of a healthy node change too often to log.
_ROUTINE = (State.WORKING, State.DOWNLOADING, State.IDLE)


class Snapshot(Document):
    format: Literal[1] = 1
    state: State
    detail: str = ""
    policy_version: Count | None = None
    tokens_per_second: float = 0
    updated_at: float = 0

    def is_live(self) -> bool:
        return self.state is not State.STOPPED and abs(time.time() - self.updated_at) < _STALE_SECONDS


class Activity:
    def __init__(self, ledger: Ledger) -> None:
        self.policy_version: int | None = None
        self._ledger = ledger
        self._now = (State.STARTING, "")
        self._halt = self._saved_halt = read_halt(ledger)
        self._batches: deque[tuple[float, float, int]] = deque(maxlen=1000)
        self._saved: Snapshot | None = None
        self._saved_at = 0.0
        self._lock = threading.Lock()

    def set(self, state: State, detail: str = "") -> None:
        detail = printable(detail[:500])
        if state is State.ENGINE_FAULT:  # before the state, so that `status` never shows that without its cause
            self._halt = detail
        elif state in (State.WORKING, State.IDLE):
            self._halt = None
        previous, self._now = self._now, (state, detail)
        if self._now != previous and not (state in _ROUTINE and previous[0] in _ROUTINE):
            log.info("state", state=state, detail=self._now[1])
        export_state(self, state)

    def count_tokens(self, tokens: int, seconds: float) -> None:
        """Those of groups that ended together, and the time spent generating since the last did."""
        metrics.TOKENS.inc(tokens)
        metrics.GENERATION_SECONDS.inc(seconds)
        with self._lock:
            self._batches.append((time.monotonic(), seconds, tokens))

    def save(self) -> float:
        """Writes the snapshot if it changed, or to show that the daemon lives. Returns the seconds until the next."""
        with self._lock:
            state, detail = self._now
            if (halt := self._halt) != self._saved_halt:
                self._ledger.set_note("halt", halt)
                self._saved_halt = halt
            rate = self._rate() if state in _ROUTINE else 0
            snapshot = Snapshot(state=state, detail=detail, policy_version=self.policy_version, tokens_per_second=rate)
            if snapshot != self._saved or time.monotonic() - self._saved_at > KEEP_ALIVE_SECONDS:
                self._ledger.set_note("activity", snapshot.model_dump(mode="json") | {"updated_at": time.time()})
                self._saved, self._saved_at = snapshot, time.monotonic()
        return REPORT_SECONDS

    def close(self) -> None:
        self.set(State.STOPPED)
        try:
            self.save()
        except PrimeError as error:
            log.warning("cannot record that the node has stopped", cause=str(error))

    def _rate(self) -> float:
        """Tokens a second of late. Idle spells count, since they earn nothing."""
        if not self._batches:
            return 0
        last_end, last_seconds, _ = self._batches[-1]
        if time.monotonic() - last_end > _RATE_WINDOW_SECONDS + 2 * last_seconds:
            return 0
        recent = [batch for batch in self._batches if batch[0] >= last_end - _RATE_WINDOW_SECONDS]
        seconds = last_end - recent[0][0] + recent[0][1]
        return round(sum(tokens for _, _, tokens in recent) / max(seconds, 1e-6), 1)


def export_state(stake: object, state: State | None) -> None:
    for known in State:
        metrics.STATE.set(stake, known is state, known)


def read_halt(ledger: Ledger) -> str | None:
    """The engine's last fault, unless the node has worked or asked for work since. It outlasts the daemon."""
    note = ledger.note("halt")
    return str(note) if note else None


def read_snapshot(ledger: Ledger) -> Snapshot | None:
    note = ledger.note("activity")
    return Snapshot.decode(json.dumps(note), "The node's saved activity") if note else None
