"""Plays groups of episodes in this process, each turn as a sampling of its own."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import compress
from operator import not_
from pathlib import Path
from typing import NamedTuple

import structlog

from prime_common.environments import GraderFault, RewardError
from prime_common.environments.episodes import opening
from prime_common.environments.episodes.interface import EpisodeEnvironment
from prime_common.environments.episodes.play import Play
from prime_common.environments.interface import Scores
from prime_common.policy.generation.stream import Stream, generate_all
from prime_common.protocol.episode import Episode
from prime_common.protocol.group import Completion, Problem, Sampling
from prime_common.protocol.signing import hash_bytes
from prime_trainer.base_model import choose_stop_tokens
from prime_trainer.job import Job

log = structlog.get_logger()

_THREADS = 8  # they wait for sandboxes


class SampledTurn(NamedTuple):
    sampling: Sampling
    completions: list[Completion]
    owners: Sequence[int]  # each completion's place in the group


@dataclass
class Game:
    """One group. Once it has been played, it has `scores`, or else the environment's `fault`."""

    play: Play
    turns: list[SampledTurn] = field(default_factory=list)
    scores: Scores | None = None
    fault: GraderFault | None = None

    @property
    def episodes(self) -> tuple[Episode, ...]:
        return self.play.group.episodes


def open_environment(job: Job, folder: Path) -> EpisodeEnvironment:
    """The run's own, for the model in `folder`."""
    code = opening.EnvironmentCode(job.tools, job.rewards, job.data.sidecars)
    return opening.open_environment(code, job.episode_rules, folder, choose_stop_tokens(job.run, folder))


class Player:
    def __init__(self, job: Job, folder: Path) -> None:
        self._run, self._limits, self._stop_tokens = job.run, job.episode_limits, choose_stop_tokens(job.run, folder)
        self._environment = open_environment(job, folder)
        try:
            self._environment.check_ready()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._environment.close()

    def begin(self, problem: Problem, target_tokens: int | None, purpose: str, size: int) -> Game | None:
        """None if the prompt is too long. The same `purpose` and problem always get the same noise."""
        seed = hash_bytes(f"{purpose}/{self._run.seed}/{target_tokens}/".encode() + problem.encode())
        play = Play(self._environment, self._limits, self._stop_tokens, problem, target_tokens).begin(seed, size)
        if len(play.group.prompt_tokens) > self._run.max_prompt_tokens:
            play.close()
            return None
        return Game(play)

    def play(
        self, games: Sequence[Game], stream: Stream, stop: threading.Event | None, temperature: float | None = None
    ) -> None:
        """All take each turn together, so the batches, and with them the tokens, do not hang on a tool's speed."""
        with ExitStack() as stack:
            for game in games:
                stack.enter_context(game.play)
                stack.callback(stream.release, game.play.group.seed)
            threads = stack.enter_context(ThreadPoolExecutor(_THREADS))
            while games:
                samplings = [self._plan_turn(game, temperature or self._run.temperature) for game in games]
                for game, sampling, group in zip(games, samplings, generate_all(stream, samplings, stop), strict=True):
                    game.turns.append(SampledTurn(sampling, group, game.play.group.running))
                goes_on = list(threads.map(_respond, games))
                for game in compress(games, map(not_, goes_on)):
                    stream.release(game.play.group.seed)
                games = list(compress(games, goes_on))

    def _plan_turn(self, game: Game, temperature: float) -> Sampling:
        group, prefixes = game.play.group, game.play.prefixes
        return Sampling(
            prompt_tokens=group.prompt_tokens,
            prefixes=prefixes,
            episode=group.seed,
            group_size=len(prefixes),
            temperature=temperature,
            max_tokens=self._limits.turn_tokens,
            stop_tokens=self._stop_tokens,
            seed=hash_bytes(f"{group.seed}/{len(game.turns)}".encode()),
        )


def _respond(game: Game) -> bool:
    """Whether the group has another turn."""
    try:
        game.play.advance([completion.tokens for completion in game.turns[-1].completions])
        if game.play.group.running:
            return True
        game.scores = game.play.score()
    except GraderFault as fault:
        leave_out(fault)
        game.fault = fault
    game.play.close()
    return False


def leave_out(fault: GraderFault) -> None:
    if isinstance(fault, RewardError):
        raise fault
    log.warning("a problem is left out", cause=str(fault))
