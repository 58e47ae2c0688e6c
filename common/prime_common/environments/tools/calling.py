"""Calls a run's tools, in a new sandbox each time, so that no call affects another."""

from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from prime_common.environments.episodes.interface import SessionLost
from prime_common.environments.rewards import calling as rewards
from prime_common.environments.sandbox.process import Limits, Sandbox, memory_file
from prime_common.environments.tools.code import ToolCode
from prime_common.errors import FatalError
from prime_common.protocol.episode import EpisodeRules
from prime_common.protocol.group import ToolCall
from prime_common.text import printable

_RUNNER = Path(__file__).with_name("runner.py")
_CUT_NOTE = "\n[cut off]"


class ToolResult(NamedTuple):
    text: str
    failed: bool = False


class _Called(BaseModel):
    text: str
    failed: bool


class _Described(BaseModel):
    schemas: list[dict[str, Any]] = []
    place: str = ""
    report: str = ""


def fail(cause: str) -> ToolResult:
    return ToolResult(f"Error: {cause}", True)


def describe_tools(code: ToolCode) -> dict[str, dict[str, Any]]:
    """Each tool's JSON schema, by its name. Raises FatalError unless all can be imported and described."""
    try:
        found = _Described.model_validate_json(_run(code.model_dump(), rewards.LIMITS))
    except ValidationError:
        raise FatalError("Importing the tools' files ended the process, or took too much time or memory.") from None
    if len(found.schemas) < len(code.functions):
        function = code.functions[len(found.schemas)]
        place = found.place or f"{function.module}.py"
        raise FatalError(printable(f"The tool {function.name} cannot be used ({place}):\n{found.report}", keep="\n"))
    return {function.name: schema for function, schema in zip(code.functions, found.schemas, strict=True)}


def call_tool(code: ToolCode, call: ToolCall, seed: str, rules: EpisodeRules) -> ToolResult:
    """Whatever the tool does is a result. Raises GraderFault only if this machine cannot run the sandbox."""
    seconds, characters = rules.tool_seconds, rules.tool_output_characters
    job = {
        "modules": code.modules,
        "functions": [function.model_dump() for function in code.functions if function.name == call.name],
        "arguments": call.arguments,
        "seed": seed,
        "characters": characters + 1,
    }
    try:
        called = _Called.model_validate_json(
            _run(job, rewards.LIMITS._replace(cpu_seconds=seconds, idle_seconds=seconds))
        )
    except ValidationError:
        return fail(f"the tool ended, or ran for over {seconds} s.")
    text = called.text if len(called.text) <= characters else called.text[:characters] + _CUT_NOTE
    return fail(text) if called.failed else ToolResult(text)


def _run(job: dict[str, Any], limits: Limits) -> bytes:
    with memory_file() as stdin, memory_file() as stdout:
        library = Path(rewards.__file__).parent
        with Sandbox(job, limits, stdin, stdout, program=_RUNNER, packages=True, library=library) as sandbox:
            if (sandbox.wait() or 0) < 0:  # no tool can signal bubblewrap, and a replay would not fail in the same way
                raise SessionLost("A tool's sandbox was killed from outside.")
        stdout.seek(0)
        return stdout.read()
