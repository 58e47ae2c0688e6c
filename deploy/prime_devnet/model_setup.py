"""Makes the run's model and rules: `python -m prime_devnet.model_setup RUN.toml WALLET`.

It is a process of its own, so that the supervisor does not hold torch and a model in memory for the whole run.
"""

import shutil
from pathlib import Path

import typer

from prime_common.environments import Prompter
from prime_common.errors import PrimeError
from prime_common.policy import choose_devices
from prime_common.runtime.cli import run_app
from prime_common.runtime.wallets import load_wallet
from prime_devnet.plan import TINY_MODELS
from prime_trainer.base_model import fetch_base_model
from prime_trainer.cli.options import read_job
from prime_trainer.job import Job
from prime_trainer.preparing import prepare_run
from prime_validator.calibration.command import calibrate

_PROMPTS_TRIED = 2000


def set_up(config: Path, wallet: Path) -> None:
    job = read_job(config)
    run = job.run
    if job.settings.device == "cuda":
        choose_devices([0])  # says why not, before any download
    tiny = Path(run.model) in [config.parent / name for name in TINY_MODELS]
    if tiny and not run.base_model_path.exists():
        from prime_devnet.tiny import make_tiny_model
        from prime_devnet.tiny_calculator import make_tiny_calculator_model

        shutil.rmtree(run.model, ignore_errors=True)
        make = make_tiny_calculator_model if job.data.has_episodes else make_tiny_model
        make(Path(run.model), run.seed, mixture=Path(run.model).name == "tiny-moe")
    fetch_base_model(job)
    _check_prompts(job)
    if run.calibration and not run.calibration.exists():
        calibrate(run.calibration, config=config)
    prepare_run(job, load_wallet(wallet))


def _check_prompts(job: Job) -> None:
    prompter, limit = Prompter.for_data(job.run.base_model_path, job.data), job.run.max_prompt_tokens
    if not any(len(prompter.encode(problem)) <= limit for problem in job.dataset.sample(_PROMPTS_TRIED)):
        raise PrimeError(f"The prompts are over {limit} tokens. Raise [run] max_prompt_tokens.")


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(set_up)
    run_app(app)
