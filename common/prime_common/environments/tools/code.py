"""A run's tools as one document, which a hash names."""

from collections import Counter
from collections.abc import Sequence

from prime_common.environments.rewards.code import PinnedCode, read_modules
from prime_common.environments.settings import ToolSetting
from prime_common.errors import PrimeError
from prime_common.protocol.base import Document


class ToolFunction(Document):
    module: str
    name: str


class ToolCode(PinnedCode):
    functions: tuple[ToolFunction, ...]


def read_tool_code(settings: Sequence[ToolSetting]) -> ToolCode | None:
    if not settings:
        return None
    ((name, count),) = Counter(setting.name for setting in settings).most_common(1)
    if count > 1:
        raise PrimeError(f"[data] tools has two tools named {name}. A model calls a tool by its name, so rename one.")
    functions = tuple(ToolFunction(module=setting.path.stem, name=setting.name) for setting in settings)
    return ToolCode(modules=read_modules([setting.path for setting in settings], "tool"), functions=functions)
