"""Gumbel noise as a pure function of (seed, completion, position, token id), bit for bit the same on every device.

A token is `argmax(logits / T + noise)`, which is a draw from `softmax(logits / T)` that anyone can repeat.
Only wrapping integer arithmetic, one exactly specified conversion and a table are involved. Changing any of it changes
the protocol: honest work of other releases would be refused.
"""

import hashlib
import warnings
from functools import cache

import numpy as np
import torch
from torch import Tensor

_DOMAIN = b"prime-swarm noise 1"
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MIXERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
_FINAL_MIXER = 0x7FEB352D
# The table is indexed by the exponent and the top 10 mantissa bits of a 31-bit draw as a float32. So its cells shrink
# towards the rare large noise, which decides whether an unlikely token is ever sampled.
_CELL_SHIFT = 13
# The temporaries stay in a CPU's cache, and within the memory that vLLM leaves free on a GPU.
_CPU_TILE_VALUES = 2**17
_GPU_TILE_VALUES = 2**24
_CHECKED_ROWS = 16


def completion_key(seed: str, completion: int) -> int:
    """A signed 64-bit key for one completion of the group with this 0x-hex seed."""
    digest = hashlib.sha256(_DOMAIN + bytes.fromhex(seed[2:]) + completion.to_bytes(4, "big")).digest()
    return int.from_bytes(digest[:8], "big", signed=True)


def row_keys(completion_keys: Tensor, positions: Tensor | int) -> Tensor:
    """An int64 key for each token to be sampled. A completion's first token has position 0."""
    offsets = torch.zeros_like(completion_keys) + positions + 1
    return _mix(completion_keys + offsets * _GOLDEN)


def gumbel(keys: Tensor, vocabulary_size: int) -> Tensor:
    """[rows, vocabulary] float32 noise for `row_keys`."""
    return _noise(_draws(*_halves(keys), _token_keys(vocabulary_size, keys.device)))


def gumbel_at(keys: Tensor, tokens: Tensor) -> Tensor:
    """The same noise, for only these [rows, any] token ids."""
    return _noise(_draws(*_halves(keys), _mix_tokens(tokens)))


def add_noise(scores: Tensor, keys: Tensor) -> Tensor:
    """Adds each row's noise to [rows, vocabulary] float32 scores, in place.

    Only the first call for a vocabulary waits for the device.
    """
    if scores.is_cuda and scores.stride(1) == 1 and fuses_exactly(scores.shape[1], scores.device):
        return add_fused_noise(scores, keys)
    tokens = _token_keys(scores.shape[1], scores.device)
    rows = max(1, (_CPU_TILE_VALUES if scores.is_cpu else _GPU_TILE_VALUES) // len(tokens))
    for tile, low, high in zip(*(part.split(rows) for part in (scores, *_halves(keys))), strict=True):
        tile += _noise(_draws(low, high, tokens))
    return scores


def add_fused_noise(scores: Tensor, keys: Tensor) -> Tensor:
    from prime_common.policy.noise_kernel import add_fused

    tokens = _token_keys(scores.shape[1], scores.device)
    add_fused(scores, keys.contiguous(), tokens, _table(scores.device), _FINAL_MIXER, _CELL_SHIFT)
    return scores


@cache
def fuses_exactly(vocabulary_size: int, device: torch.device) -> bool:
    """Whether the Triton kernel runs on this device and gives the CPU's bits. Warns if not."""
    keys = row_keys(torch.arange(_CHECKED_ROWS, device="cpu"), 0)
    scores = gumbel(keys.flip(0), vocabulary_size) / 3
    try:
        fused = add_fused_noise(scores.to(device, copy=True), keys.to(device)).cpu()
        fault = None if torch.equal(fused, scores + gumbel(keys, vocabulary_size)) else "its bits differ from the CPU's"
    except Exception as error:  # no Triton, no C compiler, or a GPU that it cannot compile for
        fault = f"{type(error).__name__}: {error!s:.300}"
    if fault:
        warnings.warn(f"The fused sampling noise is not used on {device}, so sampling is slower: {fault}", stacklevel=1)
    return fault is None


def best_tokens(scores: Tensor) -> Tensor:
    """The first largest of each row. On a CPU, NumPy finds it about ten times faster than torch."""
    return torch.from_numpy(scores.numpy().argmax(axis=1)) if scores.is_cpu else scores.argmax(dim=1)


def _mix(values: Tensor) -> Tensor:
    """SplitMix64's finaliser. The masks make torch's signed shifts logical."""
    for shift, mixer in zip((30, 27), _MIXERS, strict=True):
        values = (values ^ (values >> shift & 2 ** (64 - shift) - 1)) * mixer
    return values ^ (values >> 31 & 2**33 - 1)


def _halves(keys: Tensor) -> tuple[Tensor, Tensor]:
    return (keys << 32 >> 32).int()[:, None], (keys >> 32 | 1).int()[:, None]


def _draws(low: Tensor, high: Tensor, token_keys: Tensor) -> Tensor:
    """Uniform over the non-negative int32 values."""
    draws = token_keys ^ low
    draws *= high
    draws ^= (draws >> 16).bitwise_and_(0xFFFF)
    draws *= _FINAL_MIXER
    return draws.bitwise_and_(0x7FFFFFFF)


def _noise(draws: Tensor) -> Tensor:
    cells = draws.float().view(torch.int32).bitwise_right_shift_(_CELL_SHIFT)
    return _table(draws.device).index_select(0, cells.flatten()).view(draws.shape)


@cache
def _token_keys(vocabulary_size: int, device: torch.device) -> Tensor:
    return _mix_tokens(torch.arange(vocabulary_size)).to(device)


def _mix_tokens(tokens: Tensor) -> Tensor:
    return (_mix((tokens + 1) * _GOLDEN) >> 32).int()


@cache
def _table(device: torch.device) -> Tensor:
    """The Gumbel quantile at each cell's middle, falling as the draw grows.

    Rounding to 2**-12 hides the last bits of the platform's logarithm: no entry lies near enough to a rounding edge.
    """
    last = int(np.float32(2**31).view(np.int32)) >> _CELL_SHIFT
    edges = np.ceil((np.arange(last + 2, dtype=np.int32) << _CELL_SHIFT).view(np.float32).astype(np.float64))
    upper_tail = np.clip((edges[:-1] + edges[1:]) / 2, 0.5, 2**31 - 32) / 2**31
    quantiles = -np.log(-np.log1p(-upper_tail))
    return torch.from_numpy(np.round(quantiles * 2**12) / 2**12).float().to(device)
