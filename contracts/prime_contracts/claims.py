"""From a pool's pay rolls to a claim, for a node's owner and for a validator alike."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address, Amount, Count, Document, Hash
from prime_common.protocol.merkle import Leaves
from prime_common.protocol.signing import Key
from prime_common.shardcast import fetch_document
from prime_contracts.client import Chain
from prime_contracts.records import Epoch, Pool
from prime_contracts.units import format_tokens
from prime_contracts.unsigned import Unsent, stop_if_unsent

# The newest pay roll is not enough: a relay may not have it yet, or the operator may have posted a false one.
_EPOCHS_TRIED = 5


class Entitlement(Document):
    """All that a claim needs. The daemon keeps the best one, so its owner can claim after the relays are gone."""

    format: Literal[1] = 1
    pool_id: Count
    epoch: Count
    owner: Address
    cumulative: Amount
    proof: tuple[Hash, ...]


def read_leaves(pool: Pool, epoch: Epoch) -> Leaves:
    """Raises Unavailable if no relay has the leaves, and PrimeError if they cannot be claimed in full."""
    name = f"The pay roll of epoch {epoch.index}"
    leaves = Leaves.decode(fetch_document(pool.relays, epoch.leaves_hash), name)
    if leaves.pool_id != pool.id or leaves.tree().root != epoch.root:
        raise PrimeError(f"{name} does not match its root on chain. Tell the pool's operator.")
    if leaves.total() > epoch.total:
        raise PrimeError(f"{name} promises more than was set aside for it. Tell the pool's operator.")
    return leaves


def read_entitlement(pool: Pool, epoch: Epoch, owner: Address) -> Entitlement:
    leaves = read_leaves(pool, epoch)
    cumulative = leaves.cumulative(owner)
    proof = leaves.tree().proof(owner) if cumulative else ()
    return Entitlement(pool_id=pool.id, epoch=epoch.index, owner=owner, cumulative=cumulative, proof=proof)


def payable(chain: Chain, entitlement: Entitlement) -> int:
    """How much of a leaf was claimed or still can be. All of a pool's roots draw on one balance."""
    # In this order, a claim that lands between the two reads cannot look like a loss.
    escrow = chain.escrow(entitlement.pool_id)
    claimed = chain.claimed(entitlement.pool_id, entitlement.owner)
    return min(entitlement.cumulative, claimed + escrow.settled - escrow.paid)


def best_entitlement(chain: Chain, pool: Pool, owner: Address, saved: Entitlement | None = None) -> Entitlement | None:
    """The highest leaf among the last epochs and `saved`. None before the first settlement."""
    latest = chain.latest_epoch(pool.id)
    if latest is None:
        return None
    found, faults = [], []
    for epoch in reversed(chain.epochs(pool.id, max(latest.index - _EPOCHS_TRIED, 0))):
        try:
            found.append(read_entitlement(pool, epoch, owner))
        except PrimeError as error:
            faults.append(error)
    if saved:
        found.append(saved)
    best = max(found, key=lambda entitlement: entitlement.cumulative, default=None)
    # With no pay roll read, "nothing to claim" would be a guess.
    unread = len(faults) == min(latest.index, _EPOCHS_TRIED)
    if best is None or (unread and best.epoch < latest.index and best.cumulative <= chain.claimed(pool.id, owner)):
        raise PrimeError(f"Cannot read the pay roll of pool {pool.id}. {faults[0]} Settled pay never expires.")
    return best


def claim_pay(
    chain: Chain, owner: Key, pools: Iterable[Pool], saved: Callable[[Pool], Entitlement | None] = lambda _: None
) -> dict[str, Any]:
    """Returns what it did, as JSON. One pool's fault does not stop the rest."""
    claims, faults, notes = [], [], []
    for pool in pools:
        try:
            best = best_entitlement(chain, pool, owner.address, saved(pool))
            if best and (latest := chain.latest_epoch(pool.id)) and best.epoch < latest.index:
                notes.append(
                    f"This used epoch {best.epoch} of pool {pool.id}, as the pay roll of epoch {latest.index} cannot "
                    "be read or gives less. If you are owed more, claim again later or tell the pool's operator."
                )
            if best and best.cumulative > chain.claimed(pool.id, owner.address):
                receipt = chain.claim(owner, pool.id, best.epoch, owner.address, best.cumulative, best.proof)
                amount = str(receipt.event("Claimed").args["amount"])
                claims.append(
                    {"pool_id": pool.id, "epoch": best.epoch, "amount": amount, "transaction": receipt.tx_hash}
                )
        except Unsent:
            continue
        except PrimeError as error:
            faults.append(str(error))
    stop_if_unsent(owner, *faults, *notes)
    if faults and not claims:
        raise PrimeError(" ".join(faults))
    total = sum(int(str(entry["amount"])) for entry in claims)
    return {"owner": owner.address, "claimed": str(total), "claims": claims, "faults": faults, "notes": notes}


def describe_claims(result: dict[str, Any], if_none: str) -> list[str]:
    lines = [
        f"Claimed {format_tokens(int(one['amount']))} SWARM from pool {one['pool_id']}." for one in result["claims"]
    ]
    return [*(lines or [f"Nothing to claim. {if_none}"]), *result["faults"], *result["notes"]]
