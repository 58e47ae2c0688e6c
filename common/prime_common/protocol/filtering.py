"""Which groups are trained on, and when a run stops waiting for them. A pool and a local run share these rules."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

GiveUpFactor = Annotated[float, Field(ge=1)]
DEFAULT_GIVE_UP_FACTOR = 20


def has_signal(task_rewards: Iterable[float]) -> bool:
    return len(set(task_rewards)) > 1


def should_give_up(with_signal: int, without_signal: int, wanted: int, factor: float) -> bool:
    """Whether a batch of `wanted` groups is still short after `factor` batches' worth of groups had no signal."""
    return with_signal < wanted and without_signal >= factor * wanted
