"""A source's `verifiers` table."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from prime_common.runtime.config import ConfigPath, Settings

TASK_PREFIX = "verifiers:"


class VerifiersSettings(Settings):
    name: Annotated[str, Field(pattern=r"^\w[\w./@-]{0,79}$")]
    version: Literal["0.3", "0.4"]  # of verifiers. Packages rarely say which one they were written for.
    venv: ConfigPath
    packages: tuple[str, ...] = ()  # as pip takes them
    args: dict[str, Any] = Field(default_factory=dict)
    limit: PositiveInt | None = None  # on the number of problems
    timeout_seconds: PositiveFloat = 300  # for one start, one turn or one group's rewards

    @property
    def task_type(self) -> str:
        return TASK_PREFIX + self.name

    @property
    def python(self) -> Path:
        return self.venv / "bin" / "python"

    @property
    def home(self) -> Path:
        """What the environment fetched while it was set up."""
        return self.venv / "home"
