"""The `[data]` section."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, ValidationInfo, field_validator, model_validator

from prime_common.environments.bridge.settings import VerifiersSettings
from prime_common.environments.data.source import Source
from prime_common.errors import PrimeError
from prime_common.protocol.episode import EpisodeRules
from prime_common.protocol.group import ChatMessage, Problem, ToolCall
from prime_common.protocol.verdict import MAX_REWARD_FUNCTIONS
from prime_common.runtime.config import Settings

BUDGET_PROMPT = "Think for {tokens} tokens before giving a response."
_SHIPPED = Path(__file__).parent / "tools" / "shipped"
_SHIPPED_TOOLS = {"calculator": f"{_SHIPPED / 'calculator.py'}:calc", "python": f"{_SHIPPED / 'interpreter.py'}:python"}


class ExampleCall(Settings):
    name: str
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    result: str


class Example(Settings):
    prompt: Annotated[str, Field(min_length=1)]
    calls: tuple[ExampleCall, ...] = Field((), exclude_if=lambda calls: not calls)  # a turn each, before the reply
    reply: Annotated[str, Field(min_length=1)]


class FunctionSetting(Settings):
    function: str  # FILE:NAME

    @model_validator(mode="before")
    @classmethod
    def _from_function(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value

    @field_validator("function")
    @classmethod
    def _beside_config(cls, function: str, info: ValidationInfo) -> str:
        file, _, name = function.rpartition(":")
        if not (file.endswith(".py") and name.isidentifier()):
            raise ValueError('name a Python file and a function in it, as in "reward.py:correct"')
        folder: Path = (info.context or {}).get("folder", Path.cwd())
        return f"{(folder / Path(file).expanduser()).absolute()}:{name}"

    @property
    def path(self) -> Path:
        return Path(self.function.rpartition(":")[0])

    @property
    def name(self) -> str:
        return self.function.rpartition(":")[2]


class RewardSetting(FunctionSetting):
    weight: Annotated[float, Field(ge=-1e6, le=1e6)] = 1


class ToolSetting(FunctionSetting):
    @field_validator("function", mode="before")
    @classmethod
    def _find_shipped(cls, function: Any) -> Any:
        if isinstance(function, str) and ":" not in function:
            if function not in _SHIPPED_TOOLS:
                raise ValueError(
                    f'name {" or ".join(_SHIPPED_TOOLS)}, or a file and a function, as in "tools.py:look_up"'
                )
            return _SHIPPED_TOOLS[function]
        return function


class EpisodeSettings(Settings):
    """`[data.episodes]`. `[run] max_tokens` limits each turn."""

    max_turns: Annotated[int, Field(ge=1, le=256)] = 4
    max_tokens: PositiveInt | None = None  # after the prompt; by default, room for every turn and one result after each
    tool_seconds: Annotated[int, Field(ge=1, le=60)] = 5
    tool_output_characters: Annotated[int, Field(ge=16, le=100_000)] = 1000
    replayed: bool = True  # in a pool, validators run the environment again. If not, they take the operator's rewards.


class DataSettings(Settings):
    sources: Annotated[tuple[Source, ...], Field(min_length=1)]
    system_prompt: str | None = None  # for problems that have none of their own
    examples: tuple[Example, ...] = ()
    template_options: dict[str, bool | int | float | str] = Field(default_factory=dict)
    rewards: Annotated[tuple[RewardSetting, ...], Field(max_length=MAX_REWARD_FUNCTIONS)] = ()
    tools: Annotated[tuple[ToolSetting, ...], Field(max_length=64)] = ()
    episodes: EpisodeSettings = EpisodeSettings()
    held_out: NonNegativeInt = 64
    budgets: tuple[PositiveInt, ...] = ()
    budget_prompt: str = BUDGET_PROMPT

    @field_validator("budgets")
    @classmethod
    def _as_set(cls, budgets: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(budgets)))

    @field_validator("budget_prompt")
    @classmethod
    def _states_budget(cls, text: str) -> str:
        if "{tokens}" not in text:
            raise ValueError("it must contain {tokens}")
        return text

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.sidecars)

    @model_validator(mode="after")
    def _check_sidecars(self) -> Self:
        if not self.sidecars:
            return self
        if len({each.name for each in self.sidecars}) < len(self.sources):
            raise ValueError("if one source is a `verifiers` environment, all must be, each with its own name")
        for name in ("system_prompt", "examples", "rewards", "budgets", "tools"):
            if getattr(self, name):
                raise ValueError(f"a `verifiers` environment makes its own prompts and rewards, so remove `{name}`")
        return self

    @property
    def sidecars(self) -> list[VerifiersSettings]:
        return [source.verifiers for source in self.sources if source.verifiers]

    def episode_rules(self, turn_tokens: int) -> EpisodeRules:
        own = self.episodes
        if own.max_tokens and own.max_tokens < turn_tokens:
            raise PrimeError(
                f"[data.episodes] max_tokens is below [run] max_tokens. Raise it to {turn_tokens} or more."
            )
        # A character is rarely more than a token, and a template's markers around a result rarely more than 32.
        usual = own.max_turns * turn_tokens + (own.max_turns - 1) * (own.tool_output_characters + 32)
        return EpisodeRules(
            **own.model_dump() | {"max_tokens": own.max_tokens or usual},
            template_options=self.template_options,
            budget_prompt=self.budget_prompt if self.budgets else None,
        )

    def frame(self, problem: Problem) -> Problem:
        """A file's problem, with the system prompt and the examples before it."""
        system, turns = self.system_prompt, list(problem.messages)
        opening = [ChatMessage(role="system", content=system)] if system else []
        if turns[0].role == "system":
            opening = [turns.pop(0)]
        for example in self.examples:
            opening.append(ChatMessage(role="user", content=example.prompt))
            for call in example.calls:
                calls = (ToolCall(name=call.name, arguments=call.arguments),)
                opening.append(ChatMessage(role="assistant", content="", tool_calls=calls))
                opening.append(ChatMessage(role="tool", content=call.result))
            opening.append(ChatMessage(role="assistant", content=example.reply))
        return problem.model_copy(update={"messages": (*opening, *turns)})
