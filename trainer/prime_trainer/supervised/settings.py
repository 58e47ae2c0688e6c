"""What `sft` and `pretrain` take from `[run]` and `[trainer]`, with the defaults of each."""

from pathlib import Path
from typing import Any, Literal

from pydantic import model_validator

from prime_common.errors import PrimeError
from prime_common.runtime.config import load_section, read_toml
from prime_common.runtime.run import RunSettings
from prime_trainer.settings import TrainerSettings

Objective = Literal["sft", "pretrain"]

_READ = {
    "run": {"model", "dir", "seed", "steps"},
    "trainer": {
        *("learning_rate", "learning_rate_decay", "decay_steps", "final_learning_rate_share", "warmup_steps"),
        *("betas", "weight_decay", "max_gradient_norm", "device", "row_tokens", "loss_chunk_tokens"),
        *("gradient_checkpointing", "checkpoint_every", "eval_every", "wandb_project"),
    },
}
_SHARED = {"learning_rate_decay": "linear", "max_gradient_norm": 1.0, "checkpoint_every": 100}
_SHARED |= {"optimizer_steps": 1, "kl_coefficient": 0.0}  # as a plan of the memory must count them
_DEFAULTS: dict[Objective, dict[str, Any]] = {
    "sft": _SHARED | {"learning_rate": 2e-5, "betas": (0.9, 0.999), "weight_decay": 0.0, "warmup_steps": 0},
    "pretrain": _SHARED | {"learning_rate": 3e-4, "betas": (0.9, 0.95), "weight_decay": 0.1, "warmup_steps": 100},
}


def read_settings(config: Path, objective: Objective, steps: int | None = None) -> tuple[RunSettings, TrainerSettings]:
    class ObjectiveSettings(TrainerSettings):
        @model_validator(mode="before")
        @classmethod
        def _add_objective_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
            return _DEFAULTS[objective] | values

    run = load_section(config, "run", RunSettings, steps=steps)
    settings, content = load_section(config, "trainer", ObjectiveSettings), read_toml(config)
    for section, known in _READ.items():
        if unread := sorted(content.get(section, {}).keys() - known):
            raise PrimeError(
                f"Only reinforcement learning reads [{section}] {', '.join(unread)}. Remove that from {config}. "
                f"The data and the sizes of `prime-trainer {objective}` are set under [{objective}]."
            )
    return run, settings
