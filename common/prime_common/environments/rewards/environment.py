"""The task type of rows that a run's own reward functions grade."""

from collections.abc import Sequence
from typing import Any

from prime_common.environments.interface import GraderFault, GroupEnvironment, Reply, Scores
from prime_common.environments.rewards.calling import call_functions
from prime_common.environments.rewards.code import RewardCode
from prime_common.protocol.group import Problem


class OwnRewards(GroupEnvironment):
    """Without a run's functions, it can only check a row's form."""

    def __init__(self, code: RewardCode | None = None) -> None:
        self._code = code

    def normalize(self, info: dict[str, Any]) -> dict[str, Any]:
        if not (isinstance(info.get("prompt"), str | list) and isinstance(info.get("columns"), dict)):
            raise ValueError("`verification_info` needs the row's `prompt` and its `columns`")
        return info

    def score_group(self, problem: Problem, replies: Sequence[Reply], token_ids: Sequence[Sequence[int]]) -> Scores:
        if not self._code:
            raise GraderFault("It has no answer of its own. Name the functions that grade it in [data] rewards.")
        return call_functions(self._code, problem, replies, token_ids)
