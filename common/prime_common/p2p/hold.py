"""A reply that waits for something to say. No thread waits with it."""

from collections.abc import Callable
from contextlib import suppress

import trio

from prime_common.protocol.messages import Message


class Hold:
    """A handler returns it in place of a reply. `answer` gives that, once it is released or `seconds` have passed.

    `on_end` runs before it, and also if the peer hangs up. It must not block.
    """

    def __init__(self, seconds: float, answer: Callable[[], Message], on_end: Callable[["Hold"], None]) -> None:
        self.seconds, self.answer, self.on_end = seconds, answer, on_end
        self.released = False
        self._event = trio.Event()
        self._token: trio.lowlevel.TrioToken | None = None

    def release(self) -> None:
        """From any thread."""
        self.released = True
        if self._token:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._event.set)

    async def wait(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        try:
            if not self.released:
                with trio.move_on_after(self.seconds):
                    await self._event.wait()
        finally:
            self.on_end(self)
