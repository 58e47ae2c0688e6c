"""The sum of all islands' pseudo-gradients, sent as int8.

torchft's own quantised sum needs Triton, sends fp32 without it, and drops its rounding errors. So this one is made of
the group's all-to-all and all-gather: each island sums one slice, and sends about two bytes a weight at most.
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK_VALUES = 256  # that share one fp32 scale
BUCKET_VALUES = 2**25  # sent at once, which must take less than the timeout


class Collectives(Protocol):
    place: int
    count: int

    def swap(self, rows: Tensor) -> Tensor: ...

    def gather(self, row: Tensor) -> Tensor: ...


def quantise(values: Tensor) -> Tensor:
    """Whole blocks of fp32 values as bytes: for each block, its int8 values and then their scale."""
    blocks = values.view(-1, BLOCK_VALUES)
    scales = (blocks.abs().amax(1, keepdim=True) / 127).clamp(min=torch.finfo(torch.float32).tiny)
    codes = (blocks / scales).round_().to(torch.int8)
    return torch.cat([codes, scales.view(torch.int8)], dim=1).flatten()


def dequantise(data: Tensor) -> Tensor:
    """One product for each value, so that every processor gives the same bits."""
    codes, scales = data.view(-1, BLOCK_VALUES + 4).split(BLOCK_VALUES, dim=1)
    return torch.mul(codes.float(), scales.contiguous().view(torch.float32)).flatten()


def sum_bucket(group: Collectives, change: Tensor, weight: float, residual: Tensor, device: torch.device) -> Tensor:
    """The quantised sum of each island's `weight * change`. It is the same on all, and may have padding at its end.

    What rounding leaves out stays in `residual`, and is sent the next time.
    """
    size = len(change)
    values = pad(change.to(device) * weight + residual.to(device), (0, -size % (group.count * BLOCK_VALUES)))
    data = quantise(values)
    values -= dequantise(data)
    received = group.swap(data.cpu().view(group.count, -1)).to(device)
    total = dequantise(received).view(group.count, -1).sum(0)
    data = quantise(total)
    values.view(group.count, -1)[group.place] += total - dequantise(data)
    residual.copy_(values[:size])
    return group.gather(data.cpu())
