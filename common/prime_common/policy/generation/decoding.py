"""Seeded generation in PyTorch, as a stream."""

import math
import threading
from collections.abc import Sequence
from functools import partial
from itertools import chain, groupby, pairwise

import numpy as np
import torch
from torch import Tensor

from prime_common.errors import Cancelled
from prime_common.policy.errors import OutOfMemory
from prime_common.policy.generation.cache import DecodeCache
from prime_common.policy.generation.kept import KeptRow, KeptRows
from prime_common.policy.generation.recorder import ProofRecorder
from prime_common.policy.generation.roster import StreamRoster, StreamRow
from prime_common.policy.generation.stream import Ended, generate_all
from prime_common.policy.hardware.devices import reporting_memory
from prime_common.policy.loading.model import Policy
from prime_common.policy.noise import add_noise, best_tokens, row_keys
from prime_common.protocol.group import Completion, Sampling

# After running out of memory, the cache may hold this share of what it tried to. Each group that ends raises that
# again, and an empty stream forgets it, since whatever took the memory may have gone.
_SHARE_AFTER_FAILURE = 0.7
_RECOVERY = 1.01
_CPU_SAMPLED_ROWS = 32
_ROOM_TO_START_TOKENS = 32  # for each row to grow, so that a row is not started only to be preempted


def generate(
    policy: Policy,
    samplings: Sequence[Sampling],
    *,
    proofs: bool = True,
    greedy: bool = False,
    cancel: threading.Event | None = None,
) -> list[list[Completion]]:
    """Each sampling's group, with as many rows at once as memory holds. Raises OutOfMemory or Cancelled."""
    rows = sum(sampling.group_size for sampling in samplings)
    stream = Decoding(policy, rows, proofs=proofs, greedy=greedy)
    stream.kept.most_bytes = 0  # no later turn could find them
    return generate_all(stream, samplings, cancel)


class Decoding:
    """A Stream over a policy, whose weights must not change while it has rows. `greedy` ignores seed and temperature.

    A preempted row keeps its tokens, its routes and its proofs' states. Only its keys and values are computed again.
    A row of an episode keeps those when it ends, in whatever room the others leave.
    """

    def __init__(self, policy: Policy, batch_rows: int, *, proofs: bool = True, greedy: bool = False) -> None:
        self.batch_rows, self.memory_failures = batch_rows, 0
        self.cache_tokens = math.inf  # the youngest rows are preempted to stay within it
        self.policy, self._greedy = policy, greedy
        self._roster, self._cache = StreamRoster(), DecodeCache(policy)
        self.kept = KeptRows(policy)
        self._recorder = ProofRecorder() if proofs else None

    @property
    def rows(self) -> int:
        return len(self._roster.unfinished)

    @property
    def waiting_rows(self) -> int:
        return self.rows - len(self._cache.lengths)

    def add(self, sampling: Sampling) -> int:
        for context in (contexts := sampling.contexts()):
            self.policy.check_tokens(context)
        self.kept.check_weights()
        if sampling.episode:
            self.kept.narrow(sampling.episode, contexts)
        if not self.rows:
            self.cache_tokens = math.inf
        return self._roster.add(sampling)[0].ticket

    def drop(self, ticket: int) -> None:
        self._free(self._roster.drop(ticket))

    def release(self, episode: str) -> None:
        self.kept.release(episode)

    def step(self, cancel: threading.Event | None = None) -> Ended:
        while self.rows:
            _check_cancelled(cancel)
            self.kept.check_weights()
            (running, joining), kept_bytes = self._schedule(), self.kept.bytes
            try:
                with reporting_memory("generating a single completion", "Free some memory, or add GPUs with --gpus."):
                    return self._advance(joining, cancel)
            except BaseException as error:
                self._cache = DecodeCache(self.policy)
                if not isinstance(error, OutOfMemory) or (len(running) + len(joining) == 1 and not kept_bytes):
                    raise
                if kept_bytes:
                    self._give_up_kept(kept_bytes)
                else:
                    self.cache_tokens = _SHARE_AFTER_FAILURE * sum(row.length for row in running + joining)
                self.memory_failures += 1
        return {}

    def _schedule(self) -> tuple[list[StreamRow], list[StreamRow]]:
        """Preempts what no longer fits. Gives the rows that go on, and those that start. The oldest always runs."""
        running = [row for row in self._roster.unfinished.values() if row.number in self._cache.lengths]
        room = self.cache_tokens - sum(row.length for row in running)
        while room < 0 and len(running) > 1:
            room += running[-1].length
            self._cache.remove([running.pop().number])
        room -= _ROOM_TO_START_TOKENS * len(running)
        joining: list[StreamRow] = []
        waiting = (row for row in self._roster.unfinished.values() if row.number not in self._cache.lengths)
        for _, siblings in groupby(waiting, lambda row: row.ticket):
            group = list(siblings)
            # A group starts whole where it can, so that its prompt is computed once.
            full = len(running) + len(joining) + len(group) > self.batch_rows
            if (running or joining) and full and group[0].sampling.max_tokens > 1:
                break
            for row in group:
                room -= row.length + _ROOM_TO_START_TOKENS
                if room < 0 and (running or joining):
                    return running, joining
                joining.append(row)
        return running, joining

    @torch.inference_mode()
    def _advance(self, joining: Sequence[StreamRow], cancel: threading.Event | None) -> Ended:
        """No row changes until everything has been allocated, so a step that fails can be repeated."""
        rows, hidden, sources = self._forward(joining, cancel)
        logits, positions = self.policy.logits(hidden), [len(row.tokens) for row in rows]
        if len(rows) == len(hidden):
            tokens = self._sample(rows, logits)
        else:
            # Each row needs a copy of its logits. Those of a reference check would not all fit in a CPU's cache.
            size = _CPU_SAMPLED_ROWS if logits.is_cpu else len(rows)
            parts = (slice(start, start + size) for start in range(0, len(rows), size))
            tokens = [token for part in parts for token in self._sample(rows[part], logits[sources[part]])]
            hidden = hidden[sources]
        ending = [row for row, token in zip(rows, tokens, strict=True) if row.ends_with(token)]
        if self._recorder:
            self._recorder.record(np.array([row.number for row in rows]), np.array(positions), hidden)
            for first, *others in _alike(ending):
                first.tops = self._recorder.tops(first.number, len(first.tokens) + 1)
                for row in others:
                    row.tops = first.tops
        for row, token in zip(rows, tokens, strict=True):
            row.tokens.append(token)
            row.routes += self._cache.routes.get(row.number, b"")[len(row.routes) :]
        self._keep(ending)
        self._free([row.number for row in ending])
        ended = self._roster.finish(ending)
        if self.kept.tokens:
            self.kept.trim(self.cache_tokens - sum(self._cache.lengths.values()))
        self.cache_tokens *= _RECOVERY ** len(ended)
        return ended

    def _sample(self, rows: Sequence[StreamRow], logits: Tensor) -> list[int]:
        if not self._greedy:
            temperatures = logits.new_tensor([[row.sampling.temperature] for row in rows])
            keys = row_keys(*torch.tensor([[row.key for row in rows], [len(row.tokens) for row in rows]]))
            add_noise(logits.div_(temperatures), keys.to(logits.device))
        return best_tokens(logits).tolist()

    def _forward(
        self, joining: Sequence[StreamRow], cancel: threading.Event | None
    ) -> tuple[list[StreamRow], Tensor, list[int]]:
        """Every row that runs, the distinct hidden states for their next tokens, and which of those is each row's."""
        unfinished, rows, parts = self._roster.unfinished, [], []
        if self._cache.lengths:
            numbers, hidden = self._cache.step(lambda number: unfinished[number].tokens[-1])
            rows, parts = [unfinished[number] for number in numbers], [hidden]
        if not joining:
            return rows, hidden, [*range(len(rows))]
        check = partial(_check_cancelled, cancel)
        found = [(own, self._take_kept(own[0])) for own in _alike(joining)]
        self.kept.trim(self.cache_tokens - sum(row.length for row in (*rows, *joining)))
        resumed, fresh = [own for own, kept in found if kept], [own for own, kept in found if not kept]
        if resumed:
            parts.append(self._cache.resume([kept for _, kept in found if kept], *_sequences(resumed), check))
        if fresh:
            shared = [0, *(_shared_tokens(before[0], own[0]) for before, own in pairwise(fresh))]
            parts.append(self._cache.prefill(shared, *_sequences(fresh), check))
        alike = resumed + fresh
        sources = [*range(len(rows)), *(len(rows) + index for index, own in enumerate(alike) for _ in own)]
        return [*rows, *chain(*alike)], torch.cat(parts), sources

    def _take_kept(self, row: StreamRow) -> KeptRow | None:
        return self.kept.take(row.sampling.episode, row.sequence, bytes(row.routes))

    def _keep(self, rows: Sequence[StreamRow]) -> None:
        """Their last tokens were never inputs. Lack of memory loses only what is kept."""
        try:
            with reporting_memory("keeping a row for its next turn", ""):
                for row in rows:
                    if row.sampling.episode and self.kept.most_bytes:
                        layers = self._cache.copy_row(row.number)
                        self.kept.add(row.sampling.episode, KeptRow(row.sequence[:-1], layers, bytes(row.routes)))
        except OutOfMemory:
            self._give_up_kept(self.kept.bytes)

    def _give_up_kept(self, held_bytes: int) -> None:
        """The lower bound stays until the weights change, or else each turn would fail in the same way."""
        self.kept.trim(0)
        self.kept.most_bytes = min(self.kept.most_bytes, _SHARE_AFTER_FAILURE * held_bytes)

    def _free(self, numbers: Sequence[int]) -> None:
        self._cache.remove(numbers)
        if self._recorder:
            self._recorder.forget(numbers)


def _alike(rows: Sequence[StreamRow]) -> list[list[StreamRow]]:
    """Until their first token, a group's rows with the same prefix are one sequence."""
    alike: dict[object, list[StreamRow]] = {}
    for row in rows:
        alike.setdefault(row.number if row.tokens else (row.ticket, row.context), []).append(row)
    return [*alike.values()]


def _sequences(alike: Sequence[Sequence[StreamRow]]) -> tuple[list[tuple[int, ...]], list[list[int]], list[bytes]]:
    """Each sequence, its rows' numbers, and the routes that it has taken before."""
    numbers = [[row.number for row in own] for own in alike]
    return [own[0].sequence for own in alike], numbers, [bytes(own[0].routes) for own in alike]


def _shared_tokens(before: StreamRow, row: StreamRow) -> int:
    """Preempted rows share their prompt, and the prompts of a reference check extend each other."""
    start = before.sampling.prompt_tokens
    # A row that has routes must keep them, and another's prompt may have been given others.
    if row.routes and not before.routes.startswith(row.routes[: len(row.routes) // (row.length - 1) * len(start)]):
        return 0
    return min(len(start), row.length - 1) if row.sampling.prompt_tokens[: len(start)] == start else 0


def _check_cancelled(cancel: threading.Event | None) -> None:
    if cancel is not None and cancel.is_set():
        raise Cancelled("Generation was cancelled.")
