"""What the model wrote: a gzipped JSON Lines file for each step, with a line for each completion."""

import gzip
import json
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from prime_common.environments import Prompter
from prime_common.environments.prompter import find_question
from prime_common.errors import PrimeError
from prime_common.protocol.episode import Episode
from prime_common.protocol.group import ChatMessage
from prime_common.protocol.messages import RolloutGroup
from prime_common.runtime.files import write_atomically

_FORMAT = 1
_SUFFIX = ".jsonl.gz"


class RolloutWriter:
    def __init__(self, run_folder: Path, prompter: Prompter, stop_tokens: Collection[int]) -> None:
        self._run_folder = run_folder
        self._prompter = prompter
        self._stop_tokens = stop_tokens

    def write(self, step: int, groups: Iterable[RolloutGroup]) -> None:
        packer = zlib.compressobj(1, wbits=31)  # gzip, so that only the compressed step is ever in memory
        rows = chain.from_iterable(self._rows(step, group) for group in groups)
        if pieces := [packer.compress(json.dumps({"format": _FORMAT, **row}).encode() + b"\n") for row in rows]:
            write_atomically(_step_path(self._run_folder, step), b"".join([*pieces, packer.flush()]))

    def _rows(self, step: int, group: RolloutGroup) -> Iterator[dict[str, Any]]:
        messages = list(map(spell_message, group.messages))
        for index, tokens in enumerate(group.completions):
            reply = self._prompter.reply(tokens, self._stop_tokens, group.prompt_tokens)
            row: dict[str, Any] = {
                "step": step,
                "prompt": group.messages[find_question(group.messages)].content,
                "completion": reply.text,
                "reward": group.task_rewards[index] if group.task_rewards else None,
                "reward_parts": {name: values[index] for name, values in group.reward_parts.items()} or None,
                "outcome": group.outcome,
                "reason": group.reason,
                "use": group.use,
                "node": group.node,
                "submission": group.submission_hash,
                "policy_version": group.policy_version,
                "problem": group.problem_id,
                "tokens": reply.tokens,
                "stopped": reply.stopped,
                "messages": [*messages, {"role": "assistant", "content": reply.text}],
            }
            if group.episodes:
                episode = group.episodes[index]
                row |= episode.count() | {"tokens": len(episode.sampled), "ended_by": episode.ended_by}
                row["messages"] = messages + spell_episode(
                    episode, group.prompt_tokens, self._prompter, self._stop_tokens
                )
                row["completion"] = row["messages"][-1]["content"]
            yield row


def spell_message(message: ChatMessage) -> dict[str, str]:
    """Calls become text, since a table's column needs one shape."""
    calls = (call.model_dump_json() for call in message.tool_calls or ())
    return {"role": message.role, "content": "\n".join(filter(None, [message.content, *calls]))}


def spell_episode(
    episode: Episode, prompt_tokens: Sequence[int], prompter: Prompter, stop_tokens: Collection[int]
) -> list[dict[str, str]]:
    """The messages after the prompt. The last is the model's."""
    messages, lead = [], prompt_tokens
    for turn in episode.turns:
        messages.append({"role": "assistant", "content": prompter.reply(turn.sampled, stop_tokens, lead).text})
        if lead := turn.response:
            messages += map(spell_message, turn.messages or [ChatMessage(role="user", content=prompter.decode(lead))])
    return messages


def kept_steps(run_folder: Path) -> list[int]:
    names = (path.name.removeprefix("step-").removesuffix(_SUFFIX) for path in run_folder.glob(f"rollouts/*{_SUFFIX}"))
    return sorted(int(name) for name in names if name.isdecimal())


def read_rollouts(run_folder: Path, step: int) -> Iterator[dict[str, Any]]:
    path = _step_path(run_folder, step)
    try:
        with gzip.open(path) as file:
            for row in map(json.loads, file):
                if row.pop("format") > _FORMAT:
                    raise PrimeError(f"{path} has a format that this release cannot read. Upgrade prime-swarm.")
                yield row
    except (EOFError, zlib.error, gzip.BadGzipFile, ValueError, KeyError):
        raise PrimeError(f"{path} is damaged. Restore it from a backup, or delete it to see the other steps.") from None


def _step_path(run_folder: Path, step: int) -> Path:
    return run_folder / "rollouts" / f"step-{step}{_SUFFIX}"
