"""verifiers environments as episodes. They see messages, and only this side sees tokens, so none is encoded twice."""

import json
import sys
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import count
from typing import Annotated, Any, TypeVar, cast

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from prime_common.environments.bridge.installation import read_pin
from prime_common.environments.bridge.settings import VerifiersSettings
from prime_common.environments.bridge.sidecar import Sidecar
from prime_common.environments.episodes.interface import EpisodeEnvironment, EpisodeSession, LostToAnother, Response
from prime_common.environments.interface import GraderFault, RewardError, Scores
from prime_common.environments.prompter import Prompter
from prime_common.errors import Cancelled, FatalError, PrimeError
from prime_common.protocol.base import Count, Hash, describe
from prime_common.protocol.group import ChatMessage, Problem, ToolCall
from prime_common.protocol.verdict import MAX_REWARD_FUNCTIONS

_Finite = Annotated[float, Field(allow_inf_nan=False)]
_SCORED = TypeAdapter(list[tuple[_Finite, dict[str, Any]]])
_SHOWN_CHARACTERS = 10_000  # of a message in the record. The model gets all of it, if the episode has room.
_Reply = TypeVar("_Reply", bound=BaseModel)


class _Opening(BaseModel):
    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    tools: list[dict[str, Any]]


class _Stepped(BaseModel):
    messages: list[ChatMessage] | None
    tool_errors: Count


class Bridge(EpisodeEnvironment):
    """Each environment has a sidecar, which starts when it is needed, and again if it has died."""

    def __init__(
        self, environments: Sequence[VerifiersSettings], prompter: Prompter, stop_tokens: Collection[int]
    ) -> None:
        self._settings = {each.task_type: each for each in environments}
        self._pins = {each.task_type: read_pin(each) for each in environments}
        self._prompter, self._stop_tokens = prompter, stop_tokens
        self._sidecars: dict[str, Sidecar] = {}
        self._locks = {task_type: threading.Lock() for task_type in self._settings}  # a start takes seconds
        self._numbers, self._closed = count(), False

    def start(self, problem: Problem, target_tokens: int | None, seed: Hash) -> EpisodeSession:
        sidecar = self.sidecar(problem.task_type)
        return _BridgeSession(sidecar, next(self._numbers), problem, seed, self._prompter, self._stop_tokens)

    def score(self, problem: Problem, sessions: Sequence[EpisodeSession]) -> Scores:
        own = cast(Sequence[_BridgeSession], sessions)
        if any(session.sidecar is not own[0].sidecar for session in own):
            raise LostToAnother("A sidecar died in the middle of this group.")
        for session in own:  # a call each, since each may take as long as a turn
            session.sidecar.call("finish", session=session.number, seed=session.seed)
        scored = own[0].sidecar.call("score", sessions=[session.number for session in own], seed=own[0].seed)
        try:
            rewards, parts = zip(*_SCORED.validate_python(scored), strict=True)
        except ValueError:
            summary = f"The environment {problem.task_type} gave a reward that is not a finite number"
            raise RewardError(summary, f" on problem {problem.id[:80]!r}", f"It gave {scored}.") from None
        if len(rewards) != len(own):
            raise GraderFault(f"The environment {problem.task_type} gave {len(own)} episodes {len(rewards)} rewards.")
        names = list(dict.fromkeys(name for each in parts for name in each))[:MAX_REWARD_FUNCTIONS]
        return Scores(
            rewards, rewards, {name[:200]: tuple(_finite(each.get(name)) for each in parts) for name in names}
        )

    def check_ready(self) -> None:
        for task_type in self._settings:
            self.sidecar(task_type)

    def close(self) -> None:
        self._closed = True
        for task_type, lock in self._locks.items():
            with lock:
                if task_type in self._sidecars:
                    self._sidecars.pop(task_type).close()

    def sidecar(self, task_type: str) -> Sidecar:
        if not (settings := self._settings.get(task_type)):
            raise PrimeError(f"A run with verifiers environments has no use for a problem of type {task_type[:60]!r}.")
        with self._locks[task_type]:
            if self._closed:  # or a group that was in a call would start a sidecar that nobody ends
                raise Cancelled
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
            opening = self._ask(_Opening, "start", row=problem.verification_info.get("row"), seed=seed)
            self._tools = opening.tools
            self.prompt_tokens = prompter.encode_chat(opening.messages, self._tools)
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
        heard = self._ask(_Stepped, "step", completion=completion, last=last, seed=seed)
        tokens, messages = None if heard.messages is None else (), heard.messages or []
        if messages:
            names = [call.name for call in calls]
            self._lead = self._prompter.encode_results(names, messages, self._tools, self._stop_tokens)
            self._length += len(turn) + len(self._lead)
        errors = len(attempts) - len(calls) + min(len(calls), heard.tool_errors)
        shown = [each.model_copy(update={"content": each.content[:_SHOWN_CHARACTERS]}) for each in messages]
        return Response(self._lead if messages else tokens, len(attempts), errors, tuple(shown))

    def close(self) -> None:
        with suppress(GraderFault):  # the sidecar has gone, and the session with it
            self.sidecar.call("close", session=self.number)

    def _ask(self, kind: type[_Reply], call: str, **arguments: Any) -> _Reply:
        try:
            return kind.model_validate(self.sidecar.call(call, session=self.number, **arguments))
        except ValidationError as error:
            raise GraderFault(f"The environment gave a message that has no form here: {describe(error)}.") from None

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


def _finite(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and abs(value) <= sys.float_info.max else None
