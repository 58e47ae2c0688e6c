"""How a model is told of its tools and writes a call: as its chat template has it, or else as plain text."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, islice
from typing import Any

from prime_common.errors import PrimeError
from prime_common.protocol.group import ChatMessage, ToolCall

Schema = dict[str, Any]  # a tool's name, description and parameters
Chat = list[dict[str, Any]]  # as a template takes it
Attempt = ToolCall | str  # a call, or why it could not be read
Render = Callable[[Chat, list[Schema] | None], str]

_TAG_AT_END = re.compile(r"(<[^<>\s]+>|\[[A-Z_]+\])[\s\[]*\Z")
_TAGS_AT_START = re.compile(r"(?:\s|<[^<>\s]+>)*")
_UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
_MAX_ENDS_TRIED = 64


class JsonForm:
    """The template's own: a JSON object with a name and arguments, after a `tag` such as `<tool_call>` or alone."""

    def __init__(self, tag: str) -> None:
        self._tag = tag

    def arrange(self, messages: Sequence[ChatMessage], tools: Sequence[Schema]) -> tuple[Chat, list[Schema] | None]:
        chat: Chat = []
        calls: Chat = []
        count = 0
        for message in messages:
            entry: dict[str, Any] = {"role": message.role, "content": message.content}
            if message.tool_calls:
                # Mistral's templates demand ids of nine characters.
                entry["tool_calls"] = [
                    {"id": f"call{count + place:05}", "type": "function", "function": call.model_dump()}
                    for place, call in enumerate(message.tool_calls)
                ]
                calls, count = [*entry["tool_calls"]], count + len(message.tool_calls)
            elif message.role == "tool" and calls:
                call = calls.pop(0) if calls[1:] else calls[0]
                entry |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
            chat.append(entry)
        return chat, [{"type": "function", "function": tool} for tool in tools] or None

    def read(self, text: str, tools: Sequence[Schema]) -> list[Attempt]:
        if not self._tag:
            calls = _read_json_calls(_TAGS_AT_START.sub("", text, count=1))
            return [call for call in calls if isinstance(call, ToolCall)]  # anything else is the model's answer
        return [call for part in text.split(self._tag)[1:] for call in _read_json_calls(part.lstrip())]

    def before_calls(self, text: str, tools: Sequence[Schema]) -> str:
        return text.partition(self._tag)[0] if self._tag else ""


class PlainForm:
    """A line that starts with a call, as in `lookup(city="Oslo")`. A tool of one text takes it bare: `calc(2 + 3)`."""

    def __init__(self, result_role: str, list_role: str) -> None:
        self._result_role, self._list_role = result_role, list_role

    def arrange(self, messages: Sequence[ChatMessage], tools: Sequence[Schema]) -> tuple[Chat, None]:
        chat: Chat = []
        if tools:
            chat.append({"role": self._list_role, "content": "\n".join(["Tools:", *map(_spell_tool, tools)])})
        for before, message in zip((None, *messages), messages, strict=False):
            calls = [_spell_call(call, tools) for call in message.tool_calls or ()]
            text = "\n".join(filter(None, [message.content, *calls]))
            if before is None and tools and message.role == self._list_role:
                chat[0]["content"] = f"{text}\n\n{chat[0]['content']}"
            elif before and before.role == message.role == "tool":  # some templates demand that roles alternate
                chat[-1]["content"] += f"\n{text}"
            else:
                chat.append({"role": self._result_role if message.role == "tool" else message.role, "content": text})
        return chat, None

    def read(self, text: str, tools: Sequence[Schema]) -> list[Attempt]:
        named = {tool["name"]: tool for tool in tools}
        start = _match_plain_call(tools)
        attempts: list[Attempt] = []
        position = 0
        while match := start.search(text, position):
            attempt, length = _read_plain_call(named[match[1]], text[match.end() :])
            attempts.append(attempt)
            position = match.end() + length
        return attempts

    def before_calls(self, text: str, tools: Sequence[Schema]) -> str:
        return _match_plain_call(tools).split(text, 1)[0]


def find_form(render: Render) -> JsonForm | PlainForm:
    """Tries the template on a made-up call. It is used if it lists the tool, and writes the call as JSON."""
    tool = {"name": "probe_tool", "description": "A probe.", "parameters": {"type": "object", "properties": {}}}
    call = ToolCall(name="probe_tool", arguments={"text": "probe_text"})
    question, reply = ChatMessage(role="user", content="?"), ChatMessage(role="assistant", content="!")

    def attempt(chat: Chat, tools: list[Schema] | None = None) -> str:
        try:
            return render(chat, tools)
        except PrimeError:  # templates refuse what they have no form for
            return ""

    arrange = JsonForm("").arrange
    calling = [
        question,
        ChatMessage(role="assistant", content="", tool_calls=(call,)),
        ChatMessage(role="tool", content="probe_result"),
    ]
    plain, called = attempt(*arrange([question, reply, question], [tool])), attempt(*arrange(calling, [tool]))
    for brace in re.finditer("{", called if "probe_tool" in plain and "probe_result" in called else ""):
        if _read_json_calls(called[brace.start() :]) == [call]:
            tag = _TAG_AT_END.search(called[: brace.start()])
            return JsonForm(tag[1] if tag and called.count(tag[1]) > plain.count(tag[1]) else "")
    chat = [each.model_dump() for each in (question, reply)]
    is_chatml = "<|im_start|>tool\nprobe_result" in attempt([*chat, {"role": "tool", "content": "probe_result"}])
    has_system = "probe_text" in attempt([{"role": "system", "content": "probe_text"}, chat[0]])
    return PlainForm("tool" if is_chatml else "user", "system" if has_system else "user")


def _match_plain_call(tools: Sequence[Schema]) -> re.Pattern[str]:
    names = "|".join(re.escape(tool["name"]) for tool in tools)
    return re.compile(rf"^ *({names or '(?!)'}) ?(?=\()", re.MULTILINE)


def _read_json_calls(text: str) -> list[Attempt]:
    try:
        found = json.JSONDecoder(strict=False).raw_decode(text)[0]
        calls: list[Attempt] = []
        for entry in found if isinstance(found, list) else [found]:
            arguments = entry["parameters"] if "parameters" in entry else entry["arguments"]
            calls.append(_make_call(entry["name"], json.loads(arguments) if isinstance(arguments, str) else arguments))
    except (*_UNREADABLE, KeyError):
        return ['a call must be valid JSON, with "name" and "arguments".']
    return calls


def _make_call(name: str, arguments: Any) -> ToolCall:
    """Raises ValueError or TypeError for what JSON cannot carry, such as a set, NaN or half a character."""
    name, arguments = json.loads(json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode())
    return ToolCall(name=name, arguments=arguments)


def _read_plain_call(tool: Schema, text: str) -> tuple[Attempt, int]:
    """`text` starts at the opening bracket. Also gives how much of it the call takes."""
    name, bare = tool["name"], _find_bare_parameter(tool)
    for end in islice(re.finditer(r"\)", text), _MAX_ENDS_TRIED):
        with suppress(*_UNREADABLE):
            arguments = _read_literals(text[: end.end()], [*_list_parameters(tool)])
            if not bare or (arguments.keys() == {bare} and isinstance(arguments[bare], str)):
                return _make_call(name, arguments), end.end()
    depths: Iterator[int] = accumulate((character == "(") - (character == ")") for character in text)
    if bare and (close := next((place for place, depth in enumerate(depths) if not depth), None)):
        return _make_call(name, {bare: text[1:close].strip()}), close + 1
    return f"write the call as {_spell_signature(tool)}.", len(text)


def _read_literals(brackets: str, names: list[str]) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):
        call = ast.parse(f"f{brackets}", mode="eval").body
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or len(call.args) > len(names):
        raise ValueError("not one call")
    nodes = dict(zip(names, call.args, strict=False)) | {str(each.arg): each.value for each in call.keywords}
    return {name: ast.literal_eval(node) for name, node in nodes.items()}


def _list_parameters(tool: Schema) -> dict[str, dict[str, Any]]:
    return dict(tool.get("parameters", {}).get("properties", {}))


def _find_bare_parameter(tool: Schema) -> str | None:
    parameters = _list_parameters(tool)
    return next(iter(parameters)) if [each.get("type") for each in parameters.values()] == ["string"] else None


def _spell_signature(tool: Schema) -> str:
    if bare := _find_bare_parameter(tool):
        return f"{tool['name']}({bare})"
    kinds = {name: each.get("enum") or each.get("type", "any") for name, each in _list_parameters(tool).items()}
    return f"{tool['name']}({', '.join(f'{name}: {kind}' for name, kind in kinds.items())})"


def _spell_tool(tool: Schema) -> str:
    notes = [
        f"  {name}: {each['description']}" for name, each in _list_parameters(tool).items() if "description" in each
    ]
    return "\n".join([": ".join(filter(None, [_spell_signature(tool), tool.get("description")])), *notes])


def _spell_call(call: ToolCall, tools: Sequence[Schema]) -> str:
    tool = next((tool for tool in tools if tool["name"] == call.name), None)
    if tool and (bare := _find_bare_parameter(tool)) and bare in call.arguments:
        brackets = f"({call.arguments[bare]})"
        if _read_plain_call(tool, brackets) == (call, len(brackets)):
            return call.name + brackets
    return f"{call.name}({', '.join(f'{name}={value!r}' for name, value in call.arguments.items())})"
