"""The new tokens of kept rows, run through the model together."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from prime_common.policy.attention import Kernel, additive_mask
from prime_common.policy.generation.kept import KeptRow
from prime_common.policy.loading.model import Policy
from prime_common.policy.mixture.routing import RouteLog
from prime_common.policy.packing import Given, Tokens
from prime_common.policy.prefill import block_bounds


class _Piece(NamedTuple):
    """A row's positions in one block."""

    row: KeptRow
    start: int
    end: int
    length: int  # of its whole sequence
    masks: dict[tuple[int | None, torch.device], Tensor]


def resume(
    policy: Policy,
    rows: Sequence[KeptRow],
    sequences: Sequence[Tokens],
    between_blocks: Callable[[], None],
    routes: Sequence[Given] | None,
    log: RouteLog,
) -> Tensor:
    """Extends each row's layers to its whole sequence, and gives its last hidden state.

    The rows share each matrix product. Each attends alone, since they share few keys.
    A mixture uses the sequences' `routes`, and its `log` gets the new positions.
    """
    spans = [range(len(row.tokens), len(sequence)) for row, sequence in zip(rows, sequences, strict=True)]
    flat = [
        (sequence[position], position) for sequence, span in zip(sequences, spans, strict=True) for position in span
    ]
    tokens, positions = torch.tensor([*zip(*flat, strict=True)], device=policy.device)
    ends, last_states = list(accumulate(map(len, spans))), []
    given = None
    if routes is not None:
        given = torch.from_numpy(np.concatenate([own[span.start :] for own, span in zip(routes, spans, strict=True)]))
        log.paths = dict(enumerate(torch.arange(len(flat)).split([*map(len, spans)])))
    for start, end in block_bounds(policy, len(flat)):
        between_blocks()
        pieces = [
            _Piece(row, part.start, part.stop, span.stop, {})
            for row, span, stop in zip(rows, spans, ends, strict=True)
            if (part := span[max(0, start + len(span) - stop) : max(0, end + len(span) - stop)])
        ]
        routing = policy.routing(None if given is None else given[start:end].to(policy.device))
        inputs = tokens[None, start:end], positions[None, start:end]
        hidden = policy.forward(*inputs, partial(_attend, pieces), routing)[0]
        if routing:
            log.add(routing)
        last_states.append(hidden[[stop - 1 - start for stop in ends if start < stop <= end]])
    return torch.cat(last_states)


def _attend(pieces: Sequence[_Piece], queries: Tensor, keys: Tensor, values: Tensor, kernel: Kernel) -> Tensor:
    sizes, kind, outputs = [piece.end - piece.start for piece in pieces], (kernel.window, keys.device), []
    news = torch.stack([keys, values]).split(sizes, 3)
    for (row, start, end, length, masks), own, new in zip(pieces, queries.split(sizes, 2), news, strict=True):
        states = row.layers[kernel.layer]
        if states.shape[3] < length:
            earlier, states = states, states.new_empty((*states.shape[:3], length, states.shape[4]))
            states[:, :, :, :start] = earlier[:, :, :, :start]
        states = row.layers[kernel.layer] = states[:, :, :, :length]
        states[:, :, :, start:end] = new
        if kind not in masks:
            seen = torch.arange(end, device=keys.device)
            ages = seen[start:, None] - seen
            masks[kind] = additive_mask((ages >= 0) & (ages < (kernel.window or end)), own)
        outputs.append(kernel.single(own, states[0, :, :, :end], states[1, :, :, :end], masks[kind]))
    return torch.cat(outputs, dim=1)
