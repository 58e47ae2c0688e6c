"""When the node asks for leases. A request travels on a thread of its own, so that the engine never waits for it."""

import threading
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future, wait

import structlog

from prime_common.errors import PrimeError
from prime_common.protocol.base import Hash
from prime_common.protocol.leases import MAX_PACE_SECONDS
from prime_common.protocol.messages import Work
from prime_common.runtime.retrying import Backoff
from prime_common.runtime.threads import beside
from prime_node.work.leases import Leases

log = structlog.get_logger()

LEAST_PAUSE_SECONDS = 0.2


class Asker:
    """It asks when the pool has called, when the pause that the pool set is over, or after it was given leases."""

    def __init__(self, leases: Leases, called: threading.Event) -> None:
        self.why_idle: str | Exception | None = None  # the last request's end, if it brought no lease
        self._leases, self._called = leases, called
        self._reply: Future[Work] | None = None
        self._next_at, self._backoff = 0.0, Backoff()
        self._only_turns_of: Collection[Hash] | None = None  # if the last request was for no new group

    def is_due(self) -> bool:
        return self._reply is None and (self._called.is_set() or time.monotonic() >= self._next_at)

    def is_out_of_line(self) -> bool:
        """After a request for turns alone, the pool does not call the node for new groups."""
        return self._reply is None and self._only_turns_of is not None and not isinstance(self.why_idle, Exception)

    def is_asking(self) -> bool:
        return self._reply is not None

    def ask(self, capacity: int, in_hand: Sequence[Hash], episodes: Collection[Hash]) -> None:
        """With no capacity, it asks only for the next turns of these groups."""
        self._called.clear()
        self._only_turns_of = None if capacity else episodes
        self._reply = beside("ask", lambda: self._leases.request(capacity, in_hand))

    def collect(self) -> Work | None:
        """The reply, once it has come."""
        if self._reply is None or not self._reply.done():
            return None
        reply, self._reply = self._reply, None
        try:
            work = reply.result()
        except Exception as error:
            if str(error) != str(self.why_idle):
                log.warning(
                    "cannot ask for work", cause=str(error), exc_info=not isinstance(error, PrimeError | OSError)
                )
            self._pause(error, self._backoff.delay())
            return None
        self._backoff.reset()
        if (wanted := self._only_turns_of) is not None:  # the pool repeats any others, once the node asks for them
            turns = {name: lease for lease in work.leases if (name := lease.assignment.sampling.episode) in wanted}
            work = work.model_copy(update={"leases": tuple(turns.values())})
        if work.leases:
            self._pause(None, 0)
        else:
            seconds = min(max(work.retry_seconds, LEAST_PAUSE_SECONDS), MAX_PACE_SECONDS)
            self._pause(work.idle_reason or "The pool needs no work just now.", seconds)
        return work

    def hurry(self) -> None:
        """The node has let go of leases, which only a new request brings back. One under way still names them."""
        self.why_idle = None
        self._called.set()

    def wait(self, seconds: float) -> None:
        """Until the reply has come or a request is due, and at most this long."""
        if self._reply:
            wait([self._reply], seconds)
        else:
            self._called.wait(min(seconds, self._next_at - time.monotonic()))

    def _pause(self, why: str | Exception | None, seconds: float) -> None:
        self.why_idle, self._next_at = why, time.monotonic() + seconds
