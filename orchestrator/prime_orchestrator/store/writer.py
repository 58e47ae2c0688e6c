"""Keeps a second orchestrator off a database. Each keeps parts of it in memory, so two would lease and pay twice."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sqlalchemy import Engine, event

from prime_common.errors import PrimeError
from prime_common.runtime.files import take_lock

_LOCK = int.from_bytes(b"prime")  # any number will do: PostgreSQL keeps each database's locks apart
# The server frees the lock of a machine that vanished after 30 s, where its default is over two hours.
_KEEPALIVES = {"tcp_keepalives_idle": 15, "tcp_keepalives_interval": 5, "tcp_keepalives_count": 3}


def claim_sole_writer(engine: Engine, stack: ExitStack) -> None:
    """On PostgreSQL the engine must have one connection, which holds the lock. So no write outlives it."""
    taken = f"Another orchestrator is using the database {engine.url.database}. Stop it first."
    if engine.dialect.name == "sqlite":
        stack.enter_context(take_lock(Path(f"{Path(engine.url.database or '').resolve()}.lock"), taken))
        return

    @event.listens_for(engine, "connect")
    def lock(connection: Any, _: object) -> None:
        with connection.cursor() as cursor:  # psycopg2's connections have no `execute`
            for name, value in _KEEPALIVES.items():
                cursor.execute(f"SET {name} = {value}")
            cursor.execute(f"SELECT pg_try_advisory_lock({_LOCK})")
            (locked,) = cursor.fetchone()
        connection.commit()
        if not locked:
            connection.close()
            raise PrimeError(taken)
