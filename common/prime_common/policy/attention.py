"""Hands a transformers model's attention to the caller, who decides which keys each token sees and which to keep."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from prime_common.errors import PrimeError
from prime_common.policy.hardware.sizes import CAPPED_QUERIES

# Values for a model's `attn_implementation`.
KERNELS = {"sdpa": "prime_fused", "eager": "prime_plain"}
# Positions are already in the keys, and dropout would train another policy than the one that sampled.
_UNUSED_OPTIONS = frozenset({"position_ids", "use_cache", "dropout"})


class Kernel(NamedTuple):
    """One layer's attention. Tensors are [batch, heads, tokens, size]. The caller's mask applies the window."""

    layer: int
    window: int | None
    scale: float
    eager: bool
    cap: float | None = None  # bounds the scores, which no fused kernel of torch's can do

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """For inference, with an additive mask."""
        if self.eager or self.cap:
            scores = soft_cap(queries @ keys.transpose(2, 3) * self.scale, self.cap) + mask
            return scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values
        # cuDNN's kernel is planned anew for each shape, and every decode step has another.
        with nullcontext() if queries.is_cpu else sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return scaled_dot_product_attention(queries, keys, values, mask, scale=self.scale)

    def single(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """The same for a batch of one with fewer key heads than query heads. Gives [1, tokens, heads, size]."""
        # Each key head becomes a batch entry that its query heads share, which every kernel takes without a copy.
        queries = queries[0].unflatten(0, (keys.shape[1], -1))
        keys, values = (part.transpose(0, 1).expand(-1, queries.shape[1], -1, -1) for part in (keys, values))
        return self(queries, keys, values, mask).permute(2, 0, 1, 3).flatten(1, 2)[None]

    def grouped(self, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None) -> Tensor:
        """For training, with fewer key heads than query heads. With no mask it is causal, which is much quicker."""
        if self.cap:
            return self._capped(queries, keys, values, visible)
        return scaled_dot_product_attention(
            queries, keys, values, visible, is_causal=visible is None, scale=self.scale, enable_gqa=True
        )

    def _capped(self, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None) -> Tensor:
        """Only one block's scores exist at a time: the backward pass computes them again."""

        def block(own: Tensor, keys: Tensor, values: Tensor, start: int) -> Tensor:
            end = start + own.shape[2]
            seen = own.new_ones(own.shape[2], end).tril(start) > 0 if visible is None else visible[start:end]
            keys, values = keys[:, :, : seen.shape[1]], values[:, :, : seen.shape[1]]
            return self.single(own, keys, values, additive_mask(seen, own))

        blocks = [
            checkpoint(block, own, keys, values, index * CAPPED_QUERIES, use_reentrant=False)
            for index, own in enumerate(queries.split(CAPPED_QUERIES, dim=2))
        ]
        return torch.cat(blocks, dim=1).transpose(1, 2)


# Takes queries, keys and values, and gives [batch, tokens, heads, size].
Attend = Callable[[Tensor, Tensor, Tensor, Kernel], Tensor]


def soft_cap(values: Tensor, cap: float | None) -> Tensor:
    return (values / cap).tanh() * cap if cap else values


def additive_mask(visible: Tensor, like: Tensor) -> Tensor:
    return torch.zeros_like(visible, dtype=like.dtype).masked_fill_(~visible, -torch.inf).to(like.device)


def _hook(
    eager: bool, module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    attend: Attend = options.pop("attend")
    window, cap = options.pop("sliding_window", None), options.pop("softcap", None)
    kernel = Kernel(module.layer_idx, window, options.pop("scaling"), eager, cap)
    options.setdefault("is_causal", module.is_causal)
    for name, value in (options | {"attention_mask": attention_mask}).items():
        if value is not None and name not in _UNUSED_OPTIONS and not (name == "is_causal" and value):
            raise PrimeError(f"This model's attention needs `{name}`, which prime-swarm lacks. Use another model.")
    return attend(queries, keys, values, kernel), None


for _kernel, _name in KERNELS.items():
    AttentionInterface.register(_name, partial(_hook, _kernel == "eager"))
