"""Turns staged weights into a signed version, and tells the orchestrator, while the next step begins."""

import threading
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Protocol

import structlog

from prime_common.errors import Cancelled
from prime_common.protocol.messages import ReplyT, Request
from prime_common.protocol.signing import Key
from prime_common.runtime.threads import beside
from prime_trainer.origin import Note, Origin
from prime_trainer.records.metrics import POLICY_VERSION

log = structlog.get_logger()


class Orchestrator(Protocol):
    def call_until(self, request: Request[ReplyT], stop: threading.Event) -> ReplyT | None:
        """Thread-safe."""


@dataclass(frozen=True)
class Leader:
    """What only rank 0 has."""

    key: Key
    orchestrator: Orchestrator


class Publisher:
    """One version at a time, so the orchestrator hears of each, in order."""

    def __init__(self, origin: Origin, leader: Leader, data_digest: str, stop: threading.Event) -> None:
        self.checkpoint_step = 0  # what the next announcement says
        self._origin, self._leader, self._data_digest, self._stop = origin, leader, data_digest, stop
        self._stored: Future[None] = Future()
        self._stored.set_result(None)
        self._announced = self._stored

    def publish(self, version: int, note: Note) -> None:
        """Returns at once. The staged weights must not change until `wait` has returned."""
        self.wait()

        def announce_once_stored() -> None:
            stored.result()
            self._announce()

        self._stored = stored = beside("publish", lambda: self._store(version, note))
        self._announced = beside("announce", announce_once_stored)

    def announce(self) -> None:
        self.wait()
        self._announce()

    def is_busy(self) -> bool:
        """Raises as `wait` does, if the last version has failed."""
        if done := self._announced.done():
            self.wait()
        return not done

    def wait(self) -> None:
        """Until the orchestrator has the last version. Raises Cancelled on a stop, or why it could not be published."""
        self._announced.result()

    def wait_until_stored(self) -> None:
        """It needs no orchestrator, so a trainer can stop while that is down."""
        self._stored.result()

    def close(self) -> None:
        wait([self._stored])

    def _store(self, version: int, note: Note) -> None:
        began = time.monotonic()
        self._origin.publish(version, note, self._leader.key)
        log.info("published", version=version, seconds=round(time.monotonic() - began, 3))

    def _announce(self, store_url: str | None = None) -> None:
        request = self._origin.announcement(self.checkpoint_step, self._data_digest)
        request = request.model_copy(update={"store_url": store_url})
        POLICY_VERSION.set(request.policy.version)
        if (reply := self._leader.orchestrator.call_until(request, self._stop)) is None:
            raise Cancelled("The trainer was stopped.")
        if reply.copied:
            self._origin.prune()
