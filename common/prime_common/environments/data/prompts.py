"""Builds a conversation from a chat, or from the columns that each hold a part of a problem."""

import json
import re
from collections.abc import Iterable
from typing import Any

from prime_common.environments.data.cells import clean_text, squeeze
from prime_common.environments.data.layouts import CONTEXTS, QUESTIONS
from prime_common.environments.data.rows import fold_name, parse_json
from prime_common.environments.data.tools import read_calls
from prime_common.protocol.group import Problem

Turn = tuple[str, str]  # a role and its text, or one of these two kinds and JSON
CALLS, TOOLS = "calls", "tools"  # an assistant's message that calls tools; the tools that the row lists

_SPEAKERS = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    **dict.fromkeys(("tool", "function", "ipython"), "tool"),
}
_JSON_MESSAGES = re.compile(r"""\s*\[\s*{\s*["'](?:role|content|from|value|tool_calls)["']""")
_NUMBERING = re.compile(r"(?:q|p|question|problem|no\.|#)? ?\d{1,6}(?:\.\d\d?)?[a-z]?[.)]?", re.IGNORECASE)
_TOPIC = re.compile(r"[A-Za-z0-9_-]{1,30}")
_NO_INPUT = re.compile(r"<no ?input>|n/a", re.IGNORECASE)
_MIN_QUOTED_CHARACTERS = 20


def is_chat(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_JSON_MESSAGES.match(value))
    return isinstance(value, list) and bool(value)


def read_chat(messages: Any) -> list[Turn]:
    if isinstance(messages, str):
        messages = parse_json(messages, "the list of messages")
    return [_read_turn(message) for message in messages]


def spell_turns(turns: Iterable[Turn]) -> dict[str, Any]:
    """A problem's `messages`, and its `tools` if it has any."""
    fields: dict[str, Any] = {"messages": []}
    for role, text in turns:
        if role == TOOLS:
            fields["tools"] = json.loads(text)
        else:
            fields["messages"].append(
                {"role": "assistant", **json.loads(text)} if role == CALLS else {"role": role, "content": text}
            )
    return fields


def list_turns(problem: Problem) -> list[Turn]:
    turns: list[Turn] = [
        (CALLS, json.dumps(each.model_dump(exclude={"role"}), ensure_ascii=False))
        if each.tool_calls
        else (each.role, each.content)
        for each in problem.messages
    ]
    return [(TOOLS, json.dumps(problem.tools, ensure_ascii=False)), *turns] if problem.tools else turns


def read_text(value: Any) -> str:
    if isinstance(value, dict):  # the original files of ARC and CommonsenseQA
        value = value.get("stem")
    if not isinstance(value, str):
        raise ValueError("a prompt must be text, or a list of messages with `role` and `content`")
    return clean_text(value)


def join_parts(parts: dict[str, Any], mapped: bool) -> tuple[str, list[str]]:
    """The prompt, and the columns that it holds. Columns that the user `mapped` are all taken as they are."""
    texts = {name: _spell_part(value) for name, value in parts.items()}
    if mapped:
        return "\n\n".join(texts.values()), list(texts)
    texts = {name: text for name, text in texts.items() if text and not _is_aside(name, parts[name], texts)}
    kept = dict(texts)
    for name in reversed(texts):
        # A short input, such as "2", may occur in its instruction by chance.
        if name != "input" or len(texts[name]) >= _MIN_QUOTED_CHARACTERS:
            own = squeeze(texts[name])
            if any(own in squeeze(text) for other, text in kept.items() if other != name):
                del kept[name]
    if "starter_code" in kept:
        kept["starter_code"] = f"Start from this code:\n```\n{kept['starter_code']}\n```"
    return "\n\n".join(kept.values()), list(texts)


def _spell_part(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "\n".join(value)
    elif isinstance(value, dict) and "stem" in value:
        value = value["stem"]
    return clean_text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))


def _is_aside(name: str, value: Any, texts: dict[str, str]) -> bool:
    """Whether a column has the name of a part, but holds something else."""
    text = texts[name]
    if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
        return True
    if name in CONTEXTS:
        return bool(_TOPIC.fullmatch(text))
    if name == "input":
        return bool(_NO_INPUT.fullmatch(text))
    others = [other for key, other in texts.items() if key != name and other and key not in CONTEXTS]
    if name == "text":  # in Alpaca's layout this is the whole example, with its answer
        return any(squeeze(other) in squeeze(text) for other in others)
    return name in QUESTIONS and bool(_NUMBERING.fullmatch(text)) and any(len(other) > len(text) for other in others)


def _has_text_parts(content: Any) -> bool:
    parts = content if isinstance(content, list) else []
    return bool(parts) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts)


def _read_turn(message: Any) -> Turn:
    if not isinstance(message, dict):
        raise ValueError("each message must have `role` and `content`")
    message = {fold_name(name): value for name, value in message.items()}
    speaker = str(message.get("role") or message.get("from")).strip().lower()
    if speaker not in _SPEAKERS:
        raise ValueError(f"a message has the role {speaker[:30]!r}; use system, user, assistant or tool")
    content = message.get("content", message.get("value"))
    if speaker in ("tool", "function", "ipython") and not _has_text_parts(content):
        return "tool", clean_text(content if isinstance(content, str) else json.dumps(content, ensure_ascii=False))
    if isinstance(content, list):
        if content and not _has_text_parts(content):
            raise ValueError("a message has a part that is not text")
        content = "".join(part["text"] for part in content)
    if _SPEAKERS[speaker] == "assistant" and (
        calls := read_calls(message.get("tool_calls") or message.get("function_call"))
    ):
        return CALLS, json.dumps({"content": read_text(content or ""), "tool_calls": calls}, ensure_ascii=False)
    text = read_text(str(content) if type(content) in (int, float) else content)
    if not text and speaker != "system":
        raise ValueError(f"a {speaker} message is empty")
    return _SPEAKERS[speaker], text
