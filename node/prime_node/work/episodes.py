"""The groups of episodes that this node has begun, and that may give it more turns."""

from collections.abc import Callable, Iterable

from prime_common.protocol.base import Hash


class OpenEpisodes:
    """Their next turns pass the node's own limits, so each gets no more than the rules allow, whatever the pool says.

    Only the work loop's thread uses it.
    """

    def __init__(self, max_turns: int, free_cache: Callable[[Hash], None]) -> None:
        self._max_turns, self._free_cache = max_turns, free_cache
        self._turns: dict[Hash, int] = {}  # taken so far

    def names(self) -> set[Hash]:
        return set(self._turns)

    def __len__(self) -> int:
        return len(self._turns)

    def expecting(self) -> set[Hash]:
        return {name for name, turns in self._turns.items() if turns < self._max_turns}

    def begin(self, name: Hash | None) -> None:
        if name:
            self._turns.setdefault(name, 1)

    def take_turn(self, name: Hash | None) -> bool:
        """Whether a new lease is the next turn of one of them."""
        if name is None or self._turns.get(name, self._max_turns) >= self._max_turns:
            return False
        self._turns[name] += 1
        return True

    def finish_turn(self, name: Hash | None) -> None:
        if name and name not in self.expecting():
            self.end([name])

    def end(self, names: Iterable[Hash | None]) -> None:
        for name in filter(None, names):
            self._turns.pop(name, None)
            self._free_cache(name)
