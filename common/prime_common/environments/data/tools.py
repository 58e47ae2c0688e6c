"""Reads a row's tools, and the tool calls in its chat, as OpenAI's API and TRL write them."""

import re
from typing import Any

from prime_common.environments.data.cells import clean_text, unpack
from prime_common.environments.data.columns import make_json_safe

_OBJECTS = re.compile(r"\s*\[?\s*{")


def read_tools(cell: Any) -> list[dict[str, Any]] | None:
    """None if the column holds something else, such as a list of words."""
    entries = _list_objects(cell, "`tools`")
    if entries is None:
        return None
    tools = [_drop_nulls(_read_function(entry, "a tool")) for entry in entries]
    for tool in tools:
        if "parameters" in tool:
            parameters = unpack(tool["parameters"])
            if isinstance(parameters, dict) and parameters.get("type") not in ("object", "dict"):
                # xLAM lists the parameters without the object around them.
                parameters = {"type": "object", "properties": parameters.get("properties", parameters)}
            fields = parameters.get("properties", {}) if isinstance(parameters, dict) else None
            if not (isinstance(fields, dict) and all(isinstance(field, dict) for field in fields.values())):
                raise ValueError(f"the `parameters` of the tool {tool['name'][:40]!r} are not a JSON schema")
            tool["parameters"] = parameters
        if not isinstance(tool.get("description", ""), str):
            raise ValueError(f"the `description` of the tool {tool['name'][:40]!r} is not text")
        if "description" in tool:
            tool["description"] = clean_text(tool["description"])
    return tools


def read_calls(cell: Any) -> list[dict[str, Any]]:
    entries = _list_objects(cell, "`tool_calls`") if cell else []
    if entries is None:
        raise ValueError("`tool_calls` must be a list of objects, each with `name` and `arguments`")
    calls = [_read_function(entry, "a tool call") for entry in entries]
    calls = [{"name": call["name"], "arguments": _drop_nulls(unpack(call.get("arguments") or {}))} for call in calls]
    if not all(isinstance(call["arguments"], dict) for call in calls):
        raise ValueError("the `arguments` of a tool call must be a JSON object")
    return calls


def _list_objects(cell: Any, what: str) -> list[dict[str, Any]] | None:
    value = unpack(cell)
    if isinstance(value, str) and _OBJECTS.match(value):
        raise ValueError(f"{what} is not valid JSON")
    entries = [unpack(entry) for entry in (value if isinstance(value, list) else [value])]
    return make_json_safe(entries) if all(isinstance(entry, dict) for entry in entries) else None


def _read_function(entry: dict[str, Any], what: str) -> dict[str, Any]:
    function = entry.get("function") or entry
    if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"].strip()):
        raise ValueError(f"{what} has no `name`")
    return function | {"name": function["name"].strip()}


def _drop_nulls(value: Any) -> Any:
    """Parquet gives every object of a column the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {name: _drop_nulls(field) for name, field in value.items() if field is not None}
    return value
