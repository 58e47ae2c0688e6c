"""Policy version 0 in the run's folder."""

import shutil
from collections.abc import Callable
from pathlib import Path

from prime_common.environments import Prompter
from prime_common.errors import PrimeError
from prime_common.policy.hardware.sizes import Shape
from prime_common.policy.loading.base_model import fetch_config, read_stop_tokens, write_base_model
from prime_common.policy.loading.folder import read_config
from prime_common.runtime.files import write_atomically
from prime_common.runtime.run import RunSettings
from prime_common.stop_tokens import settle_stop_tokens
from prime_trainer.job import Job


def read_shape(run: RunSettings) -> Shape:
    """Needs no network once the run has rules, which fix its model."""
    fixed = run.rules_path.exists() and run.base_model_path.exists()
    return Shape.from_config(read_config(run.base_model_path) if fixed else fetch_config(run.model))


def choose_stop_tokens(run: RunSettings, folder: Path) -> tuple[int, ...]:
    """A run's own model keeps those of its rules, in which release 0.1.0 put only the generation config's."""
    fixed = run.read_rules().model.stop_tokens if run.rules_path.exists() else None
    if fixed and (folder == run.base_model_path or fixed == read_stop_tokens(folder)):
        return fixed
    return settle_stop_tokens(folder)


def fetch_base_model(job: Job) -> None:
    run = job.run
    ensure_base_model(run, lambda: write_base_model(run.model, run.base_model_path))
    Prompter.for_data(run.base_model_path, job.data)  # refuses a template option that this model does not have


def ensure_base_model(run: RunSettings, write: Callable[[], object]) -> None:
    """Writes it if it is missing."""
    source = _source_path(run)
    if not run.base_model_path.exists():
        write_atomically(source, run.model.encode())
        write()
    elif source.is_file() and source.read_text(encoding="utf-8") != run.model:
        raise PrimeError(f"{run.base_model_path} was made from another model. Choose a new [run] dir for this one.")


def replace_base_model(job: Job, make_way: Callable[[], None]) -> None:
    """Nothing is touched, and `make_way` is not called, until the new model is known to be usable."""
    run, draft = job.run, job.run.dir / "trainer" / "next-base-model"
    shutil.rmtree(draft, ignore_errors=True)
    Prompter.for_data(write_base_model(run.model, draft), job.data)
    shutil.rmtree(run.base_model_path, ignore_errors=True)
    make_way()
    write_atomically(_source_path(run), run.model.encode())
    draft.rename(run.base_model_path)


def _source_path(run: RunSettings) -> Path:
    return run.dir / "trainer" / "model-source.txt"
