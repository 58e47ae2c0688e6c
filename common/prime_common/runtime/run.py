"""The `[run]` section, which a pool's trainer and orchestrator share."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from prime_common.errors import PrimeError
from prime_common.protocol.base import Amount
from prime_common.protocol.charter import Charter
from prime_common.protocol.rules import MAX_GROUP_SIZE, Rules
from prime_common.runtime.config import ConfigPath, Settings


class RunSettings(Settings):
    model: str  # a Hugging Face name or a folder
    dir: Annotated[ConfigPath, Field(validate_default=True)] = Path("run")
    pool_dir: ConfigPath | None = None  # what the runs of one pool share; by default `dir`
    deployment: ConfigPath | None = None
    rpc_urls: tuple[str, ...] = ()
    pool: NonNegativeInt | None = None
    seed: NonNegativeInt = 0
    steps: PositiveInt = 100
    groups_per_step: PositiveInt = 256
    # The rest goes into the rules, and is fixed once the run is prepared.
    calibration: ConfigPath | None = None  # without one, the shipped limits
    group_size: Annotated[int, Field(ge=2, le=MAX_GROUP_SIZE)] = 16
    temperature: PositiveFloat = 0.6
    max_prompt_tokens: PositiveInt = 2048
    max_tokens: PositiveInt = 4096
    max_lag: NonNegativeInt = 2
    length_penalty: Annotated[float, Field(ge=0)] = 0.0003
    engines: tuple[str, ...] = ("torch",)
    device_classes: tuple[str, ...] = ("cpu", "cuda")
    price_per_token: Annotated[Amount, Field(gt=0)] = 10**15
    validator_price_per_token: Amount | None = None  # by default a tenth of `price_per_token`
    slash_bps: Annotated[int, Field(ge=0, le=5_000)] = 5_000

    @property
    def validator_price(self) -> int:
        price = self.validator_price_per_token
        return self.price_per_token // 10 if price is None else price

    @property
    def pool_path(self) -> Path:
        return self.pool_dir or self.dir

    @property
    def charter_path(self) -> Path:
        return self.pool_path / "charter.json"

    @property
    def rules_path(self) -> Path:
        return self.dir / "rules.json"

    @property
    def store_path(self) -> Path:
        """The trainer publishes here. The orchestrator serves and prunes the same folder, or a copy of its own."""
        return self.dir / "origin"

    @property
    def base_model_path(self) -> Path:
        """Policy version 0, with its tokenizer."""
        return self.dir / "base-model"

    def read_charter(self) -> Charter:
        if not self.charter_path.is_file():
            raise PrimeError(f"{self.charter_path} does not exist. Set [run] pool_dir to the folder that has it.")
        return Charter.decode(self.charter_path.read_bytes(), str(self.charter_path))

    def read_rules(self) -> Rules:
        if not self.rules_path.is_file():
            raise PrimeError(f"{self.rules_path} does not exist. Make it with: prime-trainer prepare --config FILE")
        return Rules.decode(self.rules_path.read_bytes(), str(self.rules_path))
