"""A pack run through the model one block at a time, in memory that does not grow with the number of completions."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from prime_common.errors import PrimeError
from prime_common.policy.attention import Kernel, additive_mask
from prime_common.policy.hardware.sizes import BLOCK_TOKENS
from prime_common.policy.loading.model import Policy
from prime_common.policy.mixture.routing import RouteLog, Routes, read_routes
from prime_common.policy.packing import Pack, Tokens, pack_sorted


class Prefill:
    """Between blocks, keeps only the keys and values that the next block can see."""

    def __init__(self, policy: Policy, pack: Pack, log: RouteLog | None = None) -> None:
        self._policy, self._pack, self._log = policy, pack, log
        self._masks: dict[tuple[int | None, torch.device], Tensor] = {}
        self.seen = pack.ends[:0]  # the nodes that the current block can see, ascending
        self.states: dict[int, tuple[Tensor, Tensor]] = {}  # their keys and values, by layer

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        """Each block's start in the pack, and its final hidden states."""
        pack = self._pack
        for start, end in block_bounds(self._policy, len(pack.tokens)):
            self._keep = (pack.ends[self.seen] > start).nonzero()[:, 0]
            self._own = torch.arange(start, end, device=self.seen.device)
            self.seen = torch.cat([self.seen[self._keep], self._own])
            routing = self._policy.routing(None if pack.routes is None else pack.routes[start:end])
            inputs = pack.tokens[None, start:end], pack.positions[None, start:end]
            hidden = self._policy.forward(*inputs, self, routing)[0]
            if routing and self._log:
                self._log.add(routing)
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
        return kernel.single(queries, keys, values, self._masks[kind])


def block_bounds(policy: Policy, tokens: int) -> Iterator[tuple[int, int]]:
    count = -(-tokens // BLOCK_TOKENS[policy.device_class])
    return pairwise(tokens * index // count for index in range(count + 1))


def sampled_states(
    policy: Policy,
    spans: Sequence[tuple[Tokens, Tokens]],
    routes: Sequence[bytes] | None = None,
    log: RouteLog | None = None,
) -> Iterator[dict[int, Tensor]]:
    """Takes completions as (context, tokens), and gives the hidden states that each was sampled from, by its place.

    They come a few at a time, in the order that shares the most. So an earlier turn is computed as part of a later one.
    A mixture uses each completion's `routes` if it gets them, and fills the `log`.
    """
    if not spans:
        return
    for context, tokens in spans:
        policy.check_tokens(context)
        policy.check_tokens(tokens)
    # A completion's last token predicts nothing, so it is not an input.
    inputs = [(*context, *tokens[:-1]) for context, tokens in spans]
    pack, places = pack_sorted(inputs, policy.device, None if routes is None else _read_all(policy, routes, inputs))
    if log:
        log.paths = dict(zip(places, pack.paths, strict=True))
    nodes = [path[-len(spans[place][1]) :] for path, place in zip(pack.paths, places, strict=True)]
    lasts = torch.stack([own[-1] for own in nodes]).tolist()
    wanted = torch.zeros_like(pack.ends, dtype=torch.bool).index_fill_(0, torch.cat(nodes), True)
    held, states, done = pack.ends[:0], torch.empty(0, dtype=policy.dtype, device=policy.device), 0
    for start, hidden in Prefill(policy, pack, log).blocks():
        old, new = pack.ends[held] > start, wanted[start : start + len(hidden)].nonzero()[:, 0]
        held, states = torch.cat([held[old], start + new]), torch.cat([states[old], hidden[new]])
        finished, size = {}, 0
        while done < len(spans) and lasts[done] < start + len(hidden):
            finished[places[done]] = states[torch.searchsorted(held, nodes[done])]
            size, done = size + len(nodes[done]), done + 1
            # Long completions that are alike all end in one block.
            if size > 2 * BLOCK_TOKENS[policy.device_class]:
                yield finished
                finished, size = {}, 0
        if finished:
            yield finished


def completion_states(
    policy: Policy, prompt: Tokens, completions: Sequence[Tokens], routes: Sequence[bytes] | None = None
) -> list[Tensor]:
    """The same for a few completions of one prompt, all at once and in their own order."""
    found = ChainMap(*sampled_states(policy, [(prompt, tokens) for tokens in completions], routes))
    return [found[place] for place in range(len(completions))]


def _read_all(policy: Policy, routes: Sequence[bytes], inputs: Sequence[Tokens]) -> list[Routes]:
    if policy.mixture is None:
        raise PrimeError("These completions have expert routes, but the model is not a mixture of experts.")
    read = [read_routes(policy.mixture, each) for each in routes]
    if [*map(len, read)] != [*map(len, inputs)]:
        raise PrimeError("A completion's expert routes do not cover exactly its context and its tokens but the last.")
    return read
