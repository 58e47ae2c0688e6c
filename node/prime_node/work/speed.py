"""How many groups this node can finish at once within a lease, by the groups that it has made."""

import json
from collections.abc import Sequence

import structlog
from pydantic import PositiveFloat, PositiveInt

from prime_common.errors import PrimeError
from prime_common.protocol.base import Document
from prime_node.state.ledger import Ledger
from prime_node.work.throughput import add_work, read_throughput

log = structlog.get_logger()

LEASE_SHARE = 2 / 3  # what the longest reply may take. The rest is for bad luck, and for sending.
_KEPT_GROUPS = 64
_TIMED_GROUPS = 8  # the newest, which give the speed
_GROUPS_TO_KNOW_LENGTHS = 16


class Timing(Document):
    """A whole group's, since a reply's last tokens cost more than its first."""

    seconds: PositiveFloat
    tokens: PositiveInt  # of its longest reply
    groups: PositiveFloat  # in the engine meanwhile, on average, counting itself
    lease_seconds: float


def groups_in_time(timings: Sequence[Timing], max_tokens: int, lost_seconds: float = 0) -> int:
    """One, until a group has been timed. `lost_seconds` of each lease pass before its group can start.

    Twice the groups are taken to need twice the time. That errs on the safe side, and the number grows to what fits.
    """
    if not timings:
        return 1
    recent = timings[-_TIMED_GROUPS:]
    token_seconds = sum(one.seconds for one in recent) / sum(one.tokens * one.groups for one in recent)
    if len(timings) >= _GROUPS_TO_KNOW_LENGTHS:
        max_tokens = min(max_tokens, 2 * max(one.tokens for one in timings))
    return max(int(LEASE_SHARE * (timings[-1].lease_seconds - lost_seconds) / (token_seconds * max_tokens)), 1)


def least_seconds_left(timings: Sequence[Timing], tokens_made: int) -> float:
    """What a group still needs, if it is as short as any recent one that got this far, and as quick as the quickest."""
    if len(timings) < _GROUPS_TO_KNOW_LENGTHS:
        return 0
    shortest = min((one.tokens for one in timings if one.tokens >= tokens_made), default=tokens_made)
    return (shortest - tokens_made) * min(one.seconds / one.tokens for one in timings)


class Speed:
    """The timings outlast a restart, after which the pool repeats all the leases that the node held."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.timings = self._saved = [Timing.decode(json.dumps(one)) for one in ledger.note("timings") or ()]
        self.throughput, self.tokens_made, self._parameters = read_throughput(ledger), 0, 0

    def use_model(self, parameters: int) -> None:
        """What was measured on another model says nothing of a lease of this one."""
        if self.throughput and self.throughput.parameters != parameters:
            self.timings = []
        self._parameters = parameters

    def count_tokens(self, tokens: int, seconds: float) -> None:
        self.tokens_made += tokens
        if tokens and seconds > 0:
            self.throughput = add_work(self.throughput, self._parameters, tokens, seconds)

    def note(self, timing: Timing) -> None:
        self.timings = [*self.timings, timing][-_KEPT_GROUPS:]

    def save(self) -> None:
        if (timings := self.timings) is not self._saved:
            try:
                self._ledger.set_note("timings", [one.model_dump() for one in timings])
                self._ledger.set_note("throughput", self.throughput and self.throughput.model_dump())
                self._saved = timings
            except PrimeError as error:
                log.warning("cannot save the node's speed", cause=str(error))
