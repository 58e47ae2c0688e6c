"""Deploys the contracts, opens the pool and funds every party. It does only what is still to do."""

from contextlib import closing
from dataclasses import replace

from prime_common.protocol.charter import Charter
from prime_common.protocol.rules import Rules
from prime_common.runtime.files import write_atomically
from prime_common.runtime.run import RunSettings
from prime_common.shardcast import Store
from prime_contracts.client import Chain
from prime_contracts.deploy import DEV_PARAMETERS, deploy
from prime_contracts.deployment import NETWORKS
from prime_contracts.records import NOBODY, Cap, Pool
from prime_contracts.rpc.failover import Rpc
from prime_contracts.units import TOKEN
from prime_devnet.chain import give_gas
from prime_devnet.layout import Layout

STAKE = 100 * TOKEN
_SPARE_BATCHES = 50  # the escrow covers this many times the groups that are trained on


def deploy_contracts(layout: Layout) -> Chain:
    for name in ("operator", "orchestrator", *layout.validators, *layout.workers):
        give_gas(layout.rpc_url, layout.key(name).address)
    with closing(Rpc([layout.rpc_url])) as rpc:
        short_windows = rpc.chain_id in NETWORKS["dev"].chain_ids
    parameters = replace(DEV_PARAMETERS, appeal_window=15) if short_windows else None
    deployment = deploy(layout.key("operator"), [layout.rpc_url], layout.deployment, parameters)
    if layout.plan.embedded_chain and deployment.rpc_urls != (layout.rpc_url,):
        deployment = deployment.model_copy(update={"rpc_urls": (layout.rpc_url,)})
        deployment.write(layout.deployment)
    return Chain(deployment, [layout.rpc_url])


def open_pool(layout: Layout, chain: Chain, run: RunSettings, rules: Rules) -> Pool:
    operator = layout.key("operator")
    endpoints, relays = (layout.endpoint,), (layout.url("relay"),)
    pool = next((pool for pool in chain.pools() if pool.operator == operator.address), None)
    if pool is None:
        # Only a folder that release 0.1.0 began has fixed limits. Its pool stays one that such workers can join.
        terms = _write_charter(run, rules) if rules.limits else rules
        orchestrator = layout.key("orchestrator").address
        pool = chain.create_pool(
            operator, terms, orchestrator=orchestrator, min_stake=STAKE, endpoints=endpoints, relays=relays
        )
    if (pool.endpoints, pool.relays) != (endpoints, relays):
        chain.set_endpoints(operator, pool.id, endpoints, relays)
    group_pay = rules.group_size * rules.max_tokens * rules.price_per_token
    escrow = _SPARE_BATCHES * run.steps * run.groups_per_step * group_pay
    if (shortfall := escrow - chain.escrow(pool.id).funded) > 0:
        chain.fund_pool(operator, pool.id, shortfall)
    if pool.steward:
        _open_first_run(layout, chain, pool, run, rules, escrow)

    for name in (*layout.validators, *layout.workers):
        chain.transfer(operator, layout.key(name).address, STAKE, once=f"devnet stake for {name}")
    for name in layout.validators:
        key = layout.key(name)
        validator = chain.validator(pool.id, key.address)
        if validator is None or not validator.admitted:
            chain.admit_validator(operator, pool.id, key.address)
        if chain.token_balance(key.address) >= STAKE:
            chain.bond_validator(key, pool.id, STAKE)
    return pool


def _write_charter(run: RunSettings, rules: Rules) -> Charter:
    charter = Charter.around(rules)
    write_atomically(run.charter_path, charter.encode())
    return charter


def _open_first_run(layout: Layout, chain: Chain, pool: Pool, run: RunSettings, rules: Rules, escrow: int) -> None:
    """The cap is the whole escrow, so that it never holds up a run that takes minutes."""
    operator = layout.key("operator")
    if pool.orchestrator == NOBODY:
        chain.replace_orchestrator(operator, pool.id, layout.key("orchestrator").address)
    if pool.cap is None or pool.cap.amount < escrow:
        chain.set_cap(operator, pool.id, Cap(escrow))
    if pool.run is None:
        chain.open_run(operator, pool.id, rules.hash())
    elif pool.run.finished and max(Store(run.store_path).versions(), default=0) < run.steps:
        chain.strike_outcome(operator, pool.id, pool.run.number)  # it goes on, and will end with another model
