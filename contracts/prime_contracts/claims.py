"""From a pool's pay rolls to a claim, for a node's owner and for a validator alike."""

import secrets
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import structlog

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address, Amount, Count, Document, Hash
from prime_common.protocol.merkle import Leaves, verify_proof
from prime_common.protocol.messages import GetPayProof
from prime_common.protocol.signing import Key
from prime_common.runtime.files import write_atomically
from prime_common.shardcast import fetch_document
from prime_common.text import printable
from prime_contracts.client import Chain
from prime_contracts.errors import Reverted
from prime_contracts.records import Epoch, Pool
from prime_contracts.transactions.journal import journal_root
from prime_contracts.units import format_tokens
from prime_contracts.unsigned import Unsent, stop_if_unsent

log = structlog.get_logger()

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


@dataclass(frozen=True)
class OwnerPay:
    """An owner's pay in one pool. With a `doubt`, more than `claimable` may be waiting."""

    pool_id: int
    claimed: int
    claimable: int = 0
    best: Entitlement | None = None
    last_epoch: int = 0
    doubt: str | None = None


def read_leaves(pool: Pool, epoch: Epoch) -> Leaves:
    """Raises Unavailable if no relay has the leaves, and PrimeError if they cannot be claimed in full."""
    name = f"The pay roll of epoch {epoch.index}"
    leaves = Leaves.decode(fetch_document(pool.relays, epoch.leaves_hash), name)
    if leaves.pool_id != pool.id or leaves.tree().root != epoch.root:
        raise PrimeError(f"{name} does not match its root on chain. Tell the pool's operator.")
    if pool.steward and leaves.epoch != epoch.index:  # a thief can post an old one again, to hide the newest
        raise PrimeError(f"{name} is that of epoch {leaves.epoch}. Tell the pool's operator.")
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


def keep_entitlement(chain: Chain, entitlement: Entitlement) -> None:
    """Beside the transaction journal, where every state folder and command of this user finds it."""
    kept = _kept_entitlement(chain, entitlement.pool_id, entitlement.owner)
    if entitlement.cumulative and not (kept and _worth(kept) >= _worth(entitlement) and _is_proven(chain, kept)):
        try:
            write_atomically(_kept_path(chain, entitlement.pool_id, entitlement.owner), entitlement.encode())
        except OSError as error:
            log.warning("cannot save the proof of pay", cause=error.strerror)


def read_pay(chain: Chain, pool: Pool, owner: Address, saved: Iterable[Entitlement] = (), after: int = 0) -> OwnerPay:
    """From the relays, this machine's saved proofs and the orchestrator. `after` skips epochs that were read before."""
    claimed, latest = chain.claimed(pool.id, owner), chain.latest_epoch(pool.id)
    if latest is None:
        return OwnerPay(pool.id, claimed)
    known = (one for one in (*saved, _kept_entitlement(chain, pool.id, owner)) if one)
    found = [one for one in known if (one.pool_id, one.owner) == (pool.id, owner) and _is_proven(chain, one)]
    fault = None
    start = max(latest.index - _EPOCHS_TRIED, min(after, latest.index - 1), 0)
    for epoch in chain.epochs(pool.id, start, latest.index - start):
        if all(one.epoch != epoch.index for one in found):
            try:
                found.append(read_entitlement(pool, epoch, owner))
            except PrimeError as error:
                fault = error if epoch.index == latest.index else None
    if fault and (asked := _ask_orchestrator(pool, owner)) and _is_proven(chain, asked):
        found.append(asked)
    elif fault and pool.steward and start > after and all(one.epoch <= start for one in found):
        found += _read_past_theft(chain, pool, owner, range(after + 1, start + 1))
    best = max(found, key=_worth, default=None)
    if best:
        keep_entitlement(chain, best)
    claimable = max(payable(chain, best) - claimed, 0) if best else 0
    doubt = None
    if all(one.epoch < latest.index for one in found) and _may_have_more(chain, pool, owner, claimed + claimable):
        doubt = f"Cannot read the pay roll of pool {pool.id}. {printable(str(fault)[:500])} Settled pay never expires."
    return OwnerPay(pool.id, claimed, claimable, best, latest.index, doubt)


def _read_past_theft(chain: Chain, pool: Pool, owner: Address, indexes: range) -> list[Entitlement]:
    """A thief can bury the last true pay roll under any number of epochs that have none, so this bisects."""
    found = []

    def is_unreadable(index: int) -> bool:
        with suppress(PrimeError):
            if epoch := chain.epoch(pool.id, index):
                found.append(read_entitlement(pool, epoch, owner))
                return False
        return True

    bisect_left(indexes, True, key=is_unreadable)
    return found


def _may_have_more(chain: Chain, pool: Pool, owner: Address, known: int) -> bool:
    """The chain alone can sometimes tell that an unread pay roll adds nothing."""
    if pool.steward:
        return chain.promises(pool.id, [owner])[owner] > known
    escrow = chain.escrow(pool.id)
    return escrow.paid < escrow.settled


def _worth(entitlement: Entitlement) -> tuple[int, int]:
    return entitlement.cumulative, entitlement.epoch


def _is_proven(chain: Chain, one: Entitlement) -> bool:
    epoch = chain.epoch(one.pool_id, one.epoch)
    return epoch is not None and verify_proof(epoch.root, one.pool_id, one.owner, one.cumulative, one.proof)


def _kept_path(chain: Chain, pool_id: int, owner: Address) -> Path:
    return journal_root() / "proofs" / f"{chain.deployment.chain_id}-{chain.deployment.rewards}-{pool_id}-{owner}.json"


def _kept_entitlement(chain: Chain, pool_id: int, owner: Address) -> Entitlement | None:
    path = _kept_path(chain, pool_id, owner)
    try:
        return Entitlement.decode(path.read_bytes(), str(path))
    except (OSError, PrimeError) as error:
        if not isinstance(error, FileNotFoundError):
            log.warning("cannot read a saved proof of pay", cause=str(error))
        return None


def _ask_orchestrator(pool: Pool, owner: Address) -> Entitlement | None:
    from prime_common.p2p.client import Link  # slow to import

    try:
        with Link(Key(secrets.token_bytes(32)), pool.orchestrator, lambda: pool.endpoints) as link:
            reply = link.call(GetPayProof(owner=owner))
    except PrimeError as error:
        log.debug("the orchestrator gave no proof of pay", pool=pool.id, cause=str(error))
        return None
    return Entitlement(pool_id=pool.id, owner=owner, **dict(reply))


def claim_pay(chain: Chain, owner: Key, pools: Iterable[Pool], saved: Sequence[Entitlement] = ()) -> dict[str, Any]:
    """Returns what it did, as JSON. One pool's fault does not stop the rest."""
    claims, faults, notes = [], [], []
    for pool in pools:
        try:
            pay = read_pay(chain, pool, owner.address, saved)
            best = pay.best
            if best is None or best.cumulative <= pay.claimed:
                if pay.doubt:
                    faults.append(pay.doubt)
                continue
            if best.epoch < pay.last_epoch:
                notes.append(
                    f"This used epoch {best.epoch} of pool {pool.id}, as the pay roll of epoch {pay.last_epoch} cannot "
                    "be read or gives less. If you are owed more, claim again later or tell the pool's operator."
                )
            receipt = chain.claim(owner, pool.id, best.epoch, owner.address, best.cumulative, best.proof)
            amount = str(receipt.event("Claimed").args["amount"])
            claims.append({"pool_id": pool.id, "epoch": best.epoch, "amount": amount, "transaction": receipt.tx_hash})
        except Unsent:
            continue
        except Reverted as error:
            if error.name != "NothingToClaim":  # one of the owner's daemons was first
                faults.append(str(error))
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
