"""Runs the environment, and keeps each game's sessions between its turns. It may block, and uses no transaction."""

from collections.abc import Set
from typing import NamedTuple

from prime_common.environments.episodes.interface import EpisodeEnvironment
from prime_common.environments.episodes.play import Play
from prime_common.protocol.base import Hash
from prime_common.protocol.episode import Episode, EpisodeGroup, GroupScores, TurnOf
from prime_common.protocol.group import Problem, Sampling
from prime_common.protocol.payload import read_packed_tokens, unpack_tokens
from prime_orchestrator.context import Run
from prime_orchestrator.store.tables import SubmissionRow
from prime_orchestrator.verdicts.games import read_record


class Cue(NamedTuple):
    """A turn that waits for the environment's answer. Its rows are only read."""

    seed: Hash
    number: int
    turn: SubmissionRow
    before: SubmissionRow | None
    problem: bytes
    target_tokens: int | None
    opening: Sampling


class Stage:
    """Only one thread at a time may work on a game."""

    def __init__(self, run: Run, environment: EpisodeEnvironment) -> None:
        self._run, self._environment = run, environment
        self._plays: dict[Hash, tuple[Hash | None, Play]] = {}  # with the last turn that each has had

    @property
    def games(self) -> Set[Hash]:
        return self._plays.copy().keys()

    def begin(self, seed: Hash, problem: Problem, target_tokens: int | None) -> tuple[int, ...]:
        """Gives the prompt."""
        play = self._new_play(problem, target_tokens).begin(seed, self._run.rules.group_size)
        self._plays[seed] = None, play
        return play.group.prompt_tokens

    def answer(self, cue: Cue) -> TurnOf:
        rules, play = self._run.rules, self._find_play(cue)
        payload = self._run.groups.read(cue.turn.hash, cue.turn.payload_hash)
        play.advance([unpack_tokens(packed) for packed in read_packed_tokens(payload)])
        self._plays[cue.seed] = cue.turn.hash, play
        grades, scores = not play.group.running, None
        if grades and rules.episodes and not rules.episodes.replayed:
            own = play.score()
            scores = GroupScores(rewards=own.rewards, parts=own.parts)
        return TurnOf(number=cue.number, grades=grades, group=play.group, scores=scores)

    def interrupt(self, seed: Hash) -> None:
        """From another thread. A forged turn can ask for minutes of calls."""
        if kept := self._plays.get(seed):
            kept[1].cancel.set()

    def close(self, seed: Hash) -> None:
        if kept := self._plays.pop(seed, None):
            kept[1].close()

    def _new_play(self, problem: Problem, target_tokens: int | None) -> Play:
        rules = self._run.rules
        return Play(self._environment, rules.episode_limits, rules.model.stop_tokens, problem, target_tokens)

    def _find_play(self, cue: Cue) -> Play:
        """After a restart, or once the game was cut back, new sessions are taken through the record."""
        before = cue.before.hash if cue.before else None
        if (kept := self._plays.get(cue.seed)) and kept[0] == before and not kept[1].cancel.is_set():
            return kept[1]
        self.close(cue.seed)
        group = cue.before and read_record(self._run, cue.before).group
        group = group or EpisodeGroup(
            seed=cue.seed, prompt_tokens=cue.opening.prompt_tokens, episodes=(Episode(),) * cue.opening.group_size
        )
        play = self._new_play(Problem.decode(cue.problem), cue.target_tokens).resume(group)
        self._plays[cue.seed] = before, play
        return play
