"""A weight's bf16 bits, read and changed where they lie: in bf16 or in fp32, on any device."""

from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Words = NDArray[np.int16]


class WeightUpdate(Protocol):
    """SHARDCAST's way from one version to another."""

    def changes(self) -> Iterable[tuple[str, NDArray[np.int64], Words]]:
        """A weight's name, distinct places in it, and what to add to its bits there."""

    def check(self, read: Callable[[str], Words]) -> None:
        """Raises unless the bits that `read` gives, by name, are those of the new version."""


def add_to_bits(weight: Tensor, places: NDArray[np.int64], steps: Words) -> None:
    words = _words(weight)
    if weight.is_cpu:
        np.add.at(words.numpy(), places, steps)
    else:
        words[torch.from_numpy(places).to(weight.device)] += torch.from_numpy(steps).to(weight.device)


def read_bits(weight: Tensor) -> Words:
    """Never by a cast, which gives every NaN the same bits."""
    return np.ascontiguousarray(_words(weight).cpu().numpy())


def _words(weight: Tensor) -> Tensor:
    """A bf16 number is the upper half of its fp32 form."""
    words = weight.detach().view(-1).view(torch.int16)
    return words[1::2] if weight.dtype == torch.float32 else words
