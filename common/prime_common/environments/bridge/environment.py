"""verifiers environments as episodes. They see messages, and only this side sees tokens, so none is encoded twice."""

import json
import math
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import count
from typing import Annotated, Any, cast

from pydantic import Field, TypeAdapter, ValidationError

from prime_common.environments.bridge.installation import read_pin
from prime_common.environments.bridge.settings import VerifiersSettings
from prime_common.environments.bridge.sidecar import Sidecar
from prime_common.environments.episodes.interface import EpisodeEnvironment, EpisodeSession, Response, SessionLost
from prime_common.environments.interface import GraderFault, RewardError, Scores
from prime_common.environments.prompter import Prompter
from prime_common.errors import FatalError, PrimeError
from prime_common.protocol.base import Hash, describe
from prime_common.protocol.group import ChatMessage, Problem, ToolCall
from prime_common.protocol.verdict import MAX_REWARD_FUNCTIONS

_Finite = Annotated[float, Field(allow_inf_nan=False)]
_SCORED = TypeAdapter(list[tuple[_Finite, dict[str, Any]]])


class Bridge(EpisodeEnvironment):
    """Each environment has a sidecar, which starts when it is needed, and again if it has died."""

    def __init__(
        self, environments: Sequence[VerifiersSettings], prompter: Prompter, stop_tokens: Collection[int]
    ) -> None:
        self._settings = {each.task_type: each for each in environments}
        self._pins = {each.task_type: read_pin(each) for each in environments}
        self._prompter, self._stop_tokens = prompter, stop_tokens
        self._sidecars: dict[str, Sidecar] = {}
        self._lock, self._numbers = threading.Lock(), count()

    def start(self, problem: Problem, target_tokens: int | None, seed: Hash) -> EpisodeSession:
        def begin() -> EpisodeSession:
            sidecar = self.sidecar(problem.task_type)
            return _BridgeSession(sidecar, next(self._numbers), problem, seed, self._prompter, self._stop_tokens)

        try:
            return begin()
        except SessionLost:
            return begin()

    def score(self, problem: Problem, sessions: Sequence[EpisodeSession]) -> Scores:
        own = cast(Sequence[_BridgeSession], sessions)
        if any(session.sidecar is not own[0].sidecar for session in own):
            raise SessionLost("A sidecar died in the middle of this group.")
        scored = own[0].sidecar.call("score", sessions=[session.number for session in own], seed=own[0].seed)
        try:
            rewards, parts = zip(*_SCORED.validate_python(scored), strict=True)
        except ValidationError:
            summary = f"The environment {problem.task_type} gave a reward that is not a finite number"
            raise RewardError(summary, f" on problem {problem.id[:80]!r}", f"It gave {scored}.") from None
        names = list(dict.fromkeys(name for each in parts for name in each))[:MAX_REWARD_FUNCTIONS]
        return Scores(
            rewards, rewards, {name[:200]: tuple(_finite(each.get(name)) for each in parts) for name in names}
        )

    def check_ready(self) -> None:
        for task_type in self._settings:
            self.sidecar(task_type)

    def close(self) -> None:
        with self._lock:
            while self._sidecars:
                self._sidecars.popitem()[1].close()

    def sidecar(self, task_type: str) -> Sidecar:
        if not (settings := self._settings.get(task_type)):
            raise PrimeError(f"A run with verifiers environments has no use for a problem of type {task_type[:60]!r}.")
        with self._lock:
            if task_type in self._sidecars and not self._sidecars[task_type].alive:
                self._sidecars.pop(task_type).close()
            if task_type not in self._sidecars:
                if read_pin(settings) != self._pins[task_type]:
                    raise FatalError(f"The environment {settings.name} was replaced while the run was using it.")
                self._sidecars[task_type] = Sidecar(settings)
            return self._sidecars[task_type]


class _BridgeSession(EpisodeSession):
    def __init__(
        self,
        sidecar: Sidecar,
        number: int,
        problem: Problem,
        seed: Hash,
        prompter: Prompter,
        stop_tokens: Collection[int],
    ) -> None:
        self.sidecar, self.number, self.seed = sidecar, number, seed
        self._prompter, self._stop_tokens, self._turns = prompter, stop_tokens, 0
        try:
            opening = sidecar.call("start", session=number, row=problem.verification_info["row"], seed=seed)
            self._tools = [tool["function"] for tool in opening["tools"]]
            self.prompt_tokens = prompter.encode_chat(_read_messages(opening["messages"]), self._tools)
        except BaseException:
            self.close()
            raise
        self._lead, self._length = self.prompt_tokens, len(self.prompt_tokens)

    def step(self, turn: Sequence[int], last: bool) -> Response:
        self._turns += 1
        reply, form = self._prompter.reply(turn, self._stop_tokens, self._lead), self._prompter.form
        attempts = form.read(reply.after_thinking, self._tools) if self._tools and reply.stopped else []
        calls, content = [each for each in attempts if isinstance(each, ToolCall) and each.name], reply.text
        if calls:  # one that cannot be read stays text, as a server would leave it
            thought, tag, answer = content.rpartition("</think>")
            content = thought + tag + form.before_calls(answer, self._tools)
        completion = self._as_completion(content, calls, reply.stopped, len(turn))
        seed = f"{self.seed}/{self._turns}"
        heard = self.sidecar.call("step", session=self.number, completion=completion, last=last, seed=seed)
        tokens, messages = None if heard["messages"] is None else (), _read_messages(heard["messages"] or [])
        if messages:
            names = [call.name for call in calls]
            self._lead = self._prompter.encode_results(names, messages, self._tools, self._stop_tokens)
            self._length += len(turn) + len(self._lead)
        errors = len(attempts) - len(calls) + min(len(calls), heard["tool_errors"])
        return Response(self._lead if messages else tokens, len(attempts), errors, tuple(messages))

    def close(self) -> None:
        with suppress(GraderFault):  # the sidecar has gone, and the session with it
            self.sidecar.call("close", session=self.number)

    def _as_completion(self, content: str, calls: list[ToolCall], stopped: bool, tokens: int) -> dict[str, Any]:
        """As an OpenAI server would send it, with nothing in it that differs in a replay."""
        message: dict[str, Any] = {"role": "assistant", "content": content}
        for place, call in enumerate(calls):
            function = {"name": call.name, "arguments": json.dumps(call.arguments)}
            entry = {"id": f"call_{self._turns}_{place}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        reason = "tool_calls" if calls else "stop" if stopped else "length"
        return {
            "id": f"turn_{self._turns}",
            "object": "chat.completion",
            "created": 0,
            "model": "policy",
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {
                "prompt_tokens": self._length,
                "completion_tokens": tokens,
                "total_tokens": self._length + tokens,
            },
        }


def _read_messages(messages: list[dict[str, Any]]) -> list[ChatMessage]:
    try:
        return [
            ChatMessage(
                role=each["role"],
                content=each["content"].encode(errors="replace").decode(),
                tool_calls=tuple(ToolCall(**call) for call in each["calls"]) or None,
            )
            for each in messages
        ]
    except ValidationError as error:
        raise GraderFault(f"The environment gave a message that has no form here: {describe(error)}.") from None


def _finite(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
