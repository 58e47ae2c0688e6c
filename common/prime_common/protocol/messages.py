"""What peers ask the orchestrator, and its replies. Every request is safe to repeat."""

from enum import StrEnum
from typing import Annotated, ClassVar, Generic, Literal, Self, TypeVar

from pydantic import ConfigDict, Field, model_validator

from prime_common.protocol.admin import ACCUSATION_ACTIONS, Action, Mode, SignedOrder
from prime_common.protocol.base import Address, Amount, Count, Document, Hash, Signature, added_field
from prime_common.protocol.charter import Charter
from prime_common.protocol.episode import Episode
from prime_common.protocol.group import ChatMessage, PolicyVersion, Problem
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.rules import Rules
from prime_common.protocol.spot_checks import SpotCheck
from prime_common.protocol.verdict import Accusation, SignedVerdict
from prime_common.protocol.work import Receipt, SignedAssignment, Submission

# The oldest and the newest version that this release speaks. Two peers use the newest that they share.
PROTOCOLS = (1, 1)
PULSE_SECONDS = 2
MAX_HOLD_SECONDS = 120  # NAT routers forget a connection that is quiet for much longer
MAX_GAPS = 64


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


# Workers


class Result(Message):
    """The decision on a submission. `sequence` rises; a later result on the same submission replaces the earlier."""

    sequence: Count
    submission_hash: Hash
    outcome: Outcome
    reason: Reason | None = None
    detail: str = ""
    pay: Amount = 0
    verdicts: tuple[SignedVerdict, ...] = ()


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


class RequestWork(Request[Work]):
    """The reply repeats any open lease that `held` does not name, so a lost reply or a restart drops no group."""

    capacity: Annotated[int, Field(ge=1, le=1024)]
    held: Annotated[tuple[Hash, ...], Field(max_length=4096)] = ()  # assignment hashes in progress or in the outbox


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


# Validators


class Check(Message):
    """Says nothing of other validators' verdicts, so each replay is independent."""

    submission: Submission
    receipt: Receipt
    problem: Problem
    target_tokens: Count | None = None
    closely: bool = False  # run its own control, whatever it shows
    previous: PolicyVersion | None = None  # test whether the work is of this version, the one before its lease's
    spot: SpotCheck | None = added_field()  # without it, the group is replayed whole


class ValidatorJob(Message):
    checks: tuple[Check, ...] = ()  # all of one policy version
    accusation: Accusation | None = None  # send it to the chain; it is offered again until a case opens
    policy: PolicyVersion | None = None  # the newest, to fetch ahead
    retry_seconds: float = 0
    rules_hash: Hash | None = added_field()  # the run that `policy` and the checks are of


class RequestJob(Request[ValidatorJob]):
    """The reply repeats checks that have no verdict yet, until they time out and go to another validator."""

    capacity: Annotated[int, Field(ge=1, le=64)] = 1
    loaded_version: Count | None = None
    pulses: bool = False  # this validator sends a `Pulse` all the time, so its silence means that it has stopped


class Pulse(Request[Done]):
    """Sent every PULSE_SECONDS, whatever else the validator does. Release 0.1.0 refuses it as invalid."""


class ReportVerdict(Request[Done]):
    verdict: SignedVerdict
    logprobs: bytes = b""

    @model_validator(mode="after")
    def _check(self) -> Self:
        # The verdict is passed on to its worker, and a worker of release 0.1.0 cannot read an unknown reason.
        if (reason := self.verdict.verdict.reason) and not reason.is_known:
            raise ValueError(f"the reason {reason} is unknown. Upgrade prime-swarm on the orchestrator.")
        return self


class ReturnCheck(Request[Done]):
    """The validator's own fault is no verdict: the submission goes back in the queue."""

    submission_hash: Hash
    cause: Annotated[str, Field(max_length=500)]


# The trainer. One key may publish several runs of a pool, so each request has its run's `rules_hash`.


class ExpertRoutes(Message):
    """The experts that a mixture chose, in the same number of bytes for each token and layer."""

    layers: Annotated[int, Field(ge=1, le=1024)]
    layer_bytes: Annotated[int, Field(ge=1, le=256)]
    choices: bytes  # by token and then by layer: the prompt's tokens once, and then each completion's


class TrainingGroup(Message):
    submission_hash: Hash
    policy_version: Count
    prompt_tokens: tuple[int, ...]
    completions: tuple[tuple[int, ...], ...]  # empty if they are `packed`
    logprobs: bytes  # as beside a verdict
    task_rewards: tuple[float, ...]
    rewards: tuple[float, ...]
    target_tokens: Count | None = None
    sample: tuple[Count, ...] | None = added_field()  # as in a verdict
    packed: tuple[bytes, ...] | None = added_field()  # each completion's tokens, as little-endian uint32
    # A byte for each token of the completions, end to end: 0 if it is only context. None trains on all.
    mask: bytes | None = added_field()
    routes: ExpertRoutes | None = added_field()

    @property
    def lengths(self) -> list[int]:
        return [len(each) // 4 for each in self.packed] if self.packed else list(map(len, self.completions))


class UngradedGroup(Message):
    """A group on which the run's own reward failed. The trainer grades it again, to show the traceback."""

    problem: Problem
    prompt_tokens: tuple[int, ...]
    completions: tuple[tuple[int, ...], ...]


class Batch(Message):
    """No groups means not yet, or never if `stop_reason` is set."""

    groups: tuple[TrainingGroup, ...] = ()
    task_reward: float = 0  # the mean before any filtering
    reward_parts: dict[str, float] = Field(default_factory=dict)  # the same mean, for each own reward function
    stop_reason: str = ""
    ungraded: UngradedGroup | None = None  # beside a `stop_reason`: the run is halted, and is not over
    retry_seconds: float = 0
    next_offset: Count | None = None  # these groups are a page, and more follow
    # The next two follow a restore of the orchestrator's database.
    announce: bool | None = added_field()  # it lacks the newest version's announcement
    lost: bool | None = added_field()  # this step's version is published, and its batch is gone
    files_lost: bool | None = added_field()  # no group of this step's batch can be read
    episode_means: dict[str, float] | None = added_field()  # turns, tool calls and tool errors, before any filtering


class RequestBatch(Request[Batch]):
    """Step s, from 1, turns policy version s - 1 into version s. The same step always gets the same groups."""

    step: Annotated[int, Field(ge=1, lt=2**63)]
    offset: Count | None = (
        None  # asks for a page of packed groups. Release 0.1.0 ignores it, and gives the whole batch.
    )
    rules_hash: Hash | None = added_field()


class RolloutGroup(Message):
    """Only accepted work has rewards, and a `use`: trained, no-signal or stale."""

    submission_hash: Hash | None = None  # this and the next are None for a group that the trainer sampled itself
    node: Address | None = None
    policy_version: Count
    problem_id: str
    messages: tuple[ChatMessage, ...]  # as the model saw them
    prompt_tokens: tuple[int, ...]
    completions: tuple[tuple[int, ...], ...]
    outcome: Outcome
    reason: Reason | None = None
    use: str | None = None
    task_rewards: tuple[float, ...] = ()
    reward_parts: dict[str, tuple[float | None, ...]] = Field(default_factory=dict)
    episodes: tuple[Episode, ...] | None = added_field()  # `completions` then holds the last turn of each


class RolloutPage(Message):
    groups: tuple[RolloutGroup, ...] = ()
    next_offset: Count | None = None  # None on the last page


class RequestRollouts(Request[RolloutPage]):
    """The groups that a step's batch took or passed over, and those refused since the batch before."""

    step: Annotated[int, Field(ge=1, lt=2**63)]
    offset: Count = 0
    rules_hash: Hash | None = added_field()


class Announced(Message):
    copied: bool | None = added_field()  # the origin took this version from the trainer's store, which may be pruned


class AnnouncePolicy(Request[Announced]):
    """Sent once a version is in the trainer's store, version 0 included. It is refused until the origin has it."""

    policy: PolicyVersion
    checkpoint_step: Count = 0  # batches up to this step will not be asked for again
    seconds: float = 0  # since the version before
    weights_bytes_sent: Count = 0  # what a client that holds the version before downloads
    weights_bytes_full: Count = 0
    store_id: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None = added_field()  # as in its manifest
    data_digest: Annotated[str, Field(max_length=128)] | None = added_field()  # of its problems, `[data]` and seed
    rules_hash: Hash | None = added_field()


class Evaluation(Message):
    """Held-out accuracy by the training reward's rule, and with any rule on form (such as brevity) left out."""

    problems: Count
    accuracy: float
    lenient_accuracy: float
    reward_parts: dict[str, float] | None = added_field()  # with own rewards, both accuracies are the mean reward
    episode_means: dict[str, float] | None = added_field()  # as in a batch


class ReportEvaluation(Request[Done]):
    """The `after` evaluation ends the run, unless `[run] steps` is later raised."""

    stage: Literal["before", "after"]
    version: Count
    evaluation: Evaluation
    rules_hash: Hash | None = added_field()


# The operator, on the admin endpoint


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
