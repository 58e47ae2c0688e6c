"""The keys and values of rows that join and leave at any step."""

from bisect import bisect
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from prime_common.policy.attention import Kernel, additive_mask
from prime_common.policy.generation.kept import KeptRow
from prime_common.policy.generation.resuming import resume
from prime_common.policy.loading.model import Policy
from prime_common.policy.mixture.routing import RouteLog, pad_routes, read_routes
from prime_common.policy.packing import Given, Pack, Tokens
from prime_common.policy.prefill import Prefill

_MIN_GROWTH_TOKENS = 32
_SPARE_TOKENS = 64  # in a kept row, so that a tool's short answer needs no new copy
# Rows share a shelf while padding adds at most this share to their tokens, and this many: the cost of one more shelf.
_PADDING_SHARE = 0.25
_PADDING_TOKENS = {"cpu": 256, "cuda": 4096}


@dataclass(eq=False)
class _Shelf:
    """Rows of similar lengths, which attend in one call. They are padded on the left, so all write the same column."""

    layers: dict[int, Tensor]  # keys and values as [2, slots, heads, columns, size]
    slots: dict[int, int]  # by row. The rows of a new group share one.
    end: int  # the column that is written next
    masks: dict[tuple[int | None, torch.device], Tensor] = field(default_factory=dict)


class DecodeCache:
    """Rows are known by their numbers. After an error it must be thrown away."""

    def __init__(self, policy: Policy) -> None:
        self.lengths: dict[int, int] = {}  # the tokens held of each row
        self.routes: dict[int, bytearray] = {}  # a mixture's experts for those tokens
        self._policy = policy
        self._shelves: list[_Shelf] = []

    def prefill(
        self,
        shared: Sequence[int],
        sequences: Sequence[Tokens],
        rows: Sequence[Sequence[int]],
        routes: Sequence[bytes],
        between_blocks: Callable[[], None],
    ) -> Tensor:
        """Computes each sequence once for all its rows, and gives its last hidden state. `shared` is as in a Pack.

        A mixture follows each sequence's `routes` as far as they go.
        """
        pack, log = Pack(sequences, shared, self._policy.device, self._given(sequences, routes)), RouteLog()
        prefill, log.paths = Prefill(self._policy, pack, log), dict(enumerate(pack.paths))
        ends = list(accumulate(len(sequence) - common for sequence, common in zip(sequences, shared, strict=True)))
        last_states: list[Tensor] = []
        for start, hidden in prefill.blocks():
            between_blocks()
            for index in range(len(last_states), bisect(ends, start + len(hidden))):
                last_states.append(hidden[ends[index] - 1 - start])
                places, length = torch.searchsorted(prefill.seen, pack.paths[index]), len(sequences[index])
                layers = {
                    layer: torch.stack([part.index_select(2, places.to(part.device)) for part in pair])
                    for layer, pair in prefill.states.items()
                }
                self._shelves.append(_Shelf(layers, dict.fromkeys(rows[index], 0), length))
                self.lengths |= dict.fromkeys(rows[index], length)
        self._note_routes(rows, [b""] * len(rows), log)
        return torch.stack(last_states)

    def resume(
        self,
        kept: Sequence[KeptRow],
        sequences: Sequence[Tokens],
        rows: Sequence[Sequence[int]],
        routes: Sequence[bytes],
        between_blocks: Callable[[], None],
    ) -> Tensor:
        """Like `prefill`, for sequences that go on from these kept rows."""
        log = RouteLog()
        last_states = resume(self._policy, kept, sequences, between_blocks, self._given(sequences, routes), log)
        self._note_routes(rows, [earlier.routes for earlier in kept], log)
        for earlier, sequence, own in zip(kept, sequences, rows, strict=True):
            self._shelves.append(_Shelf(earlier.layers, dict.fromkeys(own, 0), len(sequence)))
            self.lengths |= dict.fromkeys(own, len(sequence))
        return last_states

    def copy_row(self, row: int) -> dict[int, Tensor]:
        """Its layers, as a KeptRow has them."""
        shelf, length, layers = next(shelf for shelf in self._shelves if row in shelf.slots), self.lengths[row], {}
        for layer, states in shelf.layers.items():
            layers[layer] = states.new_empty((2, 1, states.shape[2], length + _SPARE_TOKENS, states.shape[4]))
            layers[layer][:, 0, :, :length] = states[:, shelf.slots[row], :, shelf.end - length : shelf.end]
        return layers

    def remove(self, rows: Collection[int]) -> None:
        """Their places are filled or freed at the next step. Rows that it does not hold are ignored."""
        for row in rows:
            self.lengths.pop(row, None)
            self.routes.pop(row, None)
            for shelf in self._shelves:
                shelf.slots.pop(row, None)
        self._shelves = [shelf for shelf in self._shelves if shelf.slots]

    def step(self, last_token: Callable[[int], int]) -> tuple[list[int], Tensor]:
        """Appends one token to each row. Gives the rows in an order of its own, and their final hidden states."""
        self._shelves = [self._arrange(run) for run in self._runs()]
        rows = [row for shelf in self._shelves for row in shelf.slots]
        inputs = [[[last_token(row)] for row in rows], [[self.lengths[row]] for row in rows]]
        tokens, positions = torch.tensor(inputs, device=self._policy.device)
        self._sizes = [len(shelf.slots) for shelf in self._shelves]
        self._positions = positions.split(self._sizes)
        self._widths = [self._longest(shelf.slots) + 1 for shelf in self._shelves]
        hidden = self._policy.forward(tokens, positions, self, routing := self._policy.routing())[:, 0]
        if routing:
            for row, used in zip(rows, routing.used.cpu().numpy(), strict=True):
                self.routes[row] += used.tobytes()
        for shelf in self._shelves:
            shelf.end += 1
            shelf.masks.clear()
        self.lengths = {row: length + 1 for row, length in self.lengths.items()}
        return rows, hidden

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, kernel: Kernel) -> Tensor:
        # Query heads that share a key head pose as its tokens, so its keys are read once.
        folded = queries.reshape(*keys.shape[:2], -1, keys.shape[3]).split(self._sizes)
        news, kind, outputs = torch.stack([keys, values]).split(self._sizes, 1), (kernel.window, keys.device), []
        for shelf, own, new, positions, width in zip(
            self._shelves, folded, news, self._positions, self._widths, strict=True
        ):
            states = shelf.layers[kernel.layer][:, : len(own), :, shelf.end + 1 - width : shelf.end + 1]
            states[:, :, :, -1:] = new
            if kind not in shelf.masks:
                reach = positions.clamp(max=kernel.window - 1) if kernel.window else positions
                ages = torch.arange(width - 1, -1, -1, device=reach.device)
                shelf.masks[kind] = additive_mask(ages <= reach[:, None, None], own)
            outputs.append(kernel(own, states[0], states[1], shelf.masks[kind]))
        return torch.cat(outputs).reshape(len(queries), 1, -1, values.shape[3])

    def _given(self, sequences: Sequence[Tokens], routes: Sequence[bytes]) -> list[Given] | None:
        if (mixture := self._policy.mixture) is None:
            return None
        return [pad_routes(read_routes(mixture, own), len(each)) for each, own in zip(sequences, routes, strict=True)]

    def _note_routes(self, rows: Sequence[Sequence[int]], earlier: Sequence[bytes], log: RouteLog) -> None:
        for place, own in enumerate(rows if self._policy.mixture else ()):
            routes = earlier[place] + log.of(place).numpy().tobytes()
            self.routes |= {row: bytearray(routes) for row in own}

    def _longest(self, rows: Iterable[int]) -> int:
        return max(self.lengths[row] for row in rows)

    def _runs(self) -> list[list[_Shelf]]:
        """The shelves, longest first, in runs that are cheaper as one. Rows grow alike, so none need ever part."""
        runs: list[list[_Shelf]] = []
        width = rows = tokens = 0
        for shelf in sorted(self._shelves, key=lambda shelf: -self._longest(shelf.slots)):
            own = sum(self.lengths[row] for row in shelf.slots)
            rows, tokens = rows + len(shelf.slots), tokens + own
            if not runs or width * rows > tokens * (1 + _PADDING_SHARE) + _PADDING_TOKENS[self._policy.device_class]:
                runs.append([])
                width, rows, tokens = self._longest(shelf.slots), len(shelf.slots), own
            runs[-1].append(shelf)
        return runs

    def _arrange(self, run: Sequence[_Shelf]) -> _Shelf:
        """One shelf with a free column, whose rows have its first slots, in order."""
        shelf = run[0]
        _, slots, _, columns, _ = next(iter(shelf.layers.values())).shape
        if len(run) > 1 or shelf.end == columns or 2 * len(shelf.slots) < slots:
            return self._rebuild(run)
        kept = {slot: row for row, slot in shelf.slots.items()}
        if sources := [slot for slot in kept if slot >= len(kept)]:
            gaps = [slot for slot in range(len(kept)) if slot not in kept]
            for gap, source in zip(gaps, sources, strict=True):
                kept[gap] = kept.pop(source)
            moves = torch.tensor([gaps, sources], device=self._policy.device)
            for states in shelf.layers.values():
                to, away = moves.to(states.device)
                states[:, to, :, : shelf.end] = states[:, away, :, : shelf.end]
            shelf.slots = {kept[slot]: slot for slot in range(len(kept))}
        return shelf

    def _rebuild(self, run: Sequence[_Shelf]) -> _Shelf:
        """A layer at a time, so that only one is ever held twice."""
        rows = [row for shelf in run for row in shelf.slots]
        end = self._longest(rows)
        built = _Shelf({}, {row: slot for slot, row in enumerate(rows)}, end)
        columns, widths = end + max(_MIN_GROWTH_TOKENS, end // 8), [self._longest(shelf.slots) for shelf in run]
        slots = [torch.tensor([*shelf.slots.values()], device=self._policy.device) for shelf in run]
        for layer in list(run[0].layers):
            like = run[0].layers[layer]
            # Zeros, because a masked value is still multiplied.
            states = built.layers[layer] = like.new_zeros((2, len(rows), like.shape[2], columns, like.shape[4]))
            targets = states.split([len(own) for own in slots], 1)
            for shelf, own, width, target in zip(run, slots, widths, targets, strict=True):
                source = shelf.layers.pop(layer)[:, :, :, shelf.end - width : shelf.end]
                target[:, :, :, end - width : end] = source[:, own.to(source.device)]
        return built
