"""A model in training, whatever its objective: fp32 master weights, AdamW's state, and how far they have come."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from prime_common.policy.hardware.devices import keep_freed_memory, reporting_memory
from prime_common.policy.loading.folder import read_weights
from prime_trainer.learning.idle_experts import sparing_idle_experts
from prime_trainer.learning.network import dither, load_network, local_shard, shard_like, whole
from prime_trainer.learning.ranks import Ranks
from prime_trainer.settings import TrainerSettings

MEMORY_FIX = "Lower [trainer] row_tokens, turn on gradient_checkpointing, or use more ranks."
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
}


class Trainee:
    """Every rank makes every call, with the same arguments. A decaying learning rate needs the run's `steps`."""

    def __init__(
        self, base_model: Path, settings: TrainerSettings, temperature: float, seed: int, ranks: Ranks, steps: int = 0
    ) -> None:
        if settings.learning_rate_decay != "none" and not steps:
            raise ValueError("These settings need the run's `steps`.")
        self.step = 0  # batches learned from
        self.updates = 0  # optimiser steps taken
        self.cursor: str | None = None  # where a stream of data stands after `step` batches, in the stream's own words
        self.outer_state: dict[str, Tensor] = {}  # what islands add to a checkpoint. Only the leader has any.
        self.seed = seed
        self._settings, self._ranks, self._steps = settings, ranks, steps
        with reporting_memory("loading the model", "Use more ranks."):
            self.network = load_network(
                base_model,
                ranks,
                temperature,
                settings.loss_chunk_tokens,
                lambda weight, name: dither(weight, name, seed),
            )
            self._optimizer = torch.optim.AdamW(
                self.network.parameters(), betas=settings.betas, weight_decay=settings.weight_decay, fused=True
            )
            for weight in self.network.parameters():
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                self._optimizer.state[weight] = {"step": torch.zeros((), device=ranks.device), **moments}
        if ranks.device.type == "cpu":
            keep_freed_memory()
        if settings.gradient_checkpointing:
            model = self.network.model
            # The releases of transformers that vLLM accepts know only the older name.
            enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
            enable({"use_reentrant": False})

    def tensors(self) -> dict[str, Tensor]:
        """The live weights and moments."""
        return {
            f"{kind}/{name}": weight.detach() if kind == "weight" else self._optimizer.state[weight][kind]
            for name, weight in self.network.weights().items()
            for kind in ("weight", "exp_avg", "exp_avg_sq")
        }

    def set_position(self, step: int, updates: int) -> None:
        self.step, self.updates = step, updates
        for state in self._optimizer.state.values():
            state["step"].fill_(updates)

    def take_weights(self, folder: Path, step: int) -> None:
        """Goes on from the bf16 weights of that step, with the optimiser's state as it is."""
        stored = dict(read_weights(folder))
        for name, weight in self.network.weights().items():
            master = dither(stored[name].to(self._ranks.device), name, self.seed)
            local_shard(weight).copy_(shard_like(weight, master))
        self.step = step

    def _decay(self, part: int = 0, parts: int = 1) -> float:
        """The share of the learning rate that is left. It follows from the step alone, so a resumed run agrees."""
        settings = self._settings
        if settings.learning_rate_decay == "none":
            return 1.0
        start = max(settings.warmup_steps, (self._steps - (settings.decay_steps or self._steps)) * parts)
        done, planned = self.step * parts + part - start, self._steps * parts - start
        left = _DECAYS[settings.learning_rate_decay](min(1.0, max(done, 0) / max(planned, 1)))
        return left + (1 - left) * settings.final_learning_rate_share

    def _update(self, loss: float, decay: float) -> float | None:
        """The gradient's norm, or None if it or the loss is not finite, in which case nothing changes."""
        settings, weights = self._settings, list(self.network.parameters())
        norm = whole(torch.nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None]))
        if finite := math.isfinite(loss) and bool(norm.isfinite()):
            torch.nn.utils.clip_grads_with_norm_(weights, settings.max_gradient_norm, norm)
            self.updates += 1
            warmth = min(1.0, self.updates / max(settings.warmup_steps, 1))
            self._optimizer.param_groups[0]["lr"] = settings.learning_rate * warmth * decay
            with sparing_idle_experts(self.network):
                self._optimizer.step()
        self._optimizer.zero_grad()
        return norm.item() if finite else None
