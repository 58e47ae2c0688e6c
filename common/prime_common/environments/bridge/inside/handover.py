"""verifiers calls the model, and here the model's side calls the environment. A `Handover` turns one into the other."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from typing import Any

Json = dict[str, Any]


class Unsupported(Exception):
    """The environment does something that no run can train on."""


class Failed(Exception):
    """This episode has no reward, through no fault of the model."""


class Handover:
    """One episode's task, which waits whenever it asks the model for a turn."""

    def __init__(self, play: Callable[["Handover"], Coroutine[Any, Any, Any]]) -> None:
        self.tool_errors = 0
        self._history: list[Json] = []
        self._tools: list[Json] = []
        self._request: asyncio.Future[Json] = asyncio.Future()
        self._reply: asyncio.Future[Json | None] = asyncio.Future()
        self._ended = self._overlapped = False
        self._task = asyncio.create_task(play(self))

    async def ask(self, request: Json) -> Json | None:
        """Called for the environment, with a chat request. None says that a limit has ended the episode."""
        if self._ended:
            return None
        if self._request.done():
            self._overlapped = True
            raise Unsupported
        self._request.set_result(request)
        return await self._reply

    async def open(self) -> Json:
        if (request := await self._next_request()) is None:
            raise Failed("it ended before the model's first turn")
        self._history, self._tools = _read_messages(request), request.get("tools") or []
        return {"messages": self._history, "tools": [tool["function"] for tool in self._tools]}

    async def step(self, completion: Json, last: bool) -> list[Json] | None:
        """The messages that follow the model's turn, or None if the environment has ended the episode."""
        self._resume(completion)
        if (request := await self._next_request()) is None:
            return None
        if last:
            return []
        messages, size = _read_messages(request), len(self._history) + 1
        expected = [*self._history, *_read_messages({"messages": [completion["choices"][0]["message"]]})]
        if list(map(_essence, messages[:size])) != list(map(_essence, expected)):
            raise Unsupported("it rewrites its history, and an episode may only grow")
        if (request.get("tools") or []) != self._tools:
            raise Unsupported("it changes its tools in mid-episode, which rewrites the prompt")
        if len(messages) == size or any(message["role"] not in ("user", "tool") for message in messages[size:]):
            raise Unsupported("it follows the model's turn with something other than user or tool messages")
        self._history = messages
        return messages[size:]

    async def finish(self) -> Any:
        """What the task returns, once it is told that the model gets no further turn."""
        self._ended = True
        self._resume(None)
        return await self._task

    def cancel(self) -> None:
        self._task.cancel()
        self._reply.cancel()

    def _resume(self, completion: Json | None) -> None:
        reply, self._reply, self._request = self._reply, asyncio.Future(), asyncio.Future()
        if not reply.done():  # else the environment gave up waiting, which its task reports
            reply.set_result(completion)

    async def _next_request(self) -> Json | None:
        await asyncio.wait([self._request, self._task], return_when=asyncio.FIRST_COMPLETED)
        if self._overlapped:
            raise Unsupported("it asks the model for several turns at once")
        if self._task.done():
            self._task.result()
            return None
        return self._request.result()


def read_text(content: Any) -> str:
    if isinstance(content, list):
        if any(part.get("type") != "text" for part in content):
            raise Unsupported("its messages hold images or audio")
        content = "".join(part["text"] for part in content)
    return str(content or "").encode(errors="replace").decode()


def _read_messages(request: Json) -> list[Json]:
    messages = []
    for message in request["messages"]:
        calls = [_read_call(call["function"]) for call in message.get("tool_calls") or ()]
        role = "system" if message["role"] == "developer" else message["role"]
        messages.append({"role": role, "content": read_text(message.get("content")), "tool_calls": calls or None})
    return messages


def _read_call(function: Json) -> Json:
    try:
        return {"name": function["name"], "arguments": json.loads(function["arguments"])}
    except ValueError:
        return {"name": function["name"], "arguments": function["arguments"]}


def _essence(message: Json) -> str:
    return json.dumps(message | {"content": message["content"].strip()}, sort_keys=True)
