"""The script that calls reward functions inside the sandbox. It writes one line of JSON for each thing that happens."""

import inspect
import json
import linecache
import math
import os
import random
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

# Advantages are computed in fp32, whose largest value is about 3e38.
LARGEST_REWARD = 1e30
_REPORT_CHARACTERS = 8000


class Misuse(Exception):
    """The function ran, or could not be called, so no traceback would help."""


class OwnModules:
    """Imports a run's own files from their text. As beside a script, they come before any installed module."""

    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self._sources else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        file, source = f"{module.__name__}.py", self._sources[module.__name__]
        module.__file__ = file
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        exec(compile(source, file, "exec"), vars(module))


def install_modules(sources: dict[str, str]) -> None:
    sys.meta_path.insert(0, OwnModules(sources))
    for name in sources:
        sys.modules.pop(name, None)


def find_function(module: str, name: str) -> Callable[..., Any]:
    function = getattr(import_module(module), name, None)
    if not callable(function):
        raise Misuse(f"{module}.py has no function {name}.")
    return function  # type: ignore[no-any-return]


def choose_arguments(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """A function without `**columns` gets only what it names."""
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    if missing := [each.name for each in named if each.default is each.empty and each.name not in offered]:
        raise Misuse(f"It takes `{missing[0]}`, but the row has no such column. It can take: {', '.join(offered)}.")
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return offered
    return {each.name: offered[each.name] for each in named if each.name in offered}


def read_values(result: Any, count: int) -> list[float | None]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != count:
        raise Misuse(f"It must return a list of {count} numbers, one for each completion, but gave {result!r:.200}.")
    for value in values:
        if value is not None and not (hasattr(value, "__float__") and math.fabs(value) <= LARGEST_REWARD):
            raise Misuse(f"It gave {value!r:.200}. A reward is None, or a number within {LARGEST_REWARD:g} of 0.")
    return [None if value is None else float(value) for value in values]


def call(function: Callable[..., Any], arguments_json: str) -> list[float | None]:
    offered = json.loads(arguments_json)  # a copy of its own, since a function may change its arguments
    count = len(offered["completions"])
    result = function(**choose_arguments(function, offered))
    if inspect.iscoroutine(result):
        import asyncio

        result = asyncio.run(result)
    return read_values(result, count)


def describe(error: BaseException, files: Sequence[str], function: Callable[..., Any] | None) -> dict[str, str]:
    """`place` is the last line of the user's own that ran, or else the function's first."""
    code = getattr(function, "__code__", None)
    frames: list[tuple[FrameType, int]] = list(traceback.walk_tb(error.__traceback__))
    own = [(frame.f_code.co_filename, line) for frame, line in frames if frame.f_code.co_filename in files]
    places = [*([(code.co_filename, code.co_firstlineno)] if code else []), *own]
    place = "{}, line {}".format(*places[-1]) if places else ""
    if isinstance(error, Misuse):
        return {"place": place, "kind": "", "report": str(error)}
    start = error.__traceback__
    while own and start and start.tb_frame.f_code.co_filename not in files:
        start = start.tb_next
    report = "".join(traceback.format_exception(type(error), error, start)).rstrip()
    return {"place": place, "kind": type(error).__name__, "report": report[-_REPORT_CHARACTERS:]}


def main(job: dict[str, Any]) -> None:
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a function prints goes nowhere
    install_modules(job["modules"])
    for entry in job["functions"]:
        function = None
        random.seed(job["arguments"])  # the same draws on every validator, and other ones for each group
        try:
            function = find_function(entry["module"], entry["name"])
            line: dict[str, Any] = {"values": call(function, job["arguments"]) if job["arguments"] else []}
        except BaseException as error:
            line = describe(error, [f"{name}.py" for name in job["modules"]], function)
        print(json.dumps(line), file=results, flush=True)
        if "values" not in line:
            break
    os._exit(0)  # a thread that a function left running must not hold the sandbox open


if __name__ == "__main__":
    main(globals()["JOB"])
