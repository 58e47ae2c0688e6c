"""The node's standing on chain, read often enough to answer a case in time."""

import time

from prime_contracts.client import Chain
from prime_contracts.records import Case, CaseStatus, Node, NodeStatus, Parameters, Pool, PoolStatus
from prime_contracts.units import TOKEN, format_tokens
from prime_node import metrics
from prime_node.state.activity import State

MAX_POLL_SECONDS = 30
_REREAD_SECONDS = 60


class Standing:
    """Each attribute is the last good reading. A failed read raises."""

    def __init__(self, chain: Chain, parameters: Parameters, pool: Pool, node: Node) -> None:
        self.pool = pool
        self.node: Node | None = node
        self.case: Case | None = None
        self.poll_seconds = min(max(parameters.appeal_window / 8, 1), MAX_POLL_SECONDS)
        self._chain = chain
        self._address = node.address
        self._block = -1
        self._read_at = time.monotonic()

    def refresh(self) -> None:
        block, now = self._chain.block_number(), time.monotonic()
        # A reorganisation can change the state and leave the height alone.
        if block != self._block or now - self._read_at > _REREAD_SECONDS:
            node = self._chain.node(self._address)
            case = self._chain.case(node.open_case) if node and node.open_case else None
            self.case, self.node = case, node
            self.pool = self._chain.pool(self.pool.id) or self.pool
            self._block, self._read_at = block, now
            metrics.STAKE.set(self, node.stake / TOKEN if node else 0)
            metrics.APPEAL_DEADLINE.set(self, case.deadline if case and case.status is CaseStatus.OPEN else 0)

    def is_fresh(self) -> bool:
        return self._block >= 0 and time.monotonic() - self._read_at < 2 * _REREAD_SECONDS

    def obstacle(self) -> tuple[State, str] | None:
        return obstacle_on_chain(self.pool, self.node)


def obstacle_on_chain(pool: Pool, node: Node | None) -> tuple[State, str] | None:
    """Why the chain bars this node from work, with what its owner can do."""
    if node is None:
        return State.UNREGISTERED, "The node has no stake. Register it: prime-worker start --wallet FILE"
    if node.open_case:
        return State.ACCUSED, f"Case {node.open_case} freezes this node's stake, and stops its work until it closes."
    if node.status is NodeStatus.SLASHED:
        rest = format_tokens(node.stake)
        return State.SLASHED, f"The node was slashed. Take the {rest} SWARM left: prime-worker withdraw --wallet FILE"
    if node.status is NodeStatus.UNBONDING:
        return State.UNBONDING, "The node has left the pool. Once it has unbonded: prime-worker withdraw --wallet FILE"
    if node.status is NodeStatus.WITHDRAWN:
        return State.WITHDRAWN, "The stake was withdrawn, and a node key joins only once. Start with a new --state-dir."
    if pool.status is PoolStatus.PAUSED:
        return State.PAUSED, f"The operator has paused pool {pool.id}. Work resumes when the pool does."
    if pool.status is PoolStatus.CLOSED:
        return State.FINISHED, f"Pool {pool.id} is closed. Use prime-worker claim, then leave, then withdraw."
    return None
