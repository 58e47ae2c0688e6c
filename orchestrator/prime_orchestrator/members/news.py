"""Holds each node's heartbeat until there is news for it, so that an idle node costs almost nothing."""

import random
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, islice

from prime_common.p2p.hold import Hold
from prime_common.protocol.base import Address
from prime_common.protocol.messages import MAX_HOLD_SECONDS, Message
from prime_orchestrator.members.presence import BEATS_TO_MISS, Presence

_ENDS_PER_SECOND = 8  # of all holds together, until they are as long as they may be


class News:
    """A node's tag changes when it is told, and its heartbeat repeats the last one that it saw. So none is missed."""

    def __init__(self, nodes: Presence, silence_seconds: float) -> None:
        self._nodes = nodes
        self._least_seconds = silence_seconds / BEATS_TO_MISS
        self._grace_seconds = silence_seconds - self._least_seconds
        self._for_all = secrets.token_hex(8)
        self._for_node: Counter[Address] = Counter()
        self._holds: dict[Address, Hold] = {}
        self._lock = threading.Lock()
        self._listeners: set[Address] = set()

    def note_listener(self, node: Address, listens: bool) -> None:
        """Release 0.1.0 does not listen: it polls."""
        with self._lock:
            (self._listeners.add if listens else self._listeners.discard)(node)

    def listens(self, node: Address) -> bool:
        return node in self._listeners

    def tag(self, node: Address) -> str:
        return f"{self._for_all}.{self._for_node[node]}"

    def hold(self, node: Address, seen: str, answer: Callable[[], Message]) -> Hold | None:
        """None if the node has news to be told."""
        seconds = min(max(len(self._holds) / _ENDS_PER_SECOND, self._least_seconds), MAX_HOLD_SECONDS)
        seconds *= random.uniform(0.8, 1)  # nodes that came together drift apart
        with self._lock:
            if seen != self.tag(node):
                return None
            self._release(node)
            self._nodes.hear(node, seconds + self._grace_seconds)
            hold = self._holds[node] = Hold(seconds, answer, partial(self._end, node))
            return hold

    def tell(self, node: Address) -> None:
        with self._lock:
            self._for_node[node] += 1
            self._release(node)

    def tell_some(self, first: Iterable[Address], count: int) -> None:
        """`first`, and others up to `count`. The rest of a large pool is in no hurry, and hears as its holds end."""
        with self._lock:
            others = list(islice(self._holds if len(self._listeners) > count else self._listeners, count))
        for node in list(dict.fromkeys(chain(first, others)))[:count]:
            self.tell(node)

    def change_all_tags(self) -> None:
        self._for_all = secrets.token_hex(8)

    def _release(self, node: Address) -> None:
        if hold := self._holds.get(node):
            hold.release()

    def _end(self, node: Address, hold: Hold) -> None:
        with self._lock:
            if self._holds.get(node) is hold:
                del self._holds[node]
                self._nodes.expect(node, self._grace_seconds)
