"""Hands a mixture's choice of experts to the caller, who may record it, dictate it, or look at the scores behind it."""

from collections.abc import Callable
from operator import attrgetter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prime_common.errors import PrimeError
from prime_common.policy.mixture.shape import Mixture

FREE = -1  # in place of an expert, leaves the choice to the pass

Routes = NDArray[np.uint8]  # [positions, layers, chosen]


class Routing:
    """One pass's experts. `given` is [tokens, layers, chosen], and may have FREE tokens.

    The weights of the experts always come from the pass's own scores. A layer may run twice, as for a backward pass.
    """

    def __init__(self, mixture: Mixture, given: Tensor | None = None, *, record: bool = True) -> None:
        self.mixture, self._given, self._record = mixture, given, record
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def choose(self, scores: Tensor) -> Tensor:
        return choose(self.mixture, scores)

    def __call__(self, layer: int, scores: Tensor) -> Tensor:
        """Takes a sparse layer's number among those, and its [tokens, count] scores. Gives [tokens, chosen]."""
        experts = self.choose(scores)
        if self._given is not None:
            given = self._given[:, layer].to(experts)
            experts = experts.where(given == FREE, given)
        if self._record:
            self._layers[layer] = experts, scores
        return experts

    @property
    def used(self) -> Tensor:
        """[tokens, layers, chosen] as bytes."""
        return self._stack(0).to(torch.uint8)

    @property
    def scores(self) -> Tensor:
        """[tokens, layers, count]: the routers' logits or, where they have a bias, its sum with their sigmoids."""
        return self._stack(1)

    def _stack(self, part: int) -> Tensor:
        layers = [self._layers[layer][part] for layer in range(self.mixture.layers)]
        return torch.stack([each.to(layers[0].device) for each in layers], dim=1)


class RouteLog:
    """What `measure` makes of each block's routing, over a whole pack. It has a row for each node."""

    def __init__(self, measure: Callable[[Routing], Tensor] = attrgetter("used")) -> None:
        self.paths: dict[int, Tensor] = {}  # each sequence's nodes, by its place
        self._measure = measure
        self._blocks: list[Tensor] = []

    def add(self, routing: Routing) -> None:
        self._blocks.append(self._measure(routing).cpu())

    @property
    def values(self) -> Tensor:
        if len(self._blocks) > 1:
            self._blocks = [torch.cat(self._blocks)]
        return self._blocks[0]

    def of(self, place: int) -> Tensor:
        return self.values[self.paths[place].cpu()]


def read_routes(mixture: Mixture, routes: bytes | bytearray) -> Routes:
    """On CUDA an expert out of range would break the device for the rest of the process."""
    experts = np.frombuffer(bytes(routes), np.uint8)
    if len(experts) % mixture.position_bytes or int(experts.max(initial=0)) >= mixture.count:
        raise PrimeError(
            f"These routes are not those of a model that chooses {mixture.chosen} of {mixture.count} experts in "
            f"{mixture.layers} layers."
        )
    return experts.reshape(-1, mixture.layers, mixture.chosen)


def pad_routes(routes: Routes, positions: int) -> NDArray[np.int16]:
    """Positions past their end are FREE."""
    padded = np.full((positions, *routes.shape[1:]), FREE, np.int16)
    padded[: len(routes)] = routes[:positions]
    return padded


def choose(mixture: Mixture, scores: Tensor) -> Tensor:
    """[..., count] to [..., chosen], ascending."""
    if mixture.chosen_groups < mixture.groups:
        groups = _group_scores(mixture, scores)
        best = groups.topk(mixture.chosen_groups).indices
        barred = torch.ones_like(groups, dtype=torch.bool).scatter_(-1, best, False)
        scores = scores.masked_fill(barred.repeat_interleave(mixture.count // mixture.groups, -1), -torch.inf)
    return scores.topk(mixture.chosen, sorted=False).indices.sort().values


def shortfalls(mixture: Mixture, scores: Tensor, experts: Tensor) -> Tensor:
    """[..., chosen]: how far each of these experts lies below a score that would have got it chosen."""
    experts = experts.long()
    own = scores.gather(-1, experts)
    if mixture.chosen_groups == mixture.groups:
        return (scores.topk(mixture.chosen).values[..., -1:] - own).clamp(min=0)
    size, groups = mixture.count // mixture.groups, _group_scores(mixture, scores)
    last_in, first_out = groups.topk(mixture.chosen_groups + 1).values[..., -2:].split(1, -1)
    # A better expert was passed over rightly if its group lost, so it counts only by as much as its group won.
    margins = (groups - first_out).scatter(-1, experts // size, torch.inf).repeat_interleave(size, -1)
    passed_over = scores.scatter(-1, experts, -torch.inf)
    beaten = torch.minimum(passed_over[..., None, :] - own[..., None], margins[..., None, :]).amax(-1)
    return torch.maximum(beaten, last_in - groups.gather(-1, experts // size)).clamp(min=0)


def _group_scores(mixture: Mixture, scores: Tensor) -> Tensor:
    return torch.unflatten(scores, -1, (mixture.groups, -1)).topk(2).values.sum(-1)
