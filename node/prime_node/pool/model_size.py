"""A run's rules only state its model's size. The charter's limit and a pool's estimate both rest on that figure."""

from collections.abc import Mapping
from typing import Any

from prime_common.errors import PrimeError
from prime_common.policy.hardware.sizes import Shape
from prime_common.protocol.rules import Rules

_SLACK = 1.25  # a config.json may leave a size to its family's default, which a Shape overcounts


def stated_shape(config: Mapping[str, Any], rules: Rules) -> Shape:
    """Raises if the model of this config.json is larger than the rules say."""
    shape, stated = Shape.from_config(config), rules.model.parameters
    if shape.parameters > _SLACK * stated:
        raise PrimeError(f"The run's model has {shape.parameters:,} parameters, and its rules say {stated:,}.")
    return shape
