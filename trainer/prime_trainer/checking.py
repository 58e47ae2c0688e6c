"""Plays a few groups, then takes a new copy of the environment through the same turns."""

from collections import Counter
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

from prime_common.environments import GraderFault, RewardError
from prime_common.environments.episodes.play import NotReplayed, Play
from prime_common.policy.base_model import read_stop_tokens
from prime_common.protocol.group import Problem
from prime_trainer.base_model import fetch_base_model
from prime_trainer.job import Job
from prime_trainer.learning.ranks import choose_device
from prime_trainer.playing import Game, Player, mean_counts, open_environment
from prime_trainer.sampling import Sampler


def check_environment(job: Job, folder: Path | None, problems: int, samples: int) -> dict[str, Any]:
    """`replayable` is None if no group got far enough to tell."""
    if folder is None:
        fetch_base_model(job)
        folder = job.run.base_model_path
    played, faults = _play(job, folder, problems, samples)
    with open_environment(job, folder) as environment:
        for problem, game in reversed(played):  # in another order, which shows state that is kept between groups
            with Play(environment, job.episode_limits, read_stop_tokens(folder), problem) as play:
                try:
                    _compare(problem, game, play.resume(game.play.group).score().rewards)
                except RewardError:
                    raise
                except GraderFault as fault:
                    faults.append(fault if isinstance(fault, NotReplayed) else NotReplayed(f"In the replay: {fault}"))
    differences = [str(fault) for fault in faults if isinstance(fault, NotReplayed)]
    episodes = [episode for _, game in played for episode in game.episodes]
    rewards = [reward for _, game in played if game.scores for reward in game.scores.rewards]
    return (mean_counts(episode.count() for episode in episodes) or {}) | {
        "episodes": len(episodes),
        "responses": sum(len(episode.turns) - 1 for episode in episodes),
        "mean_reward": fmean(rewards) if rewards else None,
        "ended_by": dict(Counter(episode.ended_by for episode in episodes)),
        "replayable": not differences if played or differences else None,
        "differences": differences,
        "failures": list(dict.fromkeys(str(fault) for fault in faults if not isinstance(fault, NotReplayed))),
    }


def _play(job: Job, folder: Path, problems: int, samples: int) -> tuple[list[tuple[Problem, Game]], list[GraderFault]]:
    begun, faults = [], []
    with closing(Player(job, folder)) as player:
        for number in range(problems):
            problem = job.dataset.draw(number).problem
            try:
                if not (game := player.begin(problem, None, f"check {number}", samples)):
                    raise GraderFault(f"The prompt of problem {problem.id[:80]!r} is over [run] max_prompt_tokens.")
                begun.append((problem, game))
            except RewardError:
                raise
            except GraderFault as fault:
                faults.append(fault)
        sampler = Sampler(folder, [str(choose_device(job.settings.device))], job)
        player.play([game for _, game in begun], sampler.open_stream(), None)
    faults += [game.fault for _, game in begun if game.fault]
    return [(problem, game) for problem, game in begun if game.scores], faults


def _compare(problem: Problem, game: Game, rewards: tuple[float, ...]) -> None:
    assert game.scores
    if rewards != game.scores.rewards:
        name = repr(problem.id[:80])
        raise NotReplayed(f"The environment gave problem {name} the rewards {game.scores.rewards}, then {rewards}.")
