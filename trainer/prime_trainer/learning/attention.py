"""Attention over a whole pack at once, as a backward pass needs it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from prime_common.policy.attention import Kernel
from prime_common.policy.packing import Pack

# Up to here masked calls are quickest. Above, the mask and the wasted products grow with the square of the row.
DENSE_NODES = 1024
# A CPU computes every masked product too, so there a block of nodes gets only the keys that one of them sees.
_CPU_BLOCK_NODES = 64


class PackAttention:
    def __init__(self, pack: Pack) -> None:
        self._pack = pack
        self._blocks: dict[int | None, list[tuple[Tensor, Tensor]]] = {}

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, kernel: Kernel) -> Tensor:
        attend = self._by_blocks if len(self._pack.tokens) <= DENSE_NODES else self._by_paths
        return torch.cat(attend(queries, keys, values, kernel), dim=2).transpose(1, 2)

    def _by_blocks(self, queries: Tensor, keys: Tensor, values: Tensor, kernel: Kernel) -> list[Tensor]:
        size, window = _CPU_BLOCK_NODES if queries.is_cpu else DENSE_NODES, kernel.window
        if window not in self._blocks:
            nodes = torch.arange(len(self._pack.tokens), device=queries.device)
            masks = self._pack.visible(nodes, nodes, window).split(size)
            self._blocks[window] = [(nodes[seen := mask.any(0)], mask[:, seen]) for mask in masks]
        seen_nodes, masks = zip(*self._blocks[window], strict=True)
        parts = (_gather(tensor, seen_nodes) for tensor in (keys, values))
        return [kernel.grouped(*block) for block in zip(queries.split(size, dim=2), *parts, masks, strict=True)]

    def _by_paths(self, queries: Tensor, keys: Tensor, values: Tensor, kernel: Kernel) -> list[Tensor]:
        pack, window = self._pack, kernel.window
        parts = (_gather(tensor, pack.paths) for tensor in (queries, keys, values))
        outputs = []
        for path, shared, q, k, v in zip(pack.paths, pack.shared, *parts, strict=True):
            visible = pack.visible(path, path, window) if window and window < len(path) else None
            outputs.append(kernel.grouped(q, k, v, visible)[:, :, shared:])
        return outputs


def _gather(states: Tensor, parts: Sequence[Tensor]) -> Sequence[Tensor]:
    """In one call: a gather each would allocate a whole row's gradient each."""
    return [*states.index_select(2, torch.cat([*parts])).split([*map(len, parts)], dim=2)]
