"""Linear layers for a CPU whose weights are laid out for oneDNN once, instead of again in every product.

With the few rows of a decode step, that rearranging costs as much as the arithmetic. A bf16 layer multiplies in fp32
and rounds the sums, as bf16 hardware does: most CPUs have none, and torch's own fall-back is several times slower.
"""

import ctypes
import platform
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from prime_common.policy.loading.patching import Words, add_to_bits

# Smaller matrices stay in cache, and gain nothing.
_MIN_WEIGHTS = 2**16
_TYPICAL_ROWS = 16
_HAS_ONEDNN = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()


class PackedLinear(nn.Module):
    def __init__(self, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.bias = bias
        self._packed: Tensor | None = None

    def set_weight(self, weight: Tensor) -> None:
        self._packed = None  # so that the allocator can reuse its memory
        self._packed = _pack(weight.float())

    def read_weight(self) -> Tensor:
        """Unpacked by oneDNN itself, so it shows whether `add_to_bits` found the right places."""
        assert self._packed is not None
        return self._packed.to_dense()

    def add_to_bits(self, places: NDArray[np.int64], steps: Words) -> None:
        assert self._packed is not None
        by_row, by_column = _packed_places(*self._packed.shape)
        rows = places // len(by_column)
        add_to_bits(_memory(self._packed), by_row[rows] + by_column[places - rows * len(by_column)], steps)

    def forward(self, inputs: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        return _onednn(inputs.float(), self._packed, bias).to(inputs.dtype)


class StackedLinear(nn.Module):
    """The same layer of many experts, in one weight."""

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(count, outputs, inputs))

    def forward(self, inputs: Tensor, counts: Sequence[int]) -> Tensor:
        """Expert i takes the next `counts[i]` rows."""
        wide = torch.promote_types(inputs.dtype, self.weight.dtype)
        parts = zip(inputs.to(wide).split([*counts]), self.weight.unbind(), strict=True)
        return torch.cat([multiply(rows, weight.to(wide)) for rows, weight in parts if len(rows)]).to(inputs.dtype)


class PackedStack(nn.Module):
    """What a PackedLinear is to a linear layer, for a StackedLinear."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self._layers, self._size = [PackedLinear(None) for _ in range(shape[0])], shape[1:].numel()

    def set_weight(self, weight: Tensor) -> None:
        for layer, matrix in zip(self._layers, weight, strict=True):
            layer.set_weight(matrix)

    def read_weight(self) -> Tensor:
        return torch.stack([layer.read_weight() for layer in self._layers])

    def add_to_bits(self, places: NDArray[np.int64], steps: Words) -> None:
        owners, within = np.divmod(places, self._size)
        for owner in np.unique(owners):
            self._layers[owner].add_to_bits(within[owners == owner], steps[owners == owner])

    def forward(self, inputs: Tensor, counts: Sequence[int]) -> Tensor:
        parts = zip(inputs.float().split([*counts]), self._layers, counts, strict=True)
        return torch.cat([layer.forward(rows) for rows, layer, count in parts if count]).to(inputs.dtype)


def _pack(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return packed


def _memory(packed: Tensor) -> Tensor:
    """Its numbers as they lie, padding included. The view must not outlive `packed`."""
    buffer = (ctypes.c_char * torch.ops.mkldnn._nbytes(packed)).from_address(torch.ops.mkldnn.data_ptr(packed))
    return torch.frombuffer(buffer, dtype=torch.float32)


@cache
def _packed_places(rows: int, columns: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """In a blocked layout, a weight's place is a term for its row plus one for its column. Marks show both."""
    marked = torch.zeros(rows, columns)
    marked[:, 0], marked[0, 1:] = torch.arange(1, rows + 1), torch.arange(rows + 1, rows + columns)
    packed = _pack(marked)
    memory = _memory(packed).numpy()
    places = np.flatnonzero(memory)
    places = places[memory[places].argsort()]
    return places[:rows], np.concatenate([places[:1], places[rows:]]) - places[0]


def multiply_widely(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """A plain layer's product in the wider of its weight's and its input's type, rounded to the input's."""
    wide = torch.promote_types(inputs.dtype, layer.weight.dtype)
    bias = None if layer.bias is None else layer.bias.to(wide)
    return multiply(inputs.to(wide), layer.weight.to(wide), bias).to(inputs.dtype)


def multiply(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch's `linear`. Even unpacked, oneDNN multiplies fp32 up to three times faster than torch's BLAS."""
    if (
        not (_HAS_ONEDNN and inputs.is_cpu and inputs.dtype == torch.float32 and weight.numel() >= _MIN_WEIGHTS)
        or not inputs.numel()
    ):
        return nn.functional.linear(inputs, weight, bias)
    outputs: Tensor = _Product.apply(inputs, weight, bias)  # type: ignore[no-untyped-call]
    return outputs


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _onednn(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        inputs, weight = context.saved_tensors
        rows = gradient.flatten(0, -2)
        of_bias = rows.sum(0) if context.needs_input_grad[2] else None
        return _onednn(gradient, weight.T), _onednn(rows.T, inputs.flatten(0, -2).T), of_bias


def _onednn(inputs: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


def pack_linears(model: nn.Module, keep: nn.Module | None) -> dict[str, PackedLinear | PackedStack]:
    """Swaps a CPU model's large linear layers, but for `keep`. Gives them by the name of their weight."""
    if not _HAS_ONEDNN:
        return {}
    packed: dict[str, PackedLinear | PackedStack] = {}
    for name, module in list(model.named_modules()):
        if not isinstance(module, nn.Linear | StackedLinear) or module is keep:
            continue
        if (shape := module.weight.shape)[-2:].numel() >= _MIN_WEIGHTS:
            packed[f"{name}.weight"] = (
                PackedLinear(module.bias) if isinstance(module, nn.Linear) else PackedStack(shape)
            )
            model.set_submodule(name, packed[f"{name}.weight"])
    return packed
