"""Keeps up with a pool, whose endpoints can move and whose hot key can be replaced."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import structlog

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address
from prime_common.runtime.threads import start_thread
from prime_contracts.errors import ChainUnavailable
from prime_contracts.records import Pool

KEY_CHECK_SECONDS = 5

log = structlog.get_logger()


class PoolFollower:
    def __init__(self, read: Callable[[int], Pool], pool: Pool) -> None:
        self.last = pool
        self._read, self._asked_at = read, time.monotonic()
        self._checking = threading.Lock()

    def __call__(self) -> Pool:
        """Reads the pool now. With the chain away, the last reading stands."""
        with suppress(ChainUnavailable):
            pool = self._read(self.last.id)
            if len(pool.former_keys) >= len(self.last.former_keys):  # a lagging RPC node must not bring a key back
                self.last = pool
        self._asked_at = time.monotonic()
        return self.last

    def orchestrator(self) -> Address:
        """The current key, by the last reading. It never waits: an old reading is renewed in the background."""
        due = self.last.steward and time.monotonic() - self._asked_at > KEY_CHECK_SECONDS
        if due and self._checking.acquire(blocking=False):
            start_thread("check-key", self._check)
        return self.last.orchestrator

    def _check(self) -> None:
        try:
            self()
        except PrimeError as error:
            log.warning("cannot check the orchestrator's key", cause=str(error))
        finally:
            self._asked_at = time.monotonic()
            self._checking.release()
