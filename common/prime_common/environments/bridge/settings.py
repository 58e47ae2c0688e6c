"""A source's `verifiers` table."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from prime_common.protocol.rules import CallSeconds, VerifiersName
from prime_common.runtime import machine
from prime_common.runtime.config import ConfigPath, Settings

TASK_PREFIX = "verifiers:"


class VerifiersSettings(Settings):
    name: VerifiersName
    version: Literal["0.3", "0.4"]  # of verifiers. Packages rarely say which one they were written for.
    venv: ConfigPath
    packages: tuple[str, ...] = ()  # as pip takes them
    args: dict[str, Any] = Field(default_factory=dict)
    limit: PositiveInt | None = None  # on the number of problems
    timeout_seconds: CallSeconds = 30
    memory_gib: Annotated[float, Field(ge=1, le=2**16)] | None = None  # by default, a quarter of the machine's

    @property
    def task_type(self) -> str:
        return TASK_PREFIX + self.name

    @property
    def module(self) -> str:
        return self.name.rpartition("/")[2].partition("@")[0].replace("-", "_")

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * 2**30 if self.memory_gib else machine.memory_bytes() / 4)

    @property
    def python(self) -> Path:
        return self.venv / "bin" / "python"

    @property
    def home(self) -> Path:
        """What the environment fetched while it was set up."""
        return self.venv / "home"
