"""One small file of a published model, without its weights."""

from collections.abc import Iterable
from contextlib import closing

from prime_common.protocol.base import Address
from prime_common.shardcast.errors import Corrupt, Unavailable
from prime_common.shardcast.fetching.sources import Sources
from prime_common.shardcast.manifest import (
    INDEX_PATH,
    MAX_INDEX_BYTES,
    MAX_MANIFEST_BYTES,
    Shard,
    manifest_path,
    open_index,
    open_manifest,
)


def fetch_small_file(urls: Iterable[str], publisher: Address, name: str) -> bytes:
    """A file of one block that no version changes, such as config.json. Raises Unavailable."""

    def newest(body: memoryview) -> int:
        if not (versions := open_index(bytes(body)).versions):
            raise Corrupt("it has no version yet")
        return max(versions)

    with closing(Sources()) as sources:
        sources.use(urls)
        version = sources.get("the index", INDEX_PATH, MAX_INDEX_BYTES, newest)
        manifest = sources.get(
            f"version {version}",
            manifest_path(version),
            MAX_MANIFEST_BYTES,
            lambda body: open_manifest(bytes(body), version, publisher),
        )
        for file in manifest.files:
            if file.name == name and len(file.digests) == 1:
                shard = Shard(digest=file.digests[0], size=file.size)
                return bytes(sources.shard(manifest.full_version, shard, memoryview(bytearray(file.size))))
    raise Unavailable(f"Version {version} has no small file named {name}.")
