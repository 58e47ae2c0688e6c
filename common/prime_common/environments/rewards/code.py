"""A run's reward functions as one document, which validators fetch by its hash."""

import ast
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from prime_common.environments.settings import RewardSetting
from prime_common.errors import PrimeError
from prime_common.protocol.base import Document
from prime_common.protocol.signing import HashedDocument
from prime_common.runtime.config import decode_text

MAX_FILE_BYTES = 2**20
MAX_FILES = 12


class RewardFunction(Document):
    module: str
    name: str
    weight: float
    label: str  # in logs and rollouts


class PinnedCode(HashedDocument):
    """It is public, so it holds no path of the machine that it came from."""

    format: Literal[1] = 1
    modules: dict[str, str]  # each file's source, by its name without `.py`


class RewardCode(PinnedCode):
    functions: tuple[RewardFunction, ...]


def read_reward_code(settings: Sequence[RewardSetting]) -> RewardCode | None:
    if not settings:
        return None
    return RewardCode(
        modules=read_modules([setting.path for setting in settings], "reward"), functions=_label(settings)
    )


def read_modules(files: Sequence[Path], kind: str) -> dict[str, str]:
    """The source of these files, and of the files beside them that they import."""
    paths: dict[str, Path] = {}
    modules: dict[str, str] = {}
    waiting = list(files)
    while waiting:
        path = waiting.pop()
        if not path.is_file():
            raise PrimeError(f"The {kind} file {path} does not exist. Its path counts from the config file.")
        if not paths.setdefault(path.stem, path).samefile(path):
            raise PrimeError(f"Two {kind} files are named {path.name}. Rename one.")
        if len(paths) > MAX_FILES:
            raise PrimeError(f"The {kind}s are in more than {MAX_FILES} files. Join some, or make them a plug-in.")
        if path.stem not in modules:
            modules[path.stem] = _read_source(path, kind)
            waiting += _find_neighbours(path, modules[path.stem])
    return modules


def _read_source(path: Path, kind: str) -> str:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise PrimeError(f"The {kind} file {path} is over {MAX_FILE_BYTES >> 20} MiB. Put its data in the rows.")
    try:
        return decode_text(path.read_bytes()).replace("\r\n", "\n")
    except UnicodeError:
        raise PrimeError(f"The {kind} file {path} is not text. Save it as UTF-8.") from None


def _find_neighbours(path: Path, source: str) -> list[Path]:
    try:
        body = ast.parse(source, str(path)).body
    except SyntaxError as error:
        raise PrimeError(f"{path}, line {error.lineno or 1}: this is not valid Python ({error.msg}).") from None
    except (ValueError, RecursionError, MemoryError):
        raise PrimeError(f"{path} is not valid Python, or is nested too deeply.") from None
    # What only a main guard imports is never needed, and must not be published.
    nodes = [node for statement in body if not _is_main_guard(statement) for node in ast.walk(statement)]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return [neighbour for name in names if (neighbour := path.with_name(f"{name}.py")).is_file()]


def _is_main_guard(statement: ast.stmt) -> bool:
    guarded = isinstance(statement, ast.If) and not statement.orelse and ast.unparse(statement.test)
    return guarded == "__name__ == '__main__'"


def _label(settings: Sequence[RewardSetting]) -> tuple[RewardFunction, ...]:
    uses = Counter(setting.name for setting in settings)
    functions = tuple(
        RewardFunction(
            module=setting.path.stem,
            name=setting.name,
            weight=setting.weight,
            label=setting.name if uses[setting.name] == 1 else f"{setting.path.stem}.{setting.name}",
        )
        for setting in settings
    )
    ((label, count),) = Counter(function.label for function in functions).most_common(1)
    if count > 1:
        raise PrimeError(f"[data] rewards names {label} twice. Name it once, with a weight.")
    return functions
