"""A mixture's *routes*: the experts that each sparse layer used at each input position, and how a group stores them.

A completion's routes are a byte for each expert, ascending, by position and then by layer. It has a position for
each input: its context, and its tokens but the last.

A stored row starts with how many first positions it shares with the row before, as a little-endian uint32. The others
follow, with a bit set in place of each list where that is smaller.
"""

from collections.abc import Iterable, Iterator
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from prime_common.protocol.base import Document
from prime_common.protocol.reasons import InvalidSubmission, Reason

MAX_EXPERTS = 256
MAX_ROUTE_BYTES = 2**28  # of a group, as stored, so that a job or an accusation always fits in a frame
_HEAD_BYTES = 4


class ExpertFacts(Document):
    layers: Annotated[int, Field(ge=1, le=1024)]  # only the sparse ones
    count: Annotated[int, Field(ge=1, le=MAX_EXPERTS)]  # in each, without those that every token uses
    chosen: Annotated[int, Field(ge=1)]  # for each token

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.chosen > self.count:
            raise ValueError(f"a token cannot use {self.chosen} of {self.count} experts")
        return self

    @property
    def layer_bytes(self) -> int:
        """As stored, for one position."""
        return min(self.chosen, -(-self.count // 8))

    def row_bytes(self, positions: int) -> int:
        """Of a stored row that shares nothing."""
        return _HEAD_BYTES + positions * self.layers * self.layer_bytes

    def table(self, routes: bytes) -> np.ndarray:
        """A read-only view, as [positions, layers, chosen]."""
        return np.frombuffer(routes, np.uint8).reshape(-1, self.layers, self.chosen)


def pack_routes(routes: Iterable[bytes], experts: ExpertFacts) -> Iterator[bytes]:
    before = experts.table(b"")
    for table in map(experts.table, routes):
        both = min(len(before), len(table))
        differs = (before[:both] != table[:both]).any(axis=(1, 2))
        shared, before = int(differs.argmax()) if differs.any() else both, table
        own = table[shared:]
        if experts.layer_bytes < experts.chosen:
            bits = np.zeros((*own.shape[:2], 8 * experts.layer_bytes), bool)
            np.put_along_axis(bits, own, True, axis=2)
            own = np.packbits(bits, axis=2, bitorder="little")
        yield shared.to_bytes(_HEAD_BYTES, "little") + own.tobytes()


def unpack_routes(rows: Iterable[bytes], positions: Iterable[int], experts: ExpertFacts) -> Iterator[bytes]:
    """Raises InvalidSubmission, and nothing else, for a row that is not the routes of so many positions."""
    before, width = b"", experts.layers * experts.chosen
    for row, count in zip(rows, positions, strict=True):
        shared = int.from_bytes(row[:_HEAD_BYTES], "little")
        if shared > min(count, len(before) // width) or len(row) != experts.row_bytes(count - shared):
            raise InvalidSubmission(Reason.BAD_ROUTES, f"its routes must cover {count} positions")
        own = np.frombuffer(row, np.uint8, offset=_HEAD_BYTES).reshape(-1, experts.layer_bytes)
        before = before[: shared * width] + _read_choices(own, experts).tobytes()
        yield before


def _read_choices(stored: np.ndarray, experts: ExpertFacts) -> np.ndarray:
    if experts.layer_bytes == experts.chosen:
        chosen, distinct = stored, bool((stored[:, 1:] > stored[:, :-1]).all())
    else:
        bits = np.unpackbits(stored, axis=1, bitorder="little").view(bool)
        chosen = np.broadcast_to(np.arange(bits.shape[1], dtype=np.uint8), bits.shape)[bits]
        distinct = bool((np.bitwise_count(stored).sum(axis=1) == experts.chosen).all())
    if not distinct or int(chosen.max(initial=0)) >= experts.count:
        detail = f"each route must name {experts.chosen} different experts of {experts.count}, in ascending order"
        raise InvalidSubmission(Reason.BAD_ROUTES, detail)
    return chosen
