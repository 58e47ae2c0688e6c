"""The operator's signed orders to its orchestrator."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from prime_common.protocol.base import Address, Count, Document, Signature
from prime_common.protocol.signing import Domain, Key, hash_bytes, recover

MAX_REASON_CHARACTERS = 200
_ORDER_TYPE = (
    "Order(uint8 format,uint256 poolId,uint64 sequence,uint64 expiresAt,string action,address target,string reason)"
)

Action = Literal["pause", "resume", "drain", "ban", "unban", "release", "dismiss"]
# These are numbered and listed apart from the rest. A client of release 0.1.0 cannot read them, and it numbers its
# next order from the last one that it can.
ACCUSATION_ACTIONS: tuple[Action, ...] = ("release", "dismiss")
Mode = Literal["running", "paused", "draining"]


class Order(Document):
    """The orchestrator takes each `sequence` of a series once, so an order cannot be replayed.

    `expires_at` covers what the sequence cannot: an order that was held back, or a database that was restored.
    """

    format: Literal[1] = 1
    pool_id: Count
    sequence: Count
    expires_at: Count
    action: Action
    target: Address | None = None
    reason: Annotated[str, Field(max_length=MAX_REASON_CHARACTERS)] = ""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.action not in ACCUSATION_ACTIONS and (self.target is None) == (self.action in ("ban", "unban")):
            raise ValueError("ban and unban take a target, and pause, resume and drain do not")
        if not self.reason.isprintable():
            raise ValueError("the reason must be one line of printable text")
        return self


class SignedOrder(Document):
    order: Order
    signature: Signature

    def signer(self, domain: Domain) -> Address | None:
        return recover(_digest(domain, self.order), self.signature)


def sign_order(key: Key, domain: Domain, order: Order) -> SignedOrder:
    return SignedOrder(order=order, signature=key.sign(_digest(domain, order)))


def _digest(domain: Domain, order: Order) -> str:
    action, reason = hash_bytes(order.action.encode()), hash_bytes(order.reason.encode())
    numbers = (order.format, order.pool_id, order.sequence, order.expires_at)
    return domain.digest(_ORDER_TYPE, *numbers, action, order.target or 0, reason)
