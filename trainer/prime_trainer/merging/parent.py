"""A model that goes into a merge, read a block of one tensor at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from prime_common.errors import PrimeError
from prime_common.policy.loading.base_model import fetch_model
from prime_common.policy.loading.decoder import outline_model
from prime_common.policy.loading.folder import draft_prefixes, stored_tensors, weight_files
from prime_common.shardcast.folder import read_range
from prime_trainer.tensor_places import locate_tensors

TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_BLOCK_VALUES = 2**18


class Parent:
    """Opening it checks its weights' names and shapes against its own config."""

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, fetch_model(name)
        outline = outline_model(self.folder, torch.device("cpu"))
        self.config = outline.config
        places, prefixes = locate_tensors(weight_files(self.folder)), draft_prefixes(self.folder)
        # Without the copy that some files hold of a tied head, or the position frequencies.
        self.weights = {weight: places[weight] for weight in stored_tensors(outline)}
        self.drafts = {weight: place for weight, place in places.items() if weight.startswith(prefixes)}
        self.places = self.weights | self.drafts
        for weight, place in self.places.items():
            if place.dtype not in TYPES:
                raise PrimeError(f"{name} stores {weight} as {place.dtype}. Save it in bf16, fp16 or fp32.")

    def blocks(self, weight: str, rounded_to: torch.dtype) -> Iterator[Tensor]:
        """The tensor's values in order, as fp32."""
        place = self.places[weight]
        stored, count = TYPES[place.dtype], math.prod(place.shape)
        for start in range(0, count, _BLOCK_VALUES):
            data = torch.empty(min(_BLOCK_VALUES, count - start) * stored.itemsize, dtype=torch.uint8)
            read_range(place.path, place.offset + start * stored.itemsize, len(data), data.numpy().data)
            if not is_finite(block := data.view(stored).float()):
                raise PrimeError(f"{weight} of {self.name} is not finite. Use a checkpoint from before it diverged.")
            yield block.to(rounded_to).float()


def is_finite(values: Tensor) -> bool:
    return all(map(math.isfinite, values.aminmax()))  # several times faster than a mask of every value
