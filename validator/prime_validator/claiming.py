"""A validator's pay. It needs the chain, and a relay or the orchestrator."""

from typing import Any

from prime_common.errors import PrimeError
from prime_common.protocol.signing import Key
from prime_contracts.claims import claim_pay, describe_claims
from prime_contracts.client import Chain
from prime_contracts.units import format_tokens


def claim(chain: Chain, key: Key, pool_id: int | None) -> dict[str, Any]:
    """From one pool, or from every pool that the key was ever admitted to."""
    pools = chain.pools() if pool_id is None else [chain.choose_pool(pool_id)]
    pools = [pool for pool in pools if chain.validator(pool.id, key.address)]
    if not pools:
        where = "in this deployment" if pool_id is None else f"of pool {pool_id}"
        raise PrimeError(f"{key.address} has never been a validator {where}. Check --wallet, --pool and --deployment.")
    result = claim_pay(chain, key, pools)
    return result | {"earned": str(sum(chain.claimed(pool.id, key.address) for pool in pools))}


def describe_pay(result: dict[str, Any]) -> list[str]:
    return [
        *describe_claims(result, "A replay's pay is held for an epoch, and can be claimed after the next settlement."),
        f"In all, {result['owner']} has earned and claimed {format_tokens(int(result['earned']))} SWARM.",
    ]
