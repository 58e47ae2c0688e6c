"""Writes one version's shards into a draft folder."""

import os
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path

from prime_common.errors import PrimeError
from prime_common.shardcast.delta import Patches, make_record, pack_shards
from prime_common.shardcast.errors import Corrupt
from prime_common.shardcast.folder import ModelFolder, read_block, read_range
from prime_common.shardcast.manifest import Block, Delta, Digest, Manifest, Shard, blocks_of, digest_of, shard_path
from prime_common.shardcast.publishing.latest import LatestBlocks
from prime_common.shardcast.threads import CPU_THREADS, map_in_order, scratch

# A larger delta saves a follower little, and nearly doubles a newcomer's download.
_WORTHWHILE_SHARE = 0.9

# Called with the bytes done and the bytes in all.
Progress = Callable[[int, int], None]


class _StoredVersion:
    def __init__(self, store: Path, chain: Sequence[Manifest], latest: LatestBlocks) -> None:
        """`chain` runs from a full version to the one to read."""
        self._full = {
            block.key: (store / shard_path(chain[0].version, digest), block.size, digest)
            for block, digest in blocks_of(chain[0].files).items()
        }
        deltas = [
            (store / shard_path(manifest.version, shard.digest), shard.digest)
            for manifest in chain[1:]
            if manifest.delta
            for shard in manifest.delta.shards
        ]
        # Check the stored shards even if the cache has the version: clients have only the shards to rebuild it from.
        if any(digest_of(path.read_bytes()) != digest for path, digest in deltas):
            raise Corrupt("a stored shard is damaged")
        self._patches = Patches(path for path, _ in deltas)
        self._latest = latest
        self.blocks = {block.key: (block, digest) for block, digest in blocks_of(chain[-1].files).items()}

    def read(self, key: tuple[str, int]) -> tuple[memoryview, int]:
        """One of this thread's buffers, and how much of it the block fills."""
        buffer = scratch("base")
        if key not in self.blocks:
            return buffer, 0
        block, digest = self.blocks[key]
        filled = 0
        if key in self._full:
            path, filled, full_digest = self._full[key]
            if digest_of(read_range(path, 0, filled, buffer)) != full_digest:
                raise Corrupt("a stored shard is damaged")
            if full_digest == digest:
                return buffer, block.size
        if self._latest.read(block, digest, cached := scratch("cached")):
            return cached, block.size
        if digest_of(self._patches.apply(block, buffer, filled)) != digest:
            raise Corrupt(f"block {block.number} of {block.name} does not match its hash")
        return buffer, block.size


class VersionWriter:
    def __init__(self, folder: ModelFolder, draft: Path, latest: LatestBlocks, progress: Progress | None) -> None:
        self.digests: dict[Block, Digest] = {}
        self._folder = folder
        self._draft = draft
        self._latest = latest
        self._progress = progress or (lambda *_: None)
        self._total = sum(block.size for block in folder.blocks)

    def write_delta(self, store: Path, chain: Sequence[Manifest]) -> Delta | None:
        """None if the delta is hardly smaller than the checkpoint."""
        shards = []
        size = 0
        with closing(self._records(_StoredVersion(store, chain, self._latest))) as records:
            for data in pack_shards(records):
                size += len(data)
                if size >= _WORTHWHILE_SHARE * self._total:
                    return None
                shards.append(Shard(digest=digest_of(data), size=len(data)))
                self._write(shards[-1].digest, data)
        return Delta(base=chain[-1].content_hash, shards=tuple(shards))

    def write_full(self) -> None:
        def copy(block: Block) -> int:
            data = read_block(self._folder.path, block, scratch("block"))
            digest = digest_of(data)
            if block not in self.digests:
                self._latest.write(block, data)
            if self.digests.setdefault(block, digest) != digest:
                raise PrimeError(f"{self._folder.path / block.name} changed while it was published. Publish it again.")
            self._write(digest, data)
            return block.size

        self._latest.keep_only(self._folder.blocks)
        done = 0
        with closing(map_in_order(copy, self._folder.blocks, 2 * CPU_THREADS)) as sizes:
            for size in sizes:
                done += size
                self._progress(done, self._total)

    def _records(self, base: _StoredVersion) -> Generator[bytes]:
        def compare(block: Block) -> bytes:
            new = scratch("block")
            digest = self.digests[block] = digest_of(read_block(self._folder.path, block, new))
            if block.key in base.blocks and base.blocks[block.key][1] == digest:
                return b""
            old, old_size = base.read(block.key)
            self._latest.write(block, new[: block.size])
            return make_record(block, old, old_size, new, block.size, self._folder.word_bytes(block))

        done = 0
        with closing(map_in_order(compare, self._folder.blocks, CPU_THREADS)) as records:
            for block, record in zip(self._folder.blocks, records, strict=True):
                yield record
                done += block.size
                self._progress(done, self._total)
        for key in sorted(base.blocks.keys() - {block.key for block in self._folder.blocks}):
            yield make_record(base.blocks[key][0], *base.read(key), scratch("block"), 0, 1)

    def _write(self, digest: Digest, data: bytearray | memoryview) -> None:
        try:
            file = (self._draft / digest).open("xb")
        except FileExistsError:  # two blocks with the same bytes
            return
        with file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
