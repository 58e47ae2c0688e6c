"""The tokens that this machine makes in a second of work, as measured in one pool and expected in another."""

import json
import math
from collections.abc import Sequence

from pydantic import PositiveFloat

from prime_common.protocol.base import Count, Document
from prime_common.protocol.rules import Rules
from prime_node.state.ledger import Ledger

_MEMORY_SECONDS = 1800  # of generating


class Throughput(Document):
    parameters: Count  # that a step reads
    tokens: PositiveFloat
    seconds: PositiveFloat


def step_parameters(rules: Rules, parameters: int | None = None) -> int:
    """How many of the model's `parameters` one step of a group reads. Nearly all of a mixture's are in its experts."""
    parameters, experts = parameters or rules.model.parameters, rules.model.experts
    idle = (1 - experts.chosen / experts.count) ** rules.group_size if experts else 0
    return parameters - int(idle * parameters) if idle else parameters


def add_work(before: Throughput | None, parameters: int, tokens: int, seconds: float) -> Throughput:
    """Earlier work counts for less and less, and for nothing if it was on another model."""
    if before is None or before.parameters != parameters:
        return Throughput(parameters=parameters, tokens=tokens, seconds=seconds)
    kept = math.exp(-seconds / _MEMORY_SECONDS)
    return Throughput(
        parameters=parameters, tokens=kept * before.tokens + tokens, seconds=kept * before.seconds + seconds
    )


def read_throughput(ledger: Ledger) -> Throughput | None:
    note = ledger.note("throughput")
    return Throughput.decode(json.dumps(note), "The node's saved speed") if note else None


def speed_for(parameters: int, known: Sequence[Throughput]) -> float | None:
    """By the measured model that is nearest in size. Twice the weights are taken to need twice the time."""

    def ratio(one: Throughput) -> float:
        return max(one.parameters, 1) / max(parameters, 1)

    nearest = min(known, key=lambda one: (abs(math.log(ratio(one))), -one.seconds), default=None)
    return ratio(nearest) * nearest.tokens / nearest.seconds if nearest else None
