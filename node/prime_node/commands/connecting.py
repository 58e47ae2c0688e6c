"""Which chain a command means: what it was told, or what the state folder remembers."""

import structlog

from prime_common.errors import PrimeError
from prime_contracts.deployment import NETWORKS, Deployment, find_network, load_deployment
from prime_node.settings import WorkerSettings
from prime_node.state.folder import Profile, StateFolder

log = structlog.get_logger()


def find_profile(settings: WorkerSettings, network: str | None, state: StateFolder) -> Profile:
    known = state.profile()
    source = settings.deployment or (known.source if known else "")
    if known and network and known.deployment.chain_id not in find_network(network).chain_ids:
        known = None
    if known and not settings.deployment:
        deployment = known.deployment
    else:
        try:
            deployment = load_deployment(settings.deployment, network)
        except PrimeError as error:
            if not known or known.source != source:
                raise
            log.warning("using the remembered deployment", cause=str(error))
            deployment = known.deployment
    if known and not _same_contracts(known.deployment, deployment):
        known = None
    return Profile(
        source=source,
        deployment=deployment,
        rpc_urls=settings.rpc_urls or (known.rpc_urls if known else ()),
        pool_id=known.pool_id if known and settings.pool is None else settings.pool_id,
    )


def trusted_rpc_urls(profile: Profile) -> tuple[str, ...]:
    """The deployment file is the operator's, and an RPC URL of its choosing could hide a case from the node."""
    chain_id = profile.deployment.chain_id
    if profile.rpc_urls:
        return profile.rpc_urls
    if chain_id in NETWORKS["dev"].chain_ids:
        return profile.deployment.rpc_urls
    for network in NETWORKS.values():
        if chain_id in network.chain_ids:
            return (network.rpc_url,)
    raise PrimeError(f"This release knows no RPC URL for chain {chain_id}. Pass one that you trust: --rpc-url URL")


def refuse_other_deployment(profile: Profile, state: StateFolder) -> None:
    """A folder's records are evidence and debts under one set of contracts, and mean nothing under another."""
    if not belongs_to(profile, state):
        raise PrimeError(f"{state.path} holds a node of another deployment. Pass a new --state-dir.")


def belongs_to(profile: Profile, state: StateFolder) -> bool:
    known = state.profile()
    return not (known and state.ledger_path.exists()) or _same_contracts(known.deployment, profile.deployment)


def _same_contracts(first: Deployment, second: Deployment) -> bool:
    contracts = {"chain_id", "token", "registry", "staking", "rewards"}
    return first.model_dump(include=contracts) == second.model_dump(include=contracts)
