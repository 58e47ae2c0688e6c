"""The groups in a stream, from their samplings to their completions."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

from prime_common.policy.generation.stream import Ended
from prime_common.policy.noise import completion_key
from prime_common.protocol.group import PROOF_TOPK, Completion, Sampling
from prime_common.toploc.proofs import Top, encode_proofs


@dataclass(eq=False)
class StreamRow:
    number: int  # never used again in its stream
    ticket: int
    sampling: Sampling
    key: int
    context: tuple[int, ...]  # the prompt and any prefix
    tokens: list[int] = field(default_factory=list)
    tops: list[Top] = field(default_factory=list)
    routes: bytearray = field(default_factory=bytearray)  # a mixture's experts for all but the last of `sequence`

    @property
    def length(self) -> int:
        return len(self.context) + len(self.tokens)

    @property
    def sequence(self) -> tuple[int, ...]:
        return (*self.context, *self.tokens)

    def ends_with(self, token: int) -> bool:
        """Whether this next token is its last."""
        return token in self.sampling.stop_tokens or len(self.tokens) + 1 == self.sampling.max_tokens


class StreamRoster:
    def __init__(self) -> None:
        self.unfinished: dict[int, StreamRow] = {}  # by number, oldest first
        self._groups: dict[int, list[StreamRow]] = {}
        self._tickets, self._numbers = count(), count()

    def add(self, sampling: Sampling) -> list[StreamRow]:
        ticket = next(self._tickets)
        rows = self._groups[ticket] = [
            StreamRow(next(self._numbers), ticket, sampling, completion_key(sampling.seed, i), sampling.context(i))
            for i in range(sampling.group_size)
        ]
        self.unfinished |= {row.number: row for row in rows}
        return rows

    def drop(self, ticket: int) -> list[int]:
        """Gives the numbers of its rows that were unfinished."""
        return [row.number for row in self._groups.pop(ticket, ()) if self.unfinished.pop(row.number, None)]

    def finish(self, rows: Iterable[StreamRow]) -> Ended:
        """Takes rows that have all their tokens and tops, and gives the groups that they complete."""
        tickets = sorted({self.unfinished.pop(row.number).ticket for row in rows})
        done = [ticket for ticket in tickets if not any(row.number in self.unfinished for row in self._groups[ticket])]
        if not done:
            return {}
        groups = {ticket: self._groups.pop(ticket) for ticket in done}
        # The rows of a group that end at their first token all have the same.
        distinct = {top.tobytes(): top for own in groups.values() for row in own for top in row.tops}
        proofs = dict(zip(distinct, encode_proofs([*distinct.values()], PROOF_TOPK), strict=True))
        return {
            ticket: [
                Completion(
                    tokens=tuple(row.tokens),
                    proofs=tuple(proofs[top.tobytes()] for top in row.tops),
                    routes=bytes(row.routes) or None,
                )
                for row in own
            ]
            for ticket, own in groups.items()
        }
