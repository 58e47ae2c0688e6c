"""Compiles the Solidity sources of a checkout into the artifacts that the package ships."""

import io
import json
import posixpath
import re
import shutil
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from prime_common.errors import PrimeError
from prime_common.runtime.files import write_atomically
from prime_contracts.build.artifacts import COMPILED, FOLDER, FORMAT, INPUT_FILE, RELEASED

SOURCES = Path(__file__).resolve().parents[2]
MAX_CODE_BYTES = 24_576  # EIP-170

_IMPORT = re.compile(r'^import\s[^";]*"([^"]+)"', re.MULTILINE)
_OUTPUTS = ["abi", "evm.bytecode.object", "evm.deployedBytecode.object", "evm.deployedBytecode.immutableReferences"]


def build_input(sources: Path = SOURCES) -> dict[str, Any]:
    """solc's standard JSON input, with every imported file inline."""
    if not (sources / "package.json").is_file():
        raise PrimeError("Compiling needs a checkout of prime-swarm. Deploying does not: the contracts come compiled.")
    if not (sources / "node_modules").is_dir():
        raise PrimeError(f"The Solidity tools are not installed. Install Node.js, then run: npm ci --prefix {sources}")
    contents: dict[str, str] = {}
    pending = [f"{name}.sol" for name in COMPILED]
    while pending:
        unit = pending.pop()
        if unit not in contents:
            contents[unit] = _read_source(sources, unit)
            pending += [_resolve(unit, target) for target in _IMPORT.findall(contents[unit])]
    return {
        "language": "Solidity",
        "sources": {unit: {"content": contents[unit]} for unit in sorted(contents)},
        "settings": {
            "evmVersion": "cancun",
            "optimizer": {"enabled": True, "runs": 200},
            "outputSelection": {f"{name}.sol": {name: _OUTPUTS} for name in COMPILED},
        },
    }


def compile_contracts(sources: Path = SOURCES, into: Path = FOLDER) -> list[Path]:
    """Writes the artifacts and returns their paths. A failed compilation leaves the old ones as they are."""
    request = build_input(sources)
    compiler, output = _run_solc(sources / "tools" / "solc", request)
    files = {f"{name}.json": _artifact(name, compiler, output["contracts"][f"{name}.sol"][name]) for name in COMPILED}
    files[INPUT_FILE] = request
    for file_name, content in files.items():
        write_atomically(into / file_name, json.dumps(content, indent=1).encode() + b"\n")
    return [into / file_name for file_name in files]


def record_release(release: str, into: Path = RELEASED) -> Path:
    """Keeps the current artifacts under a release's name, so that later releases know its deployments."""
    content = io.BytesIO()
    with ZipFile(content, "w") as archive:
        for file_name in (*(f"{name}.json" for name in COMPILED), INPUT_FILE):
            archive.writestr(ZipInfo(file_name), (FOLDER / file_name).read_bytes(), ZIP_DEFLATED, compresslevel=9)
    write_atomically(path := into / f"{release}.zip", content.getvalue())
    return path


def _read_source(sources: Path, unit: str) -> str:
    path = sources / "node_modules" / unit if unit.startswith("@") else sources / unit
    try:
        # Text mode reads CRLF as LF, so every checkout gives the same metadata hash, and so the same bytecode.
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError):
        raise PrimeError(f"{path} is missing or is not UTF-8 text. Restore it, or mend the import of it.") from None


def _resolve(importer: str, target: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(importer), target)) if target[0] == "." else target


def _run_solc(solc: Path, request: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    import solcx
    from solcx.exceptions import SolcError
    from solcx.wrapper import get_solc_version

    if shutil.which("node") is None:
        raise PrimeError("Compiling needs Node.js 20 or later on the PATH. Install it, then compile again.")
    try:
        output = solcx.compile_standard(request, solc_binary=solc)
    except SolcError as error:
        raise PrimeError(f"The contracts do not compile:\n{error.message}") from None
    return f"v{get_solc_version(solc, with_commit_hash=True)}", output


def _artifact(name: str, compiler: str, compiled: dict[str, Any]) -> dict[str, Any]:
    deployed = compiled["evm"]["deployedBytecode"]
    if (size := len(deployed["object"]) // 2) > MAX_CODE_BYTES:
        raise PrimeError(f"{name} compiles to {size} bytes, and chains take {MAX_CODE_BYTES}. Make it smaller.")
    places = [place for group in deployed["immutableReferences"].values() for place in group]
    return {
        "format": FORMAT,
        "source": f"{name}.sol",
        "compiler": compiler,
        "abi": compiled["abi"],
        "bytecode": compiled["evm"]["bytecode"]["object"],
        "deployedBytecode": deployed["object"],
        "immutableReferences": sorted([place["start"], place["length"]] for place in places),
    }
