"""What the steps of one `start` share, and how each waits for what is down."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from prime_common.runtime.retrying import wait_for
from prime_common.shardcast import Unavailable
from prime_contracts.client import Chain
from prime_contracts.errors import ChainUnavailable
from prime_node.settings import WorkerSettings
from prime_node.state.activity import State
from prime_node.state.folder import Profile, StateFolder
from prime_node.state.startup import Startup

T = TypeVar("T")


@dataclass(frozen=True)
class Site:
    settings: WorkerSettings
    home: StateFolder
    profile: Profile
    chain: Chain
    startup: Startup
    stop: threading.Event
    dry_run: bool

    def wait(self, doing: str, attempt: Callable[[], T], for_pool: bool = False) -> T:
        """Repeats the attempt while the chain is down and, with `for_pool`, while the pool is not ready."""
        passing = (ChainUnavailable, Unavailable) if for_pool else (ChainUnavailable,)

        def reported() -> T:
            try:
                return attempt()
            except passing as error:
                self.startup.set(State.WAITING, f"{doing} failed, and is tried again. {error}")
                raise

        if self.dry_run:
            return attempt()
        self.startup.set(State.STARTING, f"{doing}.")
        return wait_for("the chain or the pool", reported, passing, self.stop, limit_seconds=15)
