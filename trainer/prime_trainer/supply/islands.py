"""A pool, as one of several islands sees it.

All islands have the same weights, so each builds every version and announces it, and the orchestrator takes it from
whichever is first. No island has a role that another must take over.
"""

import threading
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from prime_common.p2p.frames import Refused
from prime_common.policy import Policy
from prime_common.protocol.messages import RefusalCode
from prime_common.runtime.retrying import wait_for
from prime_common.shardcast import Unavailable
from prime_common.shardcast.fetching.sources import Sources
from prime_trainer.job import Job
from prime_trainer.learning.ranks import Ranks
from prime_trainer.origin import Note, Origin
from prime_trainer.supply.pool import PoolSupply
from prime_trainer.supply.publisher import Leader, Publisher


class StoreUrls(NamedTuple):
    own: str
    pool: str


class IslandPublisher(Publisher):
    def __init__(self, origin: Origin, leader: Leader, digest: str, stop: threading.Event, urls: StoreUrls) -> None:
        super().__init__(origin, leader, digest, stop)
        self._urls = urls

    def catch_up(self) -> int:
        """Brings the island's store into line with the pool's origin, and gives its newest version."""
        with closing(Sources(self._stop)) as sources:
            sources.use([self._urls.pool])
            wait_for("[islands] origin_url", lambda: self._origin.follow(sources), Unavailable, self._stop)
        return self._origin.newest().version

    def _store(self, version: int, note: Note) -> None:
        if (newest := self.catch_up()) < version:
            super()._store(version, note)
        elif newest == version:
            self._origin.adopt(note)

    def _announce(self, store_url: str | None = None) -> None:
        if not self._origin.has_note(version := self._origin.newest().version):
            return  # only copied, so its makers announce it
        try:
            super()._announce(self._urls.own)
        except Refused as refused:
            if refused.code is not RefusalCode.INVALID or self.catch_up() <= version:
                raise


class IslandSupply(PoolSupply):
    def __init__(
        self, job: Job, ranks: Ranks, leader: Leader | None, stop: threading.Event, urls: StoreUrls | None
    ) -> None:
        own = IslandPublisher(Origin(job.run), leader, job.dataset.digest, stop, urls) if leader and urls else None
        ranks.lead(lambda: own and own.catch_up())
        super().__init__(job, ranks, leader, stop)
        self._publisher = self._own = own

    def begin(self, checkpoint_step: int, base_policy: Callable[[], Policy]) -> None:
        """An island goes on from the published weights, so a checkpoint that is ahead of them does no harm."""
        super().begin(min(checkpoint_step, self.version), base_policy)

    def catch_up(self) -> None:
        self.version = self._ranks.share(self._ranks.lead(self._find_newest)) or 0

    def _is_published(self, step: int) -> bool:
        return step <= self._find_newest()

    def _find_newest(self) -> int:
        assert self._own
        self._own.wait()
        return self._own.catch_up()
