"""A client's folder: finished versions under their content hash, and the download in progress.

Nothing here is synced to disk. A version is hashed again the first time that a process uses it, and whenever its files'
sizes or times have changed.
"""

import os
import shutil
import threading
import time
from collections.abc import Collection
from pathlib import Path

import structlog

from prime_common.errors import PrimeError
from prime_common.protocol.base import Hash
from prime_common.runtime.files import stamp_files, take_lock
from prime_common.shardcast.folder import content_hash
from prime_common.shardcast.manifest import Digest, Manifest, is_published

_HEX = "[0-9a-f]" * 64
_MANIFEST = ".manifest"

log = structlog.get_logger()


class Cache:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.make_folders()
        if_taken = f"Another download is using {path}. Stop it, or choose another folder."
        self._owner = take_lock(path / ".lock", if_taken).lock
        self._lock = threading.RLock()
        self._manifests: dict[Hash, Manifest] = {}  # the least recently used first
        self._checked: dict[Hash, object] = {}
        for folder in sorted(self.path.glob(f"models/{_HEX}"), key=lambda folder: folder.stat().st_mtime_ns):
            try:
                self._manifests["0x" + folder.name] = Manifest.decode((folder / _MANIFEST).read_bytes())
            except (PrimeError, FileNotFoundError):
                shutil.rmtree(folder)

    def make_folders(self) -> None:
        for name in ("models", "drafts", "shards"):
            (self.path / name).mkdir(parents=True, exist_ok=True)

    def close(self) -> None:
        self._owner.release()

    def manifests(self) -> dict[Hash, Manifest]:
        with self._lock:
            return dict(self._manifests)

    def folder(self, model_hash: Hash) -> Path:
        return self.path / "models" / model_hash[2:]

    def shard(self, digest: Digest) -> Path:
        return self.path / "shards" / digest

    def find(self, model_hash: Hash) -> Path | None:
        """The version's folder, if it is here and whole."""
        with self._lock:
            if model_hash not in self._manifests:
                return None
            folder = self.folder(model_hash)
            try:
                stamp = _stamp(folder)
                whole = self._checked.get(model_hash) == stamp or content_hash(folder) == model_hash
            except (PrimeError, FileNotFoundError):
                whole = False
            if not whole:
                log.warning("a cached version is damaged", folder=str(folder))
                self._drop(model_hash)
                return None
            self._checked[model_hash] = stamp
            self._manifests[model_hash] = self._manifests.pop(model_hash)
            os.utime(folder, ns=(time.time_ns(),) * 2)
            return folder

    def recheck(self, model_hash: Hash) -> bool:
        with self._lock:
            self._checked.pop(model_hash, None)
            return self.find(model_hash) is not None

    def drafted_bytes(self) -> dict[Hash, int]:
        """Roughly how much of each unfinished version is here."""
        return {
            "0x" + draft.name: sum(min(stat.st_size, 512 * stat.st_blocks) for stat in map(Path.stat, draft.iterdir()))
            for draft in self.path.glob(f"drafts/{_HEX}")
        }

    def open_draft(self, manifest: Manifest) -> tuple[Path, bool]:
        """A folder with files of the right sizes, and whether an earlier attempt began it."""
        model_hash = manifest.content_hash
        self.make_folders()
        draft = self.path / "drafts" / model_hash[2:]
        for other in self.path.glob(f"drafts/{_HEX}"):
            if other != draft:
                shutil.rmtree(other)
        missing = manifest.full_bytes - self.drafted_bytes().get(model_hash, 0)
        if (free := shutil.disk_usage(self.path).free) < missing:
            raise PrimeError(
                f"Version {manifest.version} needs {missing / 1e6:,.0f} MB in {self.path}, which has "
                f"{free / 1e6:,.0f} MB free. Free some space, or keep fewer versions."
            )
        resumed = draft.is_dir()
        draft.mkdir(exist_ok=True)
        for file in manifest.files:
            with (draft / file.name).open("ab") as handle:
                handle.truncate(file.size)
        return draft, resumed

    def commit(self, draft: Path, manifest: Manifest) -> None:
        model_hash = manifest.content_hash
        (draft / _MANIFEST).write_bytes(manifest.encode())
        with self._lock:
            self._drop(model_hash)
            self._checked[model_hash] = _stamp(draft.rename(self.folder(model_hash)))
            self._manifests[model_hash] = manifest

    def tidy(self, keep: int, stepping_stone: Hash | None, spared: Collection[Digest] = ()) -> None:
        """Removes used deltas and surplus versions, first `stepping_stone`, which was fetched only to reach another."""
        for shard in self.path.glob(f"shards/{_HEX}"):
            if shard.name not in spared:
                shard.unlink(missing_ok=True)
        with self._lock:
            for model_hash in sorted(self._manifests, key=lambda other: other != stepping_stone)[:-keep]:
                self._drop(model_hash)

    def _drop(self, model_hash: Hash) -> None:
        # Files are unlinked and never rewritten, so an engine that has them mapped keeps its weights.
        self._manifests.pop(model_hash, None)
        self._checked.pop(model_hash, None)
        shutil.rmtree(self.folder(model_hash), ignore_errors=True)


def _stamp(folder: Path) -> object:
    return stamp_files(path for path in folder.iterdir() if is_published(path.name))
