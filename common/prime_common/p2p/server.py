"""The orchestrator's end of the peer link."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

from prime_common.p2p import transport
from prime_common.p2p.background import in_background
from prime_common.p2p.frames import MAX_FRAME_BYTES, Refused, kind_of, pack, unpack_request, version_of
from prime_common.p2p.hold import Hold
from prime_common.p2p.lane import Lane
from prime_common.protocol.base import Address
from prime_common.protocol.messages import (
    PROTOCOLS,
    Heartbeat,
    Message,
    Refusal,
    RefusalCode,
    Request,
    RequestWork,
    Submit,
)
from prime_common.protocol.signing import Key
from prime_common.runtime.rates import RateLimit, warn_sparingly

OPEN_FRAME_BYTES = 16 * 1024  # what any peer may send
REQUESTS_PER_SECOND = 200
STREAMS_PER_PEER = 8
IDLE_SECONDS = 300
BACKLOG_REQUESTS = 8192  # read and not yet answered. Members and strangers each have a backlog of their own.
BACKLOG_BYTES = 2**28
_BUSY_REQUESTS = 64
# These share one queue. Otherwise, under overload, submissions would overtake heartbeats and nodes would seem silent.
_SAME_LANE = (Heartbeat, RequestWork, Submit)
_SAME_LANE_BYTES = 2**16  # a larger one takes long enough to hold up the heartbeats behind it

Handler = Callable[[Address, Request[Any]], Message | Hold]
_Answer = Callable[[], Message | Hold]


class Server:
    """Calls `handler(peer, request)` on one thread for each kind of request, so workers hold up no verdict.

    `max_bytes(peer)` gives the largest frame that a peer may send, and must not block. A peer that may send more than
    `OPEN_FRAME_BYTES` counts as a member of the pool, and any other as a stranger. `hosts(peer)` says how many
    machines may share that key, each with connections and streams of its own.
    """

    def __init__(
        self,
        key: Key,
        endpoint: str,
        handler: Handler,
        max_bytes: Callable[[Address], int] = lambda _: MAX_FRAME_BYTES,
        connections: int | None = None,
        hosts: Callable[[Address], int] = lambda _: 1,
    ) -> None:
        self._listen = lambda: transport.listen(
            key, endpoint, self._serve, self._is_member, self._is_busy, connections, hosts
        )
        self._hosts = hosts
        self._handler = handler
        self._max_bytes = max_bytes
        self._streams: Counter[Address] = Counter()
        self._requests = RateLimit(REQUESTS_PER_SECOND, burst_seconds=1)
        self._backlog_requests: Counter[bool] = Counter()  # by membership
        self._backlog_bytes: Counter[bool] = Counter()
        self._lanes: dict[object, Lane] = defaultdict(Lane)
        self._stack = ExitStack()
        self.endpoints: list[str] = []

    def __enter__(self) -> Self:
        self.endpoints, _ = self._stack.enter_context(in_background(self._listen))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        for lane in list(self._lanes.values()):
            lane.close()

    def _is_member(self, peer: Address) -> bool:
        return self._max_bytes(peer) > OPEN_FRAME_BYTES

    def _is_busy(self) -> bool:
        return self._backlog_requests[True] >= _BUSY_REQUESTS

    async def _serve(self, peer: Address, channel: transport.Channel) -> None:
        self._streams[peer] += 1
        try:
            while (length := await channel.await_frame(IDLE_SECONDS)) is not None:
                self._admit(peer)
                if length > OPEN_FRAME_BYTES and length > (limit := self._max_bytes(peer)):
                    raise Refused(RefusalCode.TOO_LARGE, f"The request has {length} bytes; the limit is {limit}.")
                await channel.send(await self._reply(peer, await channel.receive(length)))
        except Refused as refused:
            # The frame was not read, so the stream cannot go on.
            await channel.send(_refusal(refused.code, refused.detail, closing=True))
        finally:
            self._streams[peer] -= 1
            if not self._streams[peer]:
                del self._streams[peer]

    def _admit(self, peer: Address) -> None:
        streams = STREAMS_PER_PEER * self._hosts(peer)
        if not self._requests.allow(peer) or self._streams[peer] > streams:
            limits = f"{REQUESTS_PER_SECOND} requests a second on {streams} streams"
            raise Refused(RefusalCode.RATE_LIMITED, f"A peer may send {limits}.")

    async def _reply(self, peer: Address, frame: bytes) -> bytes:
        reply = await self._answer_in_turn(peer, frame, lambda: self._handler(peer, unpack_request(frame, PROTOCOLS)))
        while isinstance(reply, Hold):
            await reply.wait()
            reply = await self._answer_in_turn(peer, frame, reply.answer)
        return reply

    async def _answer_in_turn(self, peer: Address, frame: bytes, answer: _Answer) -> bytes | Hold:
        member = self._is_member(peer)
        if self._backlog_requests[member] >= BACKLOG_REQUESTS or self._backlog_bytes[member] >= BACKLOG_BYTES:
            return _refusal(RefusalCode.UNAVAILABLE, "The orchestrator is busy. Try again.")
        self._backlog_requests[member] += 1
        self._backlog_bytes[member] += len(frame)
        try:
            kind = kind_of(frame)
            lane = self._lanes[member, _SAME_LANE if kind in _SAME_LANE and len(frame) <= _SAME_LANE_BYTES else kind]
            return await lane.run(lambda: _packed(peer, frame, answer))
        finally:
            self._backlog_requests[member] -= 1
            self._backlog_bytes[member] -= len(frame)


def _packed(peer: Address, frame: bytes, answer: _Answer) -> bytes | Hold:
    try:
        reply = answer()
        return reply if isinstance(reply, Hold) else pack(reply, version_of(frame))
    except Refused as refused:
        return _refusal(refused.code, refused.detail)
    except Exception:
        warn_sparingly("request failed", peer=peer, exc_info=True)
        return _refusal(RefusalCode.UNAVAILABLE, "The orchestrator had a fault. Try again.")


def _refusal(code: RefusalCode, detail: str, closing: bool = False) -> bytes:
    refusal = Refusal(
        code=code, detail=detail, closing=closing, may_pass_later=code.may_pass_later, protocols=PROTOCOLS
    )
    return pack(refusal, PROTOCOLS[0])
