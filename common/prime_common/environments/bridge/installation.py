"""Sets a sidecar's venv up, and reads back what that left: the environment's problems and the hash of its code."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prime_common.environments.bridge.settings import VerifiersSettings
from prime_common.environments.bridge.sidecar import Sidecar
from prime_common.environments.interface import GraderFault, RewardError
from prime_common.environments.pinning import hash_package
from prime_common.environments.sandbox.process import find_bubblewrap
from prime_common.errors import FatalError, PrimeError
from prime_common.protocol.base import Hash
from prime_common.runtime.files import write_atomically

# The bridge uses parts of verifiers that change between releases, so these are the ones that its tests run on.
_RELEASES = {"0.3": "0.3.1", "0.4": "0.4.0"}
_EXPORT_SECONDS = 3600
_ROW_NUMBERS = ("example_id", "idx")


def set_up(settings: VerifiersSettings, folder: Path, fetch: bool) -> None:
    """Installs the packages, with relative paths counted from `folder`. Then the environment lists its problems."""
    find_bubblewrap()
    _install(settings, folder)
    settings.home.mkdir(exist_ok=True)
    record, problems = _record_path(settings), _problems_path(settings)
    record.unlink(missing_ok=True)
    try:
        with Sidecar(settings, "fetch" if fetch else "set up") as sidecar:
            sidecar.call("export", _EXPORT_SECONDS, path=str(problems), limit=settings.limit)
    except GraderFault as error:
        if not fetch and not isinstance(error, RewardError):
            error.args = (f"{str(error).rstrip()}\nIt had no network. If it downloads its data, add --fetch.",)
        raise
    if fetch:
        Sidecar(settings).close()  # as a run starts it, with only what it has cached
    code = str(Path(sidecar.facts["code"]).relative_to(settings.venv))
    write_atomically(record, json.dumps({"code": code, "hash": _hash_code(settings, code)}).encode())


def read_pin(settings: VerifiersSettings) -> Hash:
    """Covers the environment's Python files, its arguments and the release of verifiers."""
    try:
        record = json.loads(_record_path(settings).read_bytes())
    except (OSError, ValueError):
        raise FatalError(f"The environment {settings.name} is not set up. Run: prime-trainer env setup") from None
    if (digest := _hash_code(settings, record["code"])) != record["hash"]:
        raise FatalError(
            f"The code or the settings of {settings.name} have changed since it was set up. "
            "Run: prime-trainer env setup"
        )
    return digest


def list_problems(settings: VerifiersSettings) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each problem's text, by which the held-out split tells problems apart, and its `verification_info`."""
    pin = read_pin(settings)
    with _problems_path(settings).open() as file:
        lines = [json.loads(line) for line in file]
    if not lines:
        raise PrimeError(f"The environment {settings.name} has no problems.")
    # A game gives all its problems one prompt, and keeps what differs to itself.
    hidden = 2 * len({line["prompt"] for line in lines}) <= len(lines)
    for line in lines:
        text = line["prompt"]
        if hidden:
            row = json.loads(line["row"])
            text += "\n\n" + json.dumps({name: row[name] for name in row if name not in (*_ROW_NUMBERS, "prompt")})
        yield text.encode(errors="replace").decode(), {"row": line["row"], "code": pin}


def _install(settings: VerifiersSettings, folder: Path) -> None:
    venv, uv = settings.venv, shutil.which("uv")
    if venv.resolve() == Path(sys.prefix).resolve():
        raise PrimeError(f"{venv} is this program's own venv. Name another folder as the source's `venv`.")
    commands = []
    if not (venv / "pyvenv.cfg").is_file():
        if venv.exists() and (not venv.is_dir() or any(venv.iterdir())):
            raise PrimeError(f"{venv} exists, and is not a venv. Name a new folder as the source's `venv`.")
        commands.append([sys.executable, "-m", "venv", "--without-pip", str(venv)])
    # Loading the environment compiles the few modules that it uses.
    python = ["--python", str(settings.python)]
    pip = [uv, "pip", "install", *python] if uv else [sys.executable, "-m", "pip", *python, "install", "--no-compile"]
    commands.append([*pip, "--quiet", f"verifiers=={_RELEASES[settings.version]}", *settings.packages])
    for command in commands:
        if subprocess.run(command, cwd=folder, stdout=2, check=False).returncode:
            raise PrimeError(f"The packages of {settings.name} could not be installed. The cause is printed above.")


def _hash_code(settings: VerifiersSettings, code: str) -> Hash:
    if not (path := settings.venv / code).exists():
        raise FatalError(f"{path} has gone. Run: prime-trainer env setup")
    releases = sorted(each.name for each in settings.venv.glob("lib/*/site-packages/verifiers-*.dist-info"))
    terms = [settings.name, settings.version, releases, settings.args, settings.limit]
    return hash_package(json.dumps(terms, sort_keys=True, default=str), [path])


def _record_path(settings: VerifiersSettings) -> Path:
    return _problems_path(settings).with_suffix(".json")


def _problems_path(settings: VerifiersSettings) -> Path:
    return settings.venv / f"{settings.name.replace('/', '-')}.problems.jsonl"
