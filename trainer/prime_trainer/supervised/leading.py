"""Work that only the leader rank does, and whose failure ends every rank."""

from collections.abc import Callable
from typing import TypeVar

from prime_common.errors import PrimeError
from prime_trainer.learning.ranks import Ranks

T = TypeVar("T")


def on_leader(ranks: Ranks, work: Callable[[], T]) -> T | None:
    """The other ranks wait, and get None."""
    result = failure = None
    try:
        result = work() if ranks.leads else None
    except PrimeError as error:
        failure = error
    if failure := ranks.share(failure):
        raise failure
    return result
