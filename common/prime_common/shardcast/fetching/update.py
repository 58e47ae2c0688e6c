"""A run of deltas as changes to named bf16 tensors, and the proof that they led to the version asked for."""

import io
import json
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from prime_common.protocol.base import Hash
from prime_common.shardcast.delta import read_labels
from prime_common.shardcast.errors import Corrupt
from prime_common.shardcast.manifest import BLOCK_BYTES, File, Manifest, Shard
from prime_common.shardcast.patch import read_changes
from prime_common.shardcast.threads import map_in_order

_BLOCK_WORDS = BLOCK_BYTES // 2

Words = NDArray[np.int16]
Change = tuple[str, NDArray[np.int64], Words]


class TensorLayout(NamedTuple):
    """The tensors of a safetensors file, in order. Tensor i has the words from `edges[i]` to `edges[i + 1]`."""

    names: list[str]
    edges: list[int]


def read_layout(header: bytes) -> TensorLayout | None:
    """None unless every tensor is bf16. An engine rounds any other, and so cannot give its bytes back."""
    entries = {name: entry for name, entry in json.loads(header[8:]).items() if name != "__metadata__"}
    if any(entry["dtype"] != "BF16" for entry in entries.values()):
        return None
    ends = sorted((int(entry["data_offsets"][1]) // 2, name) for name, entry in entries.items())
    return TensorLayout([name for _, name in ends], [0, *(end for end, _ in ends)])


def differ_only_in_weights(one: Manifest, other: Manifest) -> bool:
    def frame(file: File) -> object:
        return file.name, file.size, file.header_bytes, file.digests[:1] if file.header_bytes else file.digests

    return list(map(frame, one.files)) == list(map(frame, other.files))


@dataclass
class Update:
    """What an engine's `patch` takes. `changes` and `check` raise Corrupt."""

    target: Manifest
    layouts: Mapping[str, TensorLayout]  # by file
    shards: Sequence[tuple[int, Shard]]  # each with its version
    backwards: bool
    read_shard: Callable[[int, Shard], bytes]  # checks what it gives
    using: Callable[[int, Hash], AbstractContextManager[Path]]  # gives a version's folder
    proven: bool  # these shards have been seen to lead from one of the two versions to the other

    @property
    def content_hash(self) -> Hash:
        return self.target.content_hash

    def folder(self) -> AbstractContextManager[Path]:
        return self.using(self.target.version, self.content_hash)

    def changes(self) -> Generator[Change]:
        """A tensor's name, distinct places in it, and what to add to its bits there. The order does not matter."""
        # One thread decodes ahead. A shard's changes take about eight times its size.
        with closing(map_in_order(self._decode, self.shards, 1)) as decoded:
            for changes in decoded:
                yield from changes

    def check(self, read: Callable[[str], Iterable[Words]]) -> None:
        """`read` gives a tensor's bits as they are now, in pieces. They must hash to the target's blocks."""
        for file in () if self.proven else self.target.files:
            if file.name in self.layouts and _hash_blocks(self.layouts[file.name], read) != file.digests[1:]:
                raise Corrupt(f"the patched weights do not match the hashes of {file.name}")
        self.proven = True

    def _decode(self, item: tuple[int, Shard]) -> list[Change]:
        data, changes = self.read_shard(*item), []
        for (name, number), offset, size, span in read_labels(io.BytesIO(data), len(data)):
            positions, steps = read_changes(memoryview(data)[offset : offset + size], span)
            if name not in self.layouts or not number or steps.itemsize != 2:
                raise Corrupt("a patch changes something other than bf16 weights")
            if not len(positions):
                continue
            names, edges = self.layouts[name]
            positions += (number - 1) * _BLOCK_WORDS
            if positions[-1] >= edges[-1]:
                raise Corrupt("a patch reaches past its file")
            words = (-steps if self.backwards else steps).view(np.int16)
            for index in range(bisect_right(edges, positions[0]) - 1, bisect_right(edges, positions[-1])):
                start, stop = positions.searchsorted(edges[index : index + 2])
                changes.append((names[index], positions[start:stop] - edges[index], words[start:stop]))
        return changes


def _hash_blocks(layout: TensorLayout, read: Callable[[str], Iterable[Words]]) -> tuple[str, ...]:
    digests, hasher, room = [], blake3(), BLOCK_BYTES
    for index, name in enumerate(layout.names):
        unread = layout.edges[index + 1] - layout.edges[index]
        for piece in read(name):
            data, unread = piece.view(np.uint8), unread - len(piece)
            while len(data) >= room:
                digests.append(hasher.update(data[:room].data).hexdigest())
                data, hasher, room = data[room:], blake3(), BLOCK_BYTES
            hasher.update(data.data)
            room -= len(data)
        if unread:
            raise Corrupt(f"the model holds no weight {name!r:.200} of the published size")
    return (*digests, hasher.hexdigest()) if room < BLOCK_BYTES else tuple(digests)
