"""One GRPO step: a batch of verified groups in, new weights out."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from prime_common.errors import PrimeError
from prime_common.policy.devices import keep_freed_memory, reporting_memory
from prime_common.policy.folder import read_weights
from prime_common.protocol.group import Reference
from prime_common.protocol.messages import TrainingGroup
from prime_trainer.learning.idle_experts import sparing_idle_experts
from prime_trainer.learning.loss import token_emphasis, token_losses
from prime_trainer.learning.network import TokenScorer, dither, load_network, local_shard, shard_like, whole
from prime_trainer.learning.packing import PackedRow, build_row
from prime_trainer.learning.ranks import Ranks
from prime_trainer.learning.reference import network_reference
from prime_trainer.learning.shares import take_shares
from prime_trainer.settings import TrainerSettings

_MEMORY_FIX = "Lower [trainer] row_tokens, turn on gradient_checkpointing, or use more ranks."


class Learner:
    """Holds fp32 master weights and AdamW's state. Every rank makes every call, with the same arguments.

    `steps` and `max_tokens` are the run's. A decaying learning rate needs the first, and Dr. GRPO the second.
    """

    def __init__(
        self,
        base_model: Path,
        settings: TrainerSettings,
        temperature: float,
        seed: int,
        ranks: Ranks,
        *,
        steps: int = 0,
        max_tokens: int = 0,
    ) -> None:
        if (settings.learning_rate_decay != "none" and not steps) or (settings.loss == "dr_grpo" and not max_tokens):
            raise ValueError("These settings need the run's `steps` and `max_tokens`.")
        self.step = 0  # batches learned from
        self.updates = 0  # optimiser steps taken
        self._settings, self._ranks, self._steps, self._max_tokens = settings, ranks, steps, max_tokens
        self._seed = seed

        def load(convert: Callable[[Tensor, str], Tensor]) -> TokenScorer:
            return load_network(base_model, ranks, temperature, settings.loss_chunk_tokens, convert)

        with reporting_memory("loading the model", "Use more ranks, or set [trainer] kl_coefficient = 0."):
            self.network = load(lambda weight, name: dither(weight, name, seed))
            frozen_type = torch.bfloat16 if ranks.device.type == "cuda" else torch.float32
            self._base = load(lambda weight, _: weight.to(frozen_type, copy=True)) if settings.kl_coefficient else None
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
            master = dither(stored[name].to(self._ranks.device), name, self._seed)
            local_shard(weight).copy_(shard_like(weight, master))
        self.step = step

    def learn(
        self, groups: Sequence[TrainingGroup], before_update: Callable[[], object] = lambda: None
    ) -> dict[str, float]:
        """Takes the batch's optimiser steps and returns metrics. No tensor changes until `before_update` returns.

        Only the leader's `groups` are read. It sends each rank its own rows.
        """
        shares = take_shares(groups, self._settings, self._ranks, self.network.model.config.vocab_size)
        parts = len(shares)
        totals: dict[str, float] = defaultdict(float)
        norms, learned_tokens, replayed_tokens = [], 0, 0
        with reporting_memory("training", _MEMORY_FIX):
            rows = [
                [build_row(row, self._ranks.device, self.network.mixture) for row in share.rows] for share in shares
            ]
            # The first part is scored by the starting policy anyway. The others need a pass before it changes.
            with torch.no_grad():
                starts = [[self.network(row)[0] if part else None for row in rows[part]] for part in range(parts)]
            for part, share in enumerate(shares):
                sums = self._accumulate(rows[part], starts[part], share.tokens, share.completions)
                before_update()
                if (norm := self._update(sums["loss"], self._decay(part, parts))) is not None:
                    norms.append(norm)
                    learned_tokens += share.tokens
                    replayed_tokens += share.replayed_tokens
                    for name, value in sums.items():
                        totals[name] += value
        self.step += 1
        metrics = {name: value / learned_tokens for name, value in totals.items()}
        if norms:
            metrics |= {
                "sampler_logprob_gap": totals["sampler_logprob_gap"] / replayed_tokens,
                "gradient_norm": sum(norms) / len(norms),
                "learning_rate": self._optimizer.param_groups[0]["lr"],
            }
        return metrics | {"tokens": learned_tokens, "updates": len(norms), "skipped_updates": parts - len(norms)}

    @torch.no_grad()
    def reference(self, prompt: tuple[int, ...]) -> Reference:
        """What a worker's engine must compute from the published weights."""
        with self.network.rounded():
            reference = network_reference(self.network, prompt, self._ranks.device)
        if reference is None:
            raise PrimeError(
                f"After step {self.step} the model's output is not finite, so it is not published. "
                "Lower [trainer] learning_rate and start again."
            )
        return reference

    def _accumulate(
        self, rows: Sequence[PackedRow], starts: Sequence[Tensor | None], tokens: int, completions: int
    ) -> dict[str, float]:
        """Leaves the gradient of the mean loss over all ranks' `tokens`, and returns each diagnostic's sum."""
        sums: dict[str, float] = defaultdict(float)
        for row, start in zip(rows, starts, strict=True):
            with torch.no_grad():
                base_logprobs = self._base(row, own_routes=True)[0] if self._base else None
            logprobs, entropy, _ = self.network(row)
            emphasis = token_emphasis(self._settings.loss, row, tokens / completions, self._max_tokens)
            start = logprobs.detach() if start is None else start
            losses, diagnostics = token_losses(self._settings, row, logprobs, entropy, start, base_logprobs, emphasis)
            # FSDP averages gradients over the ranks, and a sum is wanted.
            (losses.sum() * (self._ranks.count / tokens)).backward()
            for name, values in diagnostics.items():
                sums[name] += values.sum().item()
        everyone = self._ranks.gather(dict(sums))
        return {name: sum(each[name] for each in everyone) for name in sums}

    def _decay(self, part: int, parts: int) -> float:
        """The share of the learning rate that is left. It follows from the step alone, so a resumed run agrees."""
        settings = self._settings
        if settings.learning_rate_decay == "none":
            return 1.0
        done, planned = self.step * parts + part - settings.warmup_steps, self._steps * parts - settings.warmup_steps
        progress = min(1.0, max(done, 0) / max(planned, 1))
        left = 1 - progress if settings.learning_rate_decay == "linear" else (1 + math.cos(math.pi * progress)) / 2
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
