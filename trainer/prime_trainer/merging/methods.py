"""The arithmetic of a merge, on changes from the base in fp32."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from prime_trainer.merging.recipe import MergeRecipe


def find_trim_floor(changes: Iterable[Tensor], count: int, density: float) -> float:
    """The least size of a change that TIES keeps, in a tensor of `count` values whose changes come in blocks.

    Every change of that size is kept. In bf16 many are equal, and their order in the tensor must not decide.
    """
    sizes, found = np.empty(count, np.float32), 0  # only the pages that are filled take memory
    for block in changes:
        moved = block[block != 0].abs().numpy()
        sizes[found : found + len(moved)] = moved
        found += len(moved)
    if (dropped := found - max(1, round(density * count))) <= 0:
        return 0.0
    sizes[:found].partition(dropped)
    return float(sizes[dropped])


def combine_changes(changes: Sequence[Tensor], floors: Sequence[float], recipe: MergeRecipe) -> Tensor:
    """One block of each model's changes, as one change. `floors` are for TIES."""
    if recipe.method == "ties":
        return recipe.scale * _disjoint_mean(changes, floors, recipe.weights)
    total = _weighted_sum(changes, recipe.weights)
    return recipe.scale * (total / math.fsum(recipe.weights) if recipe.method == "mean" else total)


def _disjoint_mean(changes: Sequence[Tensor], floors: Sequence[float], weights: Sequence[float]) -> Tensor:
    """A model that left a value alone has no vote on it, and does not dilute the others."""
    trimmed = [change * (change.abs() >= floor) for change, floor in zip(changes, floors, strict=True)]
    sign = _weighted_sum(trimmed, weights).sign()
    agrees = [(change * sign > 0).float() for change in trimmed]
    total = _weighted_sum([change * own for change, own in zip(trimmed, agrees, strict=True)], weights)
    return total / _weighted_sum(agrees, weights).clamp(min=min(weights))


def _weighted_sum(blocks: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    total = torch.zeros_like(blocks[0])
    for block, weight in zip(blocks, weights, strict=True):
        total += weight * block
    return total
