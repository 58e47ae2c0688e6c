"""The public surface as data: python -m tests.formats.surface prints it.

Each entry is something that a program can call or fill in, with a line about each of its members. A member that must
be given has a line that starts with `required`.
"""

import inspect
import json
import tomllib
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import get_args
from unittest.mock import MagicMock

import typer

from prime_contracts.deployment import NETWORKS
from prime_devnet.cheaters import KINDS
from prime_node.settings import WorkerSettings
from prime_orchestrator.api.routes import make_api

ROOT = Path(__file__).parents[2]

# Each public name and, for a class, its public members. A class whose members include `__init__` may be constructed.
PYTHON = {
    "prime_common.toploc": {
        "build_proofs_bytes": "",
        "build_proofs_base64": "",
        "verify_proofs_bytes": "",
        "verify_proofs_base64": "",
        "ProofResult": "exp_mismatches mant_err_mean mant_err_median",
        "ProofError": "",
    },
    "prime_common.shardcast": {
        "Store": "__init__ publish prune versions put_document",
        "Client": "__init__ __enter__ fetch fetch_newest close",
        "Manifest": "version content_hash full_bytes update_bytes",
        "content_hash": "",
        "fetch_document": "",
        "serve": "",
        "Unavailable": "",
        "Cancelled": "",
    },
    "prime_common.environments": {
        "Environment": "normalize grade instruction check_ready close",
        "Grader": "__init__ __enter__ grade close",
        "Reply": "__init__ text tokens stopped after_thinking",
        "Grade": "__init__ reward lenient",
        "GraderFault": "",
        "read_problems": "",
        "DataSettings": "",
        "Dataset": "__init__ draw",
        "Prompter": "__init__ encode",
    },
    "prime_common.protocol.group": {
        "Problem": "id messages task_type verification_info",
        "ChatMessage": "role content",
    },
    "prime_common.runtime.wallets": {"load_wallet": ""},
    "prime_common.errors": {"PrimeError": ""},
}
SETTINGS = {
    "[run]": "prime_common.runtime.run:RunSettings",
    "[data]": "prime_common.environments.settings:DataSettings",
    "[[data.sources]]": "prime_common.environments:Source",
    "[data.episodes]": "prime_common.environments.settings:EpisodeSettings",
    "[islands]": "prime_trainer.islands.settings:IslandSettings",
    "[trainer]": "prime_trainer.settings:TrainerSettings",
    "[sft]": "prime_trainer.supervised.chats.settings:SftSettings",
    "[pretrain]": "prime_trainer.supervised.text.settings:PretrainSettings",
    "[[pretrain.sources]]": "prime_trainer.supervised.text.settings:TextSource",
    "[orchestrator]": "prime_orchestrator.settings:OrchestratorSettings",
    "[pool]": "prime_orchestrator.opening.settings:PoolSettings",
    "[worker]": "prime_node.settings:WorkerSettings",
}
# Those that belong to no flag and no setting.
VARIABLES = (
    "PRIME_PASSWORD",
    "PRIME_LOG_LEVEL",
    "PRIME_METRICS_HOST",
    "PRIME_MAX_FEE_GWEI",
    "PRIME_TRANSACTIONS_DIR",
    "PRIME_TLS_CA",
)
_CHOICES = {"--cheater": KINDS, "--network": NETWORKS, "--engine": get_args(WorkerSettings.__annotations__["engine"])}
# Parameters that only the product's own modules pass.
_PRIVATE_PARAMETERS = {"prime_common.shardcast.serve": {"pull", "tls"}}


def read_surface():
    return {
        "commands": dict(_commands()),
        "choices": {flag: dict.fromkeys(names, "") for flag, names in _CHOICES.items()},
        "settings": {section: _fields(resolve_name(model)) for section, model in SETTINGS.items()},
        "variables": dict(_variables()),
        "routes": dict(_routes()),
        "python": dict(_python()),
    }


def find_breaks(frozen, current):
    """What a program written against `frozen` could trip over."""
    for kind, entries in frozen.items():
        for entry, members in entries.items():
            if (now := current[kind].get(entry)) is None:
                yield f"{entry} is gone"
                continue
            for name, line in members.items():
                if name not in now:
                    yield f"{entry}: {name} is gone"
                elif not _still_holds(line, now[name]):
                    yield f"{entry}: {name} was `{line}` and is `{now[name]}`"
            for name, line in now.items():
                if name not in members and line.startswith("required"):
                    yield f"{entry}: {name} is new and required"


def _still_holds(old, new):
    """A member may become optional or gain a trait, such as a variable. It may lose none."""
    return set(old.split()) - {"required"} <= set(new.split()) and ("required" in new) <= ("required" in old)


def _line(required, *traits):
    return " ".join(filter(None, ["required" if required else "", *traits]))


def _commands():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    for program, target in scripts.items():
        yield from _subcommands(program, typer.main.get_command(import_module(target.partition(":")[0]).app))


def _subcommands(path, command):
    members = {}
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    for one in command.params:
        if getattr(one, "hidden", False):
            continue
        traits = [one.envvar, "repeats" if one.multiple or one.nargs != 1 else ""]
        if one in arguments:
            members[f"argument {arguments.index(one) + 1}"] = _line(one.required, *traits)
        else:
            line = _line(one.required, "flag" if one.is_flag else "value", *traits)
            members |= dict.fromkeys([*one.opts, *one.secondary_opts], line)
    yield path, members
    for name, child in getattr(command, "commands", {}).items():
        if not child.hidden:
            yield from _subcommands(f"{path} {name}", child)


def _fields(model):
    return {name: _line(field.is_required()) for name, field in model.model_fields.items()}


def _variables():
    source = "".join(path.read_text() for path in ROOT.glob("*/prime_*/**/*.py") if "prime_devnet" not in path.parts)
    return ((name, {}) for name in VARIABLES if f'"{name}"' in source)


def _routes():
    """From the OpenAPI document: each route's parameters, and the type of each field of its reply."""
    document = make_api(*[MagicMock()] * 5).openapi()

    def fields(path, schema):
        schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
        for option in schema.get("anyOf", ()):
            if option.get("type") != "null":
                yield from fields(path, option)
        if "type" in schema:
            yield path, schema["type"]
        if "items" in schema:
            yield from fields(f"{path}[]", schema["items"])
        for name, member in schema.get("properties", {}).items():
            yield from fields(f"{path}.{name}", member)

    for route, methods in document["paths"].items():
        get = methods["get"]
        (reply,) = get["responses"]["200"]["content"].values()
        parameters = {one["name"]: _line(one["required"]) for one in get.get("parameters", ())}
        yield route, parameters | dict(fields("reply", reply["schema"]))


def _python():
    for module, names in PYTHON.items():
        for name, members in names.items():
            path, found = f"{module}.{name}", getattr(import_module(module), name, None)
            if inspect.isclass(found):
                yield from _class(path, found, members.split())
            elif found:
                yield path, _parameters(path, found)


def _class(path, kind, members):
    fields = {name for base in kind.__mro__ for name in inspect.get_annotations(base)}
    present = [name for name in members if name in fields or hasattr(kind, name)]
    # A subclass that a user wrote would lack a new abstract method.
    lines = dict.fromkeys(present, "") | dict.fromkeys(sorted(getattr(kind, "__abstractmethods__", ())), "required")
    bases = [base.__name__ for base in kind.__mro__[1:] if issubclass(base, Exception)]
    yield path, lines | {f"is a {base}": "" for base in bases}
    for name in present:
        if name == "__init__":
            yield f"{path}()", _parameters(path, kind)
        elif inspect.isfunction(method := getattr(kind, name, None)):
            yield f"{path}.{name}", _parameters(path, method)


def _parameters(path, function):
    lines = {}
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        if one.name not in _PRIVATE_PARAMETERS.get(path, ()):
            required = one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
            position = f"position={place}" if one.kind is not one.KEYWORD_ONLY else ""
            keyword = "keyword" if one.kind is not one.POSITIONAL_ONLY else ""
            lines[one.name] = _line(required, position, keyword, "" if required else f"default={one.default!r}")
    return lines


if __name__ == "__main__":
    print(json.dumps(read_surface(), indent=1))
