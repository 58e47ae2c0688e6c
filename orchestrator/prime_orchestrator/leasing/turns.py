"""Who gets the leases when nodes want more than there are: they take turns, and asking more often wins nothing."""

import math
from bisect import bisect_left, insort
from collections import OrderedDict
from itertools import count
from typing import NamedTuple

from prime_common.protocol.base import Address
from prime_orchestrator.leasing.demand import Demand


class Turns:
    """The node that has gone longest without a lease is first. Not thread-safe: use it inside a transaction."""

    def __init__(self) -> None:
        self._everyone, self._proven = _TurnLine(), _TurnLine()
        self._tickets: dict[Address, int] = {}
        self._numbers = count()

    def share(self, node: Address, proven: bool, appetite: int, demand: Demand, now: float, until: float) -> int:
        """How many leases are the node's. With none it stays in line, if it asks again by `until`."""
        if node not in self._tickets:
            self._tickets[node] = next(self._numbers)
        self.leave(node)
        place = _PlaceInLine(self._tickets[node], appetite, until)
        share = self._everyone.join(node, place, demand.for_anyone, now)
        if proven:
            share += self._proven.join(node, place, demand.for_proven, now)
        if share:
            self.leave(node)
            self._tickets[node] = next(self._numbers)
        return min(share, appetite)

    def leave(self, node: Address) -> None:
        self._everyone.leave(node)
        self._proven.leave(node)


class _PlaceInLine(NamedTuple):
    ticket: int
    appetite: int
    until: float


class _TurnLine:
    def __init__(self) -> None:
        self._places: OrderedDict[Address, _PlaceInLine] = OrderedDict()  # longest silent first
        self._tickets: list[int] = []  # sorted
        self._appetite = 0

    def join(self, node: Address, place: _PlaceInLine, supply: int, now: float) -> int:
        """The node's share if `supply` is dealt round the line like cards, or what the others leave if that is more."""
        while self._places and self._places[quietest := next(iter(self._places))].until < now:
            self.leave(quietest)
        ahead, left_over = bisect_left(self._tickets, place.ticket), supply - self._appetite
        self._places[node] = place
        insort(self._tickets, place.ticket)
        self._appetite += place.appetite
        return max(math.ceil((supply - ahead) / len(self._tickets)), left_over, 0)

    def leave(self, node: Address) -> None:
        if place := self._places.pop(node, None):
            del self._tickets[bisect_left(self._tickets, place.ticket)]
            self._appetite -= place.appetite
