"""What prime-trainer's commands share. Importing it is cheap."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import ConfigDict

from prime_common.errors import PrimeError
from prime_common.protocol.filtering import DEFAULT_GIVE_UP_FACTOR, GiveUpFactor
from prime_common.runtime.config import Settings, load_section
from prime_common.runtime.run import RunSettings
from prime_trainer.settings import TrainerSettings

if TYPE_CHECKING:
    from prime_common.environments import DataSettings, Source
    from prime_trainer.evaluating.evaluation import Examiner
    from prime_trainer.job import Job

Config = Annotated[Path, typer.Option(envvar="PRIME_CONFIG", metavar="RUN.toml", help="The run's settings.")]
Wallet = Annotated[Path, typer.Option(envvar="PRIME_WALLET", metavar="FILE", help="The key that signs the weights.")]
ProblemFile = Annotated[str, typer.Argument(metavar="FILE", help="A problem file, or a Hugging Face dataset name.")]
ModelFolder = Annotated[Path | None, typer.Option(envvar="PRIME_MODEL", metavar="FOLDER", help="The model to sample.")]
Output = Annotated[Path | None, typer.Option(metavar="FILE", help="A new .jsonl, .json, .parquet or .csv file.")]
Samples = Annotated[int | None, typer.Option(envvar="PRIME_SAMPLES", min=1, max=256, help="Replies per problem.")]


class _SharedWithOrchestrator(Settings):
    """What a local run takes from `[orchestrator]`."""

    model_config = ConfigDict(extra="ignore")
    give_up_factor: GiveUpFactor = DEFAULT_GIVE_UP_FACTOR


def spell_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items())


def read_job(config: Path, **flags: dict[str, Any]) -> "Job":
    """`flags` are the values that override the file's, by section."""
    from prime_common.environments import DataSettings
    from prime_trainer.job import Job

    return Job(
        load_section(config, "run", RunSettings, **flags.get("run", {})),
        load_section(config, "data", DataSettings, **flags.get("data", {})),
        load_section(config, "trainer", TrainerSettings, **flags.get("trainer", {})),
        load_section(config, "orchestrator", _SharedWithOrchestrator).give_up_factor,
    )


def match_sources(file: str, data: "DataSettings") -> list["Source"]:
    """The run's sources that read this file, or a source with default settings if there is none."""
    from prime_common.environments.data.problems import as_source

    given = as_source(file)
    return [source for source in data.sources if source.name in (given.name, file)] or [given]


def load_examiner(folder: Path, job: "Job") -> "Examiner":
    if not folder.is_dir():
        raise PrimeError(f"{folder} is not a folder. Pass --model with a model's folder.")
    from prime_trainer.evaluating.evaluation import open_examiner

    return open_examiner(folder, job)
