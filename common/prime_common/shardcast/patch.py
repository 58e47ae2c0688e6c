"""The lossless difference between two blocks, which applies forwards and backwards.

A sparse patch lists the words that changed. Each has a gap (the unchanged words before it) and a step (new minus old
as wrapping integers, zigzag-coded, so that one ulp up or down is 0 or 1). Four zstd streams hold them:

1. the low byte of each gap;
2. a byte for each word: the rest of its gap, capped at 7, then its step, capped at 31. Together they cost less than
   apart, where Huffman coding would spend at least a bit on each;
3. the capped gaps in full, split by byte;
4. the capped steps in full, split by byte.

A dense patch is the two blocks' XOR.
"""

import struct
import threading
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from prime_common.shardcast.errors import Corrupt

_DENSE = 0
_HEADER = struct.Struct("<B5I")  # word size, changed words, and the size of each stream
_STEP_BITS = 5
_GAP_CAP = 255 >> _STEP_BITS
_STEP_CAP = (1 << _STEP_BITS) - 1
# The streams are noise with a skewed histogram. Chance matches cost more than they save, so zstd is set to find few.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7, write_content_size=True
)


class _Codecs(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY)
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()


def make_patch(old: memoryview, new: memoryview, word_bytes: int) -> bytes:
    """The blocks have the same length."""
    if len(new) % word_bytes:
        word_bytes = 1
    before, after = np.frombuffer(old, f"<u{word_bytes}"), np.frombuffer(new, f"<u{word_bytes}")
    positions = np.flatnonzero(before != after)
    gaps = (np.diff(positions, prepend=-1) - 1).astype("<u4")
    differences = (after[positions] - before[positions]).view(f"<i{word_bytes}")
    steps = ((differences << 1) ^ (differences >> (8 * word_bytes - 1))).view(before.dtype) - 1
    high = gaps >> 8
    symbols = np.minimum(high, _GAP_CAP).astype(np.uint8) << _STEP_BITS | np.minimum(steps, _STEP_CAP).astype(np.uint8)
    streams = [gaps.astype(np.uint8), symbols, high[high >= _GAP_CAP], steps[steps >= _STEP_CAP]]
    frames = [_compress(stream) for stream in streams]
    if _HEADER.size + sum(map(len, frames)) >= len(new):
        return bytes([_DENSE]) + bytes((before ^ after).data)
    return _HEADER.pack(word_bytes, len(positions), *map(len, frames)) + b"".join(frames)


def apply_patch(block: memoryview, patch: bytes | memoryview, backwards: bool = False) -> None:
    """Changes the block in place. A malformed patch cannot reach outside it, and takes bounded memory."""
    if len(patch) == len(block) + 1 and patch[0] == _DENSE:
        octets = np.frombuffer(block, np.uint8)
        octets ^= np.frombuffer(patch, np.uint8, offset=1)
        return
    positions, differences = read_changes(patch, len(block))
    np.add.at(np.frombuffer(block, differences.dtype), positions, -differences if backwards else differences)


def read_changes(patch: bytes | memoryview, block_bytes: int) -> tuple[NDArray[np.int64], NDArray[Any]]:
    """Of a sparse patch: the places of the changed words, ascending, and what to add to each, as an unsigned word."""
    if len(patch) < _HEADER.size:
        raise Corrupt("a patch is cut short")
    word_bytes, count, *sizes = _HEADER.unpack_from(patch)
    if word_bytes not in (1, 2, 4) or block_bytes % word_bytes or count > block_bytes // word_bytes:
        raise Corrupt("a patch does not fit its block")
    frames, offset = [], _HEADER.size
    for size in sizes:
        frames.append(patch[offset : offset + size])
        offset += size

    symbols = _decompress(frames[1], count, 1)
    positions = (symbols >> _STEP_BITS).astype(np.int64)
    capped = np.flatnonzero(symbols >= _GAP_CAP << _STEP_BITS)
    positions[capped] = _decompress(frames[2], len(capped), 4)
    positions <<= 8
    positions += _decompress(frames[0], count, 1)
    positions[1:] += 1
    np.cumsum(positions, out=positions)
    if count and positions[-1] >= block_bytes // word_bytes:
        raise Corrupt("a patch reaches past its block")

    steps = (symbols & _STEP_CAP).astype(f"<u{word_bytes}")
    capped = np.flatnonzero(steps == _STEP_CAP)
    steps[capped] = _decompress(frames[3], len(capped), word_bytes)
    steps += 1
    return positions, (steps >> 1) ^ -(steps & 1)


def _compress(values: NDArray[Any]) -> bytes:
    if not len(values):
        return b""
    return _codecs.compressor.compress(values.view(np.uint8).reshape(len(values), -1).T.tobytes())


def _decompress(frame: bytes | memoryview, count: int, width: int) -> NDArray[Any]:
    if not count:
        return np.empty(0, f"<u{width}")
    try:
        # zstd allocates what the frame claims, and fails if the frame holds more than that.
        if zstandard.frame_content_size(frame) != count * width:
            raise Corrupt("a patch expands past its stated size")
        planes = np.frombuffer(_codecs.decompressor.decompress(frame), np.uint8)
    except zstandard.ZstdError:
        raise Corrupt("a patch is not valid zstd of its stated size") from None
    return np.ascontiguousarray(planes.reshape(width, count).T).view(f"<u{width}").reshape(count)
