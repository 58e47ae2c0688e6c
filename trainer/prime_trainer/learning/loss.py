"""GRPO and its variants, and token log-probabilities that never hold a whole row's logits."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean, stdev

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from prime_trainer.learning.packing import PackedRow
from prime_trainer.settings import TrainerSettings

# exp() of more than this would overflow in a gradient long before any clip could matter.
_MAX_LOG_RATIO = 20.0

Head = Callable[[Tensor], Tensor]  # from final hidden states to logits in fp32


def group_advantages(rewards: Sequence[float], loss: str = "grpo") -> list[float]:
    mean, spread = fmean(rewards), stdev(rewards) if len(rewards) > 1 else 0.0
    scale = 1 if loss == "dr_grpo" else spread + 1e-6
    return [(reward - mean) / scale if spread else 0.0 for reward in rewards]


def score_tokens(
    hidden: Tensor, head: Head, sources: Tensor, targets: Tensor, temperature: float, chunk_tokens: int
) -> tuple[Tensor, Tensor]:
    """The log-probability of each target under `hidden[source]`, and the entropy there. `sources` ascends.

    Only `chunk_tokens` rows of logits exist at a time: the backward pass computes them again.
    """
    if len(hidden) <= chunk_tokens:
        return _score_chunk(hidden, head, sources, targets, temperature)
    starts = range(0, len(hidden), chunk_tokens)
    cuts = torch.searchsorted(sources, torch.tensor(starts[1:], device=sources.device)).tolist()
    chunks = zip(
        starts, hidden.split(chunk_tokens), sources.tensor_split(cuts), targets.tensor_split(cuts), strict=True
    )
    scores = [
        checkpoint(_score_chunk, states, head, rows - start, tokens, temperature, use_reentrant=False)
        for start, states, rows, tokens in chunks
    ]
    return torch.cat([logprobs for logprobs, _ in scores]), torch.cat([entropy for _, entropy in scores])


def _score_chunk(
    hidden: Tensor, head: Head, sources: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    logprobs = (head(hidden) / temperature).log_softmax(-1)
    entropy = -(logprobs.exp() * logprobs).sum(-1)
    return logprobs[sources, targets], entropy[sources]


def token_emphasis(loss: str, row: PackedRow, mean_length: float, max_tokens: int) -> Tensor | float:
    """Weights that turn a mean over tokens into GSPO's mean over completions, or Dr. GRPO's sum over a constant."""
    if loss == "gspo":
        return mean_length / row.owners.bincount()[row.owners]
    return mean_length / max_tokens if loss == "dr_grpo" else 1.0


def token_losses(
    settings: TrainerSettings,
    row: PackedRow,
    logprobs: Tensor,
    entropy: Tensor,
    start_logprobs: Tensor,
    base_logprobs: Tensor | None,
    emphasis: Tensor | float = 1.0,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Each token's loss, and each token's diagnostics.

    The clips bound the move from the policy at the start of the batch. The staleness weight carries the sample from
    the older policy that drew it over to that one. It is 1 for a token that no validator replayed, as the starting
    policy then stands in for the sampler.
    """
    moves, advantages, owners = logprobs - start_logprobs, row.advantages, row.owners
    if settings.loss == "gspo":
        moves = torch.zeros_like(moves).index_add(0, owners, moves)[owners] / owners.bincount()[owners]
    ratio = moves.clamp(max=_MAX_LOG_RATIO).exp()
    capped = ratio.clamp(max=settings.clip_delta or math.inf) * advantages
    if settings.loss == "cispo":
        bounded, gain = capped, capped.detach() * logprobs
    else:
        bounded = gain = torch.minimum(capped, ratio.clamp(*settings.clip_range) * advantages)
    drift = start_logprobs - row.sampler_logprobs.where(row.replayed, start_logprobs)
    weight = drift.exp().clamp(max=settings.max_staleness_weight)
    losses = -emphasis * weight * gain - settings.entropy_coefficient * entropy
    kl = torch.zeros_like(losses)
    if base_logprobs is not None:
        distance = (base_logprobs - logprobs).clamp(max=_MAX_LOG_RATIO)
        # Without the weight, one stale token that the policy has since ruled out would swamp the batch's gradient.
        kl = weight * (distance.exp() - distance - 1)
        losses = losses + settings.kl_coefficient * emphasis * kl
    diagnostics = {
        "loss": losses,
        "entropy": entropy,
        "kl": kl,
        "clipped_share": bounded != ratio * advantages,
        "staleness_capped_share": weight >= settings.max_staleness_weight,
        "sampler_logprob_gap": drift.abs(),
    }
    return losses, {name: values.detach().float() for name, values in diagnostics.items()}
