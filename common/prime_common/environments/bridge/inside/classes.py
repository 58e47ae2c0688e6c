"""verifiers 0.3: `SingleTurnEnv`, `ToolEnv`, `MultiTurnEnv` and their subclasses."""

import errno
import logging
import socket
import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack
from contextvars import ContextVar
from typing import Any

import httpx
import verifiers as vf
from openai import AsyncOpenAI
from openai.types.chat import ChatCompletion
from verifiers.legacy.clients import OpenAIChatCompletionsClient

from .handover import Failed, Handover, Json, Unsupported

# An episode that ends in one of these was ended by what the model wrote, so it keeps its reward.
_CAUSED_BY_MODEL = (vf.EmptyModelResponseError, vf.ToolError)
_NETWORK_ERRORS = (ConnectionError, socket.gaierror, httpx.TransportError)
_current: ContextVar[Handover] = ContextVar("handover")


class ClassAdapter:
    def __init__(self, name: str, args: Json) -> None:
        self._environment = vf.load_environment(name, **args)
        self._watch = _RewardWatch()
        # An environment that goes around the client finds nothing at this address, which the watch reports.
        self._client = _HandoverClient(AsyncOpenAI(base_url="http://127.0.0.1:1", api_key="none", max_retries=0))
        for part in getattr(self._environment, "envs", [self._environment]):
            if hasattr(part, "error_formatter"):
                part.error_formatter = _counting(part.error_formatter)

    def list_problems(self, limit: int | None) -> Iterator[tuple[Any, Json]]:
        environment, count = self._environment, limit or -1
        has_training = environment.build_dataset() is not None
        for row in environment.get_dataset(count) if has_training else environment.get_eval_dataset(count):
            yield row["prompt"], row

    async def serve(self, stack: AsyncExitStack) -> None:
        return

    async def play(self, row: Json, handover: Handover) -> Any:
        _current.set(handover)
        state = await self._environment.rollout(row, self._client, "policy", {})
        if state.get("timed_out"):
            raise Failed("it ran past its own `timeout_seconds`, which also counts the waits for the model")
        error = state.get("error")
        if error is not None and (not isinstance(error, _CAUSED_BY_MODEL) or _find_network_error(error)):
            raise Failed(f"it ended with {error!r}, caused by {error.__cause__!r}")
        return state

    async def score(self, states: list[Any]) -> list[tuple[float, Json]]:
        rubric, self._watch.error = self._environment.rubric, None
        await rubric.score_group(states)
        for state in states:
            await rubric.cleanup(state)
        if self._watch.error:
            raise Failed(f"a reward function needs a network, and the sidecar has none: {self._watch.error!r}")
        return [(state["reward"], state["metrics"] or {}) for state in states]

    def count_errors(self, messages: list[Json]) -> int:
        return 0  # `_counting` has done so


class _HandoverClient(OpenAIChatCompletionsClient):  # type: ignore[misc]
    async def get_native_response(self, prompt: Any, model: str, sampling: Any, tools: Any = None, **_: Any) -> Any:
        if (handover := _current.get(None)) is None:
            raise ConnectionError("a reward function asked the model")
        try:
            completion = await handover.ask({"messages": prompt, "tools": tools})
        except Unsupported as error:
            raise vf.ModelError from error
        if completion is None:
            raise vf.OverlongPromptError  # verifiers then ends the episode, and scores the turns so far
        return ChatCompletion.model_validate(completion)


class _RewardWatch(logging.Handler):
    """verifiers logs a reward function's exception and gives 0, and some functions rely on that for bad replies.

    A judge that cannot be reached says nothing about the reply, so that one case must not pass as 0.
    """

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.error: BaseException | None = None
        for logger in (logging.getLogger(), logging.getLogger("verifiers")):
            logger.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.error = self.error or _find_network_error(sys.exc_info()[1])


def _find_network_error(error: BaseException | None) -> BaseException | None:
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, _NETWORK_ERRORS) or getattr(error, "errno", None) == errno.ENETUNREACH:
            return error
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None


def _counting(format_error: Any) -> Any:
    def count(error: Exception) -> Any:
        _current.get().tool_errors += 1
        return format_error(error)

    return count
