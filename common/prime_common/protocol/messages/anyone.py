"""What any peer may ask."""

from typing import Annotated

from pydantic import Field

from prime_common.protocol.base import Address, Amount, Count, Hash, added_field
from prime_common.protocol.charter import Charter
from prime_common.protocol.messages.base import Message, Request
from prime_common.protocol.rules import Rules


class Outlook(Message):
    """A pool's own account of its run, for a node that chooses among pools. Nothing proves it."""

    # `training` if a node that joins now could earn. Or starting, paused, stalled, no-validators, no-escrow, finished
    state: Annotated[str, Field(max_length=32)]
    steps_left: Count = 0
    groups_per_step: Count = 0
    nodes: Count = 0  # online
    validators: Count = 0  # online
    tokens_per_second: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0  # accepted of late, from all nodes
    unmet_share: Annotated[float, Field(ge=0, le=1)] = 0  # of late, the time in which leases waited for a node


class RulesReply(Message):
    rules: Rules
    time: float
    lease_seconds: Annotated[int, Field(ge=1, le=2**32)] | None = added_field()
    charter: Charter | None = added_field()
    outlook: Outlook | None = added_field()


class GetRules(Request[RulesReply]):
    """Open to any peer. Check the reply against the pool's hashes on chain."""


class PayProof(Message):
    epoch: Count
    cumulative: Amount
    proof: Annotated[tuple[Hash, ...], Field(max_length=64)]


class GetPayProof(Request[PayProof]):
    """Open to any peer, for when the relays are down. Check the reply against that epoch's root on chain."""

    owner: Address
