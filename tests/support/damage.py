"""Damage to the files of a running devnet. Each function picks a file that a role is about to need."""

import os
from contextlib import suppress

from tests.support.chaos import Clue, Fault
from tests.support.invariants import trained_groups

WAYS = ("hole", "truncation", "deletion")
_HOLE_BYTES = 16 << 10


def spoil(path, way, chance):
    """In place, as a disk would. False if the file is gone, or if nothing changed."""
    with suppress(FileNotFoundError):
        if way == "deletion":
            path.unlink()
            return True
        with path.open("r+b") as file:
            size = os.fstat(file.fileno()).st_size
            start = chance.randrange(size) if size else 0
            if way == "truncation":
                return file.truncate(start) < size
            file.seek(start)
            before = file.read(_HOLE_BYTES)
            file.seek(start)
            file.write(bytes(len(before)))
            return any(before)
    return False


def _damage(chaos, place, way, roles, choose):
    """`choose` gives some files and the words of their clue. It is asked again while the run moves them away."""

    def attempt():
        offsets = chaos.log_sizes(roles)
        with suppress(OSError, IndexError):
            paths, words = choose()
            if spoiled := [path for path in paths if spoil(path, way, chaos.random)]:
                chaos.clues.append(Clue(place, offsets, words))
                return spoiled
        return None

    spoiled = chaos.net.wait_for(attempt)
    chaos.count("damage", place, f"({way}) {spoiled[0].relative_to(chaos.net.folder)}, {len(spoiled)} in all")
    return spoiled


def _newest_first(paths):
    return sorted(paths, key=lambda path: -path.stat().st_mtime_ns)


def _checkpoint_folders(chaos):
    return {int(it.name.removeprefix("step-")): it for it in chaos.net.folder.glob("run/trainer/checkpoints/step-*")}


def _checkpoints(chaos, way, count):
    """The trainer is then killed, since only a start reads them."""

    def choose():
        folders = [folder for _, folder in sorted(_checkpoint_folders(chaos).items(), reverse=True)]
        files = (max(it.iterdir(), key=lambda path: path.stat().st_size) for it in folders[:count])
        return [chaos.random.choice([it, it, *it.parent.iterdir()]) for it in files], (f"{folders[0].name} is damaged",)

    chaos.net.wait_for(lambda: len(_checkpoint_folders(chaos)) >= 2)
    with chaos.frozen(chaos.process("trainer")):
        _damage(chaos, "checkpoint", way, ["trainer"], choose)
        chaos.kill("trainer")


def _group(chaos, way, has_verdict):
    def choose():
        folders = _newest_first((chaos.net.folder / "run" / "orchestrator" / "groups").iterdir())
        contents = [files for folder in folders[:8] if (files := list(folder.glob("0x*")))]
        files = chaos.random.choice([files for files in contents if (len(files) > 1) == has_verdict][:2])
        return [chaos.random.choice(files)], (files[0].parent.name,)

    chaos.harm.groups.update(path.parent.name for path in _damage(chaos, "group", way, ["orchestrator"], choose))


def _batch(chaos, way):
    """Every file of the batch after the last checkpoint. The trainer is then killed, so that it asks for that batch."""
    groups = chaos.net.folder / "run" / "orchestrator" / "groups"

    def attempt():
        with chaos.frozen(chaos.process("trainer")):
            if names := trained_groups(chaos.net).get(max(_checkpoint_folders(chaos), default=0) + 1):
                files = [path for name in names for path in (groups / name).iterdir()]
                _damage(chaos, "batch", way, ["orchestrator"], lambda: (files, ("all of a batch's files are lost",)))
                chaos.harm.groups.update(names)
                chaos.kill("trainer")
            return names

    chaos.net.wait_for(attempt)


def _store(chaos, way, place, manifest):
    """A file that the newest version is built from. The other store's copy is whole: faults.md says why."""
    (mirror,) = chaos.net.folder.glob("relay/runs/0x*")
    stores = {"origin": chaos.origin.path, "relay": mirror}
    own, other = stores.pop(place), *stores.values()

    def choose():
        newest = max(int(path.name) for path in (other / "versions").iterdir())
        last = chaos.origin.manifest(min(newest, chaos.published))
        version = last.version if manifest else chaos.random.randint(last.full_version, last.version)
        largest = max((own / "versions" / str(version)).iterdir(), key=lambda path: path.stat().st_size)
        path = largest.with_name("manifest.json") if manifest else largest
        whole = path.read_bytes() == (other / path.relative_to(own)).read_bytes()
        words = ("cannot rebuild the last version",) if place == "origin" else (path.name,)
        return [path] if whole else [], ("mended", str(path)) if manifest else words

    _damage(chaos, place, way, ["relay"] if place == "relay" else ["trainer", "orchestrator"], choose)


def _weights(chaos, way, name, then_kill):
    """Its newest file. Before a kill, every full copy, so that the role starts again from the relay's files."""

    def choose():
        folder = chaos.net.folder / name
        copies, deltas = (list(folder.rglob(pattern)) for pattern in ("models/*/model.safetensors", "shards/*"))
        paths = _newest_first(copies) if then_kill else _newest_first(copies + deltas)[:1]
        return paths, ("damaged", (paths[0].parent if paths[0] in copies else paths[0]).name)

    _damage(chaos, name.partition("-")[0], way, [name], choose)
    if then_kill:
        chaos.kill(name)


def checkpoints(way, count=1):
    return Fault.of(_checkpoints, way, count, holds={"trainer", "disk"}, count=2)


def group(way, has_verdict):
    return Fault.of(_group, way, has_verdict, holds={"groups"})


def batch(way):
    return Fault.of(_batch, way, holds={"trainer", "groups", "postgres", "disk"}, count=2)


def store(way, place, manifest=False):
    return Fault.of(_store, way, place, manifest, holds={"stores"})


def weights(way, name, then_kill):
    return Fault.of(_weights, way, name, then_kill, holds={name if then_kill else f"{name}'s"}, count=1 + then_kill)
