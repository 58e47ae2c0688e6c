"""The held-out split and the order of training problems, as pure functions of the settings and the seed."""

import heapq
import json
from collections import Counter
from fractions import Fraction
from hashlib import blake2b
from typing import NamedTuple

import structlog

from prime_common.environments.data.problems import Problems, read_problems
from prime_common.environments.prompter import Prompter
from prime_common.environments.settings import DataSettings
from prime_common.errors import PrimeError
from prime_common.protocol.group import Problem

log = structlog.get_logger()

_MAX_LONG_IN_A_ROW = 2000


class Draw(NamedTuple):
    problem: Problem
    target_tokens: int | None


class Dataset:
    """Every process that has the same settings, files and seed gets the same split and the same draws."""

    def __init__(self, settings: DataSettings, seed: int) -> None:
        self._settings = settings
        self._seed = seed
        self._sources = [read_problems(source, bool(settings.rewards)) for source in settings.sources]
        salt = b"%d\0split\0" % seed
        keys = [[_hash_bytes(salt + prompt) for prompt in source.prompt_keys()] for source in self._sources]
        held_keys = _choose_held_out(keys, settings.held_out)
        first_places: dict[int, tuple[Problems, int]] = {}
        self._training: list[list[int]] = []
        for source, source_keys in zip(self._sources, keys, strict=True):
            self._training.append([row for row, key in enumerate(source_keys) if key not in held_keys])
            for row, key in enumerate(source_keys):
                if key in held_keys:
                    first_places.setdefault(key, (source, row))
        # As their files hold them, without the system prompt and the examples.
        self.held_out = tuple(source[row] for source, row in map(first_places.__getitem__, sorted(held_keys)))
        self.training_count = sum(map(len, self._training))
        self.task_types = frozenset(task_type for source in self._sources for task_type in source.task_types)
        self.tool_names = frozenset(name for source in self._sources for name in source.tool_names)
        weights = [Fraction(str(source.weight)) for source in settings.sources]
        # Each source's share of the draws that the sources before it leave.
        self._shares = [weight / sum(weights[index:]) for index, weight in enumerate(weights)]
        if copies := sum(map(len, keys)) - self.training_count - len(self.held_out):
            log.info("copies of held-out prompts are left out of training", rows=copies)
        if len(self.held_out) < settings.held_out:
            log.info("too few prompts to hold out all that were asked for", held_out=len(self.held_out))

    @property
    def digest(self) -> str:
        """Changes whenever the split or a draw would. It does not depend on where the files are."""
        # A setting that is not in use stays out, so that a run begun before the setting existed keeps its digest.
        unused = {name for name in ("examples", "template_options") if not getattr(self._settings, name)}
        content = [
            [source.digest() for source in self._sources],
            [str(share) for share in self._shares],
            self._settings.model_dump(mode="json", exclude={"sources", "rewards", "tools", "episodes", *unused}),
            self._seed,
        ]
        return blake2b(json.dumps(content, sort_keys=True).encode(), digest_size=32).hexdigest()

    def draw(self, number: int) -> Draw:
        """The training problem at this position, from 0. Each source goes through epochs of its own, each shuffled."""
        if number < 0:
            raise PrimeError(f"The data position is {number}, but it counts from 0.")
        source, position = self._locate(number)
        rows = self._training[source]
        epoch, offset = divmod(position, len(rows))
        row = rows[_shuffle(offset, len(rows), f"{self._seed}/{source}/{epoch}")]
        budgets = self._settings.budgets
        target = budgets[_hash(self._seed, "budget", number) % len(budgets)] if budgets else None
        return Draw(self._settings.frame(self._sources[source][row]), target)

    def first_fit(self, start: int, prompter: Prompter, max_prompt_tokens: int) -> int:
        """The first position from `start` on whose prompt is short enough."""
        for number in range(start, start + _MAX_LONG_IN_A_ROW):
            if len(prompter.encode(*self.draw(number))) <= max_prompt_tokens:
                return number
        raise PrimeError(
            f"{_MAX_LONG_IN_A_ROW} problems in a row have prompts of over {max_prompt_tokens} tokens. "
            "Raise [run] max_prompt_tokens."
        )

    def sample(self, count: int) -> list[Problem]:
        """The first problems that training would draw."""
        return [self.draw(number).problem for number in range(min(count, self.training_count))]

    def _locate(self, number: int) -> tuple[int, int]:
        """The source of a draw, and how many earlier draws came from that source."""
        for source, share in enumerate(self._shares[:-1]):
            taken = round(number * share)
            if round((number + 1) * share) > taken:
                return source, taken
            number -= taken
        return len(self._shares) - 1, number


def _hash(*parts: object) -> int:
    return _hash_bytes("\0".join(map(str, parts)).encode())


def _hash_bytes(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=8).digest())


def _choose_held_out(keys: list[list[int]], wanted: int) -> set[int]:
    """The prompts with the lowest hashes. A source gives up a third of its prompts at most, or one out of two."""
    distinct = [set(source_keys) for source_keys in keys]
    room = Counter({index: max(len(own) // 3, min(len(own) - 1, 1)) for index, own in enumerate(distinct)})
    candidates = list(set().union(*distinct))
    heapq.heapify(candidates)
    chosen: set[int] = set()
    while candidates and len(chosen) < wanted:
        key = heapq.heappop(candidates)
        owners = [index for index, own in enumerate(distinct) if key in own]
        if all(room[owner] for owner in owners):
            room.subtract(owners)
            chosen.add(key)
    return chosen


def _shuffle(index: int, size: int, key: str) -> int:
    """Where a keyed permutation of range(size) sends `index`: a Feistel network, repeated until it lands in range."""
    half_bits = max(2, (size.bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for round_number in range(6):
            left, right = right, left ^ (_hash(key, round_number, right) & mask)
        index = left << half_bits | right
        if index < size:
            return index
