"""Drives one group of episodes: a turn's tokens go in, and the next prefixes or the rewards come out."""

import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Self, TypeVar

from prime_common.environments.episodes.interface import EpisodeEnvironment, EpisodeSession, LostToAnother, SessionLost
from prime_common.environments.interface import GraderFault, Scores
from prime_common.errors import Cancelled
from prime_common.protocol.base import Hash
from prime_common.protocol.episode import EndedBy, Episode, EpisodeGroup, EpisodeLimits, Turn
from prime_common.protocol.group import Problem

_MOST_LOSSES = 8
_Result = TypeVar("_Result")


class NotReplayed(GraderFault):
    """The environment responded in another way to the same turns. That is never the worker's fault."""


class OutOfTime(Exception):
    pass


class Play:
    """Call `begin`, or `resume` with a stored `group`. Then `advance` while `prefixes` has any, and `score`."""

    group: EpisodeGroup

    def __init__(
        self,
        environment: EpisodeEnvironment,
        limits: EpisodeLimits,
        stop_tokens: Collection[int],
        problem: Problem,
        target_tokens: int | None = None,
        cancel: threading.Event | None = None,
        deadline: float = math.inf,
    ) -> None:
        self._deadline = deadline  # by the monotonic clock. A step that begins later raises OutOfTime.
        self.cancel = cancel or threading.Event()  # any thread may set it, and the next step then raises Cancelled
        self._environment, self._limits, self._stop_tokens = environment, limits, stop_tokens
        self._problem, self._target_tokens = problem, target_tokens
        self._sessions: dict[int, EpisodeSession] = {}

    def begin(self, seed: Hash, size: int) -> Self:
        first = self._sessions[0] = self._outlast(
            partial(self._environment.start, self._problem, self._target_tokens, seed)
        )
        self.group = EpisodeGroup(seed=seed, prompt_tokens=first.prompt_tokens, episodes=(Episode(),) * size)
        return self

    def resume(self, group: EpisodeGroup) -> Self:
        """Each session is rebuilt when it is needed. So to `score` a resumed group checks all its responses."""
        self.group = group
        return self

    @property
    def prefixes(self) -> tuple[tuple[int, ...], ...]:
        """What follows the prompt in each episode that is still running."""
        return tuple(self.group.episodes[index].tokens for index in self.group.running)

    def advance(self, turns: Sequence[Sequence[int]]) -> None:
        """Takes a turn for each of `prefixes`. After an exception, `group` is as it was."""
        episodes = list(self.group.episodes)
        try:
            for index, turn in zip(self.group.running, turns, strict=True):
                episodes[index] = self._outlast(partial(self._take, index, turn), [index])
        except BaseException:
            self.close()  # some sessions are now ahead of the record
            raise
        self.group = self.group.model_copy(update={"episodes": tuple(episodes)})

    def score(self) -> Scores:
        assert not self.group.running
        return self._outlast(self._score, range(len(self.group.episodes)))

    def close(self) -> None:
        for index in list(self._sessions):
            self._drop(index)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _outlast(self, attempt: Callable[[], _Result], sessions: Sequence[int] = ()) -> _Result:
        """Rebuilds lost `sessions`. It gives up if their process dies a second time in one of their own calls."""
        losses = own_losses = 0
        while True:
            try:
                return attempt()
            except SessionLost as lost:
                losses, own_losses = losses + 1, own_losses + (not isinstance(lost, LostToAnother))
                if own_losses > 1 or losses > _MOST_LOSSES:
                    raise
            for index in sessions:
                self._drop(index)

    def _take(self, index: int, turn: Sequence[int]) -> Episode:
        return self._step(self._session(index), self.group.episodes[index], turn)

    def _score(self) -> Scores:
        sessions = [self._session(index) for index in range(len(self.group.episodes))]
        return self._environment.score(self._problem, sessions)

    def _drop(self, index: int) -> None:
        if session := self._sessions.pop(index, None):
            session.close()

    def _session(self, index: int) -> EpisodeSession:
        if index not in self._sessions:
            self._sessions[index] = self._environment.start(self._problem, self._target_tokens, self.group.seed)
            try:
                self._catch_up(self._sessions[index], self.group.episodes[index])
            except BaseException:
                self._drop(index)
                raise
        return self._sessions[index]

    def _catch_up(self, session: EpisodeSession, recorded: Episode) -> None:
        name = repr(self._problem.id[:80])
        if session.prompt_tokens != self.group.prompt_tokens:
            raise NotReplayed(f"The environment gave problem {name} two different prompts.")
        episode = Episode()
        for number, turn in enumerate(recorded.turns, 1):
            episode = self._step(session, episode, turn.sampled)
            ended_by = recorded.ended_by if number == len(recorded.turns) else None
            if (episode.turns[-1], episode.ended_by) != (turn, ended_by):
                raise NotReplayed(f"The environment gave turn {number} of problem {name} two different responses.")

    def _step(self, session: EpisodeSession, episode: Episode, sampled: Sequence[int]) -> Episode:
        if self.cancel.is_set():
            raise Cancelled
        if time.monotonic() > self._deadline:
            raise OutOfTime
        cut = not sampled or sampled[-1] not in self._stop_tokens
        last = cut or len(episode.turns) + 1 >= self._limits.turns
        response = session.step(sampled, last)
        ended_by: EndedBy | None = None
        if cut:
            ended_by = "cut"
        elif response.tokens is None:
            ended_by = "environment"
        elif last:
            ended_by = "turns"
        # The rows of a turn share one token limit, so a whole turn must still fit.
        elif len(episode.tokens) + len(sampled) + len(response.tokens) + self._limits.turn_tokens > self._limits.tokens:
            ended_by = "tokens"
        turn = Turn(
            sampled=tuple(sampled),
            response=() if ended_by else response.tokens or (),
            tool_calls=response.tool_calls,
            tool_errors=response.tool_errors,
            messages=response.messages,
        )
        return Episode(turns=(*episode.turns, turn), ended_by=ended_by)
