"""What a worker asks."""

from typing import Annotated, ClassVar

from pydantic import Field

from prime_common.protocol.base import Amount, Count, Hash, Signature, added_field
from prime_common.protocol.group import PolicyVersion
from prime_common.protocol.messages.base import Done, Message, Request
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.verdict import SignedVerdict
from prime_common.protocol.work import Receipt, SignedAssignment, Submission

MAX_GAPS = 64


class Result(Message):
    """The decision on a submission. `sequence` rises; a later result on the same submission replaces the earlier."""

    sequence: Count
    submission_hash: Hash
    outcome: Outcome
    reason: Reason | None = None
    detail: str = ""
    pay: Amount = 0
    verdicts: tuple[SignedVerdict, ...] = ()
    follows: Hash | None = added_field()  # the node's own refused turn, if this one is unpaid because of it


class Gap(Message):
    """The orchestrator has no record of the receipts that it gave in this time, if it gave any. Both ends count."""

    since: float
    until: float


NewsTag = Annotated[str, Field(max_length=64)]


class NodeReport(Message):
    """With `news`, send the next heartbeat at once, and if it has changed, ask for work."""

    policy: PolicyVersion | None
    finished: bool
    results: tuple[Result, ...]  # at most 100, oldest first
    earned: Amount  # this node's accepted work, settled or not
    epoch_seconds: float  # accepted work is settled within about this long
    next_seconds: float = 0  # a large pool asks for fewer heartbeats, if they are not held
    news: NewsTag | None = added_field()
    gaps: Annotated[tuple[Gap, ...], Field(max_length=MAX_GAPS)] | None = added_field()  # those after `filled_until`
    rules_hash: Hash | None = added_field()  # the run that `policy` and `finished` are of, as a lease names it


class Heartbeat(Request[NodeReport]):
    """Send them all the time, also while generating: a silent node's work is given to others.

    One that repeats the last report's `news` is held until there is more. Release 0.1.0 holds none, and gives no tag.
    """

    results_after: Count = 0
    filled_until: float | None = added_field()  # the end of the last gap whose work this node has reclaimed
    news: NewsTag | None = added_field()  # empty at first

    @property
    def may_be_held(self) -> bool:
        return bool(self.news)


class Work(Message):
    leases: tuple[SignedAssignment, ...] = ()
    policy: PolicyVersion | None = None  # the newest; a repeated lease may name an older one
    idle_reason: str = ""
    retry_seconds: float = 0
    rules_hash: Hash | None = added_field()  # the run that `policy` is of
    # In a run with episodes: the groups that may still give this node a turn, and older versions that `leases` name.
    episodes: Annotated[tuple[Hash, ...], Field(max_length=4096)] | None = added_field()
    older: Annotated[tuple[PolicyVersion, ...], Field(max_length=16)] | None = added_field()


class RequestWork(Request[Work]):
    """The reply repeats any open lease that `held` does not name, so a lost reply or a restart drops no group."""

    capacity: Annotated[int, Field(ge=1, le=1024)]
    held: Annotated[tuple[Hash, ...], Field(max_length=4096)] = ()  # assignment hashes in progress or in the outbox
    only_turns: bool | None = added_field()  # it wants the next turns of its own groups of episodes, and no other work


class Submitted(Message):
    receipt: Receipt


class Submit(Request[Submitted]):
    submission: Submission


class Reclaim(Request[Done]):
    """Work whose receipt is in a gap, with the accepts that the node was sent for it. Its result comes as any other."""

    MAX_VERDICTS: ClassVar[int] = 32

    submission: Submission
    receipt: Receipt
    verdicts: Annotated[tuple[SignedVerdict, ...], Field(max_length=MAX_VERDICTS)] = ()


class RelayAppeal(Request[Done]):
    """The node key holds no gas, so the orchestrator sends its signed appeal to the chain.

    It is answered although the open case bars the node from work. The node repeats it until the chain shows the appeal.
    """

    case_id: Count
    signature: Signature
