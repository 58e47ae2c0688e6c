"""The processes that train together: one, or those that torchrun started."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from prime_common.errors import Cancelled, PrimeError
from prime_common.policy.hardware.devices import choose_devices

T = TypeVar("T")

# Followers wait for as long as the leader waits for a batch. A dead peer ends the wait at once, by closing its socket.
_PATIENCE = timedelta(days=365)


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1
    control_group: Any = None
    checkpoint_group: Any = None  # its own, because checkpoints are written beside the training collectives

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, value: T) -> T:
        """The leader's value."""
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box, src=0, group=self.control_group)
        return box[0]

    def scatter(self, shares: list[T] | None) -> T:
        """This rank's own, of those that the leader gives. No rank is sent another's."""
        box: list[Any] = [shares[0] if shares else None]
        if self.count > 1:
            dist.scatter_object_list(box, shares, src=0, group=self.control_group)
        return cast(T, box[0])

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self.control_group)
        return values

    def lead(self, work: Callable[[], T]) -> T | None:
        """The leader does the work while the others wait, and get None. If it raises a PrimeError, every rank does."""
        try:
            result = work() if self.leads else None
        except PrimeError as error:
            self.share(
                (Cancelled if isinstance(error, Cancelled) else PrimeError)(str(error))
            )  # not every kind pickles
            raise
        if failure := self.share(cast(PrimeError | None, None)):
            raise failure
        return result

    def meet(self) -> None:
        self.gather(None)


def choose_device(kind: str) -> torch.device:
    if kind == "cpu" or (kind == "auto" and choose_devices() == ("cpu",)):
        return torch.device("cpu")
    device = torch.device(choose_devices([int(os.environ.get("LOCAL_RANK", "0"))])[0])
    torch.cuda.set_device(device)
    return device


@contextmanager
def join_ranks(device_kind: str) -> Iterator[Ranks]:
    device = choose_device(device_kind)
    if os.environ.get("WORLD_SIZE", "1") == "1":
        yield Ranks(device)
        return
    try:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=1))
    except ValueError as error:
        raise PrimeError(f"WORLD_SIZE is set, but the ranks cannot meet: {error}. Start them with torchrun.") from None
    groups = [dist.new_group(backend="gloo", timeout=_PATIENCE) for _ in range(2)]
    yield Ranks(device, dist.get_rank(), dist.get_world_size(), *groups)
    # Not after an error: it would wait for ranks that are still inside a collective.
    dist.destroy_process_group()
