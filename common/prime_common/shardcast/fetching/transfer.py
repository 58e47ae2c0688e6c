"""HTTP GET from a server that may stall, drip or send too much.

It uses http.client, which reads a body straight into the caller's buffer, and lets each read check the clock.
"""

import http.client
import io
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import SplitResult, urlsplit

from prime_common.errors import Cancelled, PrimeError
from prime_common.runtime.tls import client_context
from prime_common.shardcast.errors import Corrupt

_CONNECT_SECONDS = 5
_TICK_SECONDS = 0.2
_UNKNOWN_ISSUER = (18, 19, 20)  # OpenSSL's codes: self-signed, a self-signed root, no issuer found


@dataclass
class RequestWatch:
    """The limits on one request: it may be silent, or behind the slowest speed allowed, for `stall_seconds`."""

    stall_seconds: float
    slowest_bytes_per_second: Callable[[], float]
    stopped: Callable[[], bool]
    received: int = 0


class HttpReply(NamedTuple):
    status: int
    body: memoryview
    etag: str | None


def parse_url(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isascii() or not url.isprintable() or set(url) & set("@?# "):
        raise PrimeError("A relay's URL looks like http://HOST:PORT or https://HOST/PATH, with no password or query.")
    return parts


class Endpoint:
    """One server and the open connections to it. Thread-safe. It follows no redirect."""

    def __init__(self, url: str, also_trusted: str = "") -> None:
        self._url = parse_url(url)
        self._also_trusted = also_trusted
        self._idle: list[http.client.HTTPConnection] = []

    def get(
        self, path: str, into: memoryview | int, watch: RequestWatch, headers: Mapping[str, str] | None = None
    ) -> HttpReply:
        """Reads at most `into` bytes, or into that buffer. Raises OSError, Corrupt or Cancelled."""
        try:
            try:
                return self._get(self._idle.pop(), path, into, watch, headers or {})
            except (IndexError, ConnectionError, ssl.SSLEOFError):
                # There was no open connection, or the server had closed it in the meantime.
                if watch.received:
                    raise
            return self._get(self._connect(), path, into, watch, headers or {})
        except ssl.SSLCertVerificationError as error:  # also a ValueError
            hint = ". If you trust it, name a copy in PRIME_TLS_CA" if error.verify_code in _UNKNOWN_ISSUER else ""
            raise ConnectionError(f"its certificate is refused: {error.verify_message.rstrip('.')}{hint}") from None
        except (http.client.HTTPException, ValueError) as error:
            raise ConnectionError(f"the reply is cut short or is not HTTP ({type(error).__name__})") from None

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def _connect(self) -> http.client.HTTPConnection:
        if self._url.scheme == "https":
            context = client_context(self._also_trusted)
            return http.client.HTTPSConnection(self._url.netloc, timeout=_CONNECT_SECONDS, context=context)
        return http.client.HTTPConnection(self._url.netloc, timeout=_CONNECT_SECONDS)

    def _get(
        self,
        connection: http.client.HTTPConnection,
        path: str,
        into: memoryview | int,
        watch: RequestWatch,
        headers: Mapping[str, str],
    ) -> HttpReply:
        def watched(sock: socket.socket, *_: Any, **options: Any) -> http.client.HTTPResponse:
            return http.client.HTTPResponse(_WatchedSocket(sock, watch), **options)  # type: ignore[arg-type]

        connection.response_class = watched  # type: ignore[assignment]
        try:
            connection.request(
                "GET", f"{self._url.path.rstrip('/')}/{path}", headers={"User-Agent": "shardcast/1", **headers}
            )
            with connection.getresponse() as response:
                body = _read_body(response, into) if response.status == 200 else memoryview(b"")
                reusable = response.status == 200 or response.length == 0
        except BaseException:
            connection.close()
            raise
        if reusable:
            self._idle.append(connection)
        else:
            connection.close()
        etag = response.getheader("ETag", "")
        return HttpReply(response.status, body, etag if etag and etag.isprintable() and len(etag) < 200 else None)


def _read_body(response: http.client.HTTPResponse, into: memoryview | int) -> memoryview:
    limit = into if isinstance(into, int) else len(into)
    if (response.length or 0) > limit:
        raise Corrupt(f"it sent more than the {limit} bytes allowed")
    body = memoryview(response.read(limit)) if isinstance(into, int) else into[: response.readinto(into)]
    if response.length:
        raise ConnectionError("the reply is cut short")
    if response.read(1):
        raise Corrupt(f"it sent more than the {limit} bytes allowed")
    return body


class _WatchedSocket(io.RawIOBase):
    """Stands in for the socket under an HTTPResponse, so that the limits also cover the headers."""

    def __init__(self, sock: socket.socket, watch: RequestWatch) -> None:
        sock.settimeout(_TICK_SECONDS)
        self._socket = sock
        self._hold = sock.makefile("rb", buffering=0)  # keeps the socket open after a `Connection: close`
        self._watch = watch
        self._started = time.monotonic()

    def makefile(self, _mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        due = self._started + self._watch.received / self._watch.slowest_bytes_per_second()
        deadline = min(due, time.monotonic()) + self._watch.stall_seconds
        while not self._watch.stopped():
            if time.monotonic() > deadline:
                raise TimeoutError("it stalled or is too slow")
            try:
                count = self._socket.recv_into(buffer)
            except TimeoutError:
                continue
            self._watch.received += count
            return count
        raise Cancelled

    def close(self) -> None:
        self._hold.close()
        super().close()
