"""Answers that are kept between transactions until a write could change them. Most requests write nothing."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar, cast

from sqlalchemy import Select
from sqlalchemy.orm import Session

from prime_common.protocol.base import Address
from prime_orchestrator.store.tables import NodeRow

T = TypeVar("T")
_Query = Select[*tuple[Any, ...]]
_Rows = Sequence[Sequence[Any]]


@dataclass
class Memory:
    """It relies on this process being the database's only writer."""

    answers: dict[Callable[..., Any], tuple[Hashable, Any]] = field(default_factory=dict)
    rows: dict[_Query, tuple[dict[str, Any], _Rows]] = field(default_factory=dict)
    of_nodes: dict[Address | None, dict[Callable[..., Any], Any]] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    writes: int = 0
    consulted: bool = False  # by the transaction under way

    def before_statement(self, _connection: object, _cursor: object, statement: str, *_: object) -> None:
        if statement.startswith(("INSERT", "UPDATE", "DELETE")):
            self.writes += 1
            self.answers.clear()
            self.rows = {query: known for query, known in self.rows.items() if not _may_change(statement, query)}

    def before_flush(self, db: Session, *_: object) -> None:
        for row in (*db.new, *db.dirty, *db.deleted):
            self.of_nodes.pop(row.address if isinstance(row, NodeRow) else getattr(row, "node", None), None)

    def forget(self) -> None:
        self.answers.clear()
        self.rows.clear()
        self.of_nodes.clear()
        self.facts.clear()


@lru_cache(maxsize=4096)
def _may_change(write: str, query: _Query) -> bool:
    """It errs towards yes: any word of the query counts as a table or a column that it reads."""
    read = set(re.findall(r"\w+", str(query)))
    if update := re.match(r'UPDATE "?(\w+)"? SET (.*)', write, re.DOTALL):
        # SQLAlchemy puts spaces around a comparison's equals sign, and none around an assignment's.
        return update[1] in read and not read.isdisjoint(re.findall(r'(\w+)"?=', update[2]))
    table = re.match(r'(?:INSERT INTO|DELETE FROM) "?(\w+)', write)
    return table is None or table[1] in read


def memory_of(db: Session) -> Memory:
    db.flush()
    memory: Memory = db.info.get(Memory) or Memory()  # a snapshot has none
    memory.consulted = True
    return memory


def remembered(db: Session, read: Callable[..., T], *arguments: Any, key: Hashable = None) -> T:
    """`read(db, *arguments)`, which runs again only after any write, or with another `key`. It must not give rows."""
    answers = memory_of(db).answers
    known = answers.get(read)
    if known is None or known[0] != key:
        known = answers[read] = (key, read(db, *arguments))
    return cast(T, known[1])


def remembered_rows(db: Session, query: _Query, **values: Any) -> _Rows:
    """It runs again only after a write to a column that it reads, or with other values. Build the query only once."""
    memory = memory_of(db)
    known = memory.rows.get(query)
    if known is None or known[0] != values:
        known = memory.rows[query] = (values, db.connection().execute(query, values).all())
    return known[1]


def remembered_value(db: Session, query: _Query, **values: Any) -> Any:
    """The same, for a query that gives one value or none."""
    return rows[0][0] if (rows := remembered_rows(db, query, **values)) else None


def remembered_of(db: Session, read: Callable[[Session, Address], T], node: Address) -> T:
    """`read(db, node)`, which runs again only after a row of that node changes. A bulk UPDATE goes unnoticed."""
    answers = memory_of(db).of_nodes.setdefault(node, {})
    if read not in answers:
        answers[read] = read(db, node)
    return cast(T, answers[read])


def remember_of(db: Session, read: Callable[[Session, Address], object], node: Address, answer: object) -> None:
    """`answer` is what `read(db, node)` would give now."""
    memory_of(db).of_nodes.setdefault(node, {})[read] = answer
