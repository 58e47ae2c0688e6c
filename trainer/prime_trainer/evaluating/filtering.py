"""The offline filter: problems that a model always or never solves teach it nothing."""

import time
from collections.abc import Sequence

import structlog

from prime_common.protocol.group import Problem
from prime_trainer.evaluating.evaluation import Examiner

log = structlog.get_logger()

_PROGRESS_SECONDS = 30


def filter_by_solve_rate(
    examiner: Examiner, problems: Sequence[Problem], min_rate: float, max_rate: float
) -> tuple[list[Problem], dict[str, int]]:
    """The problems within the range, both ends included, and a count of what became of each."""
    kept = []
    counts = {"kept": 0, "too_hard": 0, "too_easy": 0}
    logged_at = time.monotonic()
    for trial in examiner.examine(problems):
        rate = sum(reward >= 1 for reward in trial.rewards) / len(trial.rewards)
        fate = "too_hard" if rate < min_rate else "too_easy" if rate > max_rate else "kept"
        counts[fate] += 1
        if fate == "kept":
            kept.append(problems[trial.index])
        if time.monotonic() - logged_at > _PROGRESS_SECONDS:
            logged_at = time.monotonic()
            log.info("filtering", done=trial.index + 1, problems=len(problems), **counts)
    return kept, {"problems": len(problems), **counts, **examiner.count_skipped()}
