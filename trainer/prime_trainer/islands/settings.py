"""The `[islands]` section."""

import math
import re
import socket
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, field_validator

from prime_common.errors import PrimeError
from prime_common.runtime.config import Settings, load_section, read_toml


class IslandSettings(Settings):
    lighthouse: str  # HOST:PORT, on the private network
    interface: str  # this host's way into that network
    name: Annotated[str, Field(min_length=1, max_length=64, default_factory=lambda: socket.gethostname()[:64])]
    start_with: PositiveInt = 1  # islands that the first step waits for
    timeout_seconds: Annotated[int, Field(ge=1, le=3600)] = 60
    origin_url: Annotated[str, Field(pattern=r"^https?://[^\s/]+\S*$")] | None = None  # a pool's, for its versions
    inner_steps: PositiveInt = 100
    outer_learning_rate: Annotated[float, Field(gt=0, le=2)] = 1.0
    outer_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    weighting: Literal["mean", "root"] = "mean"  # a change counts by its share of the tokens, or the root of that

    @field_validator("lighthouse")
    @classmethod
    def _check_lighthouse(cls, place: str) -> str:
        if not (found := re.fullmatch(r"[A-Za-z0-9.-]+:([0-9]{1,5})", place)) or not 0 < int(found[1]) < 2**16:
            raise ValueError("give a host name or an IPv4 address, and a port, as in 10.8.0.1:29510")
        return place

    def weight(self, share: float) -> float:
        """With noisy gradients, AdamW's step on a share of a batch is the root of that share of a full step."""
        return math.sqrt(share) if self.weighting == "root" else share

    def for_pool(self) -> Self:
        """Workers need a version after every batch, and GRPO's gradients are mostly noise."""
        if self.inner_steps != 1 and "inner_steps" in self.model_fields_set:
            raise PrimeError(
                "A pool's islands agree after every batch. Leave out [islands] inner_steps, "
                "and set the steps within a batch with [trainer] optimizer_steps."
            )
        if not self.origin_url:
            raise PrimeError("A pool's islands need [islands] origin_url: the address of the orchestrator's origin.")
        weighting = self.weighting if "weighting" in self.model_fields_set else "root"
        return self.model_copy(update={"inner_steps": 1, "weighting": weighting})


def read_islands(config: Path) -> IslandSettings | None:
    """None if the file has no such section."""
    return load_section(config, "islands", IslandSettings) if "islands" in read_toml(config) else None
