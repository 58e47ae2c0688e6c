"""What a newcomer needs to join: the pay, the hardware, the risks and the deployment file."""

from prime_common.protocol.base import Address, Amount
from prime_common.protocol.charter import Charter
from prime_common.protocol.messages import Outlook
from prime_contracts.records import PoolStatus, Requirements
from prime_orchestrator.api.reports.base import Report
from prime_orchestrator.api.view import WriterView

EXPLORERS = {84532: "https://sepolia.basescan.org"}
_BPS = 10_000


class CapReport(Report):
    """The settled total may rise by `amount` at once, and by as much again in each period."""

    amount: Amount
    period_seconds: int


class TermsReport(Report):
    pool_id: int
    run: int
    outlook: Outlook
    """As `prime-worker pools` is told. Its `state` is `training` only while a node that joins now could earn."""
    charter: Charter | None
    """What every run of the pool must keep to. A pool with none has one run."""
    cap: CapReport | None
    """It bounds what a stolen orchestrator key can take. A pool with a charter and no cap settles nothing."""
    status: PoolStatus
    model: str
    parameters: int
    """The number of the model's weights."""
    price_per_token: Amount
    epoch_seconds: float
    lease_seconds: int
    group_size: int
    max_tokens: int
    """Of one completion."""
    engines: tuple[str, ...]
    device_classes: tuple[str, ...]
    requirements: Requirements
    """The least that a node must report on chain."""
    memory_bytes: dict[str, int]
    """An estimate of what one group of the longest replies takes, by device class. Empty if it is unknown."""
    min_stake: Amount
    slash_bps: int
    penalty: Amount
    """What proven fraud burns of `min_stake`."""
    appeal_bond: Amount
    """What a lost appeal burns on top."""
    quorum: int
    appeal_seconds: int
    ruling_seconds: int
    unbonding_seconds: int
    faucet_amount: Amount
    arbiter: Address
    operator: Address
    orchestrator: Address
    chain_id: int
    explorer_url: str | None
    """Null on a dev chain."""
    contracts: dict[str, Address]
    needs_rpc_url: bool
    """Whether a worker must be given one, since /deployment.json has none."""


def terms_report(view: WriterView) -> TermsReport:
    terms, pool = view.terms, view.pool
    rules, network, deployment = terms.rules, terms.parameters, terms.deployment
    penalty = pool.min_stake * pool.slash_bps // _BPS
    contracts = {name: deployment.address(name) for name in ("Token", "Registry", "Staking", "Rewards")}
    return TermsReport.of(
        pool,
        **rules.model_dump(include={"group_size", "max_tokens", "engines", "device_classes"}),
        pool_id=pool.id,
        run=terms.run,
        outlook=view.outlook,
        charter=terms.charter,
        cap=CapReport.of(pool.cap) if pool.cap else None,
        model=rules.model.name,
        parameters=rules.model.parameters,
        price_per_token=rules.price_per_token,
        epoch_seconds=terms.epoch_seconds,
        lease_seconds=terms.lease_seconds,
        memory_bytes=terms.memory_bytes,
        penalty=penalty,
        appeal_bond=penalty * network.appeal_bond_bps // _BPS,
        appeal_seconds=network.appeal_window,
        ruling_seconds=network.ruling_window,
        unbonding_seconds=network.unbonding_period,
        faucet_amount=network.faucet_amount,
        arbiter=terms.arbiter,
        chain_id=deployment.chain_id,
        explorer_url=EXPLORERS.get(deployment.chain_id),
        contracts=contracts | ({"Steward": pool.steward} if pool.steward else {}),
        needs_rpc_url=not deployment.rpc_urls,
    )
