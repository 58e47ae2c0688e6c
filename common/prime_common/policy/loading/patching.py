"""A weight's bf16 bits, read and changed where they lie: in bf16 or in fp32, on any device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Words = NDArray[np.int16]
Change = tuple[str, NDArray[np.int64], Words]

# A piece is hashed while it is in the cache. Fresh memory for a whole embedding would cost more than its hash.
_PIECE_WEIGHTS = 2**21


class WeightUpdate(Protocol):
    """SHARDCAST's way from one version to another."""

    def changes(self) -> Iterable[Change]:
        """A weight's name, distinct places in it, and what to add to its bits there."""

    def check(self, read: Callable[[str], Iterable[Words]]) -> None:
        """Raises unless the bits that `read` gives, by name and in pieces, are those of the new version."""

    def folder(self) -> AbstractContextManager[Path]:
        """The new version, written whole and checked, for an engine that has lost its weights."""


def add_to_bits(weight: Tensor, places: NDArray[np.int64], steps: Words) -> None:
    words = _words(weight)
    if weight.is_cpu:
        np.add.at(words.numpy(), places, steps)
    else:
        words[torch.from_numpy(places).to(weight.device)] += torch.from_numpy(steps).to(weight.device)


def read_bits(weight: Tensor) -> Iterator[Words]:
    """In pieces, and never by a cast to bf16, which gives every NaN the same bits."""
    for piece in weight.detach().view(-1).split(_PIECE_WEIGHTS):
        words = piece.cpu().view(torch.int16).numpy()
        if weight.dtype == torch.float32:
            # Seen from one word further on, the upper halves are lower ones. NumPy narrows faster than it strides.
            halves, words = words, np.empty(len(piece), np.int16)
            words[:-1], words[-1] = halves[1:-1].view(np.int32), halves[-1]
        yield words


def _words(weight: Tensor) -> Tensor:
    """A bf16 number is the upper half of its fp32 form."""
    words = weight.detach().view(-1).view(torch.int16)
    return words[1::2] if weight.dtype == torch.float32 else words
