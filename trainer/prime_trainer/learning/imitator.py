"""One step of next-token training: samples in, new weights out."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from prime_common.errors import PrimeError
from prime_common.policy.hardware.devices import reporting_memory
from prime_trainer.learning.packing import PackedRow, TrainingSample, build_row, plan_rows
from prime_trainer.learning.ranks import Ranks
from prime_trainer.learning.trainee import MEMORY_FIX, Trainee
from prime_trainer.settings import TrainerSettings

Hook = Callable[[], object]


class Imitator(Trainee):
    """Only the leader's samples are read. It sends each rank its own rows. A mixture chooses its own experts.

    `before_row` may raise Cancelled, on all ranks at once. No weight has changed then.
    """

    def __init__(
        self,
        base_model: Path,
        settings: TrainerSettings,
        seed: int,
        ranks: Ranks,
        steps: int = 0,
        before_row: Hook = lambda: None,
    ) -> None:
        super().__init__(base_model, settings, 1.0, seed, ranks, steps)
        self._before_row = before_row

    def learn(self, samples: Sequence[TrainingSample], before_update: Hook = lambda: None) -> dict[str, float]:
        """Takes one optimiser step and returns metrics. No tensor changes until `before_update` returns."""
        metrics: dict[str, float] = {"tokens": 0, "skipped_updates": 0}
        if tokens := self._count(samples):
            loss = entropy = 0.0
            self._optimizer.zero_grad()  # a cancelled step leaves a part of its gradient
            with reporting_memory("training", MEMORY_FIX):
                for row in self._take_rows(samples):
                    logprobs, entropies, _ = self.network(row)
                    # FSDP averages gradients over the ranks, and a sum is wanted.
                    (logprobs.sum() * (-self._ranks.count / tokens)).backward()
                    loss, entropy = loss - logprobs.sum().item(), entropy + entropies.sum().item()
                loss, entropy = (sum(each) / tokens for each in zip(*self._ranks.gather((loss, entropy)), strict=True))
                before_update()
                norm = self._update(loss, self._decay())
            if norm is None:
                metrics["skipped_updates"] = 1
            else:
                metrics |= {"tokens": tokens, "loss": loss, "entropy": entropy, "gradient_norm": norm}
                metrics["learning_rate"] = self._optimizer.param_groups[0]["lr"]
        self.step += 1
        return metrics

    @torch.no_grad()
    def measure_loss(self, samples: Sequence[TrainingSample]) -> float | None:
        """The mean over their trained tokens, or None if they have none."""
        if not (tokens := self._count(samples)):
            return None
        with reporting_memory("measuring the held-out loss", MEMORY_FIX):
            own = sum(self.network(row)[0].sum().item() for row in self._take_rows(samples))
        if not math.isfinite(loss := -sum(self._ranks.gather(own)) / tokens):
            raise PrimeError(f"After step {self.step} the held-out loss is not finite. Lower [trainer] learning_rate.")
        return float(loss)

    def _count(self, samples: Sequence[TrainingSample]) -> int:
        return self._ranks.share(sum(sample.trained_tokens for sample in samples))

    def _take_rows(self, samples: Sequence[TrainingSample]) -> Iterator[PackedRow]:
        ranks = self._ranks
        dealt = _deal_samples(samples, self._settings.row_tokens, ranks.count) if ranks.leads else None
        for row in ranks.scatter(dealt):
            self._before_row()
            yield build_row(row, ranks.device)


def _deal_samples(samples: Sequence[TrainingSample], row_tokens: int, ranks: int) -> list[list[list[TrainingSample]]]:
    """Each rank's rows, as many for each. Samples are dealt first, or a small batch would keep only one rank busy."""
    ordered = sorted(samples, key=lambda sample: len(sample.prompt) + len(sample.completion))
    shares = [plan_rows(ordered[rank::ranks], row_tokens) for rank in range(ranks)]
    most = max(map(len, shares))
    return [rows + [[] for _ in range(most - len(rows))] for rows in shares]
