"""When a claim is worth its gas. The clock is passed in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from prime_common.protocol.base import Address
from prime_common.protocol.signing import hash_bytes
from prime_contracts.records import Node, NodeStatus

DUST_TOKENS = 1000  # less than the pay for so many tokens is dust
DUST_SECONDS = 86_400
SPIKE_SECONDS = 6 * 3600
_SPIKE_FACTOR = 4
_CHEAP_FEE = 10**8  # in wei per gas. Below it no fee is a spike, however low the last one was.
_CLAIMS_AHEAD = 8


class Haste(IntEnum):
    ROUTINE = 0
    ENDING = 1  # no more pay is expected, so waiting saves no gas
    DANGER = 2  # a false root may take what is left unclaimed


@dataclass
class ClaimPace:
    """Of one owner's claims in one pool, whoever sends them."""

    spacing_seconds: float
    free_at: float = -math.inf
    usual_fee: int | None = None
    _waiting_since: float | None = None
    _ready_since: float | None = None

    def note_claim(self, now: float, fee: int | None = None) -> None:
        self.free_at = max(self.free_at, now) + self.spacing_seconds
        self.usual_fee = fee or self.usual_fee
        self._waiting_since = self._ready_since = None

    def obstacle(self, now: float, haste: Haste, is_dust: bool, fee: int, turn_seconds: float) -> str | None:
        """Why a claim should wait. Haste borrows from later claims, so it cannot drain the gas either."""
        self.usual_fee = self.usual_fee or fee
        self._waiting_since = now if self._waiting_since is None else self._waiting_since
        waited, is_spike = now - self._waiting_since, fee > max(_SPIKE_FACTOR * self.usual_fee, _CHEAP_FEE)
        cause = None
        if now < self.free_at - (_CLAIMS_AHEAD * self.spacing_seconds if haste else 0):
            cause = "the last claim is recent"
        elif is_dust and not haste and waited < DUST_SECONDS:
            cause = "the amount is small"
        elif is_spike and haste < Haste.DANGER and waited < SPIKE_SECONDS:
            cause = "gas is unusually dear"
        if cause or self._ready_since is None:
            self._ready_since = None if cause else now
        if self._ready_since is not None and now - self._ready_since < turn_seconds:
            return "another of the owner's nodes goes first"
        return cause


def turns_to_wait(node: Address, siblings: Sequence[Node], pool_id: int, claimed: int) -> int:
    """Every node of an owner finds the same order, and a new one after each claim, so they share the cost.

    Each turn admits twice as many as the last: a thousand nodes that are off delay a claim by ten turns.
    """

    def place(one: Node) -> tuple[bool, bool, str]:
        draw = hash_bytes(f"{one.address} {pool_id} {claimed}".encode())
        return one.status is not NodeStatus.ACTIVE, one.pool_id != pool_id, draw

    order = [one.address for one in sorted(siblings, key=place)]
    return (order.index(node) if node in order else len(order)).bit_length()
