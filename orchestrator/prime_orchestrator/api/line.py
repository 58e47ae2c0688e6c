"""A private socket on which the API's process asks the writer one fixed question.

The question is a single byte, so the writer parses nothing from the process that faces the internet.
"""

import asyncio
import pickle
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Generic, TypeVar

from starlette.exceptions import HTTPException

from prime_common.runtime.rates import RateLimit, warn_sparingly

T = TypeVar("T")

PATIENCE_SECONDS = 5
SILENT = "The orchestrator does not answer."
_CPU_SHARE = 0.02
_BURST_SECONDS = 5
_MAX_PAUSE_SECONDS = 1


def answer_line(end: socket.socket, read: Callable[[], object]) -> None:
    """The writer's end, until the other closes. Past its share of a core, it pauses between answers."""
    pace = RateLimit(_CPU_SHARE, _BURST_SECONDS)
    with suppress(ConnectionError), end, end.makefile("wb") as file:
        while end.recv(1):
            began = time.thread_time()
            try:
                answer = read()
            except Exception as error:
                warn_sparingly("the orchestrator cannot answer its API", cause=type(error).__name__)
                answer = None
            pickle.dump(answer, file)  # it writes every 64 KiB, and other threads run meanwhile
            file.flush()
            time.sleep(pace.book(min(time.thread_time() - began, _CPU_SHARE * _MAX_PAUSE_SECONDS)))


class Line(Generic[T]):
    """The API's end. `merge` makes an answer from the last one and what came. `fault` is said if the writer failed."""

    def __init__(
        self, end: socket.socket, fault: str = SILENT, merge: Callable[[T | None, Any], T] = lambda _, new: new
    ) -> None:
        self._end, self._fault, self._merge = end, fault, merge
        self._file, self._thread = end.makefile("rb"), ThreadPoolExecutor(1)
        self._last: T | None = None
        self._next: tuple[Future[T | None], asyncio.Future[T | None]] | None = None

    async def ask(self) -> T:
        """No answer is older than its question. All who wait share the next one, so a flood costs no more than one."""
        if self._next is None or self._next[0].running() or self._next[0].done():
            exchange = self._thread.submit(self._exchange)
            self._next = exchange, asyncio.wrap_future(exchange)
        done, _ = await asyncio.wait([self._next[1]], timeout=PATIENCE_SECONDS)
        if not done:
            raise HTTPException(503, SILENT)
        if (answer := done.pop().result()) is None:
            raise HTTPException(503, self._fault)
        return answer

    def _exchange(self) -> T | None:
        self._end.sendall(b"?")
        if (came := pickle.load(self._file)) is None:
            return None
        self._last = self._merge(self._last, came)
        return self._last
