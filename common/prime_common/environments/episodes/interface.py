"""What a multi-turn environment implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

from prime_common.environments.interface import GraderFault, Scores
from prime_common.protocol.base import Hash
from prime_common.protocol.group import ChatMessage, Problem


class SessionLost(GraderFault):
    """The process that held a session has gone. A new session is then taken through the recorded turns."""


class LostToAnother(SessionLost):
    """It had gone before this call, so this group's turns are not the cause."""


class Response(NamedTuple):
    """`tokens` is all that stands between a turn's last token and the next turn's first. None ends the episode."""

    tokens: tuple[int, ...] | None
    tool_calls: int = 0
    tool_errors: int = 0
    messages: tuple[ChatMessage, ...] = ()  # the same as text, for people to read


class EpisodeSession(ABC):
    """The environment's side of one episode. One thread uses it at a time."""

    prompt_tokens: tuple[int, ...]

    @abstractmethod
    def step(self, turn: Sequence[int], last: bool) -> Response:
        """`turn` is as sampled, with its stop token unless it was cut. After a `last` turn, the model gets no other.

        Nothing that the model writes is an error. GraderFault gives up the group, and RewardError stops the run.
        """

    def close(self) -> None:
        return


class EpisodeEnvironment(ABC):
    """Thread-safe. It can be replayed if the same problem, seed and turns always give the same responses."""

    @abstractmethod
    def start(self, problem: Problem, target_tokens: int | None, seed: Hash) -> EpisodeSession:
        """A group's episodes all get one `seed`, and must all have the same prompt."""

    @abstractmethod
    def score(self, problem: Problem, sessions: Sequence[EpisodeSession]) -> Scores:
        """The rewards of a group that has ended. A limit may have ended a session that wanted to go on."""

    def check_ready(self) -> None:
        """Raises PrimeError, with the fix, if this machine cannot run it."""
        return

    def close(self) -> None:
        return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
