"""The manifests of the versions that a follower has passed, whose deltas it keeps beside its full copies."""

import os
import threading
import time
from pathlib import Path

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address, Hash
from prime_common.runtime.files import write_atomically
from prime_common.shardcast.manifest import Manifest, open_manifest


class Trail:
    """Thread-safe. A manifest on disk is trusted no more than one from a relay."""

    def __init__(self, folder: Path, publisher: Address) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._lock = threading.Lock()
        self._manifests: dict[tuple[int, Hash], Manifest] = {}  # the least recently used first
        for path in sorted(filter(Path.is_file, folder.iterdir()), key=lambda path: path.stat().st_mtime_ns):
            try:
                manifest = open_manifest(path.read_bytes(), int(path.name.partition("-")[0]), publisher)
            except (PrimeError, ValueError):
                path.unlink()
            else:
                self._manifests[manifest.version, manifest.content_hash] = manifest

    def manifests(self) -> dict[tuple[int, Hash], Manifest]:
        with self._lock:
            return dict(self._manifests)

    def use(self, manifest: Manifest) -> None:
        key = manifest.version, manifest.content_hash
        with self._lock:
            if self._manifests.pop(key, None) is None or not self._path(key).is_file():
                write_atomically(self._path(key), manifest.encode())
            os.utime(self._path(key), ns=(time.time_ns(),) * 2)
            self._manifests[key] = manifest

    def trim(self, count: int, size: int) -> list[Manifest]:
        """Keeps the last used, as far as they number at most `count` and their deltas take at most `size`."""
        with self._lock:
            for key, manifest in reversed(list(self._manifests.items())):
                count, size = count - 1, size - (manifest.delta.size if manifest.delta else 0)
                if count < 0 or size < 0:
                    del self._manifests[key]
                    self._path(key).unlink(missing_ok=True)
            return list(self._manifests.values())

    def _path(self, key: tuple[int, Hash]) -> Path:
        return self._folder / f"{key[0]}-{key[1][2:]}.json"
