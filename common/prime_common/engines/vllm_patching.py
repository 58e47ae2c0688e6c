"""Patches vLLM's weights where they lie, and reads them back.

vLLM fuses some weights and gives each rank a slice. Its own load plan says where each piece of a stored weight went.
No tensor moves, so captured CUDA graphs stay valid.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.model_loader.reload import check_plannable, finish_reload, plan_loads, start_reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded

from prime_common.policy.loading.patching import Change, Words

# Changes in one call to the ranks, at 10 bytes each.
_BATCH_CHANGES = 2**24

Box = tuple[tuple[int, int], ...]  # a start and a stop in each dimension of the stored weight


class Patching:
    """Mixed into vLLM's worker class, and called through `collective_rpc`."""

    model_runner: Any
    vllm_config: Any
    device: torch.device

    def prime_plan(self, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
        """Finds this rank's pieces of these weights. If it gives a reason why it cannot, they must be loaded again."""
        model = self.model_runner.get_model()
        if padded := [name for name, each in model.named_parameters() if getattr(each, "fill_on_reload", False)]:
            return f"it erases its padded {padded[0]} whenever an update begins"
        try:
            check_plannable(model)
            with self._prime_updating():
                plan = plan_loads(model, [ParamMeta(name, torch.bfloat16, shape) for name, shape in shapes.items()])
            # They are kept on the model, because the worker can outlive it and would hold its memory.
            model.prime_shapes, model.prime_pieces = shapes, {name: _pieces(plan, name) for name in shapes}
        except Exception as error:  # vLLM raises many kinds, and any would take down a worker process
            return f"{type(error).__name__}: {error}"
        planned = {_storage(words) for pieces in model.prime_pieces.values() for _, words in pieces}
        unplanned = [name for name, parameter in model.named_parameters() if _storage(parameter) not in planned]
        return f"no stored weight leads to its {unplanned[0]}" if unplanned else None

    def prime_add(self, changes: Iterable[Change]) -> None:
        with self._prime_updating() as model:
            for name, places, steps in changes:
                indices = torch.unravel_index(torch.tensor(places, device=self.device), model.prime_shapes[name])
                for box, words in model.prime_pieces[name]:
                    own = [index - start for index, (start, _) in zip(indices, box, strict=True)]
                    bounds = [(index >= 0) & (index < size) for index, size in zip(own, words.shape, strict=True)]
                    inside = torch.stack(bounds).all(dim=0).nonzero()[:, 0]
                    words[tuple(index[inside] for index in own)] += torch.tensor(steps, device=self.device)[inside]

    def prime_read(self, name: str) -> list[tuple[Box, Words]]:
        return [(box, words.cpu().numpy()) for box, words in self.model_runner.get_model().prime_pieces[name]]

    @contextmanager
    def _prime_updating(self) -> Iterator[Any]:
        """Afterwards vLLM makes anew whatever it derives from the weights. It expects each to have been loaded."""
        model = self.model_runner.get_model()
        with torch.no_grad(), set_current_vllm_config(self.vllm_config):
            start_reload(model)
            yield model
            for name, _ in model.named_parameters():
                mark_loaded(model, name)
            finish_reload(model, self.vllm_config.model_config, self.device)


def _pieces(plan: Any, name: str) -> list[tuple[Box, Tensor]]:
    """Views of the live weights' bits, each in the shape of its box."""
    pieces = plan.get_dest(name)
    if not pieces or any(piece.dtype != torch.bfloat16 for _, piece in pieces):
        raise LookupError(f"it holds no plain copy of {name}")
    return [(box, piece.view(torch.int16).view([stop - start for start, stop in box])) for box, piece in pieces]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def in_batches(changes: Iterable[Change]) -> Iterator[list[Change]]:
    batch, count = [], 0
    for change in changes:
        batch.append(change)
        if (count := count + len(change[1])) >= _BATCH_CHANGES:
            yield batch
            batch, count = [], 0
    if batch:
        yield batch


def join_pieces(shape: tuple[int, ...], pieces: Sequence[tuple[Box, Words]]) -> Words:
    """A weight's bits from all ranks. Empty if two of them hold the same part, such as a norm, and disagree."""
    if len(pieces) == 1:
        return pieces[0][1].ravel()
    whole = np.zeros(shape, np.int16)
    parts = [(whole[tuple(slice(*span) for span in box)], words) for box, words in pieces]
    for part, words in parts:
        part[...] = words
    shared = sum(words.size for _, words in pieces) != math.prod(shape)
    return np.empty(0, np.int16) if shared and not all(np.array_equal(*pair) for pair in parts) else whole.ravel()
