"""A mixture's routes, as vLLM computed them: a step at a time, and for a cached prefix in some other row.

vLLM's own report files them by their tokens, and keeps the first that it saw. But rounding can route the same tokens
otherwise when they are computed again, so here they are filed by the page that holds their keys and values.
"""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from prime_common.policy.generation.recorder import RecordingError


class Stretch(NamedTuple):
    """The positions of one completion that a step computed."""

    completion: int
    start: int
    rows: slice  # of the step's routes and slots
    pages: Callable[[], list[int]]  # that completion's, in order


class _Page(NamedTuple):
    after: int  # the checksum of all routes before it, on which its keys and values also depend
    routes: bytes


@dataclass
class _Trail:
    routes: bytearray = field(default_factory=bytearray)
    checksum: int = 0  # of its whole pages


class RouteRecorder:
    def __init__(self, experts: int, page_tokens: int) -> None:
        self._experts, self._page_tokens = experts, page_tokens
        self._pages: dict[int, _Page] = {}
        self._trails: dict[int, _Trail] = {}
        self._faulty = False
        # Completions whose cached pages were not computed after one another, so that no routes are true of them.
        self.strays: set[int] = set()

    def record(self, stretches: Iterable[Stretch], routes: NDArray[Any], slots: NDArray[Any]) -> None:
        """`routes` is [rows, layers, chosen], ascending. A row's keys and values went to its slot of the cache."""
        self._faulty |= bool(routes.min() < 0 or routes.max() >= self._experts)
        self._faulty |= bool((routes[..., 1:] <= routes[..., :-1]).any())
        routes, size = routes.astype("u1"), self._page_tokens
        # A row may start on pages that another fills in this same step.
        for stretch in sorted(stretches, key=lambda each: each.start):
            if stretch.completion not in self._trails:
                self._begin(stretch)
            trail, width = self._trails[stretch.completion], routes[0].size
            trail.routes += routes[stretch.rows].tobytes()
            own = slots[stretch.rows]
            for end in range(stretch.start // size * size + size, stretch.start + len(own) + 1, size):
                number = int(own[end - 1 - stretch.start]) // size
                page = _Page(trail.checksum, bytes(trail.routes[(end - size) * width : end * width]))
                self._pages[number], trail.checksum = page, zlib.crc32(page.routes, page.after)
                if stretch.completion in self.strays:
                    del self._pages[number]

    def routes(self, completion: int) -> bytes:
        if self._faulty or completion in self.strays or completion not in self._trails:
            raise RecordingError("it did not report the experts that it used")
        return bytes(self._trails[completion].routes)

    def forget(self, completions: Iterable[int]) -> None:
        for completion in completions:
            self._trails.pop(completion, None)
            self.strays.discard(completion)

    def _begin(self, stretch: Stretch) -> None:
        trail = self._trails[stretch.completion] = _Trail()
        whole, rest = divmod(stretch.start, self._page_tokens)
        for number in stretch.pages()[:whole] if whole else ():
            if (page := self._pages.get(number)) is None or page.after != trail.checksum:
                self.strays.add(stretch.completion)
                return
            trail.routes += page.routes
            trail.checksum = zlib.crc32(page.routes, page.after)
        if rest:
            self.strays.add(stretch.completion)
