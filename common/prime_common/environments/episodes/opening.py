"""A run's multi-turn environment, the same for its trainer, its orchestrator and its validators."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from prime_common.environments.bridge.environment import Bridge
from prime_common.environments.bridge.installation import read_pin
from prime_common.environments.bridge.settings import VerifiersSettings
from prime_common.environments.episodes.interface import EpisodeEnvironment
from prime_common.environments.prompter import Prompter
from prime_common.environments.rewards.code import RewardCode, read_reward_code
from prime_common.environments.settings import BUDGET_PROMPT, DataSettings
from prime_common.environments.tools.code import ToolCode, read_tool_code
from prime_common.environments.tools.environment import ToolEnvironment
from prime_common.errors import FatalError
from prime_common.protocol.episode import EpisodeRules
from prime_common.protocol.rules import Grading


class EnvironmentCode(NamedTuple):
    """Tools and any reward functions, or else verifiers environments."""

    tools: ToolCode | None = None
    rewards: RewardCode | None = None
    sidecars: Sequence[VerifiersSettings] = ()

    @classmethod
    def read(cls, data: DataSettings) -> Self:
        return cls(read_tool_code(data.tools), read_reward_code(data.rewards), data.sidecars)

    def check(self, grading: Grading | None) -> None:
        """Raises FatalError unless this is the code that the rules pin."""
        pinned = grading or Grading(plug_ins={})
        for kind, code, name in (("tools", self.tools, pinned.tools), ("rewards", self.rewards, pinned.rewards)):
            if (code.hash() if code else None) != name:
                raise FatalError(f"[data] {kind} are not those of the run's rules. Restore the settings and files.")
        if tuple(map(read_pin, self.sidecars)) != (pinned.verifiers or ()):
            raise FatalError(
                "The `verifiers` sources, or their packages, are not those of the run's rules. "
                "Restore them, and run: prime-trainer env setup"
            )


def open_environment(
    code: EnvironmentCode, rules: EpisodeRules, model_folder: Path, stop_tokens: Collection[int]
) -> EpisodeEnvironment:
    """It reads the folder's tokenizer and chat template now, and starts nothing."""
    prompter = Prompter(model_folder, rules.budget_prompt or BUDGET_PROMPT, rules.template_options)
    if code.tools:
        return ToolEnvironment(code.tools, rules, code.rewards, prompter, stop_tokens)
    return Bridge(code.sidecars, prompter, stop_tokens)
