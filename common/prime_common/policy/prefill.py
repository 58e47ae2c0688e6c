"""A pack run through the model one block at a time, in memory that does not grow with the number of completions."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from prime_common.policy.attention import Kernel, additive_mask
from prime_common.policy.model import Policy
from prime_common.policy.packing import Pack, Tokens, shared_lengths
from prime_common.policy.sizes import BLOCK_TOKENS


class Prefill:
    """Between blocks, keeps only the keys and values that the next block can see."""

    def __init__(self, policy: Policy, pack: Pack) -> None:
        self._policy, self._pack = policy, pack
        self._masks: dict[tuple[int | None, torch.device], Tensor] = {}
        self.seen = pack.ends[:0]  # the nodes that the current block can see, ascending
        self.states: dict[int, tuple[Tensor, Tensor]] = {}  # their keys and values, by layer

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        """Each block's start in the pack, and its final hidden states."""
        pack, nodes = self._pack, len(self._pack.tokens)
        count = -(-nodes // BLOCK_TOKENS[self._policy.device_class])
        for start, end in pairwise(nodes * index // count for index in range(count + 1)):
            self._keep = (pack.ends[self.seen] > start).nonzero()[:, 0]
            self._own = torch.arange(start, end, device=self.seen.device)
            self.seen = torch.cat([self.seen[self._keep], self._own])
            hidden = self._policy.forward(pack.tokens[None, start:end], pack.positions[None, start:end], self)[0]
            self._masks.clear()
            yield start, hidden

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, kernel: Kernel) -> Tensor:
        if len(self._keep):
            keep, (earlier_keys, earlier_values) = self._keep.to(keys.device), self.states[kernel.layer]
            keys = torch.cat([earlier_keys.index_select(2, keep), keys], dim=2)
            values = torch.cat([earlier_values.index_select(2, keep), values], dim=2)
        self.states[kernel.layer] = keys, values
        if (kind := (kernel.window, queries.device)) not in self._masks:
            self._masks[kind] = additive_mask(self._pack.visible(self._own, self.seen, kernel.window), queries)
        # Each key head becomes a batch entry that its query heads share, which every kernel takes without a copy.
        queries = queries[0].unflatten(0, (keys.shape[1], -1))
        keys, values = (part.transpose(0, 1).expand(-1, queries.shape[1], -1, -1) for part in (keys, values))
        return kernel(queries, keys, values, self._masks[kind]).permute(2, 0, 1, 3).flatten(1, 2)[None]


def completion_states(policy: Policy, prompt: Tokens, completions: Sequence[Tokens]) -> Iterator[list[Tensor]]:
    """The hidden states that each completion was sampled from, in order and a few completions at a time."""
    for tokens in (prompt, *completions):
        policy.check_tokens(tokens)
    # A completion's last token predicts nothing, so it is not an input.
    inputs = [(*prompt, *tokens[:-1]) for tokens in completions]
    if completions and len(prompt) + sum(map(len, completions)) <= BLOCK_TOKENS[policy.device_class]:
        yield _short_states(policy, inputs, len(prompt))
        return
    pack = Pack([prompt, *inputs], [0] + [len(prompt)] * len(completions), policy.device)
    # The prompt's last row starts every completion. The rest of the prompt is dropped as it comes.
    lengths = [1, *(len(tokens) - 1 for tokens in completions)]
    first: Tensor | None = None
    pending: list[Tensor] = []
    for start, hidden in Prefill(policy, pack).blocks():
        pending.append(hidden[max(0, len(prompt) - 1 - start) :])
        finished = []
        while lengths and sum(map(len, pending)) >= lengths[0]:
            rows, length = torch.cat(pending), lengths.pop(0)
            pending = [rows[length:]]
            if first is None:
                first = rows[:1].clone()
            else:
                finished.append(torch.cat([first, rows[:length]]))
        if finished:
            yield finished


def _short_states(policy: Policy, inputs: Sequence[tuple[int, ...]], prompt_tokens: int) -> list[Tensor]:
    """Short completions often begin alike. Within one block, they can be taken in the order that shares the most."""
    ordered = sorted(set(inputs))
    pack = Pack(ordered, shared_lengths(ordered), policy.device)
    ((_, hidden),) = Prefill(policy, pack).blocks()
    paths = dict(zip(ordered, pack.paths, strict=True))
    return [hidden[paths[sequence][prompt_tokens - 1 :]] for sequence in inputs]
