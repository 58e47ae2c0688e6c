"""What a merge is asked to do. Importing it is cheap."""

import math
from dataclasses import dataclass
from typing import Literal, Self

from prime_common.errors import PrimeError

Method = Literal["mean", "sum", "ties"]
DEFAULT_DENSITY = 0.2
_LEAST_WEIGHT, _MOST_WEIGHT = 1e-9, 1e9  # so that fp32 holds their products with the changes


@dataclass(frozen=True)
class MergeRecipe:
    models: tuple[str, ...]
    base: str | None
    method: Method
    weights: tuple[float, ...]  # one for each model
    density: float  # the share of each tensor whose changes TIES keeps
    scale: float  # multiplies the merged change

    @classmethod
    def from_flags(
        cls,
        models: list[str],
        base: str | None,
        method: Method,
        weights: list[float] | None,
        density: float | None,
        scale: float,
    ) -> Self:
        if len(models) < 2:
            raise PrimeError("A merge needs at least two models. Name another.")
        if "" in (*models, base):
            raise PrimeError("A model's name is empty. Name a folder, or a model on the Hugging Face Hub.")
        if base is None and (method != "mean" or scale != 1):
            flag = "--scale" if method == "mean" else f"--method {method}"
            raise PrimeError(f"{flag} works on changes. Pass --base with the model that these were trained from.")
        weights = weights or [1.0] * len(models)
        if len(weights) != len(models):
            raise PrimeError(f"There are {len(models)} models and {len(weights)} --weight. Give one for each model.")
        if not all(_LEAST_WEIGHT <= (abs(each) if method == "sum" else each) <= _MOST_WEIGHT for each in weights):
            raise PrimeError(
                f"Each --weight must be from {_LEAST_WEIGHT:g} to {_MOST_WEIGHT:g}, "
                "and only --method sum takes a negative one."
            )
        if density is not None and method != "ties":
            raise PrimeError("Only --method ties trims changes. Pass that, or leave out --density.")
        if density is not None and not 0 < density <= 1:
            raise PrimeError("--density is the share of the weights to keep: above 0, and at most 1.")
        if not math.isfinite(scale):
            raise PrimeError("--scale must be a finite number, as in --scale 0.5.")
        return cls(tuple(models), base, method, tuple(weights), density or DEFAULT_DENSITY, scale)
