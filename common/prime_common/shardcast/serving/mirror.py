"""A store that mirrors its upstreams and checks everything before it passes it on.

It lists a version as soon as it has the manifest. A shard that a client asks for is fetched at once, and only once
however many ask; the others follow in the background. So a version flows down a tree of relays shard by shard.
"""

import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

import structlog
from prometheus_client import Counter, Gauge

from prime_common.errors import Cancelled, PrimeError
from prime_common.protocol.base import Address, Hash
from prime_common.protocol.signing import hash_bytes
from prime_common.runtime.retrying import Backoff
from prime_common.runtime.threads import start_thread
from prime_common.shardcast.errors import Unavailable
from prime_common.shardcast.fetching.sources import ScoredRelay, Sources
from prime_common.shardcast.fetching.transfer import HttpReply
from prime_common.shardcast.manifest import (
    INDEX_PATH,
    MAX_INDEX_BYTES,
    MAX_MANIFEST_BYTES,
    Digest,
    Index,
    Manifest,
    Shard,
    digest_of,
    document_path,
    manifest_path,
    open_index,
    open_manifest,
    shard_path,
)
from prime_common.shardcast.publishing.store import Store

MAX_DOCUMENTS_BYTES = 4 << 30  # documents are unsigned, so an upstream could otherwise fill the disk
_PREFETCH_THREADS = 3
_LONG_POLL_SECONDS = 10
_POLL_SECONDS = 0.5  # for an upstream that answers a long poll at once, such as nginx
_MEND_SECONDS = 5
_PULL_WAIT_SECONDS = 60
_TRUST_SECONDS = 60  # a failing disk changes no file's date, so a file in demand is hashed again this often

_NEWEST = Gauge("prime_shardcast_newest_version", "The newest version that the relay lists.")
_PENDING = Gauge("prime_shardcast_pending_shards", "Shards waiting to be mirrored or checked.")
_MIRRORED = Counter("prime_shardcast_mirrored_bytes", "Bytes of shards fetched from upstream.")
_FAILURES = Counter("prime_shardcast_mirror_failures", "Attempts to mirror that failed.")

log = structlog.get_logger()


class Mirror:
    """With no `publisher` it takes only documents. `on_index` hears of an upstream's index once those are here."""

    def __init__(
        self,
        store: Store,
        upstreams: Sequence[str],
        publisher: Address | None,
        on_index: Callable[[str, Index], None] = lambda url, index: None,
    ) -> None:
        self._store = store
        self._publisher = publisher
        self._on_index = on_index
        self._stop = threading.Event()
        self._sources = Sources(self._stop)
        self._sources.use(upstreams)
        self.threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._store_id: Digest | None = None
        self._shards: dict[int, dict[Digest, Shard]] = {}
        self._checked: dict[int | None, dict[str, object]] = defaultdict(dict)  # each file's stamp, by version
        self._in_flight: WeakValueDictionary[Digest, threading.Semaphore] = WeakValueDictionary()
        self._wanted: queue.PriorityQueue[tuple[bool, int, int, Digest]] = queue.PriorityQueue()
        # What each upstream keeps: None until it has been asked, and nothing while it is down.
        self._kept: dict[str, set[int] | None] = {source.url: None for source in self._sources.ranked()}
        self._documents_bytes = sum((store.path / document_path(name)).stat().st_size for name in store.documents())
        for version in store.versions():
            if manifest := store.manifest(version):
                if (manifest.signer() or "").lower() != (publisher or "").lower():
                    advice = "Name it with --publisher, or use another folder."
                    raise PrimeError(f"{store.path} mirrors the publisher {manifest.signer()}. {advice}")
                self._track(manifest)
        _PENDING.set_function(self._wanted.qsize)

    def start(self) -> None:
        for source in self._sources.ranked():
            self._spawn(self._follow, source)
        for _ in range(_PREFETCH_THREADS):
            self._spawn(self._prefetch)

    def stop(self) -> None:
        self._stop.set()
        for _ in self.threads:
            self._wanted.put((False, 0, 0, ""))

    def close(self) -> None:
        self.stop()
        for thread in self.threads:
            thread.join()
        self._sources.close()

    def pull(self, version: int | None, name: str) -> None:
        if version is None:
            self._check_document(name)
        elif shard := self._shards.get(version, {}).get(name):
            self._pull_shard(version, shard)

    def _check_document(self, name: Hash) -> None:
        path = self._store.path / document_path(name)
        if path.exists() and not self._is_whole(None, path, hash_bytes):
            self._store.put_document(self._sources.document(name))

    def _pull_shard(self, version: int, shard: Shard) -> None:
        path = self._store.path / shard_path(version, shard.digest)
        with self._lock:
            turn = self._in_flight.setdefault(shard.digest, threading.Semaphore())
        if not turn.acquire(timeout=_PULL_WAIT_SECONDS):
            raise Unavailable("The upstream is slow.")
        try:
            if self._is_whole(version, path, digest_of):
                return
            data = self._sources.shard(version, shard, memoryview(bytearray(shard.size)))
            # Not synced to disk: after a restart, every shard is checked again.
            draft = path.with_name(f".{shard.digest}.part")
            draft.write_bytes(data)
            self._checked[version][shard.digest] = _stamp(draft.replace(path))
            _MIRRORED.inc(shard.size)
        finally:
            turn.release()

    def _is_whole(self, version: int | None, path: Path, hash_of: Callable[[bytes], str]) -> bool:
        """Of a file that is named by its hash."""
        checked = self._checked[version]
        with suppress(FileNotFoundError):
            if (stamp := _stamp(path)) == checked.get(path.name) or hash_of(path.read_bytes()) == path.name:
                checked[path.name] = stamp
                return True
        if checked.pop(path.name, None) or path.exists():
            log.warning("a file is damaged, and is fetched again", path=str(path))
        return False

    def _spawn(self, work: Callable[..., None], *arguments: object) -> None:
        def run() -> None:
            with suppress(Cancelled):
                work(*arguments)

        self.threads.append(start_thread("shardcast-mirror", run))

    def _track(self, manifest: Manifest) -> None:
        """Queues the shards: deltas before full checkpoints, and new versions before old."""
        self._store_id = manifest.store_id
        shards = manifest.shards()
        self._shards[manifest.version] = {shard.digest: shard for shard in shards}
        delta_shards = len(manifest.delta.shards) if manifest.delta else 0
        for position, shard in enumerate(shards):
            self._wanted.put((position >= delta_shards, -manifest.version, position, shard.digest))
        _NEWEST.set(max(self._shards))

    def _prefetch(self) -> None:
        failed: list[tuple[bool, int, int, Digest]] = []
        retry_at = 0.0
        while not self._stop.is_set():
            # Failed shards are set aside for a while, so that one that no upstream has does not hold up the rest.
            if failed and time.monotonic() >= retry_at:
                while failed:
                    self._wanted.put(failed.pop())
            try:
                item = self._wanted.get(timeout=1 if failed else None)
            except queue.Empty:
                continue
            try:
                self.pull(-item[1], item[3])
            except (Unavailable, OSError) as error:
                _FAILURES.inc()
                if not failed:
                    log.warning("cannot mirror a shard yet", version=-item[1], cause=str(error))
                    retry_at = time.monotonic() + 5
                failed.append(item)
                self._sources.pause(0.1)

    def _follow(self, source: ScoredRelay) -> None:
        def read(reply: HttpReply) -> tuple[Index | None, str | None]:
            return open_index(bytes(reply.body)) if reply.status == 200 else None, reply.etag

        index, etag, failing, backoff = Index(), None, False, Backoff(limit_seconds=5)
        mend_at = 0.0
        while True:
            asked = time.monotonic()
            headers = {"If-None-Match": etag, "Prefer": f"wait={_LONG_POLL_SECONDS}"} if etag else None
            try:
                latest, new_etag = self._sources.ask(source, INDEX_PATH, MAX_INDEX_BYTES, read, headers=headers)
                changed = latest not in (None, index)
                if changed or not etag or time.monotonic() >= mend_at:
                    self._mend()
                    self._copy(source, latest or index)
                    self._on_index(source.url, latest or index)
                    mend_at = time.monotonic() + _MEND_SECONDS
                if latest:
                    index, etag = latest, new_etag
                self._prune()
            except Cancelled:
                return
            except (PrimeError, OSError) as error:
                _FAILURES.inc()
                if not failing:
                    log.warning("cannot follow an upstream", cause=str(error))
                self._kept[source.url] = set()
                etag, failing = None, True
                self._sources.pause(backoff.delay())
                continue
            failing = False
            backoff.reset()
            self._sources.pause(0.01 if changed else max(0, asked + _POLL_SECONDS - time.monotonic()))

    def _mend(self) -> None:
        """A version whose folder has gone is forgotten, so that it is copied again."""
        with self._lock:
            self._store.mend()
            self._forget(self._shards.keys() - set(self._store.versions()))

    def _forget(self, versions: Iterable[int]) -> None:
        for version in versions:
            self._shards.pop(version, None)
            self._checked.pop(version, None)

    def _copy(self, source: ScoredRelay, index: Index) -> None:
        self._kept[source.url] = set(index.versions)
        # Oldest first, so that a listed version is never without the ones that it is rebuilt from.
        for version in sorted(set(index.versions) - set(self._shards)):
            self._copy_manifest(source, version)
        for document_hash in set(index.documents) - set(self._store.documents()):
            if self._documents_bytes >= MAX_DOCUMENTS_BYTES:
                log.error("the relay holds too many documents, and mirrors no more")
                break
            data = self._sources.document(document_hash)
            self._store.put_document(data)
            self._documents_bytes += max(len(data), 64 << 10)

    def _copy_manifest(self, source: ScoredRelay, version: int) -> None:
        if (publisher := self._publisher) is None:
            raise PrimeError(f"{source.url} has one publisher's versions, and no runs. Name it with --publisher.")
        manifest = self._sources.ask(
            source,
            manifest_path(version),
            MAX_MANIFEST_BYTES,
            lambda reply: open_manifest(bytes(reply.body), version, publisher, self._store_id),
        )
        with self._lock:
            if version in self._shards or self._store_id not in (None, manifest.store_id):
                return
            # Known before it is listed, because a client may ask for a shard at once.
            self._shards[version] = {shard.digest: shard for shard in manifest.shards()}
            try:
                self._store.put_manifest(manifest)
            except OSError:
                del self._shards[version]
                raise
            self._track(manifest)
        log.info("mirroring", version=version, update_bytes=manifest.update_bytes)

    def _prune(self) -> None:
        """Keeps what any upstream keeps. While they are all down or behind, it keeps everything."""
        with self._lock:
            views = list(self._kept.values())
            kept = {version for view in views for version in view or ()}
            if None in views or max(self._shards, default=-1) not in kept or kept.issuperset(self._shards):
                return
            self._forget(self._store.prune(1, kept))


def _stamp(path: Path) -> object:
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, time.monotonic() // _TRUST_SECONDS
