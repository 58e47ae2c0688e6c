"""What every request and reply is."""

from enum import StrEnum
from typing import Generic, TypeVar

from pydantic import ConfigDict

from prime_common.protocol.base import Count, Document

# The oldest and the newest version that this release speaks. Two peers use the newest that they share.
PROTOCOLS = (1, 1)
MAX_HOLD_SECONDS = 120  # NAT routers forget a connection that is quiet for much longer


class Message(Document):
    """Ignores unknown fields, so that a release can add one without a new protocol version."""

    model_config = ConfigDict(extra="ignore")


ReplyT = TypeVar("ReplyT", bound=Message)


class Request(Message, Generic[ReplyT]):
    """Its class name is its kind on the wire, and its type argument is its reply."""

    @property
    def may_be_held(self) -> bool:
        """Whether the reply may take MAX_HOLD_SECONDS more than others."""
        return False


class Done(Message):
    pass


class RefusalCode(StrEnum):
    UPGRADE = "upgrade"
    NOT_ADMITTED = "not-admitted"
    TOO_LARGE = "too-large"
    RATE_LIMITED = "rate-limited"  # repeat the request later
    UNAVAILABLE = "unavailable"  # the orchestrator's own fault: repeat the request later
    INVALID = "invalid"  # repeating the request will not help

    @property
    def may_pass_later(self) -> bool:
        return self in (RefusalCode.RATE_LIMITED, RefusalCode.UNAVAILABLE, RefusalCode.NOT_ADMITTED)


class Refusal(Message):
    """It has this form in every protocol version, because it is how two peers find the one that they share."""

    code: str  # a RefusalCode, perhaps of a later release
    detail: str
    closing: bool = False  # the request was not read, and its stream ends here
    may_pass_later: bool = True  # for a peer that does not know the code
    protocols: tuple[Count, Count] = (1, 1)  # the orchestrator's. Release 0.1.0 does not state them.
