"""Finds the assistant's text within a chat, in any template. A template need not mark it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from prime_common.environments.data.cells import squeeze
from prime_common.environments.tools.forms import Chat, Schema
from prime_common.errors import PrimeError

Span = tuple[int, int]

_PROBE = "probe_reply"
_THINK = "<think>"


class ReplyWriter:
    """`render` takes a chat, its tools, and whether to open a reply. `cut` breaks each special token in a message."""

    def __init__(
        self,
        render: Callable[[Chat, list[Schema] | None, bool], str],
        tools: list[Schema] | None,
        cut: str,
        stops: Sequence[str],
    ) -> None:
        self._render, self._tools, self._cut = render, tools, cut
        self._stop = re.compile("|".join(map(re.escape, stops)))

    def write(self, chat: Chat, taught: Sequence[bool], finished: bool) -> list[tuple[str, list[Span]]]:
        """Texts that each end with a reply, and where in each the taught replies lie."""
        places = [place for place, entry in enumerate(chat) if entry["role"] == "assistant"]
        texts: list[tuple[str, list[Span]]] = []
        for place in (place for place, wanted in zip(places, taught, strict=True) if wanted and place):
            # Some models have special tokens around a thought, and a reply must use those.
            content = re.sub(f"<{self._cut}(/?think>)", r"<\1", chat[place]["content"])
            chat = [*chat[:place], chat[place] | {"content": content}, *chat[place + 1 :]]
            prompt = self._render(chat[:place], self._tools, True)
            reply, ending = self._write_reply(prompt, chat[: place + 1])
            text = prompt + reply + (ending if finished or place != places[-1] else "")
            spans = texts.pop()[1] if texts and prompt.startswith(texts[-1][0]) else []
            texts.append((text, [*spans, (len(prompt), len(text))]))
        return texts

    def _write_reply(self, prompt: str, chat: Chat) -> tuple[str, str]:
        """The last message as it follows `prompt`, and what ends it."""
        entry: dict[str, Any] = chat[-1]
        text, content = self._render(chat, self._tools, False), entry["content"]
        if prompt.rstrip().endswith(_THINK):
            content = content.lstrip().removeprefix(_THINK).lstrip()
        if text.startswith(prompt):
            reply = text[len(prompt) :]
            if entry.get("tool_calls") or squeeze(content) in squeeze(reply):
                stop = self._stop.search(reply)
                return (reply[: stop.start()], stop[0]) if stop else (reply, self._find_ending())
        if entry.get("tool_calls"):
            raise PrimeError("The chat template writes a turn with tool calls differently from how it opens a reply.")
        return content, self._find_ending()  # the template drops the thought, or moves the system prompt

    def _find_ending(self) -> str:
        """It may be the start of the next turn, as in GLM."""
        turns = ("user", "?"), ("assistant", _PROBE), ("user", "?")
        after = self._render([{"role": who, "content": text} for who, text in turns], None, True).partition(_PROBE)[2]
        if not (stop := self._stop.search(after)):
            raise PrimeError("The chat template ends no turn with one of the model's stop tokens.")
        return after[: stop.end()]
