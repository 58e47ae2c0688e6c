"""Copies a publisher's version into another store. Unlike a relay, that store lists it only once it is whole."""

import os
from collections.abc import Callable
from contextlib import closing

from prime_common.runtime.files import write_atomically
from prime_common.shardcast.manifest import Manifest, Shard, digest_of
from prime_common.shardcast.sources import Sources
from prime_common.shardcast.store import Store
from prime_common.shardcast.threads import DOWNLOAD_THREADS, map_in_order, scratch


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
