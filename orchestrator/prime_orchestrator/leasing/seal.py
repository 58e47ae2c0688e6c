"""Tells a lease that this database issued and a restore lost from one that a thief signed with the stolen key.

Work on a thief's own leases would enter the ledger, and the next key would pay for it past any cap.
"""

import hmac
import secrets

from sqlalchemy.orm import Session

from prime_common.protocol.work import Assignment
from prime_orchestrator.store.database import get_fact, set_fact


def make_seal_secret(db: Session) -> None:
    """At the first start, so that every backup has it."""
    if get_fact(db, "seal_secret") is None:
        set_fact(db, "seal_secret", secrets.token_hex(32))


def mark(db: Session, data: bytes) -> bytes:
    """Only this database can make it."""
    return hmac.digest(get_fact(db, "seal_secret").encode(), data, "sha256")


def seal(db: Session, assignment: Assignment) -> Assignment:
    bare = assignment.model_copy(update={"seal": None})
    return bare.model_copy(update={"seal": "0x" + mark(db, bare.encode()).hex()})


def is_sealed(db: Session, assignment: Assignment) -> bool:
    return hmac.compare_digest(assignment.seal or "", str(seal(db, assignment).seal))
