"""A blocking, thread-safe link to the orchestrator. It only dials out, and dials again after any failure."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import trio

from prime_common.errors import Cancelled, PrimeError
from prime_common.p2p import transport
from prime_common.p2p.background import first_cause, in_background
from prime_common.p2p.frames import MAX_FRAME_BYTES, OtherProtocols, Refused, pack, unpack_reply
from prime_common.p2p.server import IDLE_SECONDS, Server
from prime_common.protocol.base import Address
from prime_common.protocol.messages import MAX_HOLD_SECONDS, PROTOCOLS, ReplyT, Request
from prime_common.protocol.signing import Key
from prime_common.runtime.retrying import wait_for

__all__ = ["Link", "Refused", "Server", "Unreachable"]

_REPLY_SECONDS = 60
_MAX_BACKOFF_SECONDS = 15


class Unreachable(PrimeError):
    """No reply came. The request may or may not have been carried out."""


@dataclass
class _Session:
    connection: transport.Connection
    token: trio.lowlevel.TrioToken
    stack: ExitStack
    version: int  # agreed again on each connection, since the orchestrator may have been upgraded
    peer: Address
    idle: list[tuple[transport.Channel, float]] = field(default_factory=list)
    broken: bool = False

    async def exchange(self, frame: bytes, reply_seconds: float) -> tuple[transport.Channel, bytes]:
        channel = await self._take_channel()
        reply: bytes | None = None
        waiting = trio.CancelScope()

        async def send() -> None:
            try:
                await channel.send(frame)
                waiting.deadline = trio.current_time() + reply_seconds
            except transport.TransportError:
                waiting.deadline = trio.current_time() + 1

        # A refusal can arrive while a large frame is still being sent.
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send)
            try:
                with waiting:
                    length = await channel.receive_length(float("inf"))
                    waiting.deadline = float("inf")
                    if length <= MAX_FRAME_BYTES:
                        reply = await channel.receive(length)
            except transport.TransportError:
                reply = None
            nursery.cancel_scope.cancel()
        if reply is None:
            raise transport.TransportError("the connection broke before a reply came")
        return channel, reply

    async def _take_channel(self) -> transport.Channel:
        while self.idle:
            channel, since = self.idle.pop()
            if time.monotonic() - since < IDLE_SECONDS / 2:
                return channel
            await channel.close()
        return await self.connection.open_channel()


class Link:
    """A function for `orchestrator` follows a replaced key. It is asked before each request, so it must not wait."""

    def __init__(
        self, key: Key, orchestrator: Address | Callable[[], Address], endpoints: Callable[[], Sequence[str]]
    ) -> None:
        self._key = key
        self._orchestrator = orchestrator if callable(orchestrator) else lambda: orchestrator
        self._endpoints = endpoints
        self._session: _Session | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if session := self._session:
            self._hang_up(session)

    def call(self, request: Request[ReplyT]) -> ReplyT:
        """Raises Unreachable or Refused, or TooNew for a reply that only a later release can read."""
        if (last := self._session) and (last.connection.closed or last.peer != self._orchestrator()):
            self._hang_up(last)  # the orchestrator closes idle connections, and that must not fail this call
        session = self._connect()
        try:
            return self._call(session, request, session.version)
        except OtherProtocols as refused:
            shared = min(PROTOCOLS[1], refused.theirs[1])
            if shared < max(PROTOCOLS[0], refused.theirs[0]):
                raise
            session.version = shared
        return self._call(session, request, shared)

    def _call(self, session: _Session, request: Request[ReplyT], version: int) -> ReplyT:
        frame, seconds = pack(request, version), _REPLY_SECONDS + MAX_HOLD_SECONDS * request.may_be_held
        try:
            channel, frame = trio.from_thread.run(session.exchange, frame, seconds, trio_token=session.token)
        except transport.TransportError as error:
            self._hang_up(session)
            raise Unreachable(f"Lost the orchestrator: {error}.") from None
        except (trio.RunFinishedError, trio.Cancelled, BaseExceptionGroup) as error:
            # Another thread's hang-up cancels this exchange, and its nursery wraps that in a group.
            if not isinstance(first_cause(error), trio.RunFinishedError | trio.Cancelled):
                raise
            self._hang_up(session)
            raise Unreachable("Lost the orchestrator: the connection was closed before a reply came.") from None
        if session.peer != self._orchestrator():  # a thief may hold a request for minutes
            self._hang_up(session)
            raise Unreachable("Lost the orchestrator: its key was replaced.")
        try:
            reply = unpack_reply(request, frame, version)
        except Refused as refused:
            if refused.closing:
                self._hang_up(session)  # a send that was cut short leaves the whole connection unusable
            else:
                session.idle.append((channel, time.monotonic()))
            raise
        session.idle.append((channel, time.monotonic()))
        return reply

    def call_until(self, request: Request[ReplyT], stop: threading.Event) -> ReplyT | None:
        """Repeats the request, with backoff, while it may still pass. Gives None once `stop` is set."""

        def attempt() -> ReplyT:
            try:
                return self.call(request)
            except Refused as refused:
                raise Unreachable(str(refused)) if refused.may_pass_later else refused from None

        try:
            return wait_for("the orchestrator", attempt, Unreachable, stop, _MAX_BACKOFF_SECONDS)
        except Cancelled:
            return None

    def _connect(self) -> _Session:
        with self._lock:
            if self._session is None or self._session.broken:
                self._session = self._dial()
            return self._session

    def _dial(self) -> _Session:
        try:
            endpoints = self._endpoints()
        except PrimeError as error:
            raise Unreachable(f"Cannot look up the orchestrator: {error}") from None
        causes, peer = [], self._orchestrator()
        for endpoint in endpoints:
            stack = ExitStack()
            try:
                service = in_background(partial(transport.connect, self._key, endpoint, peer))
                return _Session(*stack.enter_context(service), stack, PROTOCOLS[1], peer)
            except transport.TransportError as error:
                causes.append(f"{endpoint!r}: {error!s}")
        raise Unreachable(f"Cannot reach the orchestrator ({'; '.join(causes) or 'the pool lists no endpoint'}).")

    def _hang_up(self, session: _Session) -> None:
        if session.broken:  # checked before taking the lock, which another thread may hold for a whole dial
            return
        with self._lock:
            if session.broken:
                return
            session.broken = True
        session.stack.close()
