"""One GRPO step: a batch of verified groups in, new weights out."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from prime_common.errors import PrimeError
from prime_common.policy.hardware.devices import reporting_memory
from prime_common.protocol.group import Reference
from prime_common.protocol.messages import TrainingGroup
from prime_trainer.learning.loss import token_emphasis, token_losses
from prime_trainer.learning.network import load_network
from prime_trainer.learning.packing import PackedRow, build_row
from prime_trainer.learning.ranks import Ranks
from prime_trainer.learning.reference import network_reference
from prime_trainer.learning.shares import take_shares
from prime_trainer.learning.trainee import MEMORY_FIX, Trainee
from prime_trainer.settings import TrainerSettings


class Learner(Trainee):
    """`steps` and `max_tokens` are the run's. Dr. GRPO needs the second."""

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
        if settings.loss == "dr_grpo" and not max_tokens:
            raise ValueError("These settings need the run's `max_tokens`.")
        super().__init__(base_model, settings, temperature, seed, ranks, steps)
        self._max_tokens, self._base = max_tokens, None
        if settings.kl_coefficient:
            dtype = torch.bfloat16 if ranks.device.type == "cuda" else torch.float32
            with reporting_memory("loading the model", "Use more ranks, or set [trainer] kl_coefficient = 0."):
                self._base = load_network(
                    base_model, ranks, temperature, settings.loss_chunk_tokens, lambda w, _: w.to(dtype, copy=True)
                )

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
        with reporting_memory("training", MEMORY_FIX):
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
