"""What the operator asks, on the admin endpoint."""

from pydantic import ConfigDict

from prime_common.protocol.admin import ACCUSATION_ACTIONS, Action, Mode, SignedOrder
from prime_common.protocol.base import Address, Count, Hash
from prime_common.protocol.messages.base import Message, Request


class PastOrder(Message):
    received_at: float
    signed: SignedOrder


class Dispute(Message):
    """Two validators keep contradicting each other, and no majority shows which is wrong."""

    validators: tuple[Address, Address]
    since: Count
    groups: Count
    frauds: Count  # of those groups, the ones that one accepted and the other called fraud


class HeldNode(Message):
    """A node whose accusations the breaker holds. It gets no work until the operator releases or dismisses them."""

    node: Address
    owner: Address
    submissions: tuple[Hash, ...]
    expires_at: Count  # after this, none of them can open a case


class Cause(Message):
    """One thing that is wrong with a run."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    code: str
    stops: bool
    """Whether it keeps the run from moving now."""
    text: str
    """It holds no secret, and nothing that a peer wrote."""
    advice: str = ""
    """For the operator. It may quote a validator."""

    def describe(self) -> str:
        return f"{self.text} {self.advice}".rstrip()


class Health(Message):
    """Whether the run is moving, and if not, why. The figures are null while the database cannot be read."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    state: str
    """starting, training, blocked, stalled, paused, draining, halted, ending, closed, finished or unknown."""
    summary: str
    causes: tuple[Cause, ...]
    """Those that stop the run come first."""
    ready: bool
    """The orchestrator can read its database and the chain, and no duty keeps failing."""
    failing_duties: tuple[str, ...] = ()
    policy_version: Count | None = None
    last_step_at: float | None = None
    stalled_since: float | None = None
    """Null unless the run should be training, and has had no new policy version for `stall_seconds`."""
    nodes_online: Count | None = None
    """Heard from lately, staked, and not slashed, accused, banned or leaving."""
    validators_online: Count | None = None
    """Heard from lately, bonded, and neither banned nor barred."""
    verified_tokens_per_second: float | None = None
    """Tokens that validators accepted, over the last minute."""
    time: float


class GetHealth(Request[Health]):
    """It is answered even when the database cannot be read."""


class AdminState(Message):
    mode: Mode
    safe_to_stop: bool  # it is draining, and all leased work is paid, refused or expired, and all replays are paid
    open_leases: Count
    queue: Count
    unsettled: Count
    open_cases: Count
    bans: dict[Address, str]  # with their reasons
    barred_validators: tuple[Address, ...]
    unsettled_replays: Count = 0  # validators' paid replays that no posted root covers
    pending_accusations: Count = 0  # fraud decisions that have no case on chain yet
    validators_short: Count = 0  # how many more would make a quorum, counting none that is banned or barred
    validators_wanted: Count = 0  # how many more would make one more than a quorum, counted the same way
    disputes: tuple[Dispute, ...] = ()
    stranded: Count = 0  # submissions that need another verdict, which no validator that is present can give
    held: tuple[HeldNode, ...] = ()
    orders: tuple[PastOrder, ...]  # the last 100, oldest first
    accusation_orders: tuple[PastOrder, ...] = ()  # the same, for release and dismiss
    health: Health | None = None
    time: float

    def next_sequence(self, action: Action) -> int:
        series = self.accusation_orders if action in ACCUSATION_ACTIONS else self.orders
        return series[-1].signed.order.sequence + 1 if series else 1


class GetAdminState(Request[AdminState]):
    pass


class GiveOrder(Request[AdminState]):
    """Its sequence is `AdminState.next_sequence`."""

    signed: SignedOrder
