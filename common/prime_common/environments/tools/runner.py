"""The script that describes tools, or calls one, inside the sandbox. It writes one JSON object."""

import contextlib
import inspect
import io
import json
import os
import random
import re
import types
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prime_common.environments.rewards.runner import Misuse, describe, find_function, install_modules
else:
    from rewards.runner import Misuse, describe, find_function, install_modules

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_SECTION = re.compile(r"^(?:Args|Arguments|Returns|Raises|Examples?):\s*$", re.MULTILINE)


class BoundedOutput(io.StringIO):
    """Keeps only the start, so that a tool can print without end."""

    def __init__(self, characters: int) -> None:
        super().__init__()
        self._characters = characters

    def write(self, text: str) -> int:
        super().write(text[: max(0, self._characters - self.tell())])
        return len(text)


def spell_type(hint: Any) -> dict[str, Any]:
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        options = [spell_type(part) for part in parts if part is not type(None)]
        return options[0] if len(options) == 1 else {"anyOf": options}
    if origin is typing.Literal:
        return spell_type(type(parts[0])) | {"enum": list(parts)}
    if origin is Any:
        return {}
    if origin not in _JSON_TYPES:
        raise Misuse(f"A model cannot write a {hint!r}. Use str, int, float, bool, list, dict or Literal.")
    return {"type": _JSON_TYPES[origin]} | ({"items": spell_type(parts[0])} if origin is list and parts else {})


def make_schema(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """From the type hints, and a docstring in Google's style."""
    text, hints = inspect.getdoc(function) or "", typing.get_type_hints(function)
    summary, *sections = _SECTION.split(text)
    if not summary.strip():
        raise Misuse("It needs a docstring, which tells the model what it does.")
    notes = next((part for title, part in zip(_SECTION.findall(text), sections, strict=True) if "Arg" in title), "")
    properties, required = {}, []
    for key, parameter in inspect.signature(function).parameters.items():
        if key not in hints or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise Misuse(f"Its parameter `{key}` needs a type hint, and must be one that a call can name.")
        properties[key] = spell_type(hints[key])
        if note := re.search(rf"^( *){key}(?: \(.*?\))?:(.*(?:\n\1 +.*)*)", notes, re.MULTILINE):
            properties[key]["description"] = " ".join(note[2].split())
        required += [key] if parameter.default is parameter.empty else []
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"name": name, "description": summary.strip(), "parameters": parameters}


def describe_tools(job: dict[str, Any]) -> dict[str, Any]:
    schemas = []
    for entry in job["functions"]:
        function = None
        try:
            function = find_function(entry["module"], entry["name"])
            schemas.append(make_schema(entry["name"], function))
        except BaseException as error:
            return {"schemas": schemas, **describe(error, [f"{name}.py" for name in job["modules"]], function)}
    return {"schemas": schemas}


def call_tool(job: dict[str, Any]) -> dict[str, Any]:
    (entry,), characters = job["functions"], job["characters"]
    printed = BoundedOutput(characters)
    random.seed(job["seed"])
    try:
        function = find_function(entry["module"], entry["name"])
        with contextlib.redirect_stdout(printed):
            result = function(**job["arguments"])
            if inspect.iscoroutine(result):
                import asyncio

                result = asyncio.run(result)
        result = printed.getvalue().rstrip() if result is None else result
        text = json.dumps(result, ensure_ascii=False, default=str) if isinstance(result, dict | list) else str(result)
        return {"text": text[:characters], "failed": False}
    except BaseException as error:
        cause = f"{type(error).__name__}: {error}".rstrip(": ")[: characters // 2]
        return {"text": f"{cause}\n{printed.getvalue()}".rstrip()[:characters], "failed": True}


def main(job: dict[str, Any]) -> None:
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    install_modules(job["modules"])
    answer = call_tool(job) if "arguments" in job else describe_tools(job)
    results.write(json.dumps(answer, ensure_ascii=False).encode(errors="replace"))
    results.flush()
    os._exit(0)  # a thread that a tool left running must not hold the sandbox open


if __name__ == "__main__":
    main(globals()["JOB"])
