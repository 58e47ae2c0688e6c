"""What a task type implements, and how one is found by name."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NamedTuple

from prime_common.errors import FatalError, PrimeError
from prime_common.protocol.group import Problem
from prime_common.text import printable

ENTRY_POINT_GROUP = "prime_swarm.environments"
MATHS = "verifiable_math"
CODE = "prime_rl_code"
OWN_REWARDS = "own_rewards"  # graded by the run's `[data] rewards`
_BUILT_IN = {
    "brief_arithmetic": "prime_common.environments.arithmetic:BriefArithmetic",
    OWN_REWARDS: "prime_common.environments.rewards.environment:OwnRewards",
    MATHS: "prime_common.environments.maths.grader:Maths",
    CODE: "prime_common.environments.coding.grader:Coding",
}


class GraderFault(PrimeError):
    """The grader failed, which says nothing about the completion. It never stands for a reward of 0."""


class RewardError(GraderFault, FatalError):
    """A researcher's own reward failed, which stops the run.

    `summary` names the function and the line. It holds nothing from a problem, so workers may see it.
    """

    def __init__(self, summary: str, occasion: str, report: str) -> None:
        self.summary = printable(summary[:300])
        super().__init__(printable(f"{self.summary}{occasion}:\n{report[-10_000:]}", keep="\n"))


class Reply(NamedTuple):
    """A completion as a grader sees it. `tokens` counts the stop token, and is None when only the text is known."""

    text: str
    tokens: int | None = None
    stopped: bool = True

    @property
    def after_thinking(self) -> str:
        """The text after the last `</think>`, up to any thought that was never closed."""
        return self.text.rpartition("</think>")[2].partition("<think>")[0]


class Grade(NamedTuple):
    """Both from 0 to 1. `lenient` leaves out rules on form, such as brevity, and is only ever reported."""

    reward: float
    lenient: float


class Scores(NamedTuple):
    """A group's grades, with an entry for each completion. `parts` has each own function's, unweighted."""

    rewards: tuple[float, ...]
    lenient: tuple[float, ...]
    parts: dict[str, tuple[float | None, ...]]


class GroupEnvironment(ABC):
    """One task type. The constructor needs no arguments and starts nothing. Grading may run in several threads."""

    @abstractmethod
    def normalize(self, info: dict[str, Any]) -> dict[str, Any]:
        """Returns a row's `verification_info` in its one canonical form, or raises ValueError with the cause."""

    @abstractmethod
    def score_group(self, problem: Problem, replies: Sequence[Reply], token_ids: Sequence[Sequence[int]]) -> Scores:
        """A bad reply gets a low score. Any exception counts as the grader's own fault."""

    def instruction(self, problem: Problem) -> str:
        """What to add to the prompt so that the model knows the form of the answer."""
        return ""

    def check_ready(self) -> None:
        """Raises PrimeError, with the fix, if this machine cannot grade."""
        return

    def close(self) -> None:
        return


class Environment(GroupEnvironment):
    """A task type that grades each reply on its own."""

    @abstractmethod
    def grade(self, problem: Problem, reply: Reply) -> Grade:
        """A bad reply gets a low grade. Any exception counts as the grader's own fault."""

    def score_group(self, problem: Problem, replies: Sequence[Reply], token_ids: Sequence[Sequence[int]]) -> Scores:
        """Equal replies are graded once, so they always get the same reward."""
        grades = {reply: Grade(*map(float, self.grade(problem, reply))) for reply in dict.fromkeys(replies)}
        for grade in grades.values():
            if not all(0 <= value <= 1 for value in grade):
                summary = f"The {problem.task_type} environment gave a reward out of range"
                raise RewardError(summary, "", f"It gave {grade}, but its rewards run from 0 to 1.")
        rewards, lenient = zip(*(grades[reply] for reply in replies), strict=True)
        return Scores(rewards, lenient, {})


def make_environment(task_type: str) -> GroupEnvironment:
    points = _find_entry_points()
    if task_type not in points:
        raise PrimeError(
            f"No environment grades the task type {task_type[:60]!r}. "
            f"Use one of {', '.join(sorted(points))}, or install the plug-in that adds it."
        )
    try:
        environment = points[task_type].load()()
    except Exception as error:
        raise PrimeError(f"The environment for {task_type} failed to load: {error!r}. Reinstall it.") from error
    if not isinstance(environment, GroupEnvironment):
        raise PrimeError(f"{points[task_type].value} is not a subclass of prime_common.environments.Environment.")
    return environment


def find_plug_in(task_type: str) -> EntryPoint | None:
    """None for a task type that this project grades itself, and for an unknown one."""
    point = _find_entry_points().get(task_type)
    return point if point and point.module.partition(".")[0] != "prime_common" else None


@cache
def _find_entry_points() -> dict[str, EntryPoint]:
    # Built-in names come last, so that installing a package cannot change how they are graded.
    plug_ins = {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
    return plug_ins | {name: EntryPoint(name, value, ENTRY_POINT_GROUP) for name, value in _BUILT_IN.items()}
