"""The pool's runs, and each owner's share of them. A share is of accepted tokens, as in a run's record on chain."""

from typing import Literal

from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session
from starlette.exceptions import HTTPException

from prime_common.protocol.base import Address, Amount, Hash
from prime_orchestrator.api.reports.base import Page, Report, run_rules
from prime_orchestrator.api.view import WriterView
from prime_orchestrator.store.tables import THIS_RUN, EpochRow, NodeRow, PaymentRow, RunRow

_ACCEPTED = func.sum(NodeRow.accepted_tokens)
_PAID = func.sum(PaymentRow.tokens)
_PAYMENTS = PaymentRow.__table__.join(EpochRow, EpochRow.index == PaymentRow.epoch)
_KEPT_RUNS = 8
_earlier: dict[tuple[object, int], list[tuple[Address, int]]] = {}


class RunRecord(Report):
    """A finished run's outcome on chain. `prime-contracts pool share` checks it."""

    finished_at: int
    model_hash: Hash
    shares_root: Hash
    shares_hash: Hash
    """Relays serve the shares at /documents/HASH."""
    total_shares: int


class RunReport(Report):
    run: int
    state: Literal["current", "earlier", "next"]
    """The next one is open on chain, and waits for the current one's work to be settled."""
    rules_hash: Hash
    opened_at: int | None
    """Null in a pool with no steward."""
    model: str | None
    """This and the price are null if the orchestrator has not served the run."""
    price_per_token: Amount | None
    tokens: int
    """Accepted, from all owners."""
    earned: Amount
    record: RunRecord | None


class OwnerShare(Report):
    run: int
    owner: Address
    tokens: int
    """Accepted in the run, settled or not."""
    share: float
    """`tokens` over the run's."""
    earned: Amount


def run_reports(db: Session, view: WriterView, page: Page) -> list[RunReport]:
    totals = _totals(db)
    numbers = range(max(len(view.runs), *totals), 0, -1)[page.offset :][: page.limit]
    return [_run(db, view, number, totals) for number in numbers]


def run_report(db: Session, view: WriterView, number: int) -> RunReport:
    totals = _totals(db)
    if not 1 <= number <= (newest := max(len(view.runs), *totals)):
        raise HTTPException(404, f"This pool has no run {number}. Its newest is run {newest}.")
    return _run(db, view, number, totals)


def _totals(db: Session) -> dict[int, int]:
    """The tokens of each run that the database knows. An earlier one was settled in full."""
    current = db.execute(select(THIS_RUN)).scalar_one()
    by_run = select(EpochRow.run, func.sum(EpochRow.tokens)).where(EpochRow.run < current).group_by(EpochRow.run)
    return {run: int(tokens) for run, tokens in db.execute(by_run)} | {current: int(db.scalar(select(_ACCEPTED)) or 0)}


def _run(db: Session, view: WriterView, number: int, totals: dict[int, int]) -> RunReport:
    current, tokens = max(totals), totals.get(number, 0)
    rules = run_rules(db, number) if db.get(RunRow, number) else None
    on_chain = view.runs[number - 1] if number <= len(view.runs) else None
    return RunReport(
        run=number,
        state="current" if number == current else "earlier" if number < current else "next",
        rules_hash=on_chain.rules_hash if on_chain else (rules or view.terms.rules).hash(),
        opened_at=on_chain.opened_at if on_chain else None,
        model=rules.model.name if rules else None,
        price_per_token=rules.price_per_token if rules else None,
        tokens=tokens,
        earned=rules.pay(tokens) if rules else 0,
        record=RunRecord.of(on_chain) if on_chain and on_chain.finished else None,
    )


def shares(db: Session, run: int | None, owner: Address | None, page: Page) -> list[OwnerShare]:
    totals = _totals(db)
    if owner:
        found = [
            (number, owner, tokens) for number, tokens in _of_owner(db, owner, max(totals)) if run in (None, number)
        ]
    else:
        number = run or max(totals)
        found = [(number, *each) for each in _of_run(db, number, max(totals))]
    return [
        OwnerShare(
            run=number,
            owner=address,
            tokens=tokens,
            share=tokens / totals[number],
            earned=run_rules(db, number).pay(tokens),
        )
        for number, address, tokens in found[page.offset :][: page.limit]
    ]


def _of_owner(db: Session, owner: Address, current: int) -> list[tuple[int, int]]:
    earlier = (
        select(EpochRow.run, _PAID).select_from(_PAYMENTS).where(PaymentRow.owner == owner, EpochRow.run < current)
    )
    now = db.scalar(select(_ACCEPTED).where(NodeRow.owner == owner))
    rows = [(current, now), *db.execute(earlier.group_by(EpochRow.run).order_by(EpochRow.run.desc()))]
    return [(run, int(tokens)) for run, tokens in rows if tokens]


def _of_run(db: Session, run: int, current: int) -> list[tuple[Address, int]]:
    """Largest first. An earlier run takes all its payments to add up, and never changes, so the last few are kept."""
    if run >= current:
        query = select(NodeRow.owner, _ACCEPTED).group_by(NodeRow.owner)
        return _ranked(db, query) if run == current else []
    key = db.get_bind(), run
    if key not in _earlier:
        if len(_earlier) == _KEPT_RUNS:
            del _earlier[next(iter(_earlier))]
        paid = select(PaymentRow.owner, _PAID).select_from(_PAYMENTS).where(EpochRow.run == run)
        _earlier[key] = _ranked(db, paid.group_by(PaymentRow.owner))
    return _earlier[key]


def _ranked(db: Session, query: Select[str, int]) -> list[tuple[Address, int]]:
    return sorted(
        ((owner, int(tokens)) for owner, tokens in db.execute(query) if tokens), key=lambda it: (-it[1], it[0])
    )
