"""The API reads the database only here: one snapshot at a time, on one connection that cannot write."""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import to_json
from sqlalchemy import Engine, create_engine, event, make_url
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session
from starlette.exceptions import HTTPException
from starlette.responses import Response

from prime_common.runtime.rates import RateLimit, warn_sparingly

NO_DATABASE = "The orchestrator cannot read its database."
BUSY = "The API is busy. Ask again in a few seconds."
PATIENCE_SECONDS = 10
_TIME_SHARE = 0.5  # SQLite can start its write-ahead log afresh only between two snapshots
_BURST_SECONDS = 2
_MAX_CHARGE_SECONDS = 1  # a stalled disk must not silence the API for long after it is back


def open_read_only(database_url: str) -> Engine:
    url = make_url(database_url)
    if url.get_backend_name() == "sqlite":
        uri = f"{Path(url.database or '').resolve().as_uri()}?mode=ro"
        connect = partial(sqlite3.connect, uri, uri=True, isolation_level=None, check_same_thread=False)
        engine, begin = create_engine(url, creator=connect), "BEGIN"
    else:
        options = {"isolation_level": "REPEATABLE READ", "postgresql_readonly": True}
        engine = create_engine(url, pool_pre_ping=True, execution_options=options)
        begin = f"SET LOCAL statement_timeout = '{PATIENCE_SECONDS}s'"
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(begin))
    return engine


class Reader:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pace = RateLimit(_TIME_SHARE, _BURST_SECONDS)
        self._turn = asyncio.Lock()

    async def answer(self, report: Callable[..., Any], *arguments: Any) -> Response:
        """`report(db, *arguments)` as JSON. A read that hangs keeps its turn, so that no more connections open."""
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await self._turn.acquire()
                reading = loop.run_in_executor(None, self._read, report, arguments)
                reading.add_done_callback(lambda _: loop.call_later(self._pace.delay(), self._turn.release))
                return as_json(await asyncio.shield(reading))
        except TimeoutError:
            raise HTTPException(503, BUSY, {"Retry-After": "5"}) from None

    def _read(self, report: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        began = time.monotonic()
        try:
            with Session(self._engine) as db:
                return report(db, *arguments)
        except SQLAlchemyError as error:
            warn_sparingly("the API cannot read the database", cause=type(error).__name__)
            raise HTTPException(503, NO_DATABASE) from None
        finally:
            self._pace.book(min(time.monotonic() - began, _MAX_CHARGE_SECONDS))


def as_json(content: Any) -> Response:
    return Response(to_json(content), media_type="application/json")
