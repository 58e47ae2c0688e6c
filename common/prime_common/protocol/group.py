"""A group: what to sample, and what came of it."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from prime_common.protocol.base import Count, Document, Hash, added_field

PROOF_CHUNK_TOKENS = 32
PROOF_TOPK = 128


class ToolCall(Document):
    name: str
    arguments: dict[str, Any]


class ChatMessage(Document):
    """The `tool` messages after an assistant's are the results of its `tool_calls`, in order."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    tool_calls: tuple[ToolCall, ...] | None = added_field()


class Problem(Document):
    """A prompt and what grades it. Workers never see one."""

    id: str
    messages: tuple[ChatMessage, ...]
    task_type: str
    verification_info: dict[str, Any]
    tools: tuple[dict[str, Any], ...] | None = (
        added_field()
    )  # each has a `name`, and may have `description` and `parameters`


class Sampling(Document):
    """Fixes every token of a group, given the weights. A turn of a group of episodes is one too."""

    prompt_tokens: Annotated[tuple[Count, ...], Field(min_length=1)]
    group_size: Annotated[int, Field(ge=1, le=256)]
    temperature: Annotated[float, Field(gt=0)]
    max_tokens: Annotated[int, Field(ge=1)]
    stop_tokens: tuple[Count, ...]
    seed: Hash
    # For each completion, all that follows the prompt so far: its earlier turns and the environment's tokens.
    prefixes: tuple[tuple[Count, ...], ...] | None = added_field()
    episode: Hash | None = added_field()  # asks an engine to keep these rows' cache. It changes no token.

    @model_validator(mode="after")
    def _check_prefixes(self) -> Self:
        if self.prefixes is not None and len(self.prefixes) != self.group_size:
            raise ValueError(f"a group of {self.group_size} needs as many prefixes, not {len(self.prefixes)}")
        return self

    def context(self, completion: int) -> tuple[int, ...]:
        """All that precedes this completion's first token."""
        return self.prompt_tokens + self.prefixes[completion] if self.prefixes else self.prompt_tokens

    def positions(self, completion: int, tokens: int) -> int:
        """How many inputs the model reads to sample so many tokens of this completion."""
        return len(self.prompt_tokens) + (len(self.prefixes[completion]) if self.prefixes else 0) + tokens - 1

    def contexts(self) -> list[tuple[int, ...]]:
        """The distinct ones."""
        return [self.prompt_tokens + prefix for prefix in dict.fromkeys(self.prefixes or [()])]


class Completion(Document):
    """Ends with its only stop token, or has exactly `max_tokens` tokens.

    Each proof covers 32 rows. Row i is the final hidden state from which token i was sampled.
    """

    tokens: tuple[int, ...]
    proofs: tuple[bytes, ...]
    routes: bytes | None = added_field()  # of a mixture: see `protocol.experts`


class TopLogits(Document):
    """The likeliest tokens after the first `prompt_length` tokens of a reference's prompt."""

    prompt_length: Annotated[int, Field(ge=1)]
    tokens: Annotated[tuple[Annotated[int, Field(ge=0, lt=2**20)], ...], Field(min_length=2, max_length=64)]
    below_best: tuple[Annotated[float, Field(ge=0, le=1e6)], ...]  # each one's logit, under the highest

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len(self.tokens) != len(self.below_best):
            raise ValueError("each token needs one logit")
        return self


class Reference(Document):
    """What a worker checks its engine against: the final hidden state after a short prompt, as little-endian bf16.

    Only a pool whose rules have `limits` sends `logits`, since workers of 0.1.0 would refuse them.
    """

    prompt_tokens: Annotated[tuple[Count, ...], Field(min_length=1, max_length=256)]
    hidden_state: bytes
    logits: Annotated[tuple[TopLogits, ...], Field(min_length=1, max_length=8)] | None = added_field()
    # Of a mixture: the states at the places just before, in order.
    earlier_states: Annotated[tuple[bytes, ...], Field(max_length=16)] | None = added_field()


class PolicyVersion(Document):
    """The weights after `version` training steps. `hash` is SHARDCAST's content hash of their files."""

    version: Count
    hash: Hash
    reference: Reference | None = None
