"""Serves the API with Hypercorn, over HTTP or TLS, inside the API's own process."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable
from typing import Any, cast

import hypercorn.asyncio
import structlog
from hypercorn.config import Config
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from prime_common.runtime.rates import warn_sparingly
from prime_common.runtime.tls import HANDSHAKE_SECONDS, ServerTls, server_tls
from prime_orchestrator.api.line import Line
from prime_orchestrator.api.reader import BUSY, NO_DATABASE, Reader, open_read_only
from prime_orchestrator.api.routes import make_api
from prime_orchestrator.api.view import ApiSetup, apply_changes

MAX_REPORTS = 64  # being made or sent at once. One may hold megabytes.
_STALL_SECONDS = 30
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}

log = structlog.get_logger()


async def serve(
    setup: ApiSetup, listener: socket.socket, lines: list[socket.socket], until: Callable[[], Awaitable[object]]
) -> None:
    tls = server_tls(setup.tls_cert, setup.tls_key)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # ends a connection whose client has stopped reading
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALL_SECONDS * 1000)
    config = _TlsConfig(tls) if tls else Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.errorlog = None
    config.include_server_header = False
    config.ssl_handshake_timeout = HANDSHAKE_SECONDS
    config.read_timeout = _STALL_SECONDS
    config.h2_max_concurrent_streams = 1
    asyncio.get_running_loop().set_exception_handler(
        lambda _, it: warn_sparingly("a connection to the API failed", cause=type(it.get("exception")).__name__)
    )
    reader, (health, status, view) = Reader(open_read_only(setup.database_url)), lines
    app = make_api(setup.terms, reader, Line(health), Line(status, NO_DATABASE), Line(view, merge=apply_changes))
    await hypercorn.asyncio.serve(cast(Any, _Front(app)), config, shutdown_trigger=until, mode="asgi")


class _TlsConfig(Config):
    def __init__(self, tls: ServerTls) -> None:
        self._tls = tls

    @property
    def ssl_enabled(self) -> bool:
        return True

    def create_ssl_context(self) -> ssl.SSLContext:
        """Each handshake takes the newest certificate. OpenSSL calls back even if the client names no host."""
        context = self._tls.context()
        context.sni_callback = lambda connection, *_: setattr(connection, "context", self._tls.context())
        return context


class _Front:
    """Adds the security headers to every reply, and refuses a report when too many are under way."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._reports = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        if scope["method"] == "HEAD":  # FastAPI has no route for it, and Hypercorn drops the body
            scope = {**scope, "method": "GET"}
        while (await receive()).get("more_body"):  # Hypercorn never closes a connection that has much of it unread
            pass

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = [(name.encode(), value.encode()) for name, value in _HEADERS.items()]
                message = {**message, "headers": [*message["headers"], *headers]}
            await send(message)

        is_report = scope["path"].startswith("/v1/") and scope["path"] != "/v1/health"
        if is_report and self._reports >= MAX_REPORTS:
            return await JSONResponse({"detail": BUSY}, 503, {"Retry-After": "5"})(scope, receive, send_with_headers)
        self._reports += is_report
        try:
            await self._app(scope, receive, send_with_headers)
        except Exception:  # Starlette has answered 500
            log.exception("an API request failed")
        finally:
            self._reports -= is_report
