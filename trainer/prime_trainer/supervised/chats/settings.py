"""The `[sft]` section."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from prime_common.environments import Source
from prime_common.environments.settings import ToolSetting
from prime_common.runtime.config import Settings

_SOURCE_FIELDS = {
    *("path", "dataset", "subset", "split", "revision"),
    *("columns", "where", "encoding", "decimal_mark", "skip_bad_rows"),
}
_ROLES = {"prompt", "answer", "system", "tools"}


class SftSettings(Settings):
    sources: Annotated[tuple[Source, ...], Field(min_length=1)]
    batch_size: Annotated[int, Field(ge=1, le=2**20)] = 32  # chats, on all ranks and islands together
    max_tokens: PositiveInt = 4096  # of a whole chat
    held_out: NonNegativeInt | None = None  # chats
    min_reward: float | None = None
    tools: Annotated[tuple[ToolSetting, ...], Field(max_length=64)] = ()  # that exported episodes were offered
    template_options: dict[str, bool | int | float | str] = Field(default_factory=dict)

    @field_validator("sources")
    @classmethod
    def _check_sources(cls, sources: tuple[Source, ...]) -> tuple[Source, ...]:
        for source in sources:
            if unread := sorted(source.model_fields_set - _SOURCE_FIELDS):
                raise ValueError(f"a source of chats has no `{unread[0]}`")
            if source.columns.keys() - _ROLES or not all(isinstance(name, str) for name in source.columns.values()):
                raise ValueError(f"`columns` names one column for any of: {', '.join(sorted(_ROLES))}")
        return sources
