"""Episodes in which the model calls a run's tools until it gives an answer, which is graded as any reply is."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import cast
from weakref import WeakValueDictionary

from prime_common.environments.episodes.interface import EpisodeEnvironment, EpisodeSession, Response
from prime_common.environments.grading import Grader
from prime_common.environments.interface import OWN_REWARDS, Reply, Scores
from prime_common.environments.prompter import Prompter
from prime_common.environments.rewards.calling import call_functions
from prime_common.environments.rewards.code import RewardCode
from prime_common.environments.tools.calling import ToolResult, call_tool, describe_tools, fail
from prime_common.environments.tools.code import ToolCode
from prime_common.environments.tools.forms import Attempt, Schema
from prime_common.errors import FatalError
from prime_common.protocol.base import Hash
from prime_common.protocol.episode import EpisodeRules
from prime_common.protocol.group import ChatMessage, Problem, ToolCall

MAX_CALLS = 8  # in one turn


def check_tool_names(listed: Collection[str], known: Collection[str]) -> None:
    if missing := sorted(set(listed) - set(known)):
        raise FatalError(
            f"A problem lists the tool {missing[0][:60]!r}, and [data] tools has only {', '.join(known)}. "
            "Add a function of that name."
        )


def offer_tools(problem: Problem, schemas: dict[str, Schema]) -> Problem:
    """A row that lists tools gets only those, described in its own words where it has any."""
    check_tool_names([tool["name"] for tool in problem.tools or ()], schemas)
    own = [schemas[tool["name"]] | tool for tool in problem.tools or ()]
    return problem.model_copy(update={"tools": tuple(own or schemas.values())})


class _Toolbox:
    """One group's. Its episodes often make the same call, which then runs once."""

    def __init__(self, code: ToolCode, rules: EpisodeRules, tools: Sequence[Schema], seed: Hash) -> None:
        self.tools = tools
        self._code, self._rules, self._seed = code, rules, seed
        self._results: dict[str, ToolResult] = {}

    def call(self, attempt: Attempt, place: str) -> ToolResult:
        if isinstance(attempt, str):
            return fail(attempt)
        if attempt.name not in (names := [tool["name"] for tool in self.tools]):
            return fail(f"the tools are {', '.join(names)}.")
        if (key := f"{self._seed}/{place}/{attempt.model_dump_json()}") not in self._results:
            self._results[key] = call_tool(self._code, attempt, key, self._rules)
        return self._results[key]


class _ToolSession(EpisodeSession):
    def __init__(
        self, prompter: Prompter, stop_tokens: Collection[int], toolbox: _Toolbox, prompt_tokens: tuple[int, ...]
    ) -> None:
        self.prompt_tokens = prompt_tokens
        self.transcript: list[ChatMessage] = []
        self.sampled: list[int] = []
        self.answer = Reply("", 0, False)  # until a turn calls no tool
        self._prompter, self._stop_tokens, self._toolbox = prompter, stop_tokens, toolbox
        self._lead = prompt_tokens

    def step(self, turn: Sequence[int], last: bool) -> Response:
        reply, tools = self._prompter.reply(turn, self._stop_tokens, self._lead), self._toolbox.tools
        attempts = self._prompter.form.read(reply.after_thinking, tools)
        calls = tuple(attempt for attempt in attempts if isinstance(attempt, ToolCall))
        self.transcript.append(ChatMessage(role="assistant", content=reply.text, tool_calls=calls or None))
        self.sampled += turn
        if not attempts:
            self.answer = reply
            return Response(None)
        if last:
            return Response(())
        if len(attempts) > MAX_CALLS:
            attempts = [*attempts[:MAX_CALLS], f"a turn may make {MAX_CALLS} calls at most."]
        results = [self._toolbox.call(each, f"{len(self.transcript)}/{place}") for place, each in enumerate(attempts)]
        messages = tuple(ChatMessage(role="tool", content=result.text) for result in results)
        self.transcript += messages
        known = {tool["name"] for tool in tools}
        names = [each.name if isinstance(each, ToolCall) and each.name in known else "unknown" for each in attempts]
        self._lead = self._prompter.encode_results(names, messages, tools, self._stop_tokens)
        return Response(self._lead, len(results), sum(result.failed for result in results), messages)

    def close(self) -> None:
        del self._toolbox  # so that a replay calls the tools again


class ToolEnvironment(EpisodeEnvironment):
    def __init__(
        self,
        code: ToolCode,
        rules: EpisodeRules,
        rewards: RewardCode | None,
        prompter: Prompter,
        stop_tokens: Collection[int],
    ) -> None:
        self._code, self._rules, self._rewards = code, rules, rewards
        self._prompter, self._stop_tokens = prompter, stop_tokens
        self._grader = Grader()
        self._toolboxes: WeakValueDictionary[tuple[Hash, str], _Toolbox] = WeakValueDictionary()

    @cached_property
    def _schemas(self) -> dict[str, Schema]:
        return describe_tools(self._code)

    def check_ready(self) -> None:
        tools, result = [*self._schemas.values()], ChatMessage(role="tool", content="?")
        self._prompter.encode_results([tools[0]["name"]], [result], tools, self._stop_tokens)

    def start(self, problem: Problem, target_tokens: int | None, seed: Hash) -> EpisodeSession:
        problem = offer_tools(problem, self._schemas)
        toolbox = _Toolbox(self._code, self._rules, problem.tools or (), seed)
        toolbox = self._toolboxes.setdefault((seed, problem.id), toolbox)
        return _ToolSession(self._prompter, self._stop_tokens, toolbox, self._prompter.encode(problem, target_tokens))

    def score(self, problem: Problem, sessions: Sequence[EpisodeSession]) -> Scores:
        own = cast(Sequence[_ToolSession], sessions)
        answers, tokens = [session.answer for session in own], [session.sampled for session in own]
        if self._rewards and problem.task_type == OWN_REWARDS:
            return call_functions(self._rewards, problem, answers, tokens, [session.transcript for session in own])
        return self._grader.score(problem, answers, tokens)

    def close(self) -> None:
        self._grader.close()
