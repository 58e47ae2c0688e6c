"""Sequences laid out as a prefix tree, so that the tokens which they share are computed once."""

from collections.abc import Sequence
from itertools import pairwise, takewhile
from operator import eq
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Tokens = Sequence[int]
Given = NDArray[np.uint8] | NDArray[np.int16]  # a sequence's experts, as [tokens, layers, chosen]


class Pack:
    """A node is a token with all that precedes it. Sequence i shares its first `shared[i]` nodes with sequence i - 1.

    Nodes are numbered depth first, so node n is seen by exactly the nodes from n to just before `ends[n]`.
    With `routes`, a node is also its experts, so sequences may share only what is equal in both.
    """

    def __init__(
        self,
        sequences: Sequence[Tokens],
        shared: Sequence[int],
        device: torch.device,
        routes: Sequence[Given] | None = None,
    ) -> None:
        self.shared = shared
        self.routes: Tensor | None = None  # per node
        if routes is not None:
            own = [each[common:] for each, common in zip(routes, shared, strict=True)]
            self.routes = torch.from_numpy(np.concatenate(own)).to(device)
        self.paths: list[Tensor] = []  # per sequence: its nodes, in order
        tokens, positions, ends = table = np.zeros((3, sum(map(len, sequences)) - sum(shared)), np.int64)
        path, end = np.zeros(0, np.int64), 0
        for sequence, common in zip(sequences, shared, strict=True):
            start, end = end, end + len(sequence) - common
            path = np.concatenate([path[:common], np.arange(start, end)])
            tokens[start:end], positions[path], ends[path] = sequence[common:], np.arange(len(path)), end
            self.paths.append(torch.from_numpy(path).to(device))
        self.tokens, self.positions, self.ends = torch.from_numpy(table).to(device)

    def visible(self, queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
        """[queries, keys]: which of these nodes see which."""
        visible: Tensor = (keys <= queries[:, None]) & (queries[:, None] < self.ends[keys])
        return visible & (self.positions[queries, None] - window < self.positions[keys]) if window else visible


def pack_sorted(
    sequences: Sequence[Tokens], device: torch.device, routes: Sequence[Given] | None = None
) -> tuple[Pack, list[int]]:
    """The pack that shares the most, and the place that each of its sequences had."""
    nodes: Sequence[Any] = sequences
    if routes is not None:
        nodes = [[*zip(tokens, map(bytes, own), strict=True)] for tokens, own in zip(sequences, routes, strict=True)]
    places = sorted(range(len(nodes)), key=nodes.__getitem__)
    shared = shared_lengths([nodes[place] for place in places])
    given = None if routes is None else [routes[place] for place in places]
    return Pack([sequences[place] for place in places], shared, device, given), places


def shared_lengths(sequences: Sequence[Sequence[object]]) -> list[int]:
    """How many tokens each has in common with the one before it. Sorted sequences share the most."""
    return [0, *(sum(takewhile(bool, map(eq, before, sequence))) for before, sequence in pairwise(sequences))]
