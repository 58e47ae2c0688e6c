"""One island of DiLoCo. Its ranks hand their weights to the leader, and get the agreed ones back."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import structlog
import torch
from blake3 import blake3

from prime_common.errors import Cancelled, PrimeError
from prime_trainer.islands import metrics as shown
from prime_trainer.islands.meeting import Agreement, Envoy
from prime_trainer.islands.reports import IslandReport, deal_places
from prime_trainer.islands.settings import IslandSettings
from prime_trainer.learning.network import dither, local_shard, shard_from_leader, whole
from prime_trainer.learning.ranks import Ranks
from prime_trainer.learning.trainee import Trainee

log = structlog.get_logger()
T = TypeVar("T")

_PROTOCOL = 1  # raise it with any change to what islands send, or to the outer step's arithmetic


class Island:
    """A `Team`."""

    alone = False

    def __init__(
        self, settings: IslandSettings, trainee: Trainee, run_hash: str, ranks: Ranks, stop: threading.Event
    ) -> None:
        self.inner_steps = settings.inner_steps
        self._settings, self._ranks, self._stop = settings, ranks, stop
        self._envoy: Envoy | None = None
        self._agreement = Agreement(0, None, (1,), 0)
        self._bytes_reported = 0

        def connect() -> None:
            shapes = {name: weight.shape for name, weight in trainee.network.weights().items()}
            outer = settings.inner_steps, settings.outer_learning_rate, settings.outer_momentum, settings.weighting
            terms = blake3(repr((_PROTOCOL, run_hash, outer, [*map(tuple, shapes.values())])).encode()).hexdigest(16)
            report = IslandReport(terms=terms, name=settings.name, ranks=ranks.count)
            self._envoy = Envoy(settings, shapes, report, ranks.device, stop)
            if momentum := self._envoy.outer.momentum:
                trainee.outer_state = {f"outer_momentum/{name}": part for name, part in momentum.by_name.items()}

        ranks.lead(connect)

    def close(self) -> None:
        if self._envoy:
            self._envoy.group.close()

    def join(self, trainee: Trainee, afresh: bool = False) -> None:
        afresh |= not trainee.step
        for name, weight in trainee.network.weights().items():
            values = whole(weight.detach())
            if self._envoy:  # a GPU dithers with other random numbers than a CPU, or another kind of GPU
                start = dither(values.cpu(), name, trainee.seed) if afresh else values
                self._envoy.outer.weights.by_name[name].copy_(start)
        for momentum in trainee.outer_state.values() if afresh else ():
            momentum.zero_()
        self._settle(trainee, lambda envoy: self._await_company(envoy, trainee))

    def take(self, batch: Sequence[T]) -> Sequence[T]:
        places = deal_places(len(batch), self._agreement.speeds)
        return [item for item, place in zip(batch, places, strict=True) if place == self._agreement.place]

    def agree(self, trainee: Trainee, metrics: Mapping[str, float]) -> dict[str, float]:
        began = time.monotonic()
        for name, weight in trainee.network.weights().items():
            values = whole(weight.detach())
            if not values.isfinite().all():
                raise PrimeError(f"{name} is not finite, so this island leaves the run. Check its devices.")
            if self._envoy:
                torch.sub(self._envoy.outer.weights.by_name[name], values.cpu(), out=self._envoy.change.by_name[name])
        self._settle(trainee, lambda envoy: envoy.contribute(trainee.step, trainee.cursor, metrics))
        agreement, seconds = self._agreement, time.monotonic() - began
        sent = self._envoy.group.bytes_sent - self._bytes_reported if self._envoy else 0
        self._bytes_reported += sent
        shown.SHARE.set(agreement.counted_share)
        shown.SENT_BYTES.inc(sent)
        shown.MEETING_SECONDS.inc(seconds)
        own = {"islands": len(agreement.speeds), "island_share": agreement.counted_share, "island_bytes_sent": sent}
        return {**metrics, **agreement.metrics, **own, "meeting_seconds": seconds}

    def _await_company(self, envoy: Envoy, trainee: Trainee) -> Agreement:
        agreement, wanted = envoy.arrive(trainee.step, trainee.cursor), self._settings.start_with
        if not agreement.step and len(agreement.speeds) < wanted:
            log.info("waiting for more islands", start_with=wanted)
        while not agreement.step and len(agreement.speeds) < wanted:
            if self._stop.wait(0.5):
                raise Cancelled("The trainer was stopped.")
            agreement = envoy.arrive(0, agreement.cursor)
        return agreement

    def _settle(self, trainee: Trainee, meet: Callable[[Envoy], Agreement]) -> None:
        agreement = self._ranks.share(self._ranks.lead(lambda: self._envoy and meet(self._envoy)))
        assert agreement
        self._agreement = agreement
        for name, weight in trainee.network.weights().items():
            agreed = self._envoy.outer.weights.by_name[name] if self._envoy else None
            local_shard(weight).copy_(shard_from_leader(weight, agreed))
        trainee.step, trainee.cursor = agreement.step, agreement.cursor
        shown.ISLANDS.set(len(agreement.speeds))
