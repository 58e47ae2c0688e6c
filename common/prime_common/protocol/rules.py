"""A run's rules: one document whose hash is on chain and in every assignment."""

import json
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from prime_common.protocol.base import Address, Amount, Count, Document, Hash, added_field
from prime_common.protocol.calibration import Calibration
from prime_common.protocol.episode import EpisodeLimits, EpisodeRules
from prime_common.protocol.experts import ExpertFacts
from prime_common.protocol.relative import RelativeLimits
from prime_common.protocol.signing import HashedDocument

MAX_GROUP_SIZE = 256
MAX_CALL_SECONDS = 3600

VerifiersName = Annotated[str, Field(pattern=r"^\w[\w./@-]{0,79}$")]
CallSeconds = Annotated[float, Field(gt=0, le=MAX_CALL_SECONDS)]  # for one start, one turn or one group's rewards
_PackageWord = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.+!-]{0,99}$")]  # safe in a folder's name


class ModelFacts(Document):
    """The model at policy version 0. `hash` is SHARDCAST's content hash of its files."""

    name: str
    hash: Hash
    parameters: Count
    vocabulary_size: Count
    hidden_size: Count
    stop_tokens: tuple[Count, ...]
    experts: ExpertFacts | None = added_field()  # of a mixture


class VerifiersPin(Document):
    """An environment of the verifiers library. It does not say where to get the package."""

    name: VerifiersName
    version: Literal["0.3", "0.4"]  # of verifiers
    package: _PackageWord
    package_version: _PackageWord
    code: Hash  # of the package's files, and the release of verifiers
    args: Annotated[str, Field(max_length=2**16)]  # as JSON, since canonical form would change the order of keys
    timeout_seconds: CallSeconds

    @field_validator("args")
    @classmethod
    def _check_args(cls, args: str) -> str:
        if not (args.isascii() and args.isprintable() and args.startswith("{")):
            raise ValueError("it must be a JSON object, in ASCII on one line")
        json.loads(args)
        return args


class Grading(Document):
    """The code that computes a run's rewards, where it is not this project's own."""

    rewards: Hash | None = None  # of the reward functions, which the relays serve as a document
    plug_ins: dict[str, Hash]  # of each plug-in's source, by task type
    tools: Hash | None = added_field()  # of the tools' code, served in the same way
    verifiers: tuple[VerifiersPin, ...] | None = added_field()


class Rules(HashedDocument):
    format: Literal[1] = 1
    model: ModelFacts
    publisher: Address  # the trainer's key, which signs every manifest
    group_size: Annotated[int, Field(ge=2, le=MAX_GROUP_SIZE)]
    temperature: Annotated[float, Field(gt=0)]
    max_prompt_tokens: Count
    max_tokens: Count
    max_lag: Count
    length_penalty: Annotated[float, Field(ge=0)]  # per token of distance from a thinking budget
    engines: tuple[str, ...]  # "torch", "vllm"
    device_classes: tuple[str, ...]  # "cpu", "cuda"
    calibration: Calibration | None = added_field()  # fixed limits, as in all rules of release 0.1.0
    limits: RelativeLimits | None = added_field()
    price_per_token: Amount
    slash_bps: Annotated[int, Field(ge=0, le=5_000)]
    grading: Grading | None = added_field()
    validator_price_per_token: Amount | None = added_field()  # for each token replayed
    salt: Hash | None = added_field()  # tells apart two runs that differ only in what the rules do not pin
    episodes: EpisodeRules | None = added_field()  # every lease is then a turn, and `max_tokens` limits one turn

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.calibration is None) == (self.limits is None):
            raise ValueError("rules have either `limits` or a `calibration`")
        if self.episodes and self.episodes.max_tokens < self.max_tokens:
            raise ValueError("an episode must have room for one turn")
        return self

    @property
    def episode_limits(self) -> EpisodeLimits:
        """A run without episodes has one turn."""
        return (self.episodes or EpisodeRules(max_turns=1, max_tokens=self.max_tokens)).limits(self.max_tokens)

    @property
    def max_prefix_tokens(self) -> int:
        """An episode ends once a whole turn no longer fits."""
        return self.episodes.max_tokens - self.max_tokens if self.episodes else 0

    @property
    def max_context_tokens(self) -> int:
        """The most that precedes a completion."""
        return self.max_prompt_tokens + self.max_prefix_tokens

    @property
    def max_sequence_tokens(self) -> int:
        """The longest completion, with the most that precedes it."""
        return self.max_context_tokens + self.max_tokens

    def pay(self, tokens: int | None) -> int:
        """`tokens` may be a sum from PostgreSQL: a Decimal, which would round the product."""
        return int(tokens or 0) * self.price_per_token

    def wage(self, tokens: int | None) -> int:
        """A validator's pay for replaying them."""
        return int(tokens or 0) * (self.validator_price_per_token or 0)
