"""prime-trainer sft and pretrain."""

import gc
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from prime_common.errors import Cancelled
from prime_common.runtime.cli import EXIT_INTERRUPTED, JsonFlag, MetricsPort, print_result, stop_on_signal
from prime_common.runtime.config import load_section
from prime_common.runtime.run import RunSettings
from prime_trainer.cli.options import Config
from prime_trainer.islands.settings import read_islands
from prime_trainer.settings import TrainerSettings
from prime_trainer.supervised.settings import Objective, read_settings

if TYPE_CHECKING:
    from prime_trainer.supervised.batches import Batches

Steps = Annotated[int | None, typer.Option(min=1, help="In place of the config's.")]


def sft(config: Config, steps: Steps = None, metrics_port: MetricsPort = None, json: JsonFlag = False) -> None:
    """Fine-tune on chats or exported rollouts, with no chain or key. The same command resumes a stopped run."""
    from prime_trainer.supervised.chats.settings import SftSettings

    run, settings = read_settings(config, "sft", steps)
    data = load_section(config, "sft", SftSettings)
    from prime_common.policy.loading.base_model import write_base_model
    from prime_trainer.supervised.chats.batches import ChatBatches

    write_model = partial(write_base_model, run.model, run.base_model_path)
    _train("sft", config, run, settings, write_model, partial(ChatBatches, data, run), metrics_port, json)


def pretrain(config: Config, steps: Steps = None, metrics_port: MetricsPort = None, json: JsonFlag = False) -> None:
    """Train on plain text, from a config.json or a checkpoint. The same command resumes a stopped run."""
    run, settings = read_settings(config, "pretrain", steps)
    from prime_trainer.supervised.text import open_text
    from prime_trainer.supervised.text.model import write_first_model

    write_model = partial(write_first_model, config, run)
    _train("pretrain", config, run, settings, write_model, partial(open_text, config, run), metrics_port, json)


def _train(
    objective: Objective,
    config: Path,
    run: RunSettings,
    settings: TrainerSettings,
    write_model: Callable[[], object],
    open_batches: Callable[[threading.Event], "Batches"],
    metrics_port: int | None,
    json: bool,
) -> None:
    islands, stop = read_islands(config), stop_on_signal()
    from prime_trainer.supervised.starting import NextTokenJob, train_next_token

    gc.freeze()  # a full collection need not walk the imports
    job = NextTokenJob(objective, run, settings, islands, write_model, partial(open_batches, stop))
    try:
        summary = train_next_token(job, metrics_port, stop)
    except Cancelled as stopped:
        typer.echo(stopped, err=True)
        raise typer.Exit(EXIT_INTERRUPTED) from None
    if summary:
        losses = " -> ".join(f"{loss:.4f}" for loss in summary["held_out_loss"].values() if loss is not None)
        lines = [
            f"{summary['steps']} steps",
            f"Held-out loss: {losses or 'not measured'}",
            f"Model: {summary['model']}",
        ]
        print_result(json, summary, lines)
