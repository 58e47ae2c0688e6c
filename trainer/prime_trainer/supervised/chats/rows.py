"""Understands one row as a chat."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from prime_common.environments import Source
from prime_common.environments.data.cells import find_cell, is_blank, unpack
from prime_common.environments.data.prompts import is_chat, read_chat, read_text, spell_turns
from prime_common.environments.data.rows import Row, fold_name, list_names
from prime_common.environments.data.selection import Selection
from prime_common.environments.data.source import Bounds
from prime_common.environments.data.tools import read_tools
from prime_common.environments.tools.forms import Schema
from prime_common.protocol.group import ChatMessage
from prime_common.protocol.reasons import Outcome
from prime_trainer.records.exporting import restore_text

_CHATS = ("messages", "conversations", "conversation")
_COLUMNS = {
    "prompt": (*_CHATS, "prompt", "question", "instruction", "problem", "input"),
    "answer": ("completion", "response", "output", "answer"),
    "system": ("system", "system_prompt"),
    "tools": ("tools",),
}
_PROMPT_PARTS = ("input", "context")  # as in Alpaca's and Dolly's files


class LeftOut(Exception):
    """A sound row that is not trained on. Its text names the count that it adds to."""


@dataclass(frozen=True)
class TaughtChat:
    messages: list[ChatMessage]
    taught: list[bool]  # for each of the assistant's messages
    tools: list[Schema]
    finished: bool = True  # or else the last message was cut off


class ChatLayout:
    """Raises ValueError for a row that is wrong."""

    def __init__(self, source: Source, min_reward: float | None, episode_tools: list[Schema]) -> None:
        self._mapped = {str(role): fold_name(str(name)) for role, name in source.columns.items()}
        self._episode_tools = episode_tools
        wanted = {} if min_reward is None else {"reward": Bounds(min=min_reward)}
        self._rewarded = Selection(source.model_copy(update={"where": wanted}))

    def rank(self, names: Collection[str]) -> int:
        """As a `Recognizer`."""
        known = {*_COLUMNS["prompt"], *_COLUMNS["answer"], *self._mapped.values()}
        return sum(2 if name in _CHATS else name in known for name in names)

    def read(self, row: Row) -> TaughtChat:
        values = row.values
        is_rollout = "outcome" in values and "submission" in values
        if (is_rollout or values.get("outcome") in tuple(Outcome)) and values["outcome"] != Outcome.ACCEPT:
            raise LeftOut("not_accepted")
        if "reward" in values and not self._rewarded.keeps(row):
            raise LeftOut("below_min_reward")
        chat = _read_rollout(row, self._episode_tools) if is_rollout else self._read_chat(row)
        if not any(chat.taught):
            raise LeftOut("no_assistant_turn")
        return chat

    def _find(self, row: Row, role: str) -> tuple[str, Any]:
        names = [self._mapped[role]] if role in self._mapped else _COLUMNS[role]
        cells = ((name, find_cell(row.values, name)) for name in names)
        return next(((name, cell) for name, cell in cells if not is_blank(cell)), ("", None))

    def _read_chat(self, row: Row) -> TaughtChat:
        (name, prompt), (_, answer) = self._find(row, "prompt"), self._find(row, "answer")
        if prompt is None:
            raise ValueError(
                f"it has no text in `messages`, `conversations` or `prompt`. Its columns are {list_names(row.names)}. "
                'Name others with the source\'s columns = { prompt = "...", answer = "..." }'
            )
        if "prompt" not in self._mapped and not is_chat(prompt):
            for part in (row.values.get(other) for other in _PROMPT_PARTS if other != name):
                prompt = prompt if is_blank(part) else f"{read_text(prompt)}\n\n{part}"
        if name in _CHATS and not is_chat(prompt) and prompt != []:
            raise ValueError(f"`{name}` must be a list of messages with `role` and `content`")
        messages, taught = _read_messages(prompt, "user")
        if answer is not None and not (messages and messages[-1].role == "assistant" and name in _CHATS):
            replies, own = _read_messages(answer, "assistant")
            messages, taught = messages + replies, [False] * len(taught) + own
        if (system := self._find(row, "system")[1]) and all(each.role != "system" for each in messages):
            messages.insert(0, ChatMessage(role="system", content=read_text(system)))
        tools = self._find(row, "tools")[1]
        return TaughtChat(messages, taught, (tools and read_tools(tools)) or [], _has_stopped(row))


def _read_messages(cell: Any, role: str) -> tuple[list[ChatMessage], list[bool]]:
    """Plain text is one message of that role. As in OpenAI's files, a reply with a `weight` of 0 is only context."""
    entries = unpack(cell) if is_chat(cell) or cell == [] else [{"role": role, "content": cell}]
    turns = read_chat([*map(_join_reasoning, entries)] if isinstance(entries, list) else entries)
    messages = [ChatMessage.model_validate(each) for each in spell_turns(turns)["messages"]]
    pairs = zip(messages, entries, strict=True)
    return messages, [entry.get("weight") != 0 for message, entry in pairs if message.role == "assistant"]


def _join_reasoning(entry: Any) -> Any:
    if isinstance(entry, dict) and (thought := entry.get("reasoning_content") or entry.get("thinking")):
        return entry | {
            "content": f"<think>\n{read_text(thought)}\n</think>\n\n{read_text(entry.get('content') or '')}"
        }
    return entry


def _read_rollout(row: Row, episode_tools: list[Schema]) -> TaughtChat:
    """The text stays as the model wrote it. Replies within the prompt, such as examples, are only context."""
    values = row.values
    if entries := unpack(values.get("messages")):
        messages = [ChatMessage.model_validate(each) for each in entries]
    elif is_blank(values.get("turns")):
        texts = {"user": values.get("prompt"), "assistant": values.get("completion")}
        messages = [ChatMessage(role=role, content=restore_text(text)) for role, text in texts.items()]
    else:
        raise ValueError("a table lacks an episode's turns. Export the rollouts as .jsonl or .parquet")
    replies, own = sum(each.role == "assistant" for each in messages), int(values.get("turns") or 1)
    taught = [place >= replies - own for place in range(replies)]
    return TaughtChat(messages, taught, [] if is_blank(values.get("turns")) else episode_tools, _has_stopped(row))


def _has_stopped(row: Row) -> bool:
    return str(row.values.get("stopped")).strip().casefold() != "false"
