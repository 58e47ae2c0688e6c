"""Generation as a stream: groups go in at any time, and each comes out as it ends. This imports no torch."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Protocol

from prime_common.errors import PrimeError
from prime_common.protocol.group import Completion, Sampling

# Finished groups, by their tickets.
Ended = dict[int, list[Completion]]


class Stream(Protocol):
    """A row is one unfinished completion. Rows start in the order that they were added. Used from one thread."""

    batch_rows: int  # the most rows that run at once, unless one group has more, or they end at their first token

    @property
    def memory_failures(self) -> int:
        """How often it has run out of memory and gone on with less."""

    @property
    def rows(self) -> int:
        """Running or waiting."""

    @property
    def waiting_rows(self) -> int:
        """Those that have not started, or were preempted for lack of memory."""

    def add(self, sampling: Sampling) -> int:
        """Gives the group's ticket. Raises PrimeError if the model cannot take its prompt."""

    def drop(self, ticket: int) -> None:
        """Forgets a group that has not come out."""

    def release(self, episode: str) -> None:
        """Frees what was kept for a group of episodes that has no more turns."""

    def step(self, cancel: threading.Event | None = None) -> Ended:
        """Starts the rows that have room, and samples a token for each row that runs.

        Raises Cancelled, or OutOfMemory if preempting rows does not help. After any error, every group is still there.
        """


def generate_all(
    stream: Stream, samplings: Sequence[Sampling], cancel: threading.Event | None = None
) -> list[list[Completion]]:
    """Each sampling's group. It takes an empty stream, and leaves it empty even if it raises."""
    refuse_if_busy(stream)
    unstarted, tickets = deque(samplings), []
    ended: Ended = {}
    try:
        while len(ended) < len(samplings):
            while unstarted and (stream.rows < stream.batch_rows or unstarted[0].max_tokens == 1):
                tickets.append(stream.add(unstarted.popleft()))
            ended |= stream.step(cancel)
    finally:
        for ticket in set(tickets) - set(ended):
            stream.drop(ticket)
    return [ended[ticket] for ticket in tickets]


def refuse_if_busy(stream: Stream) -> None:
    if stream.rows:
        raise PrimeError(f"The engine is generating {stream.rows} completions. Finish or drop their groups first.")
