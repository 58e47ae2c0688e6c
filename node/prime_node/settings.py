"""The `[worker]` section."""

import re
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from prime_common.errors import PrimeError
from prime_common.runtime.config import ConfigPath, Settings

GIB = 2**30
MAX_BATCH_GROUPS = 1024
MAX_GAS_ETH = Decimal("0.1")  # the node key lies unencrypted on a GPU host


class WorkerSettings(Settings):
    state_dir: ConfigPath | None = None
    deployment: str | None = None
    rpc_urls: tuple[str, ...] = ()
    pool: Annotated[int, Field(ge=0, lt=2**63)] | Literal["auto"] | None = None
    wait: bool = False  # stake even in a pool in which a new node could not earn now
    max_auto_stake: PositiveInt = 1000  # SWARM. `--pool auto` proposes no pool that asks for more.
    stay_minutes: PositiveFloat = 10  # in one pool, before the node judges it and may move
    engine: Literal["auto", "vllm", "torch"] = "auto"
    precision: Literal["float32", "bfloat16"] | None = None
    gpus: tuple[NonNegativeInt, ...] | None = None
    batch_groups: Annotated[int, Field(ge=1, le=MAX_BATCH_GROUPS)] | None = None
    max_disk_gib: PositiveFloat | None = None
    auto_appeal: bool = True
    auto_claim: bool = True
    claim_minutes: PositiveFloat = 30  # between claims in a pool whose epochs are shorter
    gas_eth: Annotated[Decimal, Field(ge=0, le=MAX_GAS_ETH, decimal_places=18)] | None = None
    # The orchestrator says how often it settles. This bounds the credit that it can ask for.
    max_unsettled_hours: PositiveFloat = 24

    @property
    def pool_id(self) -> int | None:
        return None if self.pool == "auto" else self.pool

    @property
    def max_unsettled_seconds(self) -> float:
        return self.max_unsettled_hours * 3600


def parse_pool(text: str | None) -> int | str | None:
    if text is None or text == "auto":
        return text
    if not re.fullmatch(r"[0-9]{1,18}", text.strip()):
        raise PrimeError("--pool takes a pool's number, or auto. See the pools with: prime-worker pools")
    return int(text)


def parse_gpus(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    parts = re.split(r"[,\s]+", text.strip(" ,"))
    if not all(re.fullmatch(r"[0-9]{1,3}", part) for part in parts) or len({int(part) for part in parts}) < len(parts):
        raise PrimeError("--gpus takes different GPU numbers with commas between them, such as 0,1.")
    return tuple(int(part) for part in parts)
