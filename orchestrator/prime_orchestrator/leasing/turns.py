"""Who gets the leases when nodes want more than there are: they take turns, and asking more often wins nothing."""

import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable
from itertools import count

from prime_common.protocol.base import Address
from prime_orchestrator.leasing.demand import Demand

ANSWER_SECONDS = 5
_MAX_EXTRA_CALLS = 128  # calls are also missed under overload, which more of them would keep up


class Turns:
    """The node that has gone longest without a lease is first. Not thread-safe: use it inside a transaction."""

    def __init__(self) -> None:
        self._everyone, self._proven = _TurnLine(), _TurnLine()
        self._tickets: dict[Address, int] = {}
        self._numbers = count()
        # When a place is lost, soonest first. A node in neither waits to be called.
        self._polling: OrderedDict[Address, float] = OrderedDict()
        self._called: OrderedDict[Address, float] = OrderedDict()
        self._missed = 0  # calls, since all the work was last taken
        self._tried: set[Address] = set()  # the nodes called since then that have kept their places

    def share(
        self, node: Address, proven: bool, appetite: int, demand: Demand, now: float, until: float | None = None
    ) -> int:
        """How many leases are the node's. With none it stays in line: until it is called, or if it asks by `until`."""
        if node not in self._tickets:
            self._send_back(node)
        self._remove(node)
        self._drop_the_late(now)
        share = 0
        for line, supply in self._lines(demand)[: 1 + proven]:
            share += line.join(node, self._tickets[node], appetite, supply, self._reach(supply))
        if share:
            self._send_back(node)
        elif until is not None:
            self._polling[node] = until
        return min(share, appetite)

    def call(self, demand: Demand, now: float, is_present: Callable[[Address], bool]) -> list[Address]:
        """The waiting nodes whose turn has come. A call is no lease, so a node that has died takes no work with it.

        Each missed call adds one to the next round, so that a long stretch of deaf nodes is soon passed. The work goes
        to those that answer first, or nodes could answer only when there is none, and miss their turns one at a time.
        """
        self._drop_the_late(now)
        if not demand.for_anyone and not demand.for_proven:
            self._missed, self._tried = 0, set()
        called = []
        for line, supply in self._lines(demand):
            reach = self._reach(supply)
            while absent := [node for node in line.first(reach) if not (node in self._polling or is_present(node))]:
                called += absent  # so that they line up again when they are back
                for node in absent:
                    self._remove(node)
            for place, node in enumerate(line.first(reach)):
                if not (node in self._polling or node in self._called or (place >= supply and node in self._tried)):
                    self._tried.add(node)
                    self._called[node] = now + ANSWER_SECONDS
                    called.append(node)
        return called

    def first(self, count: int) -> list[Address]:
        return self._everyone.first(count)

    def leave(self, node: Address) -> None:
        """It can take no new lease. If it was called, that counts as a missed call."""
        (self._pass_over if node in self._called else self._remove)(node)

    def _lines(self, demand: Demand) -> list[tuple["_TurnLine", int]]:
        return [(self._everyone, demand.for_anyone), (self._proven, demand.for_proven)]

    def _reach(self, supply: int) -> int:
        return supply and supply + min(self._missed, _MAX_EXTRA_CALLS)

    def _remove(self, node: Address) -> None:
        self._everyone.leave(node)
        self._proven.leave(node)
        self._polling.pop(node, None)
        self._called.pop(node, None)

    def _send_back(self, node: Address) -> None:
        self._remove(node)
        self._tried.discard(node)
        self._tickets[node] = next(self._numbers)

    def _pass_over(self, node: Address) -> None:
        self._send_back(node)  # or it could hold up every round
        self._missed += 1

    def _drop_the_late(self, now: float) -> None:
        while node := _first_late(self._polling, now):
            self._remove(node)
        while node := _first_late(self._called, now):
            self._pass_over(node)


def _first_late(deadlines: OrderedDict[Address, float], now: float) -> Address | None:
    node = next(iter(deadlines), None)
    return node if node and deadlines[node] < now else None


class _TurnLine:
    def __init__(self) -> None:
        self._places: dict[Address, tuple[int, int]] = {}  # the ticket and the appetite
        self._order: list[tuple[int, Address]] = []
        self._appetite = 0

    def join(self, node: Address, ticket: int, appetite: int, supply: int, reach: int) -> int:
        """The node's share if `supply` is dealt round the line like cards, or what the others leave if that is more.

        The first `reach` nodes get at least one.
        """
        ahead, left_over = bisect_left(self._order, (ticket, node)), supply - self._appetite
        self._places[node] = ticket, appetite
        insort(self._order, (ticket, node))
        self._appetite += appetite
        return max(math.ceil((supply - ahead) / len(self._order)), left_over, int(ahead < reach))

    def first(self, count: int) -> list[Address]:
        return [node for _, node in self._order[:count]]

    def leave(self, node: Address) -> None:
        if place := self._places.pop(node, None):
            del self._order[bisect_left(self._order, (place[0], node))]
            self._appetite -= place[1]
