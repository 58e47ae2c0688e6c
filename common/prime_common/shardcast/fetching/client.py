"""Brings a version into a local folder, by the cheapest route, and checks every block of it."""

import os
import queue
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import structlog

from prime_common.errors import Cancelled, PrimeError
from prime_common.protocol.base import Address, Hash
from prime_common.runtime.files import write_atomically
from prime_common.runtime.retrying import Backoff
from prime_common.runtime.threads import start_thread
from prime_common.shardcast.delta import Patches
from prime_common.shardcast.errors import Corrupt, Unavailable
from prime_common.shardcast.fetching.cache import Cache
from prime_common.shardcast.fetching.route import Route, cheapest_route
from prime_common.shardcast.fetching.sources import ScoredRelay, Sources
from prime_common.shardcast.folder import ModelFolder, read_block, write_block
from prime_common.shardcast.manifest import (
    INDEX_PATH,
    MAX_INDEX_BYTES,
    MAX_MANIFEST_BYTES,
    Block,
    Digest,
    Index,
    Manifest,
    Shard,
    blocks_of,
    digest_of,
    manifest_path,
    open_index,
    open_manifest,
)
from prime_common.shardcast.publishing.writer import Progress
from prime_common.shardcast.threads import CPU_THREADS, DOWNLOAD_THREADS, map_in_order, scratch

_STRAGGLER_SECONDS = 2.0

Result = TypeVar("Result")

log = structlog.get_logger()


class Client:
    """Blocking and thread-safe. It owns `cache_dir` until it is closed.

    A returned folder lasts until `keep` other versions have been fetched. Setting `stop` makes every call raise
    Cancelled. `progress` gets the bytes downloaded and the bytes to download, in the thread that called, first
    before any shard is asked for; what it raises ends the fetch.
    """

    def __init__(
        self,
        cache_dir: Path | str,
        relays: Sequence[str] | Callable[[], Iterable[str]],
        publisher: Address,
        keep: int = 3,
        stop: threading.Event | None = None,
        progress: Progress | None = None,
    ) -> None:
        if keep < 1:
            raise PrimeError("A client keeps at least one version.")
        self._keep = keep
        self._relays = relays if callable(relays) else lambda: relays
        self._publisher = publisher
        self._progress = progress or (lambda *_: None)
        self._sources = Sources(stop)
        self._cache = Cache(Path(cache_dir))
        self._building = threading.Lock()
        self._advancing = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._sources.close()
        with self._building:
            self._cache.close()

    @property
    def bytes_downloaded(self) -> int:
        return self._sources.bytes_downloaded

    def fetch(self, version: int, expected_hash: Hash, wait_seconds: float = 30) -> Path:
        """Any version that the relays keep. Raises Unavailable after `wait_seconds` in which no shard arrived."""
        return self._cache.find(expected_hash) or retry(
            self._sources, self._relays, wait_seconds, lambda: self._build(self._manifest(version, expected_hash))
        )

    def fetch_newest(self, wait_seconds: float = 30) -> tuple[Manifest, Path]:
        """The newest version that any relay proves, and never one older than this folder has been given before."""

        def attempt() -> tuple[Manifest, Path]:
            failure = Unavailable()
            for manifest in self._newest_offers():
                try:
                    path = self._build(manifest)
                except Unavailable as error:  # a relay can show a real manifest and hold back its shards
                    failure = error
                    continue
                self._advance(manifest)
                return manifest, path
            raise failure

        return retry(self._sources, self._relays, wait_seconds, attempt)

    def _manifest(self, version: int, expected_hash: Hash) -> Manifest:
        def check(body: memoryview) -> Manifest:
            manifest = open_manifest(bytes(body), version, self._publisher)
            if manifest.content_hash != expected_hash:
                raise Corrupt(f"its version {version} is {manifest.content_hash}, not {expected_hash}")
            return manifest

        return self._sources.get(f"version {version}", manifest_path(version), MAX_MANIFEST_BYTES, check)

    def _seen(self) -> Manifest | None:
        path = self._cache.path / "newest.json"
        seen = Manifest.decode(path.read_bytes(), str(path)) if path.is_file() else None
        if seen and (seen.signer() or "").lower() != self._publisher.lower():
            raise PrimeError(f"{self._cache.path} follows the publisher {seen.signer()}. Use another folder.")
        return seen

    def _advance(self, manifest: Manifest) -> None:
        with self._advancing:
            seen = self._seen()
            if not seen or seen.version < manifest.version:
                write_atomically(self._cache.path / "newest.json", manifest.encode())

    def _index(self, source: ScoredRelay) -> Index:
        return self._sources.ask(source, INDEX_PATH, MAX_INDEX_BYTES, lambda reply: open_index(bytes(reply.body)))

    def _newest_offers(self) -> list[Manifest]:
        """Asks every relay at once, so that one with an old version hides nothing. The newest offer comes first."""
        seen = self._seen()
        answers: queue.SimpleQueue[tuple[ScoredRelay, Manifest | Exception]] = queue.SimpleQueue()

        def ask(source: ScoredRelay) -> None:
            try:
                version = max(self._index(source).versions, default=-1)
                if version < 0:
                    raise Unavailable(f"{source.url} has none yet.")
                if seen and version < seen.version:
                    raise Unavailable(f"{source.url} is at version {version}, a rollback from {seen.version}.")
                store_id = seen.store_id if seen else None
                manifest = self._sources.ask(
                    source,
                    manifest_path(version),
                    MAX_MANIFEST_BYTES,
                    lambda reply: open_manifest(bytes(reply.body), version, self._publisher, store_id),
                )
                answers.put((source, manifest))
            except Exception as error:
                answers.put((source, error))

        sources = self._sources.ranked()
        for source in sources:
            start_thread("shardcast-ask", partial(ask, source))
        offers: dict[str, Manifest] = {}
        causes = []
        with suppress(queue.Empty):
            for _ in sources:
                source, answer = answers.get(timeout=_STRAGGLER_SECONDS if offers else None)
                if isinstance(answer, Manifest):
                    offers[source.url] = answer
                elif isinstance(answer, Unavailable):
                    causes.append(str(answer))
                else:
                    raise answer
        if not offers:
            raise Unavailable(f"Cannot get the newest version. {' '.join(causes[:5]) or 'No relay is listed.'}")
        newest = sorted(set(offers.values()), key=lambda manifest: -manifest.version)
        for source in sources:
            if offers.get(source.url) != newest[0]:
                source.rest(5)
        return newest

    def _build(self, target: Manifest) -> Path:
        with self._building:
            if self._sources.stopped():
                raise Cancelled
            pruned: set[int] = set()
            while not (path := self._cache.find(target.content_hash)):
                route = self._plan(target, pruned)
                try:
                    self._follow(route, target)
                except Unavailable:
                    if not (gone := self._pruned_steps(route, target)):
                        raise
                    pruned |= gone
                except (Corrupt, FileNotFoundError) as error:
                    # Every shard matched its signed hash, so either the base is damaged or the publisher is at fault.
                    if not route.base_is_cached or self._cache.recheck(route.base.content_hash):
                        raise PrimeError(f"Version {target.version} cannot be rebuilt as published: {error}.") from None
                else:
                    self._tidy(route, target)
            return path

    def _tidy(self, route: Route, target: Manifest) -> None:
        self._cache.tidy(self._keep, route.stepping_stone(target))

    def _pruned_steps(self, route: Route, target: Manifest) -> set[int]:
        """The route's deltas that a relay has pruned although it has the target. The route must be planned anew."""
        optional = {step.version for step in route.steps} - set(range(target.full_version + 1, target.version + 1))
        for source in self._sources.ranked() if optional else ():
            with suppress(Unavailable):
                kept = self._index(source).versions
                if target.version in kept and (gone := optional.difference(kept)):
                    return gone
        return set()

    def _plan(self, target: Manifest, pruned: set[int]) -> Route:
        known = {target.version: target}

        def parent_of(child: Manifest) -> Manifest:
            assert child.delta
            version = child.version - 1
            if version not in known or known[version].content_hash != child.delta.base:
                known[version] = self._manifest(version, child.delta.base)
            return known[version]

        cached, drafted = self._cache.manifests(), self._cache.drafted_bytes()
        return cheapest_route(target, cached, drafted, parent_of, pruned, self._missing_bytes)

    def _missing_bytes(self, step: Manifest) -> int:
        return step.delta.size if step.delta else 0

    def _counter(self, total: int) -> Callable[[int], None]:
        done = 0

        def count(size: int) -> None:
            nonlocal done
            done += size
            self._progress(done, total)

        count(0)
        return count

    def _follow(self, route: Route, target: Manifest) -> None:
        shards = route.shards
        total = sum(shard.size for _, shard in shards) + (0 if route.base_is_cached else route.base.full_bytes)
        count = self._counter(total)
        self._download_deltas(shards, count)
        if not route.base_is_cached:
            # Kept as a version of its own, so that the download resumes even if the target has moved on by then.
            def download(block: Block, digest: Digest, buffer: memoryview) -> memoryview:
                return self._sources.shard(route.base.version, Shard(digest=digest, size=block.size), buffer)

            self._assemble(route.base, download, DOWNLOAD_THREADS, count)
        if route.base.content_hash == target.content_hash:
            return
        patches = Patches((self._cache.shard(shard.digest) for _, shard in shards), route.backwards)
        base_folder = self._cache.folder(route.base.content_hash)
        base_blocks = {block.key: block for block in blocks_of(route.base.files)}

        def rebuild(block: Block, digest: Digest, buffer: memoryview) -> memoryview:
            filled = len(read_block(base_folder, base_blocks[block.key], buffer)) if block.key in base_blocks else 0
            if digest_of(data := patches.apply(block, buffer, filled)) != digest:
                raise Corrupt(f"block {block.number} of {block.name} does not match its hash")
            return data

        self._assemble(target, rebuild, CPU_THREADS, lambda _: None)

    def _download_deltas(self, shards: Iterable[tuple[int, Shard]], count: Callable[[int], None]) -> None:
        with closing(map_in_order(lambda item: len(self._read_delta(*item)), set(shards), DOWNLOAD_THREADS)) as sizes:
            for size in sizes:
                count(size)

    def _read_delta(self, version: int, shard: Shard) -> bytes:
        """The shard's checked bytes, which are also on disk afterwards."""
        if self._sources.stopped():
            raise Cancelled
        path = self._cache.shard(shard.digest)
        with suppress(FileNotFoundError):
            if digest_of(data := path.read_bytes()) == shard.digest:
                return data
            log.warning("a cached delta is damaged", path=str(path))
        data = bytes(self._sources.shard(version, shard, memoryview(bytearray(shard.size))))
        self._cache.make_folders()
        # Never emptied first: another thread may have mended it in the meantime, and be reading it.
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
            file.write(data)
            file.truncate()
        return data

    def _assemble(
        self,
        manifest: Manifest,
        checked_block: Callable[[Block, Digest, memoryview], memoryview],
        threads: int,
        count: Callable[[int], None],
    ) -> None:
        draft, resumed = self._cache.open_draft(manifest)
        digests = blocks_of(manifest.files)

        def place(block: Block) -> int:
            if self._sources.stopped():
                raise Cancelled
            buffer = scratch("block")
            if not resumed or digest_of(read_block(draft, block, buffer)) != digests[block]:
                write_block(draft, block, checked_block(block, digests[block], buffer))
            return block.size

        with closing(map_in_order(place, digests, threads)) as sizes:
            for size in sizes:
                count(size)
        try:
            if ModelFolder(draft).blocks != list(digests):
                raise PrimeError("Its manifest misstates the size of a header.")
        except PrimeError as error:
            shutil.rmtree(draft)
            raise PrimeError(f"Version {manifest.version} is refused; tell its publisher. {error}") from None
        self._cache.commit(draft, manifest)


def fetch_document(
    urls: Iterable[str], document_hash: Hash, wait_seconds: float = 0, stop: threading.Event | None = None
) -> bytes:
    """The document with this Keccak hash, from whichever relay has it."""
    relays = list(urls)
    with closing(Sources(stop)) as sources:
        return retry(sources, lambda: relays, wait_seconds, lambda: sources.document(document_hash))


def retry(
    sources: Sources, relays: Callable[[], Iterable[str]], wait_seconds: float, attempt: Callable[[], Result]
) -> Result:
    deadline = time.monotonic() + wait_seconds
    backoff = Backoff(0.05, 2)
    while True:
        shards_before = sources.shards_downloaded
        sources.use(relays())
        try:
            return attempt()
        except Unavailable:
            if sources.shards_downloaded > shards_before:
                deadline = time.monotonic() + wait_seconds
            if time.monotonic() >= deadline:
                raise
        sources.pause(min(backoff.delay(), max(0, deadline - time.monotonic())))
