"""Holds accusations back when many good owners fail at once, until the operator releases or dismisses them."""

from collections import defaultdict

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from prime_common.p2p.frames import Refused
from prime_common.protocol.base import Address
from prime_common.protocol.messages import HeldNode, RefusalCode
from prime_contracts.units import format_time
from prime_orchestrator.context import Run
from prime_orchestrator.store.tables import AccusationRow, AccusationState, LeaseRow, NodeRow, SubmissionRow
from prime_orchestrator.verdicts.results import has_long_history

_BREAKER_SECONDS = 3600
_BREAKER_MIN_OWNERS = 3
_BREAKER_SHARE = 0.25

_IS_HELD = AccusationRow.state == AccusationState.HELD
_MAY_BE_HELD = select(AccusationRow).where(AccusationRow.state == AccusationState.PENDING, ~AccusationRow.released)
# Each accusation, with the time from which the contract counts the age of its evidence.
DATED = (
    select(AccusationRow, LeaseRow.issued_at)
    .join(SubmissionRow, SubmissionRow.hash == AccusationRow.submission)
    .join(SubmissionRow.lease)
)


def breaker_tripped(db: Session, now: float) -> bool:
    return bool(_owners_that_trip_it(db, now))


def _owners_that_trip_it(db: Session, now: float) -> set[Address]:
    """When many owners with a clean history fail at once, the likely cause is the limits or a release, not cheating.

    New nodes do not count on either side, so a handful of fresh cheaters can neither trip it nor dilute it.
    """
    recent = AccusationRow.clean_history & (AccusationRow.found_at > now - _BREAKER_SECONDS)
    failing = set(db.scalars(select(AccusationRow.owner).where(recent).distinct()))
    if len(failing) < _BREAKER_MIN_OWNERS:
        return set()
    at_work = select(SubmissionRow.node).where(SubmissionRow.received_at > now - _BREAKER_SECONDS)
    established = NodeRow.address.in_(at_work) & has_long_history()
    owners = db.scalar(select(func.count(NodeRow.owner.distinct())).where(established)) or 0
    return failing if len(failing) >= _BREAKER_SHARE * owners else set()


def hold_accusations(db: Session, now: float) -> None:
    """Only those against the owners that tripped the breaker, so that a few owners cannot shield anyone else."""
    if not (pending := db.scalars(_MAY_BE_HELD).all()):
        return
    owners, nodes = _owners_that_trip_it(db, now), set(db.scalars(select(AccusationRow.node).where(_IS_HELD)))
    for row in pending:
        if row.owner in owners or row.node in nodes:
            row.state = AccusationState.HELD


def hold_after_restore(db: Session) -> None:
    """The operator may have dismissed any of them in the time that is lost."""
    for row in db.scalars(_MAY_BE_HELD).all():
        row.state = AccusationState.HELD


def _held(db: Session, run: Run, target: Address | None = None) -> dict[Address, dict[AccusationRow, int]]:
    """Each node's held accusations, oldest first, with the time at which the evidence of each expires."""
    held: dict[Address, dict[AccusationRow, int]] = defaultdict(dict)
    for row, issued_at in db.execute(DATED.where(_IS_HELD).order_by(AccusationRow.found_at)):
        if target in (None, row.node, row.owner):
            held[row.node][row] = int(issued_at) + run.evidence_seconds
    return held


def read_held(db: Session, run: Run) -> tuple[HeldNode, ...]:
    return tuple(
        HeldNode(
            node=node,
            owner=next(iter(rows)).owner,
            submissions=tuple(row.submission for row in rows),
            expires_at=max(rows.values()),
        )
        for node, rows in _held(db, run).items()
    )


def next_expiry(held: tuple[HeldNode, ...], now: float) -> int | None:
    return min((each.expires_at for each in held if each.expires_at >= now), default=None)


def describe_held(held: tuple[HeldNode, ...], now: float) -> str:
    deadline = next_expiry(held, now)
    expiry = f"The first evidence expires at {format_time(deadline)}." if deadline else "All the evidence has expired."
    return f"Nodes whose accusations are held: {len(held)}. {expiry} See `prime-orchestrator accusations`."


def release(db: Session, run: Run, target: Address | None, now: float) -> None:
    """A node whose evidence has all expired stays held: freeing it is the operator's choice too."""
    live = [rows for rows in _require_held(db, run, target).values() if max(rows.values()) >= now]
    if not live:
        advice = "Use `dismiss` to give the node work again, after `ban` if it cheated."
        raise Refused(RefusalCode.INVALID, f"The evidence has expired, so no case can open. {advice}")
    for rows in live:
        for row, expires_at in rows.items():
            row.state = AccusationState.PENDING if expires_at >= now else AccusationState.DROPPED
            row.released = True


def dismiss(db: Session, run: Run, target: Address | None) -> None:
    for rows in _require_held(db, run, target).values():
        for row in rows:
            row.state = AccusationState.DISMISSED


def _require_held(db: Session, run: Run, target: Address | None) -> dict[Address, dict[AccusationRow, int]]:
    if not (held := _held(db, run, target)):
        against = f" against {target}" if target else ""
        raise Refused(RefusalCode.INVALID, f"No accusation{against} is held. `accusations` lists those that are.")
    return held
