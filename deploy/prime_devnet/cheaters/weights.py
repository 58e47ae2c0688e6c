"""Cheaper weights. They are rounded and then held at full width: the errors are real, the savings are not needed."""

from collections.abc import Callable, Iterable, Iterator

import torch

Weights = Iterable[tuple[str, torch.Tensor]]

_VERSIONS_KEPT = 3
_OUTPUTS = ("o_proj.weight", "down_proj.weight", "w2.weight", "output_linear.weight")
_PROJECTIONS = (*_OUTPUTS, "_proj.weight", "w1.weight", "w3.weight", "input_linear.weight")


def _per_row(weights: Weights, largest: float, snap: Callable[[torch.Tensor], torch.Tensor]) -> Weights:
    """Rounds each projection to the nearest level, with a scale for each row, and spares embeddings, norms, routers."""
    for name, weight in weights:
        if name.endswith(_PROJECTIONS):
            scale = weight.float().abs().amax(dim=-1, keepdim=True).clamp_min(1e-12) / largest
            yield name, snap(weight.float() / scale) * scale
        else:
            yield name, weight


def to_int4(weights: Weights) -> Weights:
    return _per_row(weights, 7, torch.round)


def to_int8(weights: Weights) -> Weights:
    return _per_row(weights, 127, torch.round)


def to_fp8(weights: Weights) -> Weights:
    return _per_row(weights, 448, lambda values: values.clamp(-448, 448).to(torch.float8_e4m3fn).float())


def without_middle_layer(weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
    """A smaller model: one layer adds nothing to the residual stream."""
    tensors = dict(weights)
    middle = f".layers.{sum(name.endswith('.o_proj.weight') for name in tensors) // 2}."
    for name, weight in tensors.items():
        yield name, torch.zeros_like(weight) if middle in name and name.endswith(_OUTPUTS) else weight


class Laggard:
    """Given each version's weights in turn, answers with those of the version that it first saw just before.

    It keeps copies, since a worker deletes old versions, and a lease may go back to one that it has seen.
    """

    def __init__(self) -> None:
        self._seen: list[dict[str, torch.Tensor]] = []

    def __call__(self, weights: Weights) -> Weights:
        given = dict(weights)
        for place, seen in enumerate(self._seen):
            if all(weight.equal(seen[name]) for name, weight in given.items()):
                return self._seen[max(place - 1, 0)].items()
        self._seen = [*self._seen, {name: weight.clone() for name, weight in given.items()}][-_VERSIONS_KEPT:]
        return self._seen[-2:][0].items()
