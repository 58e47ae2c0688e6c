"""A delta's shards: runs of patches, each labelled with its block.

The shorter of two blocks is padded with zeros, and a missing block counts as empty. So a file that is added, removed or
resized is a patch like any other, and every delta also applies backwards.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from prime_common.shardcast.errors import Corrupt
from prime_common.shardcast.folder import read_range
from prime_common.shardcast.manifest import BLOCK_BYTES, MAX_SHARD_BYTES, Block
from prime_common.shardcast.patch import apply_patch, make_patch
from prime_common.shardcast.threads import scratch

_LABEL = struct.Struct("<BIII")  # the name's length, block number, bytes of the block covered, the patch's length


def make_record(block: Block, old: memoryview, old_size: int, new: memoryview, new_size: int, word_bytes: int) -> bytes:
    """`old` and `new` are whole buffers, whose tails are overwritten."""
    span = max(old_size, new_size)
    _clear(old[old_size:span])
    _clear(new[new_size:span])
    patch = make_patch(old[:span], new[:span], word_bytes)
    return _LABEL.pack(len(block.name), block.number, span, len(patch)) + block.name.encode() + patch


def pack_shards(records: Iterable[bytes]) -> Iterator[bytearray]:
    shard = bytearray()
    for record in records:
        if len(shard) + len(record) > MAX_SHARD_BYTES:
            yield shard
            shard = bytearray()
        shard += record
    if shard:
        yield shard


class _PatchPlace(NamedTuple):
    path: Path
    offset: int
    size: int
    span: int


class Patches:
    """A run of deltas, by block. A block is read and written once, however many deltas change it."""

    def __init__(self, shards: Iterable[Path], backwards: bool = False) -> None:
        """The shards come in the order in which they apply."""
        self._backwards = backwards
        self._places: dict[tuple[str, int], list[_PatchPlace]] = defaultdict(list)
        for path in shards:
            with path.open("rb") as file:
                for key, *place in read_labels(file, path.stat().st_size):
                    self._places[key].append(_PatchPlace(path, *place))

    def apply(self, block: Block, buffer: memoryview, filled: int) -> memoryview:
        """Turns the first `filled` bytes of the buffer, the block in the base version, into `block`."""
        places = self._places.get(block.key, [])
        _clear(buffer[filled : max([block.size, *(place.span for place in places)])])
        for place in places:
            patch = read_range(place.path, place.offset, place.size, scratch("patch"))
            apply_patch(buffer[: place.span], patch, self._backwards)
        return buffer[: block.size]


def read_labels(file: BinaryIO, end: int) -> Iterator[tuple[tuple[str, int], int, int, int]]:
    """For each patch of a shard: its block's key, its offset, its size, and the bytes of the block that it covers."""
    seen = set()
    while label := file.read(_LABEL.size):
        if len(label) < _LABEL.size:
            raise Corrupt("a delta is cut short")
        name_bytes, number, span, size = _LABEL.unpack(label)
        key = file.read(name_bytes).decode("latin-1"), number
        offset = file.tell()
        if span > BLOCK_BYTES or size > span + 1 or offset + size > end or key in seen:
            raise Corrupt("a delta states a size that it cannot have, or patches a block twice")
        seen.add(key)
        yield key, offset, size, span
        file.seek(offset + size)


def _clear(view: memoryview) -> None:
    if view:
        np.frombuffer(view, np.uint8).fill(0)
