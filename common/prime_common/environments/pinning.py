"""Names the code that grades a run by its hash, so that every validator gives the same rewards."""

from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path

from prime_common.environments.interface import find_plug_in
from prime_common.environments.rewards.code import RewardCode
from prime_common.environments.tools.code import ToolCode
from prime_common.errors import FatalError
from prime_common.protocol.base import Hash
from prime_common.protocol.rules import Grading, VerifiersPin
from prime_common.protocol.signing import hash_bytes


def pin_grading(
    rewards: RewardCode | None,
    task_types: Iterable[str],
    sidecars: Sequence[VerifiersPin] = (),
    tools: ToolCode | None = None,
) -> Grading | None:
    """None if only the project's own graders are used."""
    plug_ins = {name: digest for name in sorted(task_types) if (digest := _hash_plug_in(name))}
    if not (rewards or plug_ins or tools or sidecars):
        return None
    return Grading(
        rewards=rewards.hash() if rewards else None,
        plug_ins=plug_ins,
        tools=tools.hash() if tools else None,
        verifiers=tuple(sidecars) or None,
    )


def check_plug_ins(grading: Grading | None) -> None:
    for name, pinned in (grading.plug_ins if grading else {}).items():
        if (digest := _hash_plug_in(name)) != pinned:
            found = f"is another version (hash {digest[:12]})" if digest else "is not installed"
            raise FatalError(
                f"The plug-in that grades {name[:60]!r} {found} here, and the run's rules name the hash {pinned[:12]}. "
                "Another reward would corrupt the run. Install the same version as the pool's operator."
            )


def _hash_plug_in(task_type: str) -> Hash | None:
    """Covers the class's name and every Python file of its top-level package, wherever that is installed."""
    point = find_plug_in(task_type)
    if point is None or (spec := find_spec(point.module.partition(".")[0])) is None:
        return None
    return _hash_package(point.value, map(Path, spec.submodule_search_locations or [spec.origin or ""]))


def _hash_package(heading: str, places: Iterable[Path]) -> Hash:
    """`places` are a package's folders, or a module's file."""
    files = {
        "" if file == place else file.relative_to(place).as_posix(): file
        for place in places
        for file in (place.rglob("[!.]*.py") if place.is_dir() else [place])
    }
    hashes = [name + hash_bytes(file.read_bytes().replace(b"\r\n", b"\n")) for name, file in sorted(files.items())]
    return hash_bytes("\n".join([heading, *hashes]).encode())
