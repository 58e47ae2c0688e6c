"""Sorts a batch's samples into rows of a bounded size, and deals the rows to the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Self

import torch
from torch import Tensor

from prime_common.policy.mixture.routing import pad_routes, read_routes
from prime_common.policy.mixture.shape import Mixture
from prime_common.policy.packing import Pack, pack_sorted


@dataclass(frozen=True)
class TrainingSample:
    """One completion, with the log-probability of each of its tokens under the policy that sampled it."""

    prompt: tuple[int, ...]
    completion: Sequence[int]
    advantage: float
    sampler_logprobs: Tensor
    replayed: bool = True  # or else a spot check passed it over, and `sampler_logprobs` is NaN
    mask: Tensor | None = None  # false for a token that is only context
    routes: bytes | None = None  # as in a `Completion`

    @classmethod
    def to_imitate(cls, tokens: Sequence[int], trained: Sequence[bool] | None = None) -> Self:
        """Text that no policy sampled. `trained` has a flag for each token, but nothing predicts the first."""
        mask = None if trained is None else torch.tensor(trained[1:], dtype=torch.bool)
        return cls((tokens[0],), tokens[1:], 0.0, torch.full((len(tokens) - 1,), torch.nan), False, mask)

    @property
    def stem(self) -> tuple[tuple[int, ...], bytes]:
        """Samples with the same one share their prompt's nodes."""
        routes, positions = self.routes or b"", len(self.prompt) + len(self.completion) - 1
        return self.prompt, routes and routes[: len(routes) // positions * len(self.prompt)]

    @property
    def trained_tokens(self) -> int:
        return len(self.completion) if self.mask is None else int(self.mask.sum())


@dataclass(frozen=True)
class PackedRow:
    """The input of one forward pass."""

    pack: Pack
    predictors: Tensor  # the nodes whose logits are needed, ascending
    sources: Tensor  # per completion token, ascending: the index in `predictors` of the node that predicts it
    targets: Tensor  # per completion token. These all leave out the tokens that are only context.
    owners: Tensor  # per completion token: the index of its sample in the pack
    advantages: Tensor  # per completion token
    sampler_logprobs: Tensor  # per completion token
    replayed: Tensor  # per completion token: whether its sampler log-probability is known


# Runs every layer and predicts no token, so an empty row joins the collectives and adds no gradient.
_FILLER = TrainingSample((0,), (), 0.0, torch.zeros(0))


def plan_rows(samples: Sequence[TrainingSample], row_tokens: int) -> list[list[TrainingSample]]:
    """First-fit decreasing, keeping a group together where it fits. A sample above `row_tokens` gets its own row."""
    pieces: list[list[TrainingSample]] = []
    for (prompt, _), group in groupby(samples, key=lambda sample: sample.stem):
        members = [(len(sample.completion), [sample]) for sample in group]
        pieces += _first_fit_decreasing(members, row_tokens - len(prompt))
    return _first_fit_decreasing([(count_tokens(piece), piece) for piece in pieces], row_tokens)


def count_tokens(samples: Sequence[TrainingSample]) -> int:
    """An upper bound on the nodes of their row."""
    stems = {sample.stem for sample in samples}
    return sum(len(prompt) for prompt, _ in stems) + sum(len(sample.completion) for sample in samples)


def _first_fit_decreasing(items: list[tuple[int, list[TrainingSample]]], capacity: int) -> list[list[TrainingSample]]:
    bins: list[list[TrainingSample]] = []
    free: list[int] = []
    for size, samples in sorted(items, key=lambda item: -item[0]):
        index = next((index for index, room in enumerate(free) if room >= size), len(bins))
        if index == len(bins):
            bins.append([])
            free.append(capacity)
        bins[index] += samples
        free[index] -= size
    return bins


def deal_rows(rows: Sequence[list[TrainingSample]], rank: int, ranks: int) -> list[list[TrainingSample]]:
    """This rank's rows. Ranks run in lockstep, so each gets as many, empty if need be, and of a like size."""
    ordered = sorted(rows, key=count_tokens, reverse=True)
    return [*ordered, *[[] for _ in range(-len(rows) % ranks)]][rank::ranks]


def build_row(samples: Sequence[TrainingSample], device: torch.device, mixture: Mixture | None = None) -> PackedRow:
    """In sorted order, a sample shares its longest common prefix with the sample before it."""
    samples = sorted(samples, key=lambda sample: (*sample.prompt, *sample.completion)) or [_FILLER]
    # The last token predicts nothing, so it needs no node.
    inputs = [(*sample.prompt, *sample.completion[:-1]) for sample in samples]
    routes = None
    if mixture:
        given = (read_routes(mixture, sample.routes or b"") for sample in samples)
        routes = [*map(pad_routes, given, map(len, inputs))]
    pack, places = pack_sorted(inputs, device, routes)
    ordered = [samples[place] for place in places]
    lengths = [len(sample.completion) for sample in ordered]
    sources = torch.cat([path[len(path) - length :] for path, length in zip(pack.paths, lengths, strict=True)])
    masks = [torch.ones(len(each.completion), dtype=torch.bool) if each.mask is None else each.mask for each in ordered]
    trained = torch.cat(masks).to(sources.device).nonzero()[:, 0]
    predictors, inverse = sources[trained].unique(return_inverse=True)
    inverse, order = inverse.sort(stable=True)
    order = trained[order]
    owners = torch.repeat_interleave(order.new_tensor(lengths))[order]
    return PackedRow(
        pack=pack,
        predictors=predictors,
        sources=inverse,
        targets=order.new_tensor([token for sample in ordered for token in sample.completion])[order],
        owners=owners,
        advantages=torch.tensor([sample.advantage for sample in ordered], device=device)[owners],
        sampler_logprobs=torch.cat([sample.sampler_logprobs for sample in ordered]).to(device)[order],
        replayed=torch.tensor([sample.replayed for sample in ordered], device=device)[owners],
    )
