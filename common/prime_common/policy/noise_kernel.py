"""The sampling noise as one Triton kernel, which reads and writes each score once. `noise.py` checks it before use."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_TOKENS = 2048


def add_fused(scores: Tensor, keys: Tensor, token_keys: Tensor, table: Tensor, mixer: int, cell_shift: int) -> None:
    """Each row of `scores` must be contiguous."""
    rows, vocabulary_size = scores.shape
    with torch.cuda.device_of(scores):
        _add_noise[rows, triton.cdiv(vocabulary_size, _BLOCK_TOKENS)](
            scores, scores.stride(0), keys, token_keys, table, vocabulary_size, mixer, cell_shift, _BLOCK_TOKENS
        )


@triton.jit(do_not_specialize=["row_stride"])  # type: ignore[untyped-decorator]
def _add_noise(
    scores: tl.tensor,
    row_stride: tl.tensor,
    keys: tl.tensor,
    token_keys: tl.tensor,
    table: tl.tensor,
    vocabulary_size: tl.constexpr,
    mixer: tl.constexpr,
    cell_shift: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, tokens = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    inside, key = tokens < vocabulary_size, tl.load(keys + row)
    # Unsigned, so that products wrap and shifts are logical.
    low, high = key.to(tl.uint32), (key >> 32 | 1).to(tl.uint32)
    draws = (tl.load(token_keys + tokens, mask=inside, other=0).to(tl.uint32) ^ low) * high
    draws = (draws ^ draws >> 16) * mixer & 0x7FFFFFFF
    cells = draws.to(tl.int32).to(tl.float32).to(tl.int32, bitcast=True) >> cell_shift
    places = scores + row * row_stride + tokens
    tl.store(places, tl.load(places, mask=inside) + tl.load(table + cells), mask=inside)
