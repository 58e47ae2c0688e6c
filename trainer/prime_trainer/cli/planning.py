"""prime-trainer plan, and the same before `prepare`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from prime_common.environments import DataSettings
from prime_common.errors import PrimeError
from prime_common.policy.hardware.sizes import GIB, Shape
from prime_common.runtime.cli import JsonFlag, print_result
from prime_common.runtime.config import load_section, read_toml
from prime_common.runtime.machine import free_disk_bytes, memory_bytes
from prime_common.runtime.run import RunSettings
from prime_trainer.cli.options import Config
from prime_trainer.islands.settings import read_islands
from prime_trainer.settings import TrainerSettings
from prime_trainer.supervised.settings import Objective, read_settings

if TYPE_CHECKING:
    from prime_trainer.planning.needs import RunPlan

RankCount = Annotated[int | None, typer.Option(min=1, max=2**16, help="The trainer's GPUs on all hosts. Default: 1.")]
GpuGib = Annotated[float | None, typer.Option(help="Each GPU's memory. Default: this machine's, or an H100's.")]

_H100_BYTES = int(79.2 * GIB)  # what CUDA can use of an 80 GB card


def plan(config: Config, ranks: RankCount = None, gpu_gib: GpuGib = None, json: JsonFlag = False) -> None:
    """Work out each role's memory, the disk and the escrow, from the model's config.json alone."""
    content, islands = read_toml(config), read_islands(config)
    if "sft" in content and "pretrain" in content:
        raise PrimeError(f"{config} has both [sft] and [pretrain]. Give each run a file of its own.")
    if "sft" in content or "pretrain" in content:
        found = _plan_next_token(config, "sft" if "sft" in content else "pretrain", ranks, gpu_gib)
    else:
        run, settings = load_section(config, "run", RunSettings), load_section(config, "trainer", TrainerSettings)
        data = load_section(config, "data", DataSettings) if content.get("data", {}).get("sources") else None
        found, islands = _make_plan(run, data, settings, ranks, gpu_gib), islands and islands.for_pool()
    found = replace(found, islands=islands)
    from prime_trainer.planning.report import plan_fields, plan_lines

    print_result(json, plan_fields(found), plan_lines(found, free_disk_bytes(found.run.dir)))


def check_plan(
    run: RunSettings, data: DataSettings, settings: TrainerSettings, ranks: int | None, gpu_gib: float | None
) -> None:
    """Shows the plan. Unless its hardware is named, the trainer may be another machine, so a misfit is no error."""
    from prime_trainer.planning.report import plan_lines

    found, free = _make_plan(run, data, settings, ranks, gpu_gib), free_disk_bytes(run.dir)
    print(*plan_lines(found, free), sep="\n", file=sys.stderr)
    if not found.fits and (ranks or gpu_gib):
        raise PrimeError("The trainer does not fit, so nothing was prepared. Make one of the changes above.")
    if not run.base_model_path.exists() and free < (weights := 2 * found.shape.stored_parameters):
        raise PrimeError(f"{run.dir} has no room for {weights / GIB:,.1f} GiB of weights. Choose another [run] dir.")


def _make_plan(
    run: RunSettings, data: DataSettings | None, settings: TrainerSettings, ranks: int | None, gpu_gib: float | None
) -> "RunPlan":
    hardware = _find_hardware(settings, ranks, gpu_gib)
    from prime_trainer.base_model import read_shape
    from prime_trainer.planning.needs import RunPlan

    episodes = data.episode_rules(run.max_tokens) if data and data.has_episodes else None
    return RunPlan(read_shape(run), run, settings, *hardware, episodes)


def _plan_next_token(config: Path, objective: Objective, ranks: int | None, gpu_gib: float | None) -> "RunPlan":
    run, settings = read_settings(config, objective)
    hardware = _find_hardware(settings, ranks, gpu_gib)
    from prime_common.policy.loading.base_model import fetch_config
    from prime_trainer.planning.next_token import NextTokenPlan
    from prime_trainer.supervised.chats.settings import SftSettings
    from prime_trainer.supervised.text.model import read_first_config
    from prime_trainer.supervised.text.settings import read_pretrain

    if objective == "sft":
        chats = load_section(config, "sft", SftSettings)
        model, key, tokens, size = fetch_config(run.model), "max_tokens", max(2, chats.max_tokens), chats.batch_size
    else:
        text = read_pretrain(config)
        model, key, tokens, size = (
            read_first_config(config, run),
            "sequence_tokens",
            text.sequence_tokens,
            text.batch_size,
        )
    shape = Shape.from_config(model)
    return NextTokenPlan(
        shape, run, settings, *hardware, section=objective, length_key=key, sequence_tokens=tokens, batch_size=size
    )


def _find_hardware(settings: TrainerSettings, ranks: int | None, gpu_gib: float | None) -> tuple[int, str, int]:
    """The number of ranks, their kind of device, and each one's memory."""
    if gpu_gib is not None and not 0 < gpu_gib < 2**20:
        raise PrimeError("--gpu-gib takes one GPU's memory in GiB, as in --gpu-gib 80.")
    import torch

    ranks, kind = ranks or 1, settings.device
    if kind == "auto":
        kind = "cuda" if gpu_gib or torch.cuda.is_available() else "cpu"
    if gpu_gib:
        size = int(gpu_gib * GIB)
    elif kind == "cpu":
        size = memory_bytes() // ranks
    else:
        size = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else _H100_BYTES
    return ranks, kind, size
