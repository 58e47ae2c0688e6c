"""The writer gathers what the API publishes of a run's terms, and leaves out all that may be secret."""

import json

from prime_common.errors import PrimeError
from prime_common.policy.hardware.sizes import VALUE_BYTES, Shape
from prime_common.serving import serving_bytes
from prime_contracts.deployment import NETWORKS, Deployment
from prime_contracts.rpc.urls import is_loopback, public_part
from prime_orchestrator.api.view import RunTerms
from prime_orchestrator.context import Context, Run


def read_terms(context: Context) -> RunTerms:
    run, chain = context.run, context.chain
    return RunTerms(
        run=run.number,
        rules=run.rules,
        charter=run.charter,
        groups_per_step=run.plan.groups_per_step,
        epoch_seconds=run.settings.epoch_seconds,
        lease_seconds=run.settings.lease_seconds,
        memory_bytes=_memory_bytes(run),
        deployment=public_deployment(chain.deployment),
        parameters=chain.parameters(),
        arbiter=chain.arbiter(),
    )


def public_deployment(deployment: Deployment) -> Deployment:
    """A key may be anywhere in a URL, even its host. Of the file's own, only a dev chain's bare loopback stays."""
    if deployment.chain_id in NETWORKS["dev"].chain_ids:
        urls = [url for url in deployment.rpc_urls if _is_bare_loopback(url)]
    else:
        urls = [network.rpc_url for network in NETWORKS.values() if deployment.chain_id in network.chain_ids]
    return deployment.model_copy(update={"rpc_urls": tuple(urls)})


def _is_bare_loopback(url: str) -> bool:
    try:
        return is_loopback(url) and public_part(url) == url.removesuffix("/")
    except PrimeError:
        return False


def _memory_bytes(run: Run) -> dict[str, int]:
    """The estimate of `prime-worker check`. Empty if the run's folder has no config.json that gives one."""
    rules = run.rules
    try:
        shape = Shape.from_config(json.loads((run.plan.base_model_path / "config.json").read_bytes()))
    except (OSError, ValueError, PrimeError):
        return {}
    return {name: serving_bytes(shape, rules, name) for name in rules.device_classes if name in VALUE_BYTES}
