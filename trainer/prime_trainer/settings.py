"""The `[trainer]` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from prime_common.runtime.config import Settings

_Fraction = Annotated[float, Field(ge=0, lt=1)]

_PLAIN = {"clip_delta": None, "kl_coefficient": 0, "entropy_coefficient": 0}
# Each loss's published settings, which replace the defaults below. CISPO's cap is ScaleRL's, as in TRL.
_LOSS_DEFAULTS: dict[str, dict[str, Any]] = {
    "dapo": _PLAIN | {"clip_epsilon_high": 0.28},
    "dr_grpo": _PLAIN,
    "gspo": _PLAIN | {"clip_epsilon": 3e-4, "clip_epsilon_high": 4e-4},
    "cispo": _PLAIN | {"clip_delta": 5},
}


class TrainerSettings(Settings):
    """The defaults are the INTELLECT-2 recipe's."""

    learning_rate: PositiveFloat = 3e-7
    learning_rate_decay: Literal["none", "linear", "cosine", "sqrt"] = "none"  # it ends at `[run] steps`
    decay_steps: PositiveInt | None = None  # by default, all that follow the warm-up
    final_learning_rate_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    betas: tuple[_Fraction, _Fraction] = (0.9, 0.99)
    weight_decay: NonNegativeFloat = 0.01
    warmup_steps: NonNegativeInt = 25  # optimiser steps
    max_gradient_norm: PositiveFloat = 0.1
    optimizer_steps: PositiveInt = 8  # per batch

    loss: Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"] = "grpo"
    clip_epsilon: _Fraction = 0.2
    clip_epsilon_high: NonNegativeFloat | None = None  # None is `clip_epsilon`
    clip_delta: PositiveFloat | None = 4.0
    max_staleness_weight: Annotated[float, Field(ge=1)] = 2.0
    kl_coefficient: NonNegativeFloat = 0.001
    entropy_coefficient: NonNegativeFloat = 1e-4

    device: Literal["auto", "cpu", "cuda"] = "auto"
    row_tokens: PositiveInt = 32_768
    loss_chunk_tokens: PositiveInt = 1024
    gradient_checkpointing: bool = True
    checkpoint_every: PositiveInt = 10

    origin_host: str = "127.0.0.1"
    origin_port: Annotated[int, Field(ge=1, le=65535)] | None = None  # for an orchestrator with a folder of its own

    keep_rollouts: bool = True
    wandb_project: str | None = None

    eval_every: NonNegativeInt = 0  # steps between held-out evaluations; 0 leaves only the first and the last
    eval_samples: Annotated[int, Field(ge=1, le=256)] = 1
    eval_greedy: bool = False
    eval_max_tokens: NonNegativeInt = 0  # room for the lenient accuracy, where it exceeds `[run] max_tokens`
    eval_batch_rows: PositiveInt = 64
    eval_apart: bool = False  # `start` leaves every evaluation to `examine`
    # Of `examine`, `eval` and `data filter`. The trainer's own ranks always sample with PyTorch.
    eval_engine: Literal["auto", "torch", "vllm"] = "auto"
    eval_gpus: tuple[NonNegativeInt, ...] = ()  # that share the model; by default the first

    @property
    def clip_range(self) -> tuple[float, float]:
        high = self.clip_epsilon if self.clip_epsilon_high is None else self.clip_epsilon_high
        return 1 - self.clip_epsilon, 1 + high

    @model_validator(mode="before")
    @classmethod
    def _add_loss_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        return _LOSS_DEFAULTS.get(str(values.get("loss")), {}) | values

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.loss == "cispo":
            if self.clip_epsilon_high is not None:
                raise ValueError("the loss `cispo` has no `clip_epsilon_high`: cap its ratio with `clip_delta`")
        elif self.clip_delta is not None and self.clip_delta <= self.clip_range[1]:
            raise ValueError(f"`clip_delta` must be above the upper clip, which is {self.clip_range[1]:g}")
        for name in ("final_learning_rate_share", "decay_steps"):
            if getattr(self, name) and self.learning_rate_decay == "none":
                raise ValueError(f"`{name}` needs a `learning_rate_decay` of linear, cosine or sqrt")
        return self
