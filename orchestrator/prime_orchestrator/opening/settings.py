"""The `[pool]` section. Only `open` reads it."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from prime_common.errors import PrimeError
from prime_common.runtime.config import ConfigPath, Settings
from prime_contracts.records import Requirements
from prime_contracts.units import TOKEN
from prime_contracts.values import parse_address, parse_amount


def _amount(value: Any) -> int:
    try:
        return parse_amount(str(value))
    except PrimeError:
        raise ValueError("write a whole amount such as 1500 or 0.25, not base units") from None


def _address(text: str) -> str:
    try:
        return parse_address(text, "value")
    except PrimeError as error:
        raise ValueError(str(error)) from None


_Amount = Annotated[int, BeforeValidator(_amount)]  # written in SWARM or ETH, and held in base units
_Address = Annotated[str, AfterValidator(_address)]


class PoolSettings(Settings):
    # For the pool's creation.
    orchestrator: _Address
    endpoints: Annotated[tuple[str, ...], Field(min_length=1)]
    relays: Annotated[tuple[str, ...], Field(min_length=1)]
    min_stake: _Amount = 100 * TOKEN
    quorum: Annotated[int, Field(ge=2, le=9)] = 2
    hardware: Requirements = Requirements()
    # For each run.
    trainer_wallet: ConfigPath
    validator_wallets: tuple[ConfigPath, ...] = ()  # admitted, bonded and given gas
    validators: tuple[_Address, ...] = ()  # only admitted: other parties, who bond by themselves
    escrow: _Amount | None = None
    cap_per_hour: Annotated[_Amount, Field(gt=0)] | None = None
    gas_eth: _Amount = 5 * TOKEN // 1000  # for each hot key
