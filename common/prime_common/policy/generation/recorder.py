"""Proofs from hidden states that arrive a step at a time, in whatever order a scheduler runs its requests."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prime_common.protocol.group import PROOF_CHUNK_TOKENS, PROOF_TOPK
from prime_common.toploc.proofs import Top
from prime_common.toploc.selection import select_top

# Two chunks: an asynchronous scheduler runs a little past a stop token, which must not overwrite the last chunk.
_RING_TOKENS = 2 * PROOF_CHUNK_TOKENS
_SELECT_ROWS = 32  # bounds the memory of one top-k
_NOT_FINITE = 0x7F80

Numbers = NDArray[np.int64]


class RecordingError(Exception):
    """The recorded states cannot be those of the completions, so no proof is made."""


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """A copy that does not wait for the device."""
    tensor = torch.tensor(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


@dataclass
class _Track:
    slot: int
    recorded: int = 0
    skipped: bool = False
    closed: dict[int, Tensor] = field(default_factory=dict)  # each full chunk's top values


class ProofRecorder:
    """States are filed by completion and position, so preempting or repeating a step shifts nothing.

    They stay on the device, and only each chunk's top values leave it, in `tops`. A completion is any number.
    """

    def __init__(self) -> None:
        self._ring = torch.empty(0)
        self._tracks: dict[int, _Track] = {}
        self._free: list[int] = []

    def record(self, completions: Numbers, positions: Numbers, hidden: Tensor) -> None:
        """`hidden[i]` is the state from which token `positions[i]` of completion `completions[i]` is sampled."""
        tracks = self._find(completions.tolist(), hidden)
        if not tracks:
            return
        slots = np.array([track.slot for track in tracks])
        rows, places = to_device(np.stack([slots, positions % _RING_TOKENS]), hidden.device)
        self._ring[rows, places] = hidden.to(torch.bfloat16)
        for track, position in zip(tracks, positions.tolist(), strict=True):
            track.skipped |= not track.recorded - PROOF_CHUNK_TOKENS <= position <= track.recorded
            track.recorded = max(track.recorded, position + 1)

        full = np.flatnonzero((positions + 1) % PROOF_CHUNK_TOKENS == 0)
        for start in range(0, len(full), _SELECT_ROWS):
            closing = full[start : start + _SELECT_ROWS]
            chunks = positions[closing] // PROOF_CHUNK_TOKENS
            rows, halves = to_device(np.stack([slots[closing], chunks % 2]), hidden.device)
            tops = select_top(self._ring.view(len(self._ring), 2, -1)[rows, halves], PROOF_TOPK)
            for index, chunk, top in zip(closing.tolist(), chunks.tolist(), tops, strict=True):
                tracks[index].closed[chunk] = top

    def tops(self, completion: int, length: int) -> list[Top]:
        """The top values of each chunk of a completion that has this many tokens."""
        track = self._tracks.get(completion)
        if track is None or track.skipped or not 0 <= track.recorded - length <= PROOF_CHUNK_TOKENS:
            raise RecordingError("the hidden states do not line up with the tokens")
        chunks, rest = divmod(length, PROOF_CHUNK_TOKENS)
        tops = list(torch.stack([track.closed[chunk] for chunk in range(chunks)]).cpu().numpy()) if chunks else []
        if rest:
            start = chunks % 2 * PROOF_CHUNK_TOKENS
            values = self._ring[track.slot, start : start + rest].reshape(1, -1)
            tops.append(select_top(values, PROOF_TOPK)[0].cpu().numpy())
        if any((top & _NOT_FINITE == _NOT_FINITE).any() for top in tops):
            raise RecordingError("the model's output is not finite")
        return tops

    def forget(self, completions: Iterable[int]) -> None:
        self._free += [track.slot for number in completions if (track := self._tracks.pop(number, None))]
        if not self._tracks:
            self._ring, self._free = torch.empty(0), []

    def _find(self, completions: list[int], like: Tensor) -> list[_Track]:
        new = [number for number in completions if number not in self._tracks]
        if (lacking := len(new) - len(self._free)) > 0:
            slots = len(self._ring)
            more = like.new_zeros((max(lacking, slots // 4), _RING_TOKENS, like.shape[1]), dtype=torch.bfloat16)
            self._ring = torch.cat([self._ring, more]) if slots else more
            self._free += range(slots, len(self._ring))
        self._tracks |= {number: _Track(self._free.pop()) for number in new}
        return [self._tracks[number] for number in completions]
