"""Serves a store's files. A thread for each connection, because that lets the kernel send them with sendfile."""

import os
import re
import socket
import socketserver
import ssl
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, BinaryIO

from prometheus_client import Counter

from prime_common.errors import PrimeError
from prime_common.runtime.rates import warn_sparingly
from prime_common.runtime.threads import check_alive, start_thread
from prime_common.runtime.tls import HANDSHAKE_SECONDS, ServerTls
from prime_common.shardcast.manifest import BLOCK_BYTES, INDEX_PATH, digest_of
from prime_common.shardcast.publishing.store import Store
from prime_common.shardcast.serving.admission import TOO_MANY, Admission, client_of

_ROUTE = re.compile(
    r"(?:/runs/(?P<run>0x[0-9a-f]{64}))?(?:/(?P<index>index\.json)|/documents/(?P<document>0x[0-9a-f]{64})"
    r"|/versions/(?P<version>0|[1-9][0-9]{0,18})/(?:(?P<manifest>manifest\.json)|(?P<shard>[0-9a-f]{64})))"
)
_MAX_WAIT_SECONDS = 30
_WATCH_SECONDS = 0.05
_REQUEST_BYTES = 16 << 10  # what a request counts for against the client's rate
_TLS_STEP_BYTES = 128 << 10  # held in memory for each connection
_CLIENT_FAULTS = (ConnectionError, TimeoutError, ssl.SSLError)

_SENT = Counter("prime_shardcast_sent_bytes", "Bytes of files sent.")
_REQUESTS = Counter("prime_shardcast_requests", "Requests answered.", ["status"])

# Sees that the store, or one of its runs, has a version's shard whole, or with no version a document.
# Raises PrimeError if it cannot.
Pull = Callable[[str | None, int | None, str], None]


class StoreServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    request_queue_size = 256

    def __init__(
        self, root: Path, host: str, port: int, client_mbps: float | None, pull: Pull | None, tls: ServerTls | None
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.root = root
        self.pull = pull
        self.tls = tls
        self.admission = Admission(client_mbps)
        self.closing = threading.Event()
        self.bytes_sent = 0
        self._lock = threading.Lock()
        self._clients: dict[socket.socket, str] = {}
        super().__init__((host, port), _Handler)
        self.port: int = self.server_address[1]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{self.port}"

    def count_sent(self, size: int) -> None:
        _SENT.inc(size)
        with self._lock:
            self.bytes_sent += size

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = super().get_request()
        if self.tls:
            # The handshake runs on the connection's own thread, so that a slow client cannot block this one.
            connection = self.tls.context().wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        return connection, address

    def verify_request(self, request: Any, client_address: Any) -> bool:
        client = client_of(client_address[0])
        if not self.admission.enter(client):
            _REQUESTS.labels("429").inc()
            if not self.tls:  # an answer would need a handshake
                with suppress(OSError):
                    request.send(TOO_MANY)
            return False
        self._clients[request] = client
        return True

    def shutdown_request(self, request: Any) -> None:
        if client := self._clients.pop(request, None):
            self.admission.leave(client)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(error := sys.exception(), _CLIENT_FAULTS):
            warn_sparingly("a request failed", exc_info=True)
        elif not self.closing.is_set():
            warn_sparingly("a client's connection failed", cause=str(error))

    def server_close(self) -> None:
        self.closing.set()
        for connection in list(self._clients):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    server: StoreServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 30

    def handle(self) -> None:
        if isinstance(self.connection, ssl.SSLSocket):
            self.connection.settimeout(HANDSHAKE_SECONDS)
            self.connection.do_handshake()
            self.connection.settimeout(self.timeout)
        super().handle()

    def do_GET(self) -> None:
        self._pace(_REQUEST_BYTES)
        route = _ROUTE.fullmatch(self.path.partition("?")[0])
        if not route:
            return self._answer(404)
        path = self.server.root / route[0][1:]
        try:
            if route["index"]:
                return self._send_index(path)
            if self.server.pull and (name := route["shard"] or route["document"]):
                self.server.pull(route["run"], int(route["version"]) if route["shard"] else None, name)
            file = path.open("rb")
        except FileNotFoundError:
            return self._answer(404)
        except _CLIENT_FAULTS:
            raise
        except (PrimeError, OSError) as error:
            warn_sparingly("cannot serve a file", path=route[0], cause=str(error))
            return self._answer(503)
        with file:
            return self._send_file(file, immutable=not route["manifest"])

    do_HEAD = do_GET

    def _send_index(self, path: Path) -> None:
        """With `Prefer: wait=N`, holds the reply until the index differs from the client's, for N seconds at most."""
        wait = re.fullmatch(r"wait=([0-9]{1,4})", self.headers.get("Prefer", ""))
        deadline = time.monotonic() + min(int(wait[1]) if wait else 0, _MAX_WAIT_SECONDS)
        while True:
            stamp = _stamp(path)
            data = path.read_bytes()
            etag = f'"{digest_of(data)[:32]}"'
            if etag != self.headers.get("If-None-Match"):
                break
            while _stamp(path) == stamp:
                if time.monotonic() >= deadline or self.server.closing.wait(_WATCH_SECONDS):
                    return self._answer(304, etag=etag)
        self._pace(len(data))
        self._answer(200, len(data), etag=etag)
        if self.command == "GET":
            self.server.count_sent(len(data))
            self.wfile.write(data)
        return None

    def _send_file(self, file: BinaryIO, immutable: bool) -> None:
        size = os.fstat(file.fileno()).st_size
        self._answer(200, size, immutable=immutable)
        rate = self.server.admission.bytes_per_second(client_of(self.client_address[0]))
        step = max(4096, int(rate / 50)) if rate else BLOCK_BYTES
        step = min(step, _TLS_STEP_BYTES) if self.server.tls else step
        for offset in range(0, size if self.command == "GET" else 0, step):
            count = min(step, size - offset)
            self._pace(count)
            self.server.count_sent(count)
            if self.server.tls:
                self.connection.sendall(file.read(count))  # Python's stand-in for sendfile writes 8 KiB at a time
            else:
                self.connection.sendfile(file, offset, count)

    def _answer(self, status: int, size: int = 0, etag: str | None = None, immutable: bool = False) -> None:
        _REQUESTS.labels(str(status)).inc()
        self.send_response_only(status)
        if status != 304:
            self.send_header("Content-Length", str(size))
            self.send_header("Content-Type", "application/octet-stream")
            self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "public, max-age=31536000, immutable" if immutable else "no-cache")
        if etag:
            self.send_header("ETag", etag)
        self.end_headers()

    def _pace(self, size: int) -> None:
        if delay := self.server.admission.delay(client_of(self.client_address[0]), size):
            self.server.closing.wait(delay)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are counted, not logged: their text comes from strangers."""


def _stamp(path: Path) -> tuple[int, int, int]:
    stat = path.stat()
    return stat.st_ino, stat.st_mtime_ns, stat.st_size


@contextmanager
def serve(
    store_path: Path | str,
    host: str = "127.0.0.1",
    port: int = 0,
    client_mbps: float | None = None,
    pull: Pull | None = None,
    tls: ServerTls | None = None,
) -> Iterator[StoreServer]:
    """Serves the store from background threads until the block ends. Port 0 picks a free one."""
    root = Path(store_path)
    root.mkdir(parents=True, exist_ok=True)
    if not (root / INDEX_PATH).is_file():
        Store(root).newest()
    try:
        server = StoreServer(root, host, port, client_mbps, pull, tls)
    except OSError as error:
        raise PrimeError(f"Cannot listen on {host}:{port} ({error.strerror}). Choose another port or host.") from None
    with server:
        thread = start_thread("shardcast-server", lambda: server.serve_forever(_WATCH_SECONDS))
        try:
            yield server
            check_alive(thread)
        finally:
            server.shutdown()
