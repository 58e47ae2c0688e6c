"""What a devnet folder runs. It is stored, so that the same --dir resumes the same run."""

import random
import socket
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from prime_common.engines.engine import Precision
from prime_common.errors import PrimeError
from prime_common.protocol.base import Count, Document, added_field
from prime_common.runtime.files import write_atomically
from prime_devnet.cheaters import KINDS
from prime_devnet.rogues import ROGUES

PLAN_FILE = "plan.json"
# Each task's preset in configs/, for any model and for the tiny one.
TASKS = {"sums": ("default", "tiny"), "calculator": ("calculator", "tiny-calculator")}
DEFAULT_TASK = "sums"
TINY_MODELS = ("tiny", "tiny-moe")  # made on the spot, in a folder of that name
_MAY_CHANGE = ("steps",)


class Plan(Document):
    """None leaves a setting to the config file, and then to the preset."""

    format: Literal[1] = 1
    config: str | None = None
    model: str | None = None
    task: str | None = added_field()
    dataset: str | None = None
    steps: Count | None = None
    seed: Count | None = None
    workers: Count = 2
    validators: Count = 2
    islands: Count | None = added_field()  # None is one trainer, without torchft
    cheaters: tuple[str, ...] = ("prefill",)
    rogue: str | None = None
    precision: Precision = "float32"  # of the honest workers
    gpu: bool = False
    embedded_chain: bool = True
    ports: Annotated[dict[str, int], Field(default_factory=dict)]


def read_cheaters(kinds: list[str] | None) -> tuple[str, ...] | None:
    if not kinds:
        return None
    if unknown := [kind for kind in kinds if kind not in (*KINDS, "none")]:
        raise PrimeError(f"There is no cheater {unknown[0]!r}. Choose from: {', '.join(KINDS)}, none.")
    if "none" in kinds and set(kinds) != {"none"}:
        raise PrimeError("--cheater none cannot go with another kind. Leave one of them out.")
    return tuple(kind for kind in kinds if kind != "none")


def check_choices(task: str | None, rogue: str | None, precision: str | None) -> None:
    choices = ("task", task, TASKS), ("rogue", rogue, ROGUES), ("precision", precision, get_args(Precision))
    for flag, given, known in choices:
        if given is not None and given not in known:
            raise PrimeError(f"There is no {flag} {given!r}. Choose from: {', '.join(known)}.")


def choose_plan(folder: Path, **flags: Any) -> Plan:
    """Flags that are None keep what the folder was started with."""
    given = {name: value for name, value in flags.items() if value is not None}
    path = folder / PLAN_FILE
    if not path.exists():
        # It takes two honest validators to outvote a lazy one.
        implied: dict[str, Any] = {"validators": 3} if given.get("rogue") == "lazy-validator" else {}
        return Plan(**implied | ({"precision": "bfloat16"} if given.get("gpu") else {}) | given)
    stored = Plan.decode(path.read_bytes(), str(path))
    if stored.task is None and given.get("task") == DEFAULT_TASK:
        del given["task"]
    for name, value in given.items():
        if name not in _MAY_CHANGE and value != getattr(stored, name):
            setting = "choice of --rpc-url" if name == "embedded_chain" else f"--{name.replace('cheaters', 'cheater')}"
            raise PrimeError(f"{folder} holds a run with another {setting}. Repeat its flags, or choose a new --dir.")
    return stored.model_copy(update=given)


def save_plan(folder: Path, plan: Plan) -> None:
    write_atomically(folder / PLAN_FILE, plan.encode())


def choose_ports(kept: dict[str, int], names: list[str]) -> dict[str, int]:
    """Keeps those still free. New ones lie below the ephemeral range, so no outgoing connection takes one first."""
    ports = {name: port for name, port in kept.items() if name in names and _is_free(port)}
    for name in names:
        while name not in ports:
            port = random.randrange(20_000, 32_000)
            if port not in ports.values() and _is_free(port):
                ports[name] = port
    return ports


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True
