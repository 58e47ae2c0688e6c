"""Rewards for any task type."""

import threading
import traceback
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from prime_common.environments.data.problems import read_problems
from prime_common.environments.data.rows import read_rows
from prime_common.environments.interface import (
    OWN_REWARDS,
    Grade,
    GraderFault,
    GroupEnvironment,
    Reply,
    RewardError,
    Scores,
    find_plug_in,
    make_environment,
)
from prime_common.environments.rewards.calling import check_functions
from prime_common.environments.rewards.code import RewardCode
from prime_common.environments.rewards.environment import OwnRewards
from prime_common.errors import PrimeError
from prime_common.protocol.group import Problem


class Grader:
    """Hands each problem to its task type's environment. Thread-safe; close it to end the environments' processes."""

    def __init__(self, rewards: RewardCode | None = None) -> None:
        self._rewards = rewards
        self._environments: dict[str, GroupEnvironment] = {}
        self._lock = threading.Lock()

    def check_ready(self, task_types: Iterable[str]) -> None:
        """Raises PrimeError, with the cause and the fix, if this machine cannot grade one of the task types."""
        for task_type in sorted(set(task_types)):
            self._environment(task_type)
        if self._rewards:
            check_functions(self._rewards)

    def grade(self, problem: Problem, reply: Reply) -> Grade:
        (reward,), (lenient,), _ = self.score(problem, [reply], [()])
        return Grade(reward, lenient)

    def score(self, problem: Problem, replies: Sequence[Reply], token_ids: Sequence[Sequence[int]]) -> Scores:
        try:
            return self._environment(problem.task_type).score_group(problem, replies, token_ids)
        except RewardError:
            raise
        except Exception as error:
            if find_plug_in(problem.task_type) and not isinstance(error, PrimeError):
                raise _describe_crash(problem, error) from error
            cause = str(error) if isinstance(error, PrimeError) else repr(error)[:300]
            raise GraderFault(f"Cannot grade problem {problem.id[:80]!r}: {cause}") from error

    def close(self) -> None:
        with self._lock:
            while self._environments:
                self._environments.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _environment(self, task_type: str) -> GroupEnvironment:
        with self._lock:
            if task_type not in self._environments:
                environment = OwnRewards(self._rewards) if task_type == OWN_REWARDS else make_environment(task_type)
                environment.check_ready()
                self._environments[task_type] = environment
            return self._environments[task_type]


def _describe_crash(problem: Problem, error: Exception) -> RewardError:
    last = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{Path(last.filename).name}, line {last.lineno}"
    summary = f"The {problem.task_type} environment raised {type(error).__name__} at {place}"
    return RewardError(summary, f" on problem {problem.id[:80]!r}", "".join(traceback.format_exception(error)).rstrip())


def mean_parts(groups: Iterable[Mapping[str, Sequence[float | None]]]) -> dict[str, float]:
    """Each own reward function's mean, over the completions that it gave a value."""
    values: dict[str, list[float]] = defaultdict(list)
    for parts in groups:
        for name, own in parts.items():
            values[name] += [value for value in own if value is not None]
    return {name: fmean(own) for name, own in values.items() if own}


def penalize_lengths(
    task_rewards: Sequence[float], token_ids: Sequence[Sequence[int]], target_tokens: int | None, length_penalty: float
) -> tuple[float, ...]:
    """The rewards that are trained on. Without a budget they are the task rewards."""
    return tuple(
        reward if target_tokens is None else reward - length_penalty * abs(target_tokens - len(tokens))
        for reward, tokens in zip(task_rewards, token_ids, strict=True)
    )


def grade_file(problem_file: Path | str, completions_file: Path | str) -> list[dict[str, Any]]:
    """The task reward of each `{"index", "completion"}` line, in order. Every line is checked before any is graded."""
    problems = read_problems(problem_file)
    lines = [
        _read_completion(row.values, len(problems), f"{completions_file}, {row.place}")
        for row in read_rows(Path(completions_file), lambda names: "completion" in names)
    ]
    with Grader() as grader:
        grader.check_ready(problems[index].task_type for index, _ in lines)
        return [{"index": index, "reward": grader.grade(problems[index], reply).reward} for index, reply in lines]


def _read_completion(values: dict[str, Any], problem_count: int, place: str) -> tuple[int, Reply]:
    index, text = _whole_number(values.get("index")), values.get("completion")
    if index is None or index >= problem_count:
        raise PrimeError(f"{place}: `index` must be a row of the problem file, from 0 to {problem_count - 1}.")
    if not isinstance(text, str):
        raise PrimeError(f"{place}: `completion` must be text.")
    tokens = _whole_number(values.get("tokens"))
    if tokens is None and values.get("tokens") not in (None, ""):
        raise PrimeError(f"{place}: `tokens` must be a whole number, or left out.")
    return index, Reply(text, tokens)


def _whole_number(value: object) -> int | None:
    text = str(value).strip().removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) < 19 else None
