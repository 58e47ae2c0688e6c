"""Linear layers for a CPU whose weights are laid out for oneDNN once, instead of again in every product.

With the few rows of a decode step, that rearranging costs as much as the arithmetic. A bf16 layer multiplies in fp32
and rounds the sums, as bf16 hardware does: most CPUs have none, and torch's own fall-back is several times slower.
"""

import platform

import torch
from torch import Tensor, nn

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
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.float(), _TYPICAL_ROWS)

    def forward(self, inputs: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs.float(), self._packed, bias, "none", [], "")
        return outputs.to(inputs.dtype)


def multiply_widely(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """A plain layer's product in the wider of its weight's and its input's type, rounded to the input's."""
    wide = torch.promote_types(inputs.dtype, layer.weight.dtype)
    bias = None if layer.bias is None else layer.bias.to(wide)
    operands = inputs.to(wide), layer.weight.to(wide), bias
    # Such as a tied head. Even unpacked, oneDNN multiplies it up to three times faster than torch's BLAS.
    if _HAS_ONEDNN and inputs.is_cpu and wide == torch.float32 and layer.weight.numel() >= _MIN_WEIGHTS:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(*operands, "none", [], "")
        return outputs.to(inputs.dtype)
    return nn.functional.linear(*operands).to(inputs.dtype)


def pack_linears(model: nn.Module, keep: nn.Module | None) -> dict[str, PackedLinear]:
    """Swaps a CPU model's large linear layers, but for `keep`. Gives them by the name of their weight."""
    if not _HAS_ONEDNN:
        return {}
    packed = {}
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and module is not keep and module.weight.numel() >= _MIN_WEIGHTS:
            packed[f"{name}.weight"] = PackedLinear(module.bias)
            model.set_submodule(name, packed[f"{name}.weight"])
    return packed
