"""Who the chain says may take part."""

import time
from dataclasses import dataclass

from prime_common.p2p.frames import Refused
from prime_common.protocol.base import Address
from prime_common.protocol.messages import RefusalCode
from prime_contracts.client import Chain
from prime_contracts.records import Node, NodeStatus, Pool, PoolRun, PoolStatus, Validator
from prime_orchestrator.members.roster import Roster

_STALE_SECONDS = 120


@dataclass(frozen=True)
class ChainView:
    pool: Pool
    runs: tuple[PoolRun, ...]  # oldest first. A pool with no steward lists none.
    funded: int
    finalized: bool  # it takes no more roots
    nodes: dict[Address, Node]
    bonds: dict[Address, Validator]  # all that were ever admitted
    validators: frozenset[Address]
    read_at: float


class Members:
    """Requests read the last view of the chain. So none waits for the chain, and a stranger causes no RPC call."""

    def __init__(self, chain: Chain, pool_id: int, refresh_seconds: float) -> None:
        self._chain = chain
        self._pool_id = pool_id
        self._stale_seconds = _STALE_SECONDS + 2 * refresh_seconds
        self._roster = Roster(chain, pool_id, self._stale_seconds)
        self.refresh()

    def refresh(self) -> None:
        """A failure leaves the last view in place."""
        pool = self._chain.choose_pool(self._pool_id)
        escrow = self._chain.escrow(pool.id)
        bonds = {each.address: each for each in self._chain.validators(pool.id)}
        self.view = ChainView(
            pool=pool,
            runs=tuple(self._chain.runs(pool.id)) if pool.run else (),
            funded=escrow.funded - escrow.refunded,
            finalized=escrow.finalized,
            nodes=self._roster.read(),
            bonds=bonds,
            validators=frozenset(each.address for each in bonds.values() if each.can_vote(pool)),
            read_at=time.monotonic(),
        )

    @property
    def stale(self) -> bool:
        return time.monotonic() - self.view.read_at > self._stale_seconds

    def node(self, peer: Address) -> Node:
        """Any node that has staked in the pool: one that has left may still hand in work and read its results."""
        if (node := self.view.nodes.get(peer)) is None:
            raise self._refusal(f"The chain does not show a stake for {peer} in pool {self._pool_id} yet.")
        return node

    def check_validator(self, peer: Address) -> None:
        if peer not in self.view.validators:
            raise self._refusal(f"{peer} is not an admitted, bonded validator of pool {self._pool_id}.")

    def _refusal(self, detail: str) -> Refused:
        if self.stale:
            return Refused(RefusalCode.UNAVAILABLE, "The orchestrator cannot read the chain.")
        return Refused(RefusalCode.NOT_ADMITTED, detail)

    def why_no_work(self, node: Node, now: float) -> str:
        """What on chain keeps this node from new leases. Empty if nothing does."""
        if self.stale:
            return "The orchestrator cannot read the chain."
        if self.view.pool.status is not PoolStatus.OPEN:
            return f"The pool is {self.view.pool.status}."
        if node.status is not NodeStatus.ACTIVE:
            return f"This node is {node.status}."
        if node.open_case:
            return f"Case {node.open_case} is open against this node."
        if now < node.evidence_from:
            # The contract takes no work from before then as evidence, so cheating would be free.
            return f"A case has just closed. This node gets work again in {node.evidence_from - now:.0f} s."
        return ""
