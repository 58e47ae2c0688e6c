"""Plays a few groups, then takes a new copy of the environment through the same turns."""

from collections import Counter
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

from prime_common.environments import Dataset, GraderFault, RewardError
from prime_common.environments.bridge.installation import note_differences, read_differences
from prime_common.environments.episodes.play import NotReplayed, Play
from prime_common.errors import PrimeError
from prime_common.protocol.episode import mean_counts
from prime_common.protocol.group import Problem
from prime_trainer.base_model import choose_stop_tokens, fetch_base_model
from prime_trainer.evaluating.playing import Game, Player, open_environment
from prime_trainer.evaluating.sampling import Sampler
from prime_trainer.job import Job
from prime_trainer.learning.ranks import choose_device

_TRIAL_PROBLEMS = _TRIAL_SAMPLES = 2


def check_environment(job: Job, folder: Path | None, problems: int, samples: int) -> dict[str, Any]:
    """`replayable` is None if no group got far enough to tell."""
    if folder is None:
        fetch_base_model(job)
        folder = job.run.base_model_path
    played, faults = _play(job, folder, problems, samples)
    with open_environment(job, folder) as environment:
        for problem, game in reversed(played):  # in another order, which shows state that is kept between groups
            with Play(environment, job.episode_limits, choose_stop_tokens(job.run, folder), problem) as play:
                try:
                    _compare(problem, game, play.resume(game.play.group).score().rewards)
                except RewardError:
                    raise
                except GraderFault as fault:
                    own = fault if isinstance(fault, NotReplayed) else NotReplayed(f"In the replay: {fault}")
                    faults.append((problem, own))
    found = [(problem.task_type, str(fault)) for problem, fault in faults if isinstance(fault, NotReplayed)]
    for settings in job.data.sidecars:
        differences = [text for task_type, text in found if task_type == settings.task_type]
        if differences or any(problem.task_type == settings.task_type for problem, _ in played):
            note_differences(settings, differences)
    differences = [text for _, text in found]
    episodes = [episode for _, game in played for episode in game.episodes]
    rewards = [reward for _, game in played if game.scores for reward in game.scores.rewards]
    return (mean_counts(episode.count() for episode in episodes) or {}) | {
        "episodes": len(episodes),
        "responses": sum(len(episode.turns) - 1 for episode in episodes),
        "mean_reward": fmean(rewards) if rewards else None,
        "ended_by": dict(Counter(episode.ended_by for episode in episodes)),
        "replayable": not differences if played or differences else None,
        "differences": differences,
        "failures": list(dict.fromkeys(str(fault) for _, fault in faults if not isinstance(fault, NotReplayed))),
    }


def require_replayable(job: Job) -> None:
    """Else validators would dispute every group. It plays a few episodes, unless `env check` has done so."""
    if any(read_differences(settings) is None for settings in job.data.sidecars):
        check_environment(job, None, _TRIAL_PROBLEMS, _TRIAL_SAMPLES)
    for settings in job.data.sidecars:
        if (differences := read_differences(settings)) is None:
            raise PrimeError(f"No trial episode of {settings.name} came to an end. See why: prime-trainer env check")
        if differences:
            raise PrimeError(
                f"{differences[0]} So validators cannot check {settings.name}. Mend it and set it up again, or set "
                "[data.episodes] replayed = false, with which they take the orchestrator's word for its rewards."
            )


def _choose_problems(job: Job, count: int) -> list[Problem]:
    """Of each verifiers environment, however small its weight."""
    datasets = [job.dataset]
    if len(job.data.sidecars) > 1:
        datasets = [
            Dataset(job.data.model_copy(update={"sources": (each,)}), job.run.seed) for each in job.data.sources
        ]
    return [dataset.draw(number).problem for dataset in datasets for number in range(count)]


def _play(
    job: Job, folder: Path, problems: int, samples: int
) -> tuple[list[tuple[Problem, Game]], list[tuple[Problem, GraderFault]]]:
    begun, faults = [], []
    with closing(Player(job, folder)) as player:
        for number, problem in enumerate(_choose_problems(job, problems)):
            try:
                if not (game := player.begin(problem, None, f"check {number}", samples)):
                    raise GraderFault(f"The prompt of problem {problem.id[:80]!r} is over [run] max_prompt_tokens.")
                begun.append((problem, game))
            except RewardError:
                raise
            except GraderFault as fault:
                faults.append((problem, fault))
        sampler = Sampler(folder, [str(choose_device(job.settings.device))], job)
        player.play([game for _, game in begun], sampler.open_stream(), None)
    faults += [(problem, game.fault) for problem, game in begun if game.fault]
    return [(problem, game) for problem, game in begun if game.scores], faults


def _compare(problem: Problem, game: Game, rewards: tuple[float, ...]) -> None:
    assert game.scores
    if rewards != game.scores.rewards:
        name = repr(problem.id[:80])
        raise NotReplayed(f"The environment gave problem {name} the rewards {game.scores.rewards}, then {rewards}.")
