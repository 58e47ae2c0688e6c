"""What the database keeps of a pool's earlier runs. Each was settled in full before the next was served."""

from functools import lru_cache
from typing import NamedTuple

from sqlalchemy.orm import Session

from prime_common.protocol.rules import Rules
from prime_orchestrator.store.database import get_fact, set_fact
from prime_orchestrator.store.tables import RunRow

_decode_rules = lru_cache(maxsize=64)(Rules.decode)


class EarlierPay(NamedTuple):
    work: int = 0
    wages: int = 0


def read_earlier_pay(db: Session) -> EarlierPay:
    return EarlierPay(*map(int, get_fact(db, "earlier_pay") or ()))


def add_earlier_pay(db: Session, work: int, wages: int) -> None:
    before = read_earlier_pay(db)
    set_fact(db, "earlier_pay", [str(before.work + work), str(before.wages + wages)])


def rules_of(db: Session, run: int) -> Rules:
    """They give the price of that run's epochs and submissions."""
    return _decode_rules(db.get_one(RunRow, run).rules)
