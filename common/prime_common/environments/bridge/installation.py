"""Sets a sidecar's venv up, and reads back what that left: the environment's package, and its problems."""

import hashlib
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import Any

from prime_common.environments.bridge.settings import VerifiersSettings
from prime_common.environments.bridge.sidecar import Sidecar
from prime_common.environments.interface import GraderFault, RewardError
from prime_common.environments.sandbox.process import find_bubblewrap
from prime_common.errors import FatalError, PrimeError
from prime_common.protocol.base import Document, Hash
from prime_common.protocol.rules import VerifiersPin
from prime_common.protocol.signing import hash_bytes
from prime_common.runtime.files import write_atomically

# The bridge uses parts of verifiers that change between releases, so these are the ones that its tests run on.
_RELEASES = {"0.3": "0.3.1", "0.4": "0.4.0"}
_EXPORT_SECONDS = 3600
_ROW_NUMBERS = ("example_id", "idx")
_BUILT_HERE = (".pyc", ".so")


class _SetupRecord(Document):
    hash: Hash
    differences: tuple[str, ...] | None = None  # between a play and its replay. None until there has been one.


class NotSetUp(FatalError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. Run: prime-trainer env setup")


def set_up(settings: VerifiersSettings, folder: Path, fetch: bool) -> None:
    """Installs the packages, and stores the problems that the environment lists."""
    install(settings, folder)
    _record_path(settings).unlink(missing_ok=True)
    with load_once(settings, fetch) as sidecar, _problems_path(settings).open("w") as file:
        while page := sidecar.call("export", _EXPORT_SECONDS, limit=settings.limit):
            file.writelines(json.dumps({"prompt": prompt, "row": row}) + "\n" for prompt, row in page)
    write_atomically(_record_path(settings), _SetupRecord(hash=_hash_source(settings)).encode())


def install(settings: VerifiersSettings, folder: Path) -> None:
    """Relative paths count from `folder`. This runs the packages' own code, outside any sandbox."""
    find_bubblewrap()
    venv, uv = settings.venv, shutil.which("uv")
    if venv.resolve() == Path(sys.prefix).resolve():
        raise PrimeError(f"{venv} is this program's own venv. Name another folder as the source's `venv`.")
    commands = []
    if not (venv / "pyvenv.cfg").is_file():
        if venv.exists() and (not venv.is_dir() or any(venv.iterdir())):
            raise PrimeError(f"{venv} exists, and is not a venv. Name a new folder as the source's `venv`.")
        commands.append([sys.executable, "-m", "venv", "--without-pip", str(venv)])
    # A sidecar cannot store bytecode, and on 0.4 every episode is a new interpreter.
    python = ["--python", str(settings.python)]
    pip = (
        [uv, "pip", "install", "--compile-bytecode", *python]
        if uv
        else [sys.executable, "-m", "pip", *python, "install"]
    )
    commands.append([*pip, "--quiet", f"verifiers=={_RELEASES[settings.version]}", *settings.packages])
    for command in commands:
        if subprocess.run(command, cwd=folder, stdout=2, check=False).returncode:
            raise PrimeError(f"The packages of {settings.name} could not be installed. The cause is printed above.")
    settings.home.mkdir(exist_ok=True)
    if not _find_package(settings):
        raise PrimeError(
            f"No package in {venv} has the module {settings.module}. Name the one that has, and not as an editable one."
        )


@contextmanager
def load_once(settings: VerifiersSettings, fetch: bool) -> Iterator[Sidecar]:
    """The one load whose cache is kept."""
    try:
        with Sidecar(settings, "fetch" if fetch else "set up") as sidecar:
            yield sidecar
    except GraderFault as error:
        if not fetch and not isinstance(error, RewardError):
            error.args = (f"{str(error).rstrip()}\nIt had no network. If it downloads its data, add --fetch.",)
        raise
    if fetch:
        Sidecar(settings).close()  # as a run starts it, with only what it has cached


def read_pin(settings: VerifiersSettings) -> VerifiersPin:
    """Of what is in the venv now. It runs none of it."""
    release = _RELEASES[settings.version]
    has_release = any(settings.venv.glob(f"lib/*/site-packages/verifiers-{release}.dist-info"))
    if not (has_release and settings.home.is_dir() and (package := _find_package(settings))):
        raise NotSetUp(f"The environment {settings.name} is not set up")
    hashes = [release]
    for file in sorted(package.files or (), key=str):
        # What an installer adds, scripts and compiled code differ from one machine to the next.
        if file.suffix not in _BUILT_HERE and file.parts[0] != ".." and not file.parts[0].endswith(".dist-info"):
            try:
                with Path(file.locate()).open("rb") as content:
                    hashes.append(f"{file} {hashlib.file_digest(content, 'sha256').hexdigest()}")
            except FileNotFoundError:
                raise NotSetUp(f"{file.locate()} has gone") from None
    return VerifiersPin(
        name=settings.name,
        version=settings.version,
        package=package.name,
        package_version=package.version,
        code=hash_bytes("\n".join(hashes).encode()),
        args=json.dumps(settings.args, default=str),
        timeout_seconds=settings.timeout_seconds,
    )


def list_problems(settings: VerifiersSettings) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each problem's text, by which the held-out split tells problems apart, and its `verification_info`."""
    record = _read_record(settings)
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
        yield text, {"row": line["row"], "code": record.hash}


def read_differences(settings: VerifiersSettings) -> tuple[str, ...] | None:
    """What the checks since its setup found. None if there has been none."""
    return _read_record(settings).differences


def note_differences(settings: VerifiersSettings, differences: Sequence[str]) -> None:
    """A later check that finds none does not undo an earlier one."""
    record = _read_record(settings)
    kept = record.model_copy(update={"differences": record.differences or tuple(differences)})
    write_atomically(_record_path(settings), kept.encode())


def _read_record(settings: VerifiersSettings) -> _SetupRecord:
    try:
        record = _SetupRecord.decode(_record_path(settings).read_bytes())
    except (OSError, PrimeError):
        raise NotSetUp(f"The environment {settings.name} is not set up") from None
    if record.hash != _hash_source(settings):
        raise NotSetUp(f"The code or the settings of {settings.name} have changed since it was set up")
    return record


def _find_package(settings: VerifiersSettings) -> Distribution | None:
    stems = {settings.module.replace(".", "/"), settings.module.replace(".", "/").lower()}
    starts = [f"\n{stem}{end}" for stem in stems for end in ("/", ".py,")]
    for package in distributions(path=[str(each) for each in settings.venv.glob("lib/*/site-packages")]):
        record = f"\n{package.read_text('RECORD')}"
        if any(start in record for start in starts):
            return package
    return None


def _hash_source(settings: VerifiersSettings) -> Hash:
    """All that the problems depend on."""
    terms = [settings.name, read_pin(settings).code, settings.args, settings.limit]
    return hash_bytes(json.dumps(terms, default=str).encode())


def _record_path(settings: VerifiersSettings) -> Path:
    return _problems_path(settings).with_suffix(".json")


def _problems_path(settings: VerifiersSettings) -> Path:
    return settings.venv / f"{settings.name.replace('/', '-')}.problems.jsonl"
