"""What each pool offers this machine: whether it fits, how fast the machine would be, and the pay."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

import structlog

from prime_common.errors import PrimeError
from prime_common.text import printable
from prime_node.machine.capacity import time_one_group
from prime_node.machine.fitness import fit_faults
from prime_node.machine.hardware import Gpu, read_gpus
from prime_node.market.prospects import PoolState, pay_per_hour
from prime_node.market.survey import Listing
from prime_node.settings import WorkerSettings
from prime_node.state.folder import StateFolder
from prime_node.state.ledger import Ledger
from prime_node.work.throughput import Throughput, read_throughput, speed_for, step_parameters

log = structlog.get_logger()

_UNCLEAR = (PoolState.UNKNOWN, PoolState.UNREACHABLE)
_SHAPES_TRIED = 8
_MOST_HEADS = 256  # of a shape to time: attention takes memory for each, which the weights do not show


@dataclass(frozen=True)
class Offer:
    listing: Listing
    faults: list[str] | None  # why it does not fit this machine. None if its rules could not be read.
    speed: float | None  # tokens a second
    speed_source: str | None  # measured, scaled or timed

    @property
    def fits(self) -> bool | None:
        return None if self.faults is None else not self.faults

    @property
    def pay_per_hour(self) -> int | None:
        one, state = self.listing, self.listing.for_owner(None).state
        if self.faults or state not in (PoolState.TRAINING, *_UNCLEAR):
            return 0
        if state in _UNCLEAR or not (one.terms and one.outlook and self.speed):
            return None
        return pay_per_hour(one.pool, one.terms, one.escrow_left, one.outlook, self.speed)

    def rank(self) -> tuple[bool, int, float]:
        """The highest is the best. Without an estimate, the price of a unit of computing decides."""
        rules = self.listing.terms.rules if self.listing.terms else None
        price = rules.price_per_token / max(step_parameters(rules), 1) if rules else 0
        return bool(self.fits) and self.listing.for_owner(None).may_earn, self.pay_per_hour or 0, price


def make_offers(listings: Sequence[Listing], settings: WorkerSettings, home: StateFolder) -> list[Offer]:
    """The best first."""
    gpus = read_gpus(settings.gpus)
    faults = [
        fit_faults(one.pool, one.terms.rules, one.shape, gpus, home, settings) if one.terms else None
        for one in listings
    ]
    known, source = _measured(home), None
    if not known:
        fitting = [one for one, found in zip(listings, faults, strict=True) if found == []]
        known, source = _timed(fitting, settings, gpus), "timed"
    offers = []
    for listing, found in zip(listings, faults, strict=True):
        parameters = step_parameters(listing.terms.rules) if listing.terms and not found else None
        speed = None if parameters is None else speed_for(parameters, known)
        kind = source or ("measured" if any(one.parameters == parameters for one in known) else "scaled")
        offers.append(Offer(listing, found, speed, kind if speed else None))
    return sorted(offers, key=Offer.rank, reverse=True)


def _measured(home: StateFolder) -> list[Throughput]:
    found = []
    for folder in home.stakes():
        if folder.ledger_path.exists():
            with suppress(PrimeError), closing(Ledger(folder.ledger_path)) as ledger:
                found.append(read_throughput(ledger))
    return [one for one in found if one]


def _timed(listings: Sequence[Listing], settings: WorkerSettings, gpus: Sequence[Gpu]) -> list[Throughput]:
    """Times a stand-in for the smallest model that is in training, and no other, so that the list stays quick.

    Each shape is a stranger's, so one that cannot be timed gives way to the next.
    """
    if not any(one.prospect.state is PoolState.TRAINING for one in listings):
        return []
    live = [(one.shape, one.terms.rules) for one in listings if one.shape and one.terms and one.outlook]
    usual = [(shape, rules) for shape, rules in live if shape.heads <= _MOST_HEADS]
    for shape, rules in sorted(usual, key=lambda pair: pair[0].parameters)[:_SHAPES_TRIED]:
        try:
            step_seconds = time_one_group(shape, rules, settings, gpus)
        except Exception as error:
            log.warning("cannot time this machine", cause=printable(str(error)[:300]))
        else:
            parameters = step_parameters(rules, shape.parameters)
            return [Throughput(parameters=parameters, tokens=rules.group_size, seconds=step_seconds)]
    return []
