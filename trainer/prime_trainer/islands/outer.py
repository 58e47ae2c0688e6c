"""What the islands agree on: the weights after the last outer step, and its momentum. Only a leader holds them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor

from prime_trainer.islands.exchange import BUCKET_VALUES, dequantise
from prime_trainer.islands.settings import IslandSettings


class FlatWeights:
    """One fp32 value for each of a model's, in the host's memory."""

    def __init__(self, shapes: Mapping[str, torch.Size]) -> None:
        sizes = [math.prod(shape) for shape in shapes.values()]
        self.values = np.zeros(sum(sizes), np.float32)
        parts = zip(shapes.items(), torch.from_numpy(self.values).split(sizes), strict=True)
        self.by_name = {name: part.view(shape) for (name, shape), part in parts}
        # Cut in NumPy, because torchft sends the whole storage of a view.
        starts = range(0, len(self.values), BUCKET_VALUES)
        self.buckets = [torch.from_numpy(self.values[start : start + BUCKET_VALUES]) for start in starts]


class OuterState:
    def __init__(self, shapes: Mapping[str, torch.Size], settings: IslandSettings) -> None:
        self.step = 0
        self.cursor: str | None = None
        self.weights = FlatWeights(shapes)
        self.momentum = FlatWeights(shapes) if settings.outer_momentum else None
        self._settings = settings

    def take_step(self, sums: Sequence[Tensor]) -> None:
        """Nesterov's, on each bucket's quantised sum. No fused multiply-add, whose rounding differs by processor."""
        for place, (weights, data) in enumerate(zip(self.weights.buckets, sums, strict=True)):
            gradient = dequantise(data)[: len(weights)]
            if self.momentum:
                momentum = self.momentum.buckets[place].mul_(self._settings.outer_momentum).add_(gradient)
                gradient += momentum * self._settings.outer_momentum
            weights.sub_(gradient.mul_(self._settings.outer_learning_rate))

    def hash(self) -> str:
        return blake3(self.weights.values.view(np.uint8).data, max_threads=blake3.AUTO).hexdigest()

    def tensors(self) -> list[Tensor]:
        return self.weights.buckets + (self.momentum.buckets if self.momentum else [])

    def dump(self) -> dict[str, Any]:
        return {"step": self.step, "cursor": self.cursor, "tensors": self.tensors()}

    def load(self, state: Mapping[str, Any]) -> None:
        self.step, self.cursor = state["step"], state["cursor"]
        for own, given in zip(self.tensors(), state["tensors"], strict=True):
            own.copy_(given)
