"""What the contracts store, as immutable values. Amounts are base units, and times are Unix seconds."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from prime_common.protocol.base import Address, Hash
from prime_common.protocol.merkle import Shares

NOBODY: Address = "0x" + "00" * 20


# Each status lists its members in the order of the Solidity enum, which has `None` before them.
class PoolStatus(StrEnum):
    OPEN = "open"
    PAUSED = "paused"
    CLOSED = "closed"


class NodeStatus(StrEnum):
    ACTIVE = "active"
    UNBONDING = "unbonding"
    SLASHED = "slashed"
    WITHDRAWN = "withdrawn"


class CaseStatus(StrEnum):
    OPEN = "open"
    APPEALED = "appealed"
    EXECUTED = "executed"
    UPHELD = "upheld"
    OVERTURNED = "overturned"
    DISMISSED = "dismissed"


@dataclass(frozen=True)
class Parameters:
    """Network-wide, and fixed at deployment. Periods are seconds."""

    appeal_window: int
    ruling_window: int
    evidence_max_age: int
    clock_skew: int
    unbonding_period: int
    settlement_window: int
    appeal_bond_bps: int
    validator_cut_bps: int
    stake_floor: int
    faucet_amount: int


@dataclass(frozen=True)
class Requirements:
    """The least hardware that a node must report. GPU memory is per GPU."""

    gpu_count: int = 0
    gpu_memory_mib: int = 0
    cpu_cores: int = 0
    memory_mib: int = 0
    disk_gib: int = 0


@dataclass(frozen=True)
class Hardware(Requirements):
    """Self-reported: the node key signs it, and nothing proves it."""

    gpu_model: str = ""


@dataclass(frozen=True)
class Cap:
    """A pool's settled total may rise by `amount` at once, and by as much again in each period."""

    amount: int
    period_seconds: int = 3600

    def most_taken(self, seconds: int) -> int:
        """What a thief can take who holds the hot key for that long."""
        return self.amount + self.amount * seconds // self.period_seconds


@dataclass(frozen=True)
class FormerKey:
    address: Address
    replaced_at: int
    last_epoch: int  # the newest on chain at that time, or 0


@dataclass(frozen=True)
class PoolRun:
    """The fields after `opened_at` are its outcome, and are unset until that is recorded."""

    number: int  # from 1
    rules_hash: Hash
    opened_at: int
    finished_at: int = 0
    recorded_by: Address | None = None
    model_hash: Hash | None = None
    shares_root: Hash | None = None
    shares_hash: Hash | None = None  # of the document that lists them
    total_shares: int = 0  # accepted tokens

    @property
    def finished(self) -> bool:
        return self.finished_at > 0

    def records(self, shares: Shares) -> bool:
        """The steward takes any root beside a document's hash."""
        stated = (shares.run, shares.hash(), shares.model_hash, shares.tree().root, shares.total())
        return stated == (self.number, self.shares_hash, self.model_hash, self.shares_root, self.total_shares)


@dataclass(frozen=True)
class CapState:
    """Where a stewarded pool's settlements stand."""

    left: int  # how far `promised` may rise now
    promised: int  # the sum of every owner's highest leaf
    signed_off: bool


@dataclass(frozen=True)
class Pool:
    """The terms never change. `endpoints` and `relays` are a stranger's text.

    With a steward, the terms are the charter's, and `orchestrator` is the current hot key: `NOBODY` until one is set.
    """

    id: int
    operator: Address
    status: PoolStatus
    closed_at: int
    orchestrator: Address
    run_hash: Hash
    price_per_token: int
    min_stake: int  # also a validator's least bond
    slash_bps: int
    quorum: int
    requirements: Requirements
    endpoints: tuple[str, ...]
    relays: tuple[str, ...]
    steward: Address | None = None
    cap: Cap | None = None
    run: PoolRun | None = None  # the newest
    former_keys: tuple[FormerKey, ...] = ()  # oldest first


@dataclass(frozen=True)
class Node:
    address: Address
    owner: Address
    pool_id: int
    stake: int
    status: NodeStatus
    open_case: int  # its id, or 0
    joined_at: int
    left_at: int
    evidence_from: int
    self_reported_hardware: Hardware

    @property
    def may_work(self) -> bool:
        return self.status is NodeStatus.ACTIVE and not self.open_case


@dataclass(frozen=True)
class Validator:
    address: Address
    pool_id: int
    bond: int
    open_cases: int
    admitted: bool
    unbonding: bool

    def can_vote(self, pool: Pool) -> bool:
        return self.admitted and not self.unbonding and self.bond >= pool.min_stake


@dataclass(frozen=True)
class Case:
    id: int
    node: Address
    pool_id: int
    status: CaseStatus
    opened_at: int
    deadline: int  # to appeal while open, and to rule once appealed
    penalty: int
    appeal_bond: int
    submission_hash: Hash
    accusers: tuple[Address, ...]

    @property
    def closed(self) -> bool:
        return self.status not in (CaseStatus.OPEN, CaseStatus.APPEALED)


@dataclass(frozen=True)
class Escrow:
    funded: int
    settled: int
    paid: int
    refunded: int
    finalized: bool

    @property
    def unsettled(self) -> int:
        """What later epochs can still promise."""
        return self.funded - self.settled - self.refunded


@dataclass(frozen=True)
class Epoch:
    index: int  # from 1
    root: Hash
    leaves_hash: Hash
    total: int
    paid: int
    settled_at: int


@dataclass(frozen=True)
class Event:
    kind: str  # the Solidity event's name
    args: dict[str, Any]  # by snake_case name
    tx_hash: Hash
    block: int


@dataclass(frozen=True)
class TransactionReceipt:
    tx_hash: Hash
    block: int
    sender: Address
    succeeded: bool
    gas_used: int
    fee: int  # in wei, with the L1 part
    events: tuple[Event, ...]
    recovered: bool = False  # an earlier call sent it, and this one sent nothing

    def event(self, kind: str) -> Event:
        return {event.kind: event for event in self.events}[kind]
