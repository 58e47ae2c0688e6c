"""The keys and values of rows that have ended, until their episodes' next turns."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from prime_common.policy.hardware.sizes import KEPT_CPU_BYTES, KEPT_GPU_SHARE
from prime_common.policy.loading.model import Policy

Ids = tuple[int, ...]


@dataclass(eq=False)
class KeptRow:
    tokens: Ids  # those that it has the keys and values of
    layers: dict[int, Tensor]  # as [2, 1, heads, columns, size], with some columns to spare
    routes: bytes = b""  # a mixture's experts for those tokens


class KeptRows:
    """A row is found by its tokens, so an episode's name can only save work. The oldest rows are given up first."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._revision = policy, policy.revision
        self._episodes: dict[str, dict[KeptRow, int]] = {}  # each row's bytes
        self.tokens = self.bytes = 0
        self.release_all()

    def add(self, episode: str, row: KeptRow) -> None:
        size = sum(states.nbytes for states in row.layers.values())
        if size <= self.most_bytes:
            self._episodes[episode] = self._episodes.pop(episode, {}) | {row: size}
            self.tokens, self.bytes = self.tokens + len(row.tokens), self.bytes + size
            self.trim()

    def take(self, episode: str | None, sequence: Ids, routes: bytes = b"") -> KeptRow | None:
        """The longest row that this sequence goes on from, with any routes that it has. It is the caller's."""
        if episode is None:
            return None
        rows = (row for row in self._episodes.get(episode, ()) if not routes or routes.startswith(row.routes))
        if not (row := _longest(rows, sequence)):
            return None
        self._remove(episode, [row])
        return row

    def narrow(self, episode: str, sequences: Iterable[Ids]) -> None:
        """Frees the rows that this turn does not go on from."""
        unused = set(self._episodes.get(episode, ()))
        for sequence in sequences:
            unused -= {_longest(unused, sequence)}
        self._remove(episode, unused)

    def trim(self, tokens: float = math.inf) -> None:
        while self._episodes and (self.tokens > tokens or self.bytes > self.most_bytes):
            episode, rows = next(iter(self._episodes.items()))
            self._remove(episode, [next(iter(rows))])

    def release(self, episode: str) -> None:
        self.narrow(episode, ())

    def release_all(self) -> None:
        """Also forgets any shortage of memory."""
        self.trim(0)
        gpus = (torch.cuda.get_device_properties(device) for device in self._policy.devices if device.type == "cuda")
        self.most_bytes: float = KEPT_GPU_SHARE * sum(gpu.total_memory for gpu in gpus) or KEPT_CPU_BYTES

    def check_weights(self) -> None:
        if self._revision != self._policy.revision:
            self._revision = self._policy.revision
            self.release_all()

    def _remove(self, episode: str, rows: Iterable[KeptRow]) -> None:
        for row in rows:
            self.tokens, self.bytes = self.tokens - len(row.tokens), self.bytes - self._episodes[episode].pop(row)
        if not self._episodes.get(episode):
            self._episodes.pop(episode, None)


def _longest(rows: Iterable[KeptRow], sequence: Ids) -> KeptRow | None:
    """A token must be left to compute, since the next is sampled from its hidden state."""
    fitting = (row for row in rows if len(row.tokens) < len(sequence) and row.tokens == sequence[: len(row.tokens)])
    return max(fitting, key=lambda row: len(row.tokens), default=None)
