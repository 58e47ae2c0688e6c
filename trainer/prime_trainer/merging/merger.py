"""From a recipe to a model's folder."""

import math
from collections.abc import Iterator
from pathlib import Path

import structlog
import torch
from torch import Tensor

from prime_common.errors import PrimeError
from prime_common.policy.hardware.sizes import GIB
from prime_common.runtime.machine import free_disk_bytes
from prime_trainer.merging.matching import check_match
from prime_trainer.merging.methods import combine_changes, find_trim_floor
from prime_trainer.merging.parent import TYPES, Parent, is_finite
from prime_trainer.merging.recipe import MergeRecipe
from prime_trainer.merging.writing import write_like

log = structlog.get_logger()


class Merger:
    """Opening it fetches the models and checks that they match."""

    def __init__(self, recipe: MergeRecipe) -> None:
        self._recipe = recipe
        self._models = [Parent(name) for name in recipe.models]
        base = Parent(recipe.base) if recipe.base else None
        check_match(self._models, base)
        self._first = self._models[0]
        # A mean is the same from any origin. Taken from a model, it leaves values that all models share exact.
        self._origin = base or self._first
        self.parameters = sum(math.prod(place.shape) for place in self._first.weights.values())
        self.changed = 0  # values that differ from the origin's once they are stored
        self.rounded_away = 0  # and those that differed only until then

    def write(self, out: Path) -> None:
        if free_disk_bytes(out) < (size := sum(place.size for place in self._first.places.values())):
            raise PrimeError(f"{out} has no room for {size / GIB:,.1f} GiB of weights. Choose another --out.")
        log.info("merging", models=len(self._models), gib=round(size / GIB, 2))
        write_like(self._first, self._blocks, out)

    def _blocks(self, name: str) -> Iterator[Tensor]:
        """A base of another type is first rounded to the models', as it was when their training began."""
        dtype = TYPES[self._first.places[name].dtype]
        if name in self._first.drafts:  # never trained, and transformers does not save them
            yield from (block.to(dtype) for block in self._first.blocks(name, dtype))
            return
        floors = [self._find_floor(each, name, dtype) for each in self._models] if self._recipe.method == "ties" else []
        for origin, *blocks in zip(*(each.blocks(name, dtype) for each in (self._origin, *self._models)), strict=True):
            change = combine_changes([block - origin for block in blocks], floors, self._recipe)
            stored = (origin + change).to(dtype)
            if not is_finite(rounded := stored.float()):
                raise PrimeError(f"The merged {name} is not finite in {dtype}. Lower --scale or --weight.")
            changed = int((rounded != origin).count_nonzero())
            self.changed += changed
            self.rounded_away += int(change.count_nonzero()) - changed
            yield stored

    def _find_floor(self, model: Parent, name: str, dtype: torch.dtype) -> float:
        pairs = zip(model.blocks(name, dtype), self._origin.blocks(name, dtype), strict=True)
        count = math.prod(model.places[name].shape)
        return find_trim_floor((block - origin for block, origin in pairs), count, self._recipe.density)
