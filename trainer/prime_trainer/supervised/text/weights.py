"""Random weights that are the same on every host, written a shard at a time."""

import json
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from prime_common.policy.loading.folder import is_fixed, stored_tensors

SHARD_BYTES = 2**30  # a larger weight gets a file of its own
_DRAWN_VALUES = 2**24  # at once, in fp32


def write_random_weights(model: Any, folder: Path, seed: int) -> None:
    """`model` gives the names and the shapes, and needs no memory."""
    shards: list[list[str]] = [[]]
    filled = total = 0
    for name, weight in stored_tensors(model).items():
        if shards[-1] and filled + 2 * weight.numel() > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled, total = filled + 2 * weight.numel(), total + 2 * weight.numel()
    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        save_file({name: _first_value(model, name, seed) for name in names}, folder / file, {"format": "pt"})
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


def _first_value(model: Any, name: str, seed: int) -> Tensor:
    """As transformers initialises each family."""
    path, _, last = name.rpartition(".")
    module = model.get_submodule(path)
    shape = getattr(module, last).shape
    if is_fixed(name) or last == "bias":
        return torch.zeros(shape, dtype=torch.float32 if is_fixed(name) else torch.bfloat16)
    if len(shape) == 1:  # a norm, whose class knows its start: 0 in Gemma, which adds 1, and otherwise 1
        norm: Tensor = type(module)(shape[0]).weight
        return norm.detach().bfloat16()
    # torch's normal_ gives other values with other vector instructions.
    generator = np.random.Generator(np.random.PCG64(int.from_bytes(blake2b(f"{seed}/{name}".encode()).digest())))
    weight, deviation = torch.empty(shape, dtype=torch.bfloat16), np.float32(model.config.initializer_range or 0.02)
    for part in weight.view(-1).split(_DRAWN_VALUES):
        part.copy_(torch.from_numpy(generator.standard_normal(len(part), np.float32) * deviation))
    if isinstance(module, nn.Embedding) and module.padding_idx is not None:
        weight[module.padding_idx] = 0
    return weight
