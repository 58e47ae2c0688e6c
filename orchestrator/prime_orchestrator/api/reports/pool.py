"""The pool's members and money, in total."""

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from prime_common.protocol.base import Address, Amount
from prime_contracts.records import PoolStatus
from prime_orchestrator.api.reports.base import PAGE, Report
from prime_orchestrator.api.reports.pay import newest_roll
from prime_orchestrator.api.reports.terms import EXPLORERS
from prime_orchestrator.api.reports.validators import SETTLED_REPLAYS, ValidatorPay, validator_pay
from prime_orchestrator.api.view import WriterView
from prime_orchestrator.store.runs import read_earlier_pay
from prime_orchestrator.store.tables import THIS_RUN, EpochRow, NodeRow, ValidatorRow

_VALIDATORS = select(ValidatorRow).order_by(ValidatorRow.replayed_tokens.desc(), ValidatorRow.address).limit(PAGE)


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
    nodes_staked: int
    """All that ever joined on chain."""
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
    """The part of `validators_earned` that roots on chain cover."""
    root_total: Amount
    """The sum of the leaves in the newest root on chain."""
    validators_pay: tuple[ValidatorPay, ...]
    """Each validator that has ever asked for work: the 500 that earned most."""
    time: float
    """The orchestrator's clock."""


def pool_report(db: Session, view: WriterView) -> PoolReport:
    terms, rules = view.terms, view.terms.rules
    nodes, earned = db.execute(select(func.count(), func.sum(NodeRow.accepted_tokens))).one()
    settled = db.scalar(select(func.sum(EpochRow.tokens)).where(EpochRow.posted, EpochRow.run == THIS_RUN))
    earlier = read_earlier_pay(db)
    return PoolReport.of(
        view.pool,
        model=rules.model.name,
        max_lag=rules.max_lag,
        price_per_token=rules.price_per_token,
        validator_price_per_token=terms.rules.wage(1),
        chain_id=terms.deployment.chain_id,
        chain_readable=view.chain_readable,
        explorer_url=EXPLORERS.get(terms.deployment.chain_id),
        staking_contract=terms.deployment.staking,
        rewards_contract=terms.deployment.rewards,
        nodes_staked=len(view.nodes),
        nodes_seen=nodes,
        nodes_present=len(view.present),
        validators=view.validators,
        validators_present=len(view.validators_present),
        open_cases=sum(bool(node.open_case) for node in view.nodes.values()),
        funded=view.funded,
        earned=earlier.work + terms.rules.pay(earned),
        settled=earlier.work + terms.rules.pay(settled),
        validators_earned=earlier.wages + terms.rules.wage(db.scalar(select(func.sum(ValidatorRow.replayed_tokens)))),
        validators_settled=earlier.wages + terms.rules.wage(db.scalar(SETTLED_REPLAYS)),
        root_total=newest_roll(db).total(),
        validators_pay=tuple(validator_pay(db, terms, row) for row in db.scalars(_VALIDATORS).all()),
        time=view.time,
    )
