"""Opens and migrates the database, and hands out one transaction at a time."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, ColumnElement, Engine, bindparam, create_engine, event, func, make_url, select, update
from sqlalchemy.exc import ArgumentError, DatabaseError, DisconnectionError, SQLAlchemyError
from sqlalchemy.orm import Session, sessionmaker

from prime_common.errors import PrimeError
from prime_orchestrator.store.groups import GroupFiles
from prime_orchestrator.store.memory import Memory, memory_of
from prime_orchestrator.store.tables import Fact
from prime_orchestrator.store.writer import claim_sole_writer

_FACT = select(Fact.value).where(Fact.name == bindparam("name"))
_SET_FACT = update(Fact).where(Fact.name == bindparam("fact"))
_NOT_A_URL = "database_url is not a database URL, such as postgresql+psycopg://host/name."


def parse_url(url: str) -> URL:
    try:
        return make_url(url)
    except (ArgumentError, ValueError):
        raise PrimeError(_NOT_A_URL) from None


class Database:
    def __init__(self, url: str, groups: GroupFiles | None = None, sole_writer: bool = False) -> None:
        """`groups` takes the payloads of an earlier release's database."""
        self._stack, self._closed = ExitStack(), False
        try:
            self._open(url, groups, sole_writer)
        except BaseException:
            self.close()
            raise

    def _open(self, url: str, groups: GroupFiles | None, sole_writer: bool) -> None:
        self.engine = self._readers = self._make_engine(url)
        if self.engine.dialect.name == "sqlite":
            event.listen(self.engine, "connect", _configure_sqlite)
            event.listen(self.engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        elif sole_writer:
            self.engine = self._make_engine(url, pool_size=1, max_overflow=0)
            event.listen(self.engine, "connect", self._on_connect)
        if sole_writer:
            claim_sole_writer(self.engine, self._stack)
        self._lock = threading.Lock()
        self._begun, self._outdated = 0, False
        self._memory = Memory()
        self._sessions = sessionmaker(self.engine, expire_on_commit=False, info={Memory: self._memory})
        event.listen(self._sessions, "before_flush", self._memory.before_flush)
        event.listen(self.engine, "before_cursor_execute", self._memory.before_statement)
        self._migrate(groups)
        if self.engine.dialect.name == "sqlite":  # only now: a migration drops and remakes tables that others refer to
            self.engine.dispose()
            event.listen(self.engine, "connect", lambda connection, _: connection.execute("PRAGMA foreign_keys = ON"))

    def _on_connect(self, *_: object) -> None:
        """Another orchestrator may have written while this one had no connection."""
        self._outdated = self._memory.consulted
        self._memory.forget()

    def _make_engine(self, url: str, **options: int) -> Engine:
        try:
            engine = create_engine(url, pool_pre_ping=not url.startswith("sqlite"), hide_parameters=True, **options)
        except (ArgumentError, ValueError):
            raise PrimeError(_NOT_A_URL) from None
        except ImportError as error:
            raise PrimeError(f'The database driver {error.name} is missing: pip install ".[postgres]"') from None
        self._stack.callback(engine.dispose)
        return engine

    def _migrate(self, groups: GroupFiles | None) -> None:
        config = Config(attributes={"groups": groups})
        config.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
        where = self.engine.url.database
        try:
            with self.engine.begin() as connection:
                config.attributes["connection"] = connection
                command.upgrade(config, "head")
        except CommandError:
            raise PrimeError(f"The database {where} was written by a newer release. Upgrade prime-swarm.") from None
        except DatabaseError as error:
            raise PrimeError(f"Cannot open the database {where}: {str(error.orig).splitlines()[0]}") from None

    def on_new_row(self, listener: Callable[[object], None]) -> None:
        """It is called within the transaction, which may yet be rolled back."""
        event.listen(self._sessions, "transient_to_pending", lambda _, row: listener(row))

    @contextmanager
    def transaction(self) -> Iterator[Session]:
        """Durable when the block ends. Never wait for the network inside it: every request takes this lock."""
        with self._lock, self._sessions() as session:
            if self._closed:  # a duty that was left behind must not write once the next run has the database
                raise PrimeError("The database is closed.")
            writes, self._begun = self._memory.writes, self._begun + 1
            self._outdated = self._memory.consulted = False
            try:
                with session.begin():
                    yield session
                    session.flush()
                    if self._outdated:
                        raise DisconnectionError("It used answers from before the database's connection was lost.")
            except BaseException as error:
                # What it holds may rest on writes that were rolled back, or on a lock that was lost.
                if self._memory.writes != writes or isinstance(error, SQLAlchemyError):
                    self._memory.forget()
                raise

    @contextmanager
    def snapshot(self) -> Iterator[Session]:
        """What was committed when it first reads. It takes no lock, holds up no writer, and saves nothing."""
        options = {"isolation_level": "REPEATABLE READ"} if self.engine.dialect.name == "postgresql" else {}
        with self._readers.connect() as connection, Session(connection.execution_options(**options)) as session:
            yield session

    def transaction_under_way(self) -> int | None:
        """Its number, by which one that hangs is told from the next."""
        return self._begun if self._lock.locked() else None

    def close(self) -> None:
        self._closed = True
        self._stack.close()


def _configure_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None  # the driver's own transactions leave out schema changes
    for pragma in ("journal_mode = WAL", "synchronous = FULL"):
        connection.execute(f"PRAGMA {pragma}")


def count_rows(db: Session, condition: ColumnElement[bool]) -> int:
    return db.scalar(select(func.count()).where(condition)) or 0


def get_fact(db: Session, name: str) -> Any:
    if name not in (facts := memory_of(db).facts):
        facts[name] = db.connection().scalar(_FACT, {"name": name})
    return deepcopy(facts[name])


def set_fact(db: Session, name: str, value: Any) -> None:
    memory_of(db).facts.pop(name, None)
    if not db.connection().execute(_SET_FACT, {"fact": name, "value": value}).rowcount:
        db.add(Fact(name=name, value=value))
