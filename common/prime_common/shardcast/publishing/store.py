"""A store: a folder of static files that any web server can serve.

A version exists once its folder has been renamed into `versions/`, so a kill or a full disk leaves the others whole.
"""

import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import structlog
from filelock import FileLock

from prime_common.errors import PrimeError, TooNew
from prime_common.protocol.base import Hash
from prime_common.protocol.signing import Key, hash_bytes
from prime_common.runtime.files import sync_folder, take_lock, write_atomically
from prime_common.shardcast.errors import Corrupt
from prime_common.shardcast.folder import ModelFolder
from prime_common.shardcast.manifest import (
    INDEX_PATH,
    MAX_DOCUMENT_BYTES,
    Delta,
    Index,
    Manifest,
    document_path,
    manifest_path,
)
from prime_common.shardcast.publishing.latest import LatestBlocks
from prime_common.shardcast.publishing.writer import Progress, VersionWriter

FULL_EVERY = 10
_HASH_GLOB = "0x" + "[0-9a-f]" * 64
_TRASH = ".trash"
_SPARE = ".manifest.json"  # a second copy: no later version can be published or pruned without the manifest

log = structlog.get_logger()


class Store:
    """Safe across threads and processes. One of them publishes at a time."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)

    def versions(self) -> list[int]:
        names = {path.parent.name for path in self.path.glob("versions/*/*manifest.json")}
        return sorted(int(name) for name in names if re.fullmatch(r"0|[1-9][0-9]*", name))

    def manifest(self, version: int) -> Manifest | None:
        path = self.path / manifest_path(version)
        try:
            return Manifest.decode(path.read_bytes(), str(path))
        except TooNew:
            raise
        except (PrimeError, FileNotFoundError) as error:
            with suppress(PrimeError, FileNotFoundError):
                return Manifest.decode(path.with_name(_SPARE).read_bytes())
            if isinstance(error, FileNotFoundError):
                return None
            raise

    def mend(self) -> None:
        """Writes the index again if it is damaged, and each manifest's two copies if one of them is."""
        with self._changing():
            for version in self.versions():
                path = self.path / manifest_path(version)
                first, spare = _read(path), _read(path.with_name(_SPARE))
                if first != spare and (manifest := self.manifest(version)):
                    if first != manifest.encode():
                        log.warning("mended a damaged manifest", path=str(path))
                    _write_manifest(path.parent, manifest)

    def newest(self) -> Manifest | None:
        if not self.path.is_dir():
            return None
        # Taking the lock also repairs the index, if a publisher was killed just before writing it.
        with self._changing():
            versions = self.versions()
            return self.manifest(versions[-1]) if versions else None

    def publish(
        self, model_dir: Path | str, key: Key, full_every: int = FULL_EVERY, progress: Progress | None = None
    ) -> Manifest:
        """Adds the next version, as a delta. It is also stored in full once the last full one is `full_every` old."""
        folder = ModelFolder(Path(model_dir))
        with self._draft() as draft:
            last = self.newest()
            if last and last.signer() != key.address:
                raise PrimeError(f"{self.path} is published by {last.signer()}. Use that wallet, or another store.")
            writer = VersionWriter(folder, draft, LatestBlocks(self.path), progress)
            version = last.version + 1 if last else 0
            delta = self._write_delta(writer, last) if last else None
            if last and delta and version - last.full_version < full_every:
                full_version = last.full_version
            else:
                full_version = version
                if not delta:
                    for unused in draft.iterdir():
                        unused.unlink()
                writer.write_full()
            manifest = Manifest(
                store_id=last.store_id if last else secrets.token_hex(32),
                version=version,
                files=folder.describe(writer.digests),
                full_version=full_version,
                delta=delta,
            ).signed_by(key)
            _write_manifest(draft, manifest)
            self.add_version(version, draft)
        return manifest

    def add_version(self, version: int, draft: Path) -> None:
        """Moves in a folder of this store that holds the manifest and every shard, all synced."""
        folder = self.path / "versions" / str(version)
        with self._changing():
            folder.parent.mkdir(exist_ok=True)
            if not (folder / "manifest.json").exists():
                shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
            sync_folder(folder.parent)

    def prune(self, keep_last: int, needed: Collection[int] = ()) -> list[int]:
        """Keeps the last versions, the needed ones, and all that those are rebuilt from. Returns what it removed."""
        if keep_last < 1:
            raise PrimeError("A store keeps at least its newest version.")
        with self._changing():
            versions = self.versions()
            kept: set[int] = set()
            for version in sorted({*versions[-keep_last:], *needed}, reverse=True):
                if version not in kept and (manifest := self.manifest(version)):
                    kept.update(range(manifest.full_version, version + 1))
            self._discard(removed := sorted(set(versions) - kept))
        self._empty_trash()
        return removed

    def drop_from(self, first: int) -> None:
        """Removes that version and all later ones. Only for a store whose versions nobody relies on."""
        with self._changing():
            self._discard([version for version in self.versions() if version >= first])
        self._empty_trash()

    def put_document(self, data: bytes) -> Hash:
        """Stores a small file for good, under its Keccak hash."""
        if len(data) > MAX_DOCUMENT_BYTES:
            raise PrimeError(f"A document has at most {MAX_DOCUMENT_BYTES >> 20} MiB; this one has {len(data)} bytes.")
        document_hash = hash_bytes(data)
        with self._changing():
            if self.document(document_hash) != data:
                write_atomically(self.path / document_path(document_hash), data)
        return document_hash

    def document(self, document_hash: Hash) -> bytes | None:
        return _read(self.path / document_path(document_hash))

    def documents(self) -> list[Hash]:
        return sorted(path.name for path in self.path.glob(f"documents/{_HASH_GLOB}"))

    def runs(self) -> list[Hash]:
        """The runs of a pool with a charter. Each has a store of its own, in this one."""
        return sorted(path.name for path in self.path.glob(f"runs/{_HASH_GLOB}") if path.is_dir())

    def add_run(self, name: Hash, kept_at: Path | None = None) -> "Store":
        """With `kept_at`, it is a link to that store, which still holds if a folder above both is moved."""
        path = self.path / "runs" / name
        with self._changing():
            path.parent.mkdir(exist_ok=True)
            if kept_at is None:
                path.mkdir(exist_ok=True)
            elif path.resolve() != kept_at.resolve():
                _remove(path)
                path.symlink_to(os.path.relpath(kept_at.resolve(), path.parent.resolve()))
        return Store(path)

    def drop_run(self, name: Hash) -> None:
        """A store that is only linked stays where it is."""
        with self._changing():
            _remove(self.path / "runs" / name)

    def put_manifest(self, manifest: Manifest) -> None:
        """For a relay, which lists a version before it has the shards."""
        with self._changing():
            _write_manifest((self.path / manifest_path(manifest.version)).parent, manifest)

    def _discard(self, versions: list[int]) -> None:
        """Newest first, so that a kill leaves no version without the ones that it is rebuilt from."""
        for version in reversed(versions):
            (self.path / _TRASH).mkdir(exist_ok=True)
            (self.path / "versions" / str(version)).rename(self.path / _TRASH / secrets.token_hex(8))

    def _empty_trash(self) -> None:
        for folder in (self.path / _TRASH).glob("*"):
            shutil.rmtree(folder, ignore_errors=True)

    def _write_delta(self, writer: VersionWriter, last: Manifest) -> Delta | None:
        try:
            chain = [self.manifest(version) for version in range(last.full_version, last.version + 1)]
            if None in chain:
                raise Corrupt("a manifest is missing")
            return writer.write_delta(self.path, [manifest for manifest in chain if manifest])
        except (Corrupt, FileNotFoundError) as error:
            log.warning("cannot rebuild the last version; publishing in full", version=last.version, cause=str(error))
            return None

    @contextmanager
    def _draft(self) -> Iterator[Path]:
        (self.path / "versions").mkdir(parents=True, exist_ok=True)
        draft = self.path / ".draft"
        if_taken = f"Another process is publishing to {self.path}. Wait for it to finish."
        with take_lock(self.path / ".publish.lock", if_taken):
            try:
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                yield draft
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Holds the store's lock, and brings the index up to date before it lets go."""
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / ".index.lock"):
            yield
            path = self.path / INDEX_PATH
            runs = tuple(self.runs()) or None
            index = Index(versions=tuple(self.versions()), documents=tuple(self.documents()), runs=runs).encode()
            if _read(path) != index:
                write_atomically(path, index)


def _remove(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def _write_manifest(folder: Path, manifest: Manifest) -> None:
    for name in ("manifest.json", _SPARE):
        write_atomically(folder / name, manifest.encode())
