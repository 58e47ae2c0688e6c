"""Length-prefixed frames over libp2p: TCP, Noise and Yamux, with an Ethereum key as the peer's identity.

It uses libp2p's protocols without its host. The host's listener never gives back the slot of a closed connection, so it
goes deaf after `max_connections` of them, and it keeps a record of every peer that it has met.
"""

import logging
import math
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, cast

import trio
from multiaddr import Multiaddr

from prime_common.errors import PrimeError
from prime_common.p2p.background import first_cause
from prime_common.p2p.offline import name_server_optional
from prime_common.p2p.seats import Seat, Seats, connection_limit
from prime_common.protocol.base import Address
from prime_common.protocol.signing import Key, address_of
from prime_common.runtime.rates import warn_sparingly
from prime_common.text import printable

with name_server_optional():
    from libp2p.abc import IMuxedStream, ISecureConn
    from libp2p.crypto.secp256k1 import create_new_key_pair
    from libp2p.crypto.x25519 import create_new_key_pair as create_noise_key_pair
    from libp2p.custom_types import TProtocol
    from libp2p.io.abc import ReadWriteCloser
    from libp2p.io.trio import TrioTCPStream
    from libp2p.network.connection.exceptions import RawConnError
    from libp2p.network.connection.raw_connection import RawConnection
    from libp2p.protocol_muxer.multiselect import Multiselect
    from libp2p.protocol_muxer.multiselect_client import MultiselectClient
    from libp2p.protocol_muxer.multiselect_communicator import MultiselectCommunicator
    from libp2p.security.noise.transport import PROTOCOL_ID as NOISE
    from libp2p.security.noise.transport import Transport as NoiseTransport
    from libp2p.stream_muxer.exceptions import MuxedConnUnavailable
    from libp2p.stream_muxer.yamux import yamux
    from libp2p.stream_muxer.yamux.yamux import PROTOCOL_ID as YAMUX
    from libp2p.stream_muxer.yamux.yamux import Yamux, YamuxStream
    from libp2p.transport.tcp.tcp import TCP
    from libp2p.transport.upgrader import TransportUpgrader
    from libp2p.utils.varint import read_varint_prefixed_bytes_limited

_PROTOCOL = TProtocol("/prime-swarm/frames/1")
_STALL_SECONDS = 30
_PIECE_BYTES = 1 << 18
_READ_BYTES = 1 << 16
_HANDSHAKE_BYTES = 1 << 16
_NAME_BYTES = 1024
_UNREAD_BYTES = 1 << 25  # twice Yamux's largest window
_UNREAD_BYTES_OF_STRANGER = 1 << 20  # four times Yamux's first window: small, since strangers may fill every seat
_STREAMS_PER_CONNECTION = 32
# A handshake takes about 10 ms. After a restart, a longer queue would hold only peers that are about to give up.
_BACKLOG = 512
_BUSY_ACCEPT_SECONDS = 0.05

# libp2p logs every peer that goes away as an error. Failures that matter reach the caller.
logging.getLogger("libp2p").setLevel(logging.CRITICAL)
# Each connection would ping and tidy up every 30 s, which costs more than all of an idle node's requests.
yamux.RTT_MEASURE_INTERVAL, yamux._STALE_STREAM_SWEEP_INTERVAL = 1800, 600


class TransportError(Exception):
    """The connection failed, or the peer is not who it should be."""


@contextmanager
def _as_transport_error() -> Iterator[None]:
    # libp2p's exceptions share no base class with those of the libraries under it.
    try:
        yield
    except TransportError:
        raise
    except Exception as error:
        cause = first_cause(error)
        raise TransportError(printable(str(cause)[:200]) or type(cause).__name__) from cause


@contextmanager
def _logging_failure(event: str) -> Iterator[None]:
    """What goes wrong with one peer must not end the listener."""
    try:
        yield
    except TransportError as error:
        if not isinstance(error.__cause__, MuxedConnUnavailable):  # the peer hung up, as every peer does
            warn_sparingly(event, cause=str(error))
    except Exception:
        warn_sparingly("a bug while serving a peer", exc_info=True)


class _Socket(RawConnection):
    """Reads ahead, since libp2p asks for a few bytes at a time.

    It fails after `allowance` bytes, since libp2p keeps whatever a peer sends, even past the stream's window.
    """

    def __init__(self, stream: ReadWriteCloser, initiator: bool, allowance: float) -> None:
        super().__init__(stream, initiator)
        self.allowance = allowance
        self._ahead = bytearray()

    async def read(self, n: int | None = None) -> bytes:
        if not self._ahead and n != 0:
            self._ahead += await super().read(_READ_BYTES)
            self.allowance -= len(self._ahead)
        if self.allowance < 0:
            raise RawConnError("the peer sent more than was asked of it")
        data = bytes(self._ahead[:n])
        del self._ahead[:n]
        return data


class _ShortNames(MultiselectCommunicator):
    """Limits the length of a protocol's name. libp2p would buffer any length, and the allowance does not count it."""

    async def read(self) -> str:
        return (await read_varint_prefixed_bytes_limited(self.read_writer, _NAME_BYTES)).decode().removesuffix("\n")


def _batch_window_updates(stream: YamuxStream) -> None:
    """libp2p answers each read with a window update, which nearly doubles the cost of a short request."""
    send, owed = stream.send_window_update, 0

    async def send_when_due(increment: int, skip_lock: bool = False) -> None:
        nonlocal owed
        owed += increment
        if owed >= _READ_BYTES:  # a quarter of the smallest window, so the peer never waits for it
            increment, owed = owed, 0
            await send(increment, skip_lock)

    stream.send_window_update = send_when_due  # type: ignore[method-assign]


class Channel:
    """One stream. A transfer may be slow, but fails when it stalls."""

    def __init__(self, stream: IMuxedStream, on_read: Callable[[], None] = lambda: None) -> None:
        self._stream = stream
        self._on_read = on_read
        self._ahead = bytearray()  # a short frame and its length come in one read
        _batch_window_updates(cast(YamuxStream, stream))

    async def send(self, frame: bytes) -> None:
        data = len(frame).to_bytes(4) + frame
        with _as_transport_error():
            for start in range(0, len(data), _PIECE_BYTES):
                with trio.fail_after(_STALL_SECONDS):
                    await self._stream.write(data[start : start + _PIECE_BYTES])

    async def receive_length(self, wait_seconds: float) -> int:
        return int.from_bytes(await self.receive(4, wait_seconds))

    async def await_frame(self, wait_seconds: float) -> int | None:
        """The next frame's length, or None if the peer leaves or stays silent between two frames."""
        try:
            return await self.receive_length(wait_seconds)
        except TransportError:
            if self._ahead:
                raise
            return None

    async def receive(self, length: int, wait_seconds: float = _STALL_SECONDS) -> bytes:
        with _as_transport_error():
            while len(self._ahead) < length:
                goal = min(length, len(self._ahead) + _PIECE_BYTES)
                with trio.fail_after(wait_seconds):
                    while len(self._ahead) < goal:
                        piece = await self._stream.read(max(goal - len(self._ahead), _READ_BYTES))
                        if not piece:
                            raise TransportError("the peer closed the stream")
                        self._ahead += piece
                        self._on_read()
        data = bytes(memoryview(self._ahead)[:length])
        self._ahead = self._ahead[length:]
        return data

    async def close(self) -> None:
        with _as_transport_error(), trio.fail_after(_STALL_SECONDS):
            await self._stream.close()


def _upgrader(key: Key) -> TransportUpgrader:
    """Noise only: over plaintext, any peer could claim any identity."""
    noise = NoiseTransport(create_new_key_pair(key.secret), noise_privkey=create_noise_key_pair().private_key)
    return TransportUpgrader({NOISE: noise}, {TProtocol(YAMUX): Yamux}, _STALL_SECONDS)


def _address_of_peer(secured: ISecureConn) -> Address:
    key = secured.get_remote_peer().extract_public_key()
    if key is None or len(key.to_bytes()) != 33:
        raise TransportError("the peer's identity is not a secp256k1 key")
    return address_of(key.to_bytes())


async def _run_muxer(muxer: Yamux) -> None:
    with suppress(TransportError), _as_transport_error():  # the next exchange fails, and tells its caller
        await muxer.start()


class Connection:
    def __init__(self, muxer: Yamux) -> None:
        self._muxer = muxer

    @property
    def closed(self) -> bool:
        return self._muxer.event_shutting_down.is_set()

    async def open_channel(self) -> Channel:
        with _as_transport_error(), trio.fail_after(_STALL_SECONDS):
            stream = await self._muxer.open_stream()
            await MultiselectClient().select_one_of([_PROTOCOL], MultiselectCommunicator(stream), _STALL_SECONDS)
            return Channel(stream)


@asynccontextmanager
async def connect(key: Key, endpoint: str, expected: Address) -> AsyncIterator[Connection]:
    """Dials out, and listens nowhere. A peer id cannot be derived from an address, so it is checked after Noise."""
    upgrader = _upgrader(key)
    with _as_transport_error(), trio.fail_after(_STALL_SECONDS):
        dialled = cast(RawConnection, await TCP().dial(Multiaddr(endpoint.split("/p2p/")[0])))
    raw = _Socket(dialled.stream, True, _HANDSHAKE_BYTES)
    try:
        with _as_transport_error(), trio.fail_after(_STALL_SECONDS):
            secured = await upgrader.security_multistream.secure_outbound(raw, cast(Any, None))
            if (found := _address_of_peer(secured)) != expected:
                raise TransportError(f"the peer there is {found}, not {expected}")
            muxer = cast(Yamux, await upgrader.upgrade_connection(secured, secured.get_remote_peer()))
        raw.allowance = math.inf
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_run_muxer, muxer)
            yield Connection(muxer)
            nursery.cancel_scope.cancel()
    finally:
        with trio.CancelScope(deadline=trio.current_time() + 1, shield=True):
            await raw.close()


Serve = Callable[[Address, Channel], Awaitable[None]]


class _Inbound:
    """One peer's connection. It ends once it has gone `_STALL_SECONDS` without a stream."""

    def __init__(self, stream: trio.SocketStream, serve: Serve, is_member: Callable[[Address], bool]) -> None:
        self._raw = _Socket(TrioTCPStream(stream), False, _HANDSHAKE_BYTES)
        self._serve = serve
        self._is_member = is_member
        self._scope = trio.move_on_after(_STALL_SECONDS)
        self._streams = 0

    async def run(self, upgrader: TransportUpgrader, seats: Seats) -> None:
        seat = Seat(self._scope.cancel)
        if not seats.take(seat):
            return
        try:
            with _logging_failure("a peer's connection failed"), _as_transport_error(), self._scope:
                secured = await upgrader.upgrade_security(self._raw, False)
                seats.name(seat, peer := _address_of_peer(secured))
                muxer = cast(Yamux, await upgrader.upgrade_connection(secured, secured.get_remote_peer()))
                self._allow_more(peer, muxer)  # a request can arrive before its stream's task runs
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(muxer.start)
                    while len(muxer.streams) <= _STREAMS_PER_CONNECTION:
                        nursery.start_soon(self._serve_stream, peer, muxer, await muxer.accept_stream())
                    nursery.cancel_scope.cancel()
        finally:
            seats.free(seat)

    def _allow_more(self, peer: Address, muxer: Yamux) -> None:
        limit = _UNREAD_BYTES if self._is_member(peer) else _UNREAD_BYTES_OF_STRANGER
        self._raw.allowance = limit - sum(map(len, muxer.stream_buffers.values()))

    async def _serve_stream(self, peer: Address, muxer: Yamux, stream: IMuxedStream) -> None:
        allow_more = partial(self._allow_more, peer, muxer)
        channel = Channel(stream, allow_more)
        with _logging_failure("a peer's stream failed"):
            with _as_transport_error():
                await Multiselect({_PROTOCOL: None}).negotiate(_ShortNames(stream), _STALL_SECONDS)
            allow_more()
            self._streams += 1
            self._scope.deadline = math.inf
            try:
                await self._serve(peer, channel)
            finally:
                self._streams -= 1
                if not self._streams:
                    self._scope.deadline = trio.current_time() + _STALL_SECONDS
        with suppress(TransportError):  # the peer has already gone
            await channel.close()


class _Listener(trio.abc.Listener[trio.SocketStream]):
    """Slows down while requests queue up. Handshakes would take the CPU from those, and each brings more of them."""

    def __init__(self, listener: trio.SocketListener, is_busy: Callable[[], bool]) -> None:
        self._listener, self._is_busy = listener, is_busy

    async def accept(self) -> trio.SocketStream:
        if self._is_busy():
            await trio.sleep(_BUSY_ACCEPT_SECONDS)
        return await self._listener.accept()

    async def aclose(self) -> None:
        await self._listener.aclose()


def _bind(endpoint: str) -> socket.socket:
    try:
        _, kind, host, protocol, port = endpoint.split("/")
        family = {("ip4", "tcp"): socket.AF_INET, ("ip6", "tcp"): socket.AF_INET6}[kind, protocol]
        socket.inet_pton(family, host)
        both = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server((host, int(port)), family=family, backlog=_BACKLOG, dualstack_ipv6=both)
    except (ValueError, KeyError, OSError, OverflowError):
        raise PrimeError(f"Cannot listen on {endpoint}. Give a free port, as in /ip4/127.0.0.1/tcp/4001.") from None


@asynccontextmanager
async def listen(
    key: Key,
    endpoint: str,
    serve: Serve,
    is_member: Callable[[Address], bool],
    is_busy: Callable[[], bool],
    limit: int | None,
    hosts: Callable[[Address], int],
) -> AsyncIterator[list[str]]:
    """Calls `serve` for each stream, with the peer's authenticated address. Yields the endpoints that it bound."""
    upgrader, seats = _upgrader(key), Seats(limit or connection_limit(), is_member, hosts)

    async def on_connection(stream: trio.SocketStream) -> None:
        await _Inbound(stream, serve, is_member).run(upgrader, seats)

    with trio.socket.from_stdlib_socket(_bind(endpoint)) as listener:
        async with trio.open_nursery() as nursery:
            listeners = [_Listener(trio.SocketListener(listener), is_busy)]
            await nursery.start(partial(trio.serve_listeners, on_connection, listeners))
            yield [f"{endpoint.rpartition('/')[0]}/{listener.getsockname()[1]}"]
            nursery.cancel_scope.cancel()
