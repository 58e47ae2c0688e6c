"""Copies a publisher's version into another store. Unlike a relay, that store lists it only once it is whole."""

import os
from collections.abc import Callable
from contextlib import closing

from prime_common.protocol.base import Address
from prime_common.runtime.files import write_atomically
from prime_common.shardcast.fetching.sources import Sources
from prime_common.shardcast.manifest import (
    INDEX_PATH,
    MAX_INDEX_BYTES,
    MAX_MANIFEST_BYTES,
    Digest,
    Manifest,
    Shard,
    digest_of,
    manifest_path,
    open_index,
    open_manifest,
)
from prime_common.shardcast.publishing.store import Store
from prime_common.shardcast.threads import DOWNLOAD_THREADS, map_in_order, scratch


def fetch_manifest(sources: Sources, version: int, publisher: Address, store_id: Digest | None = None) -> Manifest:
    return sources.get(
        f"the manifest of version {version}",
        manifest_path(version),
        MAX_MANIFEST_BYTES,
        lambda body: open_manifest(bytes(body), version, publisher, store_id),
    )


def follow_store(store: Store, sources: Sources, publisher: Address, before_drop: Callable[[int], object]) -> None:
    """Leaves `store` at the source's newest version, or ahead of it on the same line.

    `before_drop` is given the first version that it has to drop or copy, if there is one.
    """
    index = sources.get("the list of versions", INDEX_PATH, MAX_INDEX_BYTES, lambda body: open_index(bytes(body)))
    newest, own = max(index.versions, default=-1), store.versions()
    if newest < min(own, default=0):
        return
    if (last := fetch_manifest(sources, newest, publisher)) == store.manifest(newest):
        return
    earlier = range(last.full_version, newest)
    chain = [*(fetch_manifest(sources, version, publisher, last.store_id) for version in earlier), last]
    first = next(manifest.version for manifest in chain if manifest != store.manifest(manifest.version))
    before_drop(first)
    store.drop_from(first)
    for manifest in chain[first - last.full_version :]:
        copy_version(store, sources, manifest, lambda _: None)


def copy_version(store: Store, sources: Sources, manifest: Manifest, count: Callable[[int], object]) -> None:
    """The caller has checked the manifest. After a failure or a kill, it fetches only the shards that it lacks.

    `count` is given the size of each shard that is in place. One process at a time may copy into a store.
    """
    draft, shards = store.path / ".incoming", {shard.digest: shard for shard in manifest.shards()}
    draft.mkdir(parents=True, exist_ok=True)
    for path in draft.iterdir():
        if path.name not in shards:
            path.unlink()

    def copy(shard: Shard) -> int:
        with (draft / shard.digest).open("a+b") as file:
            file.seek(0)
            if digest_of(file.read()) != shard.digest:
                file.truncate(0)
                file.write(sources.shard(manifest.version, shard, scratch("shard")))
                file.flush()
            os.fsync(file.fileno())
        return shard.size

    with closing(map_in_order(copy, shards.values(), DOWNLOAD_THREADS)) as sizes:
        for size in sizes:
            count(size)
    write_atomically(draft / "manifest.json", manifest.encode())
    store.add_version(manifest.version, draft)
