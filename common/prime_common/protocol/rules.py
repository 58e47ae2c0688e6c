"""A run's rules: one document whose hash is on chain and in every assignment."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from prime_common.protocol.base import Address, Amount, Count, Document, Hash, added_field
from prime_common.protocol.calibration import Calibration
from prime_common.protocol.relative import RelativeLimits
from prime_common.protocol.signing import hash_bytes

MAX_GROUP_SIZE = 256


class ModelFacts(Document):
    """The model at policy version 0. `hash` is SHARDCAST's content hash of its files."""

    name: str
    hash: Hash
    parameters: Count
    vocabulary_size: Count
    hidden_size: Count
    stop_tokens: tuple[Count, ...]


class Grading(Document):
    """The code that computes a run's rewards, where it is not this project's own."""

    rewards: Hash | None = None  # of the reward functions, which the relays serve as a document
    plug_ins: dict[str, Hash]  # of each plug-in's source, by task type


class Rules(Document):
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

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.calibration is None) == (self.limits is None):
            raise ValueError("rules have either `limits` or a `calibration`")
        return self

    def pay(self, tokens: int | None) -> int:
        """`tokens` may be a sum from PostgreSQL: a Decimal, which would round the product."""
        return int(tokens or 0) * self.price_per_token

    def wage(self, tokens: int | None) -> int:
        """A validator's pay for replaying them."""
        return int(tokens or 0) * (self.validator_price_per_token or 0)

    def hash(self) -> Hash:
        return hash_bytes(self.encode())
