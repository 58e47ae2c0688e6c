"""Turns a batch's groups into each rank's rows, for each optimiser step."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from prime_common.errors import PrimeError
from prime_common.protocol.experts import unpack_routes
from prime_common.protocol.messages import TrainingGroup
from prime_common.protocol.reasons import InvalidSubmission
from prime_trainer.learning.loss import group_advantages
from prime_trainer.learning.packing import TrainingSample, deal_rows, plan_rows
from prime_trainer.learning.ranks import Ranks
from prime_trainer.settings import TrainerSettings

_LARGEST_REWARD = 1e30  # so that every advantage fits a float32


@dataclass(frozen=True)
class Share:
    """One rank's rows of one optimiser step. The counts are of all ranks together."""

    rows: list[list[TrainingSample]]
    completions: int
    tokens: int
    replayed_tokens: int


def take_shares(
    groups: Sequence[TrainingGroup], settings: TrainerSettings, ranks: Ranks, vocabulary_size: int
) -> list[Share]:
    """Every rank calls it, and only the leader's `groups` are read."""
    dealt: list[list[Share] | PrimeError] | None = None
    if ranks.leads:
        try:
            dealt = list(deal_shares(groups, settings, ranks.count, vocabulary_size))
        except PrimeError as error:
            dealt = [error] * ranks.count
    if isinstance(own := ranks.scatter(dealt), PrimeError):
        raise own
    return own


def deal_shares(
    groups: Sequence[TrainingGroup], settings: TrainerSettings, ranks: int, vocabulary_size: int
) -> list[list[Share]]:
    """By rank, and then by optimiser step."""
    parts = min(settings.optimizer_steps, len(groups))
    shares: list[list[Share]] = [[] for _ in range(ranks)]
    for part in range(parts):
        samples = [
            sample for group in groups[part::parts] for sample in read_samples(group, settings.loss, vocabulary_size)
        ]
        tokens = sum(sample.trained_tokens for sample in samples)
        replayed_tokens = sum(sample.trained_tokens for sample in samples if sample.replayed)
        rows = plan_rows(samples, settings.row_tokens)
        for rank, own in enumerate(shares):
            own.append(Share(deal_rows(rows, rank, ranks), len(samples), tokens, replayed_tokens))
    return shares


def read_samples(group: TrainingGroup, loss: str, vocabulary_size: int) -> list[TrainingSample]:
    """Packed tokens stay four bytes each, where Python's integers would take ten times that."""
    lengths = group.lengths
    replayed = [group.sample is None or place in group.sample for place in range(len(lengths))]
    whole = group.prompt_tokens and all(lengths) and any(replayed) and len(group.rewards) == len(lengths)
    fits = len(group.logprobs) == 4 * sum(lengths) and not any(len(each) % 4 for each in group.packed or ())
    agrees = not (group.packed and group.completions) and all(place < len(lengths) for place in group.sample or ())
    if not (whole and fits and agrees and (group.mask is None or len(group.mask) == sum(lengths))):
        raise _unusable(group)
    if max(map(abs, group.rewards)) > _LARGEST_REWARD:
        raise _unusable(group, "has a reward that is out of range")
    completions = [array("I", each) for each in group.packed] if group.packed else group.completions
    if any(np.min(each) < 0 or np.max(each) >= vocabulary_size for each in (group.prompt_tokens, *completions)):
        raise _unusable(group, f"has a token outside the model's {vocabulary_size} ids")

    def split(values: np.ndarray) -> list[torch.Tensor]:
        """Copies, or sending one completion to a rank would send the whole group's values."""
        return [torch.from_numpy(part.copy()) for part in np.split(values, np.cumsum(lengths[:-1], dtype=int))]

    masks = [None] * len(lengths) if group.mask is None else split(np.frombuffer(group.mask, np.uint8) != 0)
    logprobs, advantages = split(np.frombuffer(group.logprobs, "<f4")), group_advantages(group.rewards, loss)
    members = zip(completions, advantages, logprobs, replayed, masks, _read_routes(group), strict=True)
    samples = [TrainingSample(group.prompt_tokens, *member) for member in members]
    if not all(sample.trained_tokens for sample in samples):
        raise _unusable(group)
    return samples


def _read_routes(group: TrainingGroup) -> Sequence[bytes | None]:
    positions = [len(group.prompt_tokens) + length - 1 for length in group.lengths]
    if not group.routes:
        return [None] * len(positions)
    try:
        return [*unpack_routes(group.routes.rows, positions, group.routes.experts)]
    except (InvalidSubmission, ValueError):  # the second, for too few rows or too many
        raise _unusable(group, "has expert routes that do not fit its tokens") from None


def _unusable(group: TrainingGroup, fault: str = "lacks tokens, rewards or log-probabilities") -> PrimeError:
    return PrimeError(
        f"Group {group.submission_hash} {fault}. "
        "Run the same release of prime-swarm on the orchestrator and the trainer."
    )
