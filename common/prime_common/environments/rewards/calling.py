"""Calls a run's reward functions on one group, in a new sandbox each time, so that no group affects another."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from prime_common.environments.interface import Reply, RewardError, Scores
from prime_common.environments.rewards.code import RewardCode, RewardFunction
from prime_common.environments.rewards.runner import LARGEST_REWARD
from prime_common.environments.sandbox.process import Limits, Sandbox, memory_file
from prime_common.protocol.group import ChatMessage, Problem

LIMITS = Limits(cpu_seconds=20, idle_seconds=10, memory_bytes=4 * 2**30, output_bytes=2**20)
_RUNNER = Path(__file__).with_name("runner.py")
_SANDBOX_ERRORS = ("FileNotFoundError", "PermissionError", "OSError", "URLError", "ModuleNotFoundError")
_SANDBOX_NOTE = (
    "Rewards run in a sandbox, with no network, files or new processes. "
    "They can import the packages installed beside prime-swarm, and the .py files in their own folder."
)


class _RunnerLine(BaseModel):
    """The runner's word on one function. To a validator it is a stranger's, since the function could forge it."""

    values: tuple[Annotated[float, Field(ge=-LARGEST_REWARD, le=LARGEST_REWARD)] | None, ...] | None = None
    place: str = ""
    kind: str = ""
    report: str = ""


def check_functions(code: RewardCode) -> None:
    """Raises RewardError unless every file can be imported on this machine, and holds its functions."""
    _run(code, {}, "")


def call_functions(
    code: RewardCode,
    problem: Problem,
    replies: Sequence[Reply],
    token_ids: Sequence[Sequence[int]],
    transcripts: Sequence[Sequence[ChatMessage]] = (),
) -> Scores:
    """A function that gives None has nothing to say about that completion, as in TRL."""
    prompt, count = problem.verification_info["prompt"], len(replies)
    texts = [reply.text for reply in replies]
    arguments = {name: [value] * count for name, value in problem.verification_info["columns"].items()} | {
        "prompts": [prompt] * count,
        "completions": texts if isinstance(prompt, str) else [[{"role": "assistant", "content": t}] for t in texts],
        "completion_ids": [list(tokens) for tokens in token_ids],
    }
    if transcripts:
        arguments["transcripts"] = [[message.model_dump() for message in each] for each in transcripts]
        arguments["completions"] = texts if isinstance(prompt, str) else arguments["transcripts"]
    parts = _run(code, arguments, f" on problem {problem.id[:80]!r}")
    rewards = tuple(
        math.fsum(function.weight * (parts[function.label][index] or 0) for function in code.functions)
        for index in range(count)
    )
    return Scores(rewards, rewards, parts)


def _run(code: RewardCode, arguments: dict[str, Any], occasion: str) -> dict[str, tuple[float | None, ...]]:
    job = code.model_dump() | {"arguments": json.dumps(arguments) if arguments else ""}
    with memory_file() as stdin, memory_file() as stdout:
        with Sandbox(job, LIMITS, stdin, stdout, program=_RUNNER, packages=True) as sandbox:
            sandbox.wait()
        stdout.seek(0)
        lines = iter(stdout.read().splitlines())
    count = len(arguments.get("completions", ()))
    return {function.label: _read_line(function, next(lines, b""), count, occasion) for function in code.functions}


def _read_line(function: RewardFunction, text: bytes, count: int, occasion: str) -> tuple[float | None, ...]:
    try:
        line = _RunnerLine.model_validate_json(text)
    except ValidationError:
        line = _RunnerLine(
            report=f"It ended its process, or went over a limit: {LIMITS.cpu_seconds} s of CPU time, "
            f"{LIMITS.idle_seconds:g} s asleep, {LIMITS.memory_bytes >> 30} GiB or {LIMITS.threads} threads."
        )
    if line.values is not None and len(line.values) == count:
        return line.values
    what = f"raised {line.kind}" if line.kind else "failed"
    summary = f"The reward {function.name} {what} at {line.place or f'{function.module}.py'}"
    note = f"\n{_SANDBOX_NOTE}" if line.kind in _SANDBOX_ERRORS else ""
    raise RewardError(summary, occasion, line.report + note)
