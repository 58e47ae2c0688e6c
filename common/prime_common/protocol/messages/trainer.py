"""What the trainer asks. One key may publish several runs of a pool, so each request has its run's `rules_hash`."""

from typing import Annotated, Literal

from pydantic import Field

from prime_common.protocol.base import Address, Count, Hash, added_field
from prime_common.protocol.episode import Episode, EpisodeGroup
from prime_common.protocol.experts import ExpertFacts
from prime_common.protocol.group import ChatMessage, PolicyVersion, Problem
from prime_common.protocol.messages.base import Done, Message, Request
from prime_common.protocol.reasons import Outcome, Reason


class ExpertRoutes(Message):
    """The experts that a mixture chose, for the prompt and each completion's tokens but the last."""

    experts: ExpertFacts
    rows: tuple[bytes, ...]  # one for each completion, as `pack_routes` stores them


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
    episodes: EpisodeGroup | None = added_field()  # with this, the trainer runs the environment again
    target_tokens: Count | None = added_field()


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
    store_url: Annotated[str, Field(pattern=r"^http://[0-9.]{7,15}:[0-9]{1,5}$")] | None = added_field()  # an island's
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
