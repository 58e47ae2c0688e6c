"""A client for a process that holds the model in memory: it keeps deltas, and makes a folder only when it must."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import structlog

from prime_common.protocol.base import Address, Hash
from prime_common.shardcast.errors import Corrupt, Unavailable
from prime_common.shardcast.fetching.client import Client, retry
from prime_common.shardcast.fetching.route import Route, delta_shards
from prime_common.shardcast.fetching.trail import Trail
from prime_common.shardcast.fetching.update import TensorLayout, Update, differ_only_in_weights, read_layout
from prime_common.shardcast.manifest import Digest, Manifest, Shard, digest_of, open_manifest
from prime_common.shardcast.publishing.writer import Progress

# A restart applies fewer deltas than this to its full copy.
COPY_EVERY = 20

log = structlog.get_logger()


class Follower(Client):
    """It takes no more disk than a Client: one of its `keep` full copies gives way to the deltas.

    Clear `in_place` for an engine that cannot be patched. Then `prefetch` makes folders, and no delta is kept.
    """

    def __init__(
        self,
        cache_dir: Path,
        relays: Sequence[str] | Callable[[], Iterable[str]],
        publisher: Address,
        keep: int,
        stop: threading.Event | None = None,
        progress: Progress | None = None,
        wait_seconds: float = 30,
    ) -> None:
        super().__init__(cache_dir, relays, publisher, keep, stop, progress)
        self.in_place = True
        self._wait_seconds = wait_seconds
        self._trail = Trail(self._cache.path / "trail", publisher)
        self._pin = threading.RLock()
        self._layouts: dict[Digest, TensorLayout | None] = {}  # by the hash of the header
        self._proven: deque[object] = deque(maxlen=4 * COPY_EVERY)

    def prefetch(self, version: int, expected_hash: Hash) -> None:
        """Downloads all that the version needs. If the trail has it, this waits for no other download."""
        known = self._trail.manifests().get((version, expected_hash))
        if self.in_place and known and not self._missing_bytes(known):
            return
        if self._cache.find(expected_hash):
            return
        with self._pin:
            if not self.in_place or not retry(
                self._sources, self._relays, self._wait_seconds, lambda: self._gather(version, expected_hash)
            ):
                self.fetch(version, expected_hash, self._wait_seconds)

    @contextmanager
    def using(self, version: int, expected_hash: Hash) -> Iterator[Path]:
        """The version's folder, made now if need be. No download can evict it until the block ends.

        Raises Corrupt at the end if its files changed meanwhile, since what the block read may be wrong.
        """
        with self._pin:
            yield self.fetch(version, expected_hash, self._wait_seconds)
            if not self._cache.find(expected_hash):
                raise Corrupt(f"Version {version} was damaged on disk while it was read. It is fetched again.")

    def patch(self, apply: Callable[[Update], None], loaded: Hash, version: int, expected_hash: Hash) -> bool:
        """Has `apply` turn the weights of `loaded` into those of a prefetched version.

        After False, the weights may be of no version at all, and the caller must load a folder.
        """
        try:
            self._sources.use(self._relays())
            if (update := self._update(loaded, self._manifest(version, expected_hash))) is None:
                return False
            apply(update)
        except (Corrupt, Unavailable, OSError) as error:
            log.warning("cannot patch the weights, so they are loaded whole", version=version, cause=str(error))
            return False
        claim = _claim(loaded, expected_hash, update.shards, update.backwards)
        if update.proven and claim not in self._proven:
            self._proven.append(claim)
        return update.proven

    def _gather(self, version: int, expected_hash: Hash) -> bool:
        """Downloads the deltas from a full copy to the version. False if it is time for a new full copy."""
        with self._building:
            target = self._manifest(version, expected_hash)
            route = self._plan(target, set())
            size = sum(shard.size for _, shard in route.shards)
            if not route.base_is_cached or len(route.steps) >= COPY_EVERY or 2 * size > target.full_bytes:
                return False
            if not differ_only_in_weights(route.base, target) or self._layouts_of(target) is None:
                return False
            if not self._cache.find(route.base.content_hash):  # damaged, and a restart would need it
                return False
            missing = [item for item in route.shards if not self._has(item[1])]
            try:
                self._download_deltas(missing, self._counter(sum(shard.size for _, shard in missing)))
            except Unavailable:
                if self._pruned_steps(route, target):
                    return False
                raise
            self._tidy(route, target)
            return True

    def _update(self, loaded: Hash, target: Manifest) -> Update | None:
        known = [manifest for (_, content), manifest in self._trail.manifests().items() if content == loaded]
        if (cached := self._cache.manifests().get(loaded)) and cached.content_hash == loaded:
            known.append(cached)
        start = min(known, key=lambda manifest: abs(manifest.version - target.version), default=None)
        if start is None or abs(start.version - target.version) > COPY_EVERY:
            return None
        if not differ_only_in_weights(start, target) or (layouts := self._layouts_of(target)) is None:
            return None
        older, newer = sorted((start, target), key=lambda manifest: manifest.version)
        steps, claims = [], []
        while newer.version > older.version and (delta := newer.delta):
            steps.append(newer)
            claims.append(_claim(delta.base, newer.content_hash, delta_shards([newer])))
            newer = older if delta.base == older.content_hash else self._manifest(newer.version - 1, delta.base)
        if newer.content_hash != older.content_hash:
            return None
        shards, backwards = delta_shards(steps), start.version > target.version
        whole = _claim(loaded, target.content_hash, shards, backwards)
        proven = whole in self._proven or all(claim in self._proven for claim in claims)
        return Update(target, layouts, shards, backwards, self._read_delta, self.using, proven)

    def _layouts_of(self, manifest: Manifest) -> dict[str, TensorLayout] | None:
        """None unless all its weights are bf16, and a full copy here has the same headers."""
        layouts = {}
        for file in manifest.files:
            if not file.header_bytes:
                continue
            digest = file.digests[0]
            for content in () if digest in self._layouts else self._cache.manifests():
                try:
                    with (self._cache.folder(content) / file.name).open("rb") as handle:
                        header = handle.read(file.header_bytes)
                except FileNotFoundError:
                    continue
                if digest_of(header) == digest:
                    self._layouts[digest] = read_layout(header)
            if (layout := self._layouts.get(digest)) is None:
                return None
            layouts[file.name] = layout
        return layouts

    def _manifest(self, version: int, expected_hash: Hash) -> Manifest:
        if known := self._trail.manifests().get((version, expected_hash)):
            return known
        if cached := self._cache.manifests().get(expected_hash):
            with suppress(Corrupt):
                if open_manifest(cached.encode(), version, self._publisher).content_hash == expected_hash:
                    return cached
        return super()._manifest(version, expected_hash)

    def _missing_bytes(self, step: Manifest) -> int:
        return sum(shard.size for _, shard in delta_shards([step]) if not self._has(shard))

    def _has(self, shard: Shard) -> bool:
        try:
            return self._cache.shard(shard.digest).stat().st_size == shard.size
        except FileNotFoundError:
            return False

    def _tidy(self, route: Route, target: Manifest) -> None:
        if not self.in_place:
            self._trail.trim(0, 0)
            super()._tidy(route, target)
            return
        for manifest in (*route.steps, target):
            self._trail.use(manifest)
        kept = self._trail.trim(COPY_EVERY + self._keep, target.full_bytes)
        spared = {shard.digest for _, shard in delta_shards(kept)}
        self._cache.tidy(max(1, self._keep - 1), route.stepping_stone(target), spared)


def _claim(start: Hash, end: Hash, shards: Sequence[tuple[int, Shard]], backwards: bool = False) -> object:
    """That adding these shards to the older version gives the newer. So taking them from the newer gives the older."""
    older, newer = (end, start) if backwards else (start, end)
    return older, newer, tuple(shards)
