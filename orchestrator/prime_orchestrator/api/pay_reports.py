"""What the HTTP API says about money: from the pool's totals down to the verdicts on each submission."""

from typing import Literal

from sqlalchemy import func, select
from sqlalchemy.orm import Session, selectinload
from starlette.exceptions import HTTPException

from prime_common.protocol.base import Address, Amount, Hash
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.verdict import SignedVerdict
from prime_contracts.records import PoolStatus
from prime_orchestrator.api.reports import PAGE, Filter, Page, Report
from prime_orchestrator.api.view import RunTerms, WriterView
from prime_orchestrator.store.tables import (
    EpochRow,
    NodeRow,
    PaymentRow,
    SubmissionRow,
    Use,
    ValidatorRow,
    VoteRow,
    WageRow,
)
from prime_orchestrator.verdicts.states import Life, life_of

EXPLORERS = {84532: "https://sepolia.basescan.org"}
_RECENT = 10
_VALIDATORS = select(ValidatorRow).order_by(ValidatorRow.replayed_tokens.desc(), ValidatorRow.address).limit(PAGE)
_SETTLED_REPLAYS = (
    select(func.sum(WageRow.tokens)).join(EpochRow, EpochRow.index == WageRow.epoch).where(EpochRow.posted)
)


class ValidatorPay(Report):
    address: Address
    barred: bool
    replayed_tokens: int
    earned: Amount
    """`replayed_tokens` times the validators' price."""
    settled: Amount
    """The part of `earned` that roots on chain cover, claimed or not."""
    forfeited: Amount
    """What was held when it was barred. It is no part of `earned`."""


class PoolReport(Report):
    id: int
    status: PoolStatus
    model: str
    max_lag: int
    price_per_token: Amount
    validator_price_per_token: Amount
    """For each token replayed. 0 if the run does not pay its validators."""
    min_stake: Amount
    operator: Address
    chain_id: int
    chain_readable: bool
    """While it is false, all that comes from the chain is as it was last read."""
    explorer_url: str | None
    """Null on a dev chain."""
    staking_contract: Address
    rewards_contract: Address
    nodes_seen: int
    nodes_present: int
    """Heard from lately, whether or not they may work. /v1/health counts those that may."""
    validators: int
    """Admitted and bonded."""
    validators_present: int
    open_cases: int
    funded: Amount
    """Put in escrow, less refunds."""
    earned: Amount
    """For all accepted work."""
    settled: Amount
    """The part of `earned` that roots on chain cover, claimed or not."""
    validators_earned: Amount
    """For all replays, less what barred validators lost. It comes out of the escrow too, on top of `earned`."""
    validators_settled: Amount
    """The part of `validators_earned` that roots on chain cover. With `settled`, it is the newest root's total."""
    validators_pay: tuple[ValidatorPay, ...]
    """Each validator that has ever asked for work: the 500 that earned most."""
    time: float
    """The orchestrator's clock."""


class EpochReport(Report):
    epoch: int
    closed_at: float
    posted: bool
    """Whether its root is on chain."""
    tx_hash: Hash | None
    """Null until it is sent, and if the orchestrator was stopped before the receipt came."""
    leaves_hash: Hash
    """On chain beside the root. Relays serve the pay roll at /documents/HASH."""
    owners: int
    groups: int
    tokens: int
    amount: Amount
    """For the owners' accepted work."""
    validators_amount: Amount
    """For replays, on top of `amount`."""


class Payment(Report):
    epoch: int
    owner: Address
    closed_at: float
    posted: bool
    tx_hash: Hash | None
    groups: int
    tokens: int
    amount: Amount
    """`tokens` times the pool's price."""


class VerdictReport(Report):
    """Without its signature: with those of a fraud, anyone could open a case that the breaker holds back."""

    validator: Address
    outcome: Outcome
    reason: Reason | None
    cast_at: float


class SubmissionReport(Report):
    hash: Hash
    node: Address
    owner: Address
    received_at: float
    policy_version: int
    tokens: int
    outcome: Outcome | None
    """Null while it is being checked."""
    reason: Reason | None
    detail: str
    """A validator's own text."""
    pay: Amount
    epoch: int | None
    """The epoch that pays for it."""
    step: int | None
    use: Use | None
    """What that step did with it. Pay does not depend on this."""
    verdicts: tuple[VerdictReport, ...]
    """Empty until there is an outcome, so that no validator can follow another."""


class AddressReport(Report):
    address: Address
    role: Literal["owner", "node"]
    owner: Address
    nodes: tuple[Address, ...]
    """The first 500 that it staked in this pool, or the node itself. The figures cover all."""
    nodes_staked: int
    nodes_seen: int
    """Those that have ever connected."""
    stake: Amount
    accepted: int
    rejected: int
    fraud: int
    earned: Amount
    settled: Amount | None
    """The part of `earned` that roots on chain cover, claimed or not. Null for a node: its owner is paid."""
    validator: ValidatorPay | None
    """For an owner that has also validated. Its leaf is then the sum of both `settled`."""
    recent: tuple[SubmissionReport, ...]
    """The last 10 submissions."""


def pool_report(db: Session, view: WriterView) -> PoolReport:
    terms, rules = view.terms, view.terms.rules
    nodes, earned = db.execute(select(func.count(), func.sum(NodeRow.accepted_tokens))).one()
    settled = db.scalar(select(func.sum(EpochRow.tokens)).where(EpochRow.posted))
    return PoolReport.of(
        view.pool,
        model=rules.model.name,
        max_lag=rules.max_lag,
        price_per_token=rules.price_per_token,
        validator_price_per_token=terms.rules.wage(1),
        chain_id=terms.chain_id,
        chain_readable=view.chain_readable,
        explorer_url=EXPLORERS.get(terms.chain_id),
        staking_contract=terms.staking_contract,
        rewards_contract=terms.rewards_contract,
        nodes_seen=nodes,
        nodes_present=len(view.present),
        validators=view.validators,
        validators_present=view.validators_present,
        open_cases=sum(bool(node.open_case) for node in view.nodes.values()),
        funded=view.funded,
        earned=terms.rules.pay(earned),
        settled=terms.rules.pay(settled),
        validators_earned=terms.rules.wage(db.scalar(select(func.sum(ValidatorRow.replayed_tokens)))),
        validators_settled=terms.rules.wage(db.scalar(_SETTLED_REPLAYS)),
        validators_pay=tuple(_validator(db, terms, row) for row in db.scalars(_VALIDATORS).all()),
        time=view.time,
    )


def epoch_reports(db: Session, terms: RunTerms, page: Page) -> list[EpochReport]:
    replayed = select(func.sum(WageRow.tokens)).where(WageRow.epoch == EpochRow.index).scalar_subquery()
    query = select(EpochRow, replayed).order_by(EpochRow.index.desc()).offset(page.offset).limit(page.limit)
    return [
        EpochReport.of(
            row, epoch=row.index, amount=terms.rules.pay(row.tokens), validators_amount=terms.rules.wage(tokens)
        )
        for row, tokens in db.execute(query)
    ]


def _validator(db: Session, terms: RunTerms, row: ValidatorRow) -> ValidatorPay:
    wage, settled = terms.rules.wage, db.scalar(_SETTLED_REPLAYS.where(WageRow.validator == row.address))
    return ValidatorPay.of(
        row, earned=wage(row.replayed_tokens), settled=wage(settled), forfeited=wage(row.forfeited_tokens)
    )


def payments(db: Session, terms: RunTerms, only: Filter, page: Page) -> list[Payment]:
    query = select(PaymentRow, EpochRow).join(EpochRow, EpochRow.index == PaymentRow.epoch)
    query = query.where(*only.on(owner=PaymentRow.owner, epoch=PaymentRow.epoch))
    query = query.order_by(PaymentRow.epoch.desc(), PaymentRow.tokens.desc(), PaymentRow.owner)
    rows, pay = db.execute(query.offset(page.offset).limit(page.limit)), terms.rules.pay
    return [
        Payment.of(row, closed_at=it.closed_at, posted=it.posted, tx_hash=it.tx_hash, amount=pay(row.tokens))
        for row, it in rows
    ]


def submission_reports(
    db: Session, terms: RunTerms, only: Filter, before: Hash | None, limit: int
) -> list[SubmissionReport]:
    """Paged by position, not by offset, so that the millionth costs as little as the first."""
    if only.node:  # the index on nodes begins with the owner, so filter by both
        if (node := db.get(NodeRow, only.node)) is None:
            return []
        only = only._replace(owner=node.owner)
    query = select(SubmissionRow).options(selectinload(SubmissionRow.votes))
    query = query.where(*only.on(owner=SubmissionRow.owner, node=SubmissionRow.node, epoch=SubmissionRow.epoch))
    if before:
        at = _submission_row(db, before).received_at
        query = query.where(
            SubmissionRow.received_at <= at, (SubmissionRow.received_at < at) | (SubmissionRow.hash < before)
        )
    query = query.order_by(SubmissionRow.received_at.desc(), SubmissionRow.hash.desc()).limit(limit)
    return [_submission(terms, row) for row in db.scalars(query)]


def submission_report(db: Session, terms: RunTerms, submission_hash: Hash) -> SubmissionReport:
    return _submission(terms, _submission_row(db, submission_hash))


def _submission_row(db: Session, submission_hash: Hash) -> SubmissionRow:
    if (row := db.get(SubmissionRow, submission_hash)) is None:
        raise HTTPException(404, "This pool has no submission with that hash.")
    return row


def _submission(terms: RunTerms, row: SubmissionRow) -> SubmissionReport:
    life = life_of(row)
    return SubmissionReport.of(
        row,
        pay=terms.rules.pay(row.tokens) if Life.ACCEPTED in life else 0,
        step=row.step if Life.USED in life else None,
        verdicts=() if life & Life.QUEUED else tuple(map(_verdict, row.votes)),
    )


def _verdict(vote: VoteRow) -> VerdictReport:
    return VerdictReport.of(SignedVerdict.decode(vote.document).verdict, validator=vote.validator, cast_at=vote.cast_at)


def address_report(db: Session, view: WriterView, address: Address) -> AddressReport:
    terms, on_chain = view.terms, view.nodes
    if nodes := [node for node in on_chain.values() if node.owner == address]:
        only = Filter(owner=address)
    elif address in on_chain:
        only, nodes = Filter(node=address), [on_chain[address]]
    else:
        raise HTTPException(404, "The chain shows no node or owner with that address in this pool.")
    rows = db.scalars(select(NodeRow).where(*only.on(owner=NodeRow.owner, node=NodeRow.address))).all()
    settled = select(func.sum(PaymentRow.tokens)).join(EpochRow, EpochRow.index == PaymentRow.epoch)
    settled = settled.where(PaymentRow.owner == address, EpochRow.posted)
    validator = db.get(ValidatorRow, address) if only.owner else None
    return AddressReport(
        address=address,
        role="owner" if only.owner else "node",
        owner=nodes[0].owner,
        nodes=tuple(node.address for node in nodes[:PAGE]),
        nodes_staked=len(nodes),
        nodes_seen=len(rows),
        stake=sum(node.stake for node in nodes),
        accepted=sum(row.accepted for row in rows),
        rejected=sum(row.rejected for row in rows),
        fraud=sum(row.fraud for row in rows),
        earned=terms.rules.pay(sum(row.accepted_tokens for row in rows)),
        settled=terms.rules.pay(db.scalar(settled)) if only.owner else None,
        validator=_validator(db, terms, validator) if validator else None,
        recent=tuple(submission_reports(db, terms, only, None, _RECENT)),
    )
