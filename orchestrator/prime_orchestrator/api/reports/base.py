"""What all reports share: a page, a filter, and the form of an answer."""

from typing import Any, NamedTuple, Self

from pydantic import ConfigDict
from sqlalchemy import ColumnElement
from sqlalchemy.orm import InstrumentedAttribute, Session

from prime_common.protocol.base import Address
from prime_common.protocol.messages import Message
from prime_common.protocol.rules import Rules
from prime_orchestrator.store.runs import rules_of

PAGE = 500


class Page(NamedTuple):
    offset: int
    limit: int


class Filter(NamedTuple):
    owner: Address | None = None
    node: Address | None = None
    epoch: int | None = None

    def on(self, **columns: InstrumentedAttribute[Any]) -> list[ColumnElement[bool]]:
        return [columns[name] == value for name, value in self._asdict().items() if value is not None]


class Report(Message):
    # The text under a field goes into the OpenAPI document.
    model_config = ConfigDict(use_attribute_docstrings=True)

    @classmethod
    def of(cls, source: object, **given: Any) -> Self:
        """Each field that is not given is the attribute of `source` with the same name."""
        return cls(**{name: getattr(source, name) for name in cls.model_fields if name not in given}, **given)


def run_rules(db: Session, run: int) -> Rules:
    """Read once a report, however many rows need that run's price."""
    known: dict[int, Rules] = db.info.setdefault("rules", {})
    if run not in known:
        known[run] = rules_of(db, run)
    return known[run]
