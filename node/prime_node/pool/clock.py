"""This machine's clock against the orchestrator's, which dates every lease."""

import threading
import time
from dataclasses import dataclass

from prime_common.p2p.client import Link
from prime_common.protocol.messages import GetRules
from prime_node.pool.membership import format_period

SYNC_ADVICE = "Turn on time sync: timedatectl set-ntp true"
LOOK_SECONDS = 2  # between two looks for a jump, which need no request
_WRONG_SECONDS = 30  # between two readings of a wrong clock, since the orchestrator's may be the one that is put right
_RIGHT_SECONDS = 3600
_JUMP_SECONDS = 1


@dataclass(frozen=True)
class ClockReading:
    offset_seconds: float  # how far this machine is ahead
    round_trip_seconds: float
    taken_at: float  # by the monotonic clock
    wall_time: float

    def is_within(self, tolerance_seconds: float) -> bool:
        """The orchestrator read its clock at some moment of the round trip, so a slow reply is no fault."""
        return abs(self.offset_seconds) - self.round_trip_seconds / 2 <= tolerance_seconds

    def age_seconds(self) -> float:
        return time.monotonic() - self.taken_at

    def still_holds(self) -> bool:
        """False once the clock has been set, or the machine has slept."""
        return abs(time.time() - self.wall_time - self.age_seconds()) < _JUMP_SECONDS

    def describe(self) -> str:
        side = "ahead of" if self.offset_seconds > 0 else "behind"
        return f"{format_period(round(abs(self.offset_seconds)))} {side} the orchestrator's"


def read_clock(link: Link) -> ClockReading:
    sent_at = time.monotonic()
    theirs = link.call(GetRules()).time
    taken_at, ours = time.monotonic(), time.time()
    round_trip_seconds = taken_at - sent_at
    return ClockReading(ours - round_trip_seconds / 2 - theirs, round_trip_seconds, taken_at, ours)


class Clock:
    """It is right, wrong, or neither: before the first reading, and from a jump until the next reading."""

    def __init__(self, link: Link, tolerance_seconds: int) -> None:
        self._link, self._tolerance_seconds = link, tolerance_seconds
        self._reading: ClockReading | None = None
        self._lock = threading.Lock()

    def look(self) -> float:
        """Takes a reading if one is due. Returns the seconds until the next look."""
        with self._lock:
            reading = self._current()
            if reading is None or reading.age_seconds() > (_RIGHT_SECONDS if self.is_right() else _WRONG_SECONDS):
                self._reading = read_clock(self._link)
        return LOOK_SECONDS

    def read(self) -> ClockReading:
        with self._lock:
            self._reading = read_clock(self._link)
            return self._reading

    def is_right(self) -> bool:
        return (reading := self._current()) is not None and reading.is_within(self._tolerance_seconds)

    def pool_time(self) -> float:
        """The orchestrator's time, by the last reading."""
        return time.time() - (reading.offset_seconds if (reading := self._current()) else 0)

    def complaint(self) -> str | None:
        if (reading := self._current()) is None or reading.is_within(self._tolerance_seconds):
            return None
        return (
            f"This machine's clock is {reading.describe()}, so the node takes no leases until the two agree. "
            f"{SYNC_ADVICE}. If this clock is right, tell the pool's operator."
        )

    def _current(self) -> ClockReading | None:
        reading = self._reading
        return reading if reading and reading.still_holds() else None
