"""Holds a stewarded pool's pay roll back until its cap and its escrow allow all of it."""

import structlog

from prime_common.protocol.base import Address
from prime_common.protocol.merkle import Leaf, Leaves
from prime_contracts.client import LEAVES_AT_ONCE, Chain
from prime_contracts.records import Pool, PoolStatus
from prime_contracts.units import format_tokens
from prime_orchestrator.context import Run
from prime_orchestrator.pay.waits import NeedsOperator

log = structlog.get_logger()


def fit_roll(chain: Chain, run: Run, pool: Pool, roll: Leaves) -> Leaves:
    """The roll to post now, or raises why it must wait. It is cut only if nobody can fund what a thief took."""
    promised = chain.promises(pool.id, [leaf.owner for leaf in roll.leaves])
    rises = {leaf.owner: max(leaf.cumulative - promised[leaf.owner], 0) for leaf in roll.leaves}
    state, rise = chain.allowance(pool.id), sum(rises.values())
    if rise > (free := chain.escrow(pool.id).funded - state.promised):
        if pool.status is not PoolStatus.CLOSED:
            raise NeedsOperator(
                f"Epoch {roll.epoch} waits for {format_tokens(rise - free)} SWARM more in the escrow. "
                "Add it: prime-contracts pool fund",
                "pay waits for more SWARM in the escrow",
            )
        rises = {owner: amount * free // rise for owner, amount in rises.items()}
        cut = {leaf.owner: min(leaf.cumulative, promised[leaf.owner] + rises[leaf.owner]) for leaf in roll.leaves}
        roll, rise = Leaves.of(pool.id, roll.epoch, cut), sum(rises.values())
    if rise <= state.left:
        return roll
    # An allowance stops growing at the cap, so more than that is promised in instalments.
    if pool.cap and rise > pool.cap.amount and 2 * state.left >= pool.cap.amount:
        chain.vouch(run.key, pool.id, _instalment(promised, rises, state.left))
        log.info("promised a part of an epoch", epoch=roll.epoch)
    raise NeedsOperator(
        f"Epoch {roll.epoch} waits for the pool's cap. No pay is lost, but nodes pause while theirs is late. "
        "To raise it: prime-contracts pool set-cap",
        "pay waits for the pool's cap",
    )


def _instalment(promised: dict[Address, int], rises: dict[Address, int], left: int) -> list[Leaf]:
    leaves = []
    for owner in sorted(rises, key=lambda owner: -rises[owner])[:LEAVES_AT_ONCE]:
        if amount := min(rises[owner], left):
            leaves.append(Leaf(owner=owner, cumulative=promised[owner] + amount))
            left -= amount
    return leaves
