"""The compiled contracts that ship in the package, so that deploying and verifying need no compiler.

A deployment is never upgraded, and any edit to a source changes the compiled code. So the package also keeps each
released build, as a zip of that release's artifacts. A `release` of None means the current build.
"""

import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from prime_common.errors import PrimeError

CONTRACTS = ("Token", "Registry", "Staking", "Rewards")  # in the order of deployment
COMPILED = (*CONTRACTS, "Steward")  # a deployment of release 0.1.0 has no Steward until one is added
FOLDER = Path(__file__).parents[1] / "artifacts"
RELEASED = FOLDER / "releases"
INPUT_FILE = "standard-input.json"
FORMAT = 1


@dataclass(frozen=True)
class Artifact:
    """One contract in one build."""

    name: str
    source: str  # its key among the standard input's sources
    compiler: str  # solc's long version, as explorers spell it
    abi: list[dict[str, Any]]
    bytecode: bytes
    deployed_bytecode: bytes  # with zeros for the immutables
    immutable_references: tuple[tuple[int, int], ...]  # (start, length) in the deployed bytecode

    def matches(self, code: bytes) -> bool:
        """Whether a chain's code is this contract's, in the current build or a released one."""
        return find_artifact(self.name, code) is not None

    def built(self, code: bytes) -> bool:
        """Whether a chain's code is from this very build, whatever the values of its immutables."""
        if len(code) != len(self.deployed_bytecode):
            return False
        masked = bytearray(code)
        for start, length in self.immutable_references:
            masked[start : start + length] = bytes(length)
        return masked == self.deployed_bytecode


def builds(name: str | None = None) -> Iterator[str | None]:
    """The current build, then each release. With `name`, only those that have this contract."""
    yield None
    releases = sorted(path.stem for path in RELEASED.glob("*.zip"))
    yield from (release for release in releases if (name, release) != ("Steward", "0.1.0"))


@cache
def load_artifact(name: str, release: str | None = None) -> Artifact:
    stored = _read(f"{name}.json", release)
    if stored.get("format") != FORMAT:
        raise PrimeError(f"The compiled {name} contract is from another release. Reinstall prime-swarm.")
    return Artifact(
        name=name,
        source=stored["source"],
        compiler=stored["compiler"],
        abi=stored["abi"],
        bytecode=bytes.fromhex(stored["bytecode"]),
        deployed_bytecode=bytes.fromhex(stored["deployedBytecode"]),
        immutable_references=tuple((start, length) for start, length in stored["immutableReferences"]),
    )


def find_artifact(name: str, code: bytes) -> Artifact | None:
    """The build of this contract that a chain's code is from."""
    return next((one for release in builds(name) if (one := load_artifact(name, release)).built(code)), None)


def find_release(artifacts: Sequence[Artifact]) -> str | None:
    """The first build that holds all of these. A contract that was not edited is the same in several builds."""
    for release in builds():
        if all(
            release in builds(one.name) and load_artifact(one.name, release).bytecode == one.bytecode
            for one in artifacts
        ):
            return release
    raise PrimeError("These contracts are from different releases, so no one set of sources fits them. Deploy anew.")


def standard_input(release: str | None = None) -> dict[str, Any]:
    """The compiler's whole input, imports included, in the form that Sourcify and Basescan take."""
    return _read(INPUT_FILE, release)


def _read(file_name: str, release: str | None) -> dict[str, Any]:
    path = RELEASED / f"{release}.zip" if release else FOLDER / file_name
    try:
        if release:
            with ZipFile(path) as archive:
                return dict(json.loads(archive.read(file_name)))
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, KeyError, BadZipFile, zlib.error):
        remedy = "" if release else ", or run: prime-contracts compile"
        raise PrimeError(f"{path} is missing or damaged. Reinstall prime-swarm{remedy}") from None
