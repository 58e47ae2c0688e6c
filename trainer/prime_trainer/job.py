"""A run's settings, and what they name on disk. Each file is read once, when it is first needed."""

from dataclasses import dataclass
from functools import cached_property

import structlog

from prime_common.environments import Dataset, DataSettings, Reply, RewardError
from prime_common.environments.bridge.installation import read_pin
from prime_common.environments.interface import Scores
from prime_common.environments.pinning import pin_grading
from prime_common.environments.rewards.calling import call_functions
from prime_common.environments.rewards.code import RewardCode, read_reward_code
from prime_common.environments.tools.code import ToolCode, read_tool_code
from prime_common.errors import FatalError
from prime_common.protocol.episode import EpisodeLimits, EpisodeRules
from prime_common.protocol.filtering import DEFAULT_GIVE_UP_FACTOR
from prime_common.protocol.group import ChatMessage
from prime_common.protocol.rules import Grading, Rules
from prime_common.runtime.run import RunSettings
from prime_trainer.settings import TrainerSettings

log = structlog.get_logger()

_ORDINARY_REPLY = "The answer is 4."


@dataclass(frozen=True)
class Job:
    run: RunSettings
    data: DataSettings
    settings: TrainerSettings
    give_up_factor: float = DEFAULT_GIVE_UP_FACTOR

    @cached_property
    def dataset(self) -> Dataset:
        return Dataset(self.data, self.run.seed)

    @cached_property
    def rewards(self) -> RewardCode | None:
        return read_reward_code(self.data.rewards)

    @cached_property
    def tools(self) -> ToolCode | None:
        return read_tool_code(self.data.tools)

    @cached_property
    def episode_rules(self) -> EpisodeRules:
        return self.data.episode_rules(self.run.max_tokens)

    @cached_property
    def episode_limits(self) -> EpisodeLimits:
        return self.episode_rules.limits(self.run.max_tokens)

    @cached_property
    def grading(self) -> Grading | None:
        sidecars = [read_pin(each) for each in self.data.sidecars]
        return pin_grading(self.rewards, self.dataset.task_types, sidecars, self.tools)

    @cached_property
    def rules(self) -> Rules:
        return self.run.read_rules()

    def try_rewards(self) -> None:
        """Calls the run's own reward functions on made-up replies, so that most faults show before any work is done."""
        if not (code := self.rewards):
            return
        problem, size = self.dataset.draw(0).problem, self.run.group_size

        def score(text: str, tokens: int) -> Scores:
            transcripts = [[ChatMessage(role="assistant", content=text)]] * size if self.tools else []
            return call_functions(code, problem, [Reply(text)] * size, [range(tokens)] * size, transcripts)

        try:
            first, second = score(_ORDINARY_REPLY, 6), score(_ORDINARY_REPLY, 6)
        except RewardError as error:
            error.args = (f"{error}\nThis was a trial before the run, on the completion {_ORDINARY_REPLY!r}.",)
            raise
        if unsteady := [name for name, values in first.parts.items() if values != second.parts[name]]:
            raise FatalError(
                f"The reward {unsteady[0]} gave one group two different results, so validators would disagree. "
                "Seed its random generator, and do not let it read the clock."
            )
        try:
            score("", 1)
        except RewardError as error:
            log.warning("the run will stop if the model ever gives an empty reply", cause=error.summary)
