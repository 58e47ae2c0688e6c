"""Each validator: its bond, its standing and its pay."""

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from prime_common.protocol.base import Address, Amount
from prime_contracts.records import Validator
from prime_orchestrator.api.reports.base import Page, Report
from prime_orchestrator.api.view import RunTerms, WriterView
from prime_orchestrator.store.tables import THIS_RUN, EpochRow, ValidatorRow, WageRow

SETTLED_REPLAYS = (
    select(func.sum(WageRow.tokens))
    .join(EpochRow, EpochRow.index == WageRow.epoch)
    .where(EpochRow.posted, EpochRow.run == THIS_RUN)
)


class ValidatorPay(Report):
    address: Address
    barred: bool
    replayed_tokens: int
    """In this run."""
    earned: Amount
    """`replayed_tokens` times the validators' price, and its pay for earlier runs."""
    settled: Amount
    """The part of `earned` that roots on chain cover, claimed or not."""
    forfeited: Amount
    """What was held when it was barred. It is no part of `earned`."""


class ValidatorReport(ValidatorPay):
    present: bool
    ban_reason: str | None
    """The operator's own text. Null unless it is banned."""
    bond: Amount
    """This and the rest are from the chain."""
    admitted: bool
    unbonding: bool
    can_vote: bool
    open_cases: int
    """Those in which it is an accuser."""


def validator_pay(db: Session, terms: RunTerms, row: ValidatorRow) -> ValidatorPay:
    wage, settled = terms.rules.wage, db.scalar(SETTLED_REPLAYS.where(WageRow.validator == row.address))
    return ValidatorPay.of(
        row,
        earned=row.earlier_pay + wage(row.replayed_tokens),
        settled=row.earlier_pay + wage(settled),
        forfeited=row.earlier_forfeits + wage(row.forfeited_tokens),
    )


def validator_reports(db: Session, view: WriterView, page: Page) -> list[ValidatorReport]:
    return [validator_report(db, view, it) for it in list(view.bonds.values())[page.offset :][: page.limit]]


def validator_report(db: Session, view: WriterView, on_chain: Validator) -> ValidatorReport:
    address = on_chain.address
    row = db.get(ValidatorRow, address) or ValidatorRow(
        address=address, barred=False, replayed_tokens=0, forfeited_tokens=0, earlier_pay=0, earlier_forfeits=0
    )
    return ValidatorReport.of(
        on_chain,
        **dict(validator_pay(db, view.terms, row)),
        present=address in view.validators_present,
        ban_reason=view.why_banned(address),
        can_vote=on_chain.can_vote(view.pool),
    )
