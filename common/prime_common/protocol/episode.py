"""All that has happened in a group of episodes. It is enough to go on from, and to check the environment against."""

from collections.abc import Iterable
from statistics import fmean
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from prime_common.protocol.base import Count, Document, Hash
from prime_common.protocol.group import ChatMessage

# By the environment's choice, a turn that was cut at its token limit, or the episode's limit on turns or on tokens.
EndedBy = Literal["environment", "cut", "turns", "tokens"]


class EpisodeRules(Document):
    """With the code that the rules pin, all that shapes an environment's responses."""

    max_turns: Annotated[int, Field(ge=1, le=256)]
    max_tokens: Count  # after the prompt, the environment's included
    replayed: bool = True  # validators run the environment again. If not, they take the operator's rewards.
    tool_seconds: Annotated[int, Field(ge=1, le=60)] = 5
    tool_output_characters: Annotated[int, Field(ge=16, le=100_000)] = 1000
    template_options: dict[str, bool | int | float | str] = Field(default_factory=dict)
    budget_prompt: str | None = None  # only in a run with thinking budgets

    def limits(self, turn_tokens: int) -> "EpisodeLimits":
        return EpisodeLimits(turns=self.max_turns, turn_tokens=turn_tokens, tokens=self.max_tokens)


class EpisodeLimits(Document):
    turns: int
    turn_tokens: int
    tokens: int  # after the prompt, the environment's included


class Turn(Document):
    sampled: tuple[Count, ...]
    response: tuple[Count, ...] = ()  # empty after the last turn
    tool_calls: Count = 0
    tool_errors: Count = 0
    messages: tuple[ChatMessage, ...] = ()  # the response as text, for people to read


class Episode(Document):
    turns: tuple[Turn, ...] = ()
    ended_by: EndedBy | None = None

    @property
    def tokens(self) -> tuple[int, ...]:
        """All that follows the prompt."""
        return tuple(token for turn in self.turns for token in turn.sampled + turn.response)

    @property
    def mask(self) -> tuple[bool, ...]:
        """Which of `tokens` the model sampled."""
        return tuple(own for turn in self.turns for own in (True,) * len(turn.sampled) + (False,) * len(turn.response))

    @property
    def sampled(self) -> tuple[int, ...]:
        return tuple(token for turn in self.turns for token in turn.sampled)

    def count(self) -> dict[str, int]:
        return {
            "turns": len(self.turns),
            "tool_calls": sum(turn.tool_calls for turn in self.turns),
            "tool_errors": sum(turn.tool_errors for turn in self.turns),
        }


def mean_counts(counts: Iterable[dict[str, int]]) -> dict[str, float] | None:
    """Of `Episode.count`s."""
    listed = list(counts)
    return {f"mean_{name}": fmean(each[name] for each in listed) for name in listed[0]} if listed else None


class EpisodeGroup(Document):
    seed: Hash  # names the group, and seeds the environment; the model's turns have seeds of their own
    prompt_tokens: tuple[Count, ...]
    episodes: tuple[Episode, ...]

    @property
    def running(self) -> list[int]:
        """The episodes that the next turn's rows belong to, in order."""
        return [index for index, episode in enumerate(self.episodes) if not episode.ended_by]


class GroupScores(Document):
    """One for each episode."""

    rewards: tuple[float, ...]
    parts: dict[str, tuple[float | None, ...]] = Field(default_factory=dict)


class TurnOf(Document):
    """The orchestrator's word on where a turn stands. It can change a verdict's rewards, and never its outcome."""

    number: Count  # from 0
    grades: bool = False  # it is the last turn of a group that ended, and its accept has the whole group's rewards
    group: EpisodeGroup | None = None  # only a turn that grades needs it
    scores: GroupScores | None = None  # the operator's own, where the environment is not replayed

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.grades and not self.group:
            raise ValueError("a turn that grades needs its group's record")
        return self
