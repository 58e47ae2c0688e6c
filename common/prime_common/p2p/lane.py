"""A thread that does an event loop's blocking calls, one after another."""

from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

import trio

from prime_common.runtime.threads import start_thread

T = TypeVar("T")


class Lane:
    """One thread drains a queue of calls. Under load, that switches threads far less often than `trio.to_thread`."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        start_thread("lane", self._work)

    async def run(self, call: Callable[[], T]) -> T:
        """Waits for the call to end, even if the calling task is cancelled."""
        token, done = trio.lowlevel.current_trio_token(), trio.Event()
        result: Future[T] = Future()

        def run_and_tell() -> None:
            try:
                result.set_result(call())
            except BaseException as error:
                result.set_exception(error)
            token.run_sync_soon(done.set)

        self._calls.put(run_and_tell)
        with trio.CancelScope(shield=True):
            await done.wait()
        return result.result()

    def close(self) -> None:
        self._calls.put(None)

    def _work(self) -> None:
        while call := self._calls.get():
            call()
