"""Sequences laid out as a prefix tree, so that the tokens which they share are computed once."""

from collections.abc import Sequence
from itertools import pairwise, takewhile
from operator import eq

import numpy as np
import torch
from torch import Tensor

Tokens = Sequence[int]


class Pack:
    """A node is a token with all that precedes it. Sequence i shares its first `shared[i]` nodes with sequence i - 1.

    Nodes are numbered depth first, so node n is seen by exactly the nodes from n to just before `ends[n]`.
    """

    def __init__(self, sequences: Sequence[Tokens], shared: Sequence[int], device: torch.device) -> None:
        self.shared = shared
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


def shared_lengths(sequences: Sequence[Tokens]) -> list[int]:
    """How many tokens each has in common with the one before it. Sorted sequences share the most."""
    return [0, *(sum(takewhile(bool, map(eq, before, sequence))) for before, sequence in pairwise(sequences))]
