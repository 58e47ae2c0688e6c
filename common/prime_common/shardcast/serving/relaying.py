"""A relay: a mirror of a store and of each run that the store lists, and a server for them."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address, Hash
from prime_common.protocol.leases import run_url
from prime_common.protocol.messages import Message
from prime_common.runtime.files import own_folder
from prime_common.runtime.rates import warn_sparingly
from prime_common.runtime.threads import check_alive
from prime_common.runtime.tls import ServerTls
from prime_common.shardcast.fetching.transfer import parse_url
from prime_common.shardcast.manifest import MAX_RUNS, Index
from prime_common.shardcast.publishing.store import Store
from prime_common.shardcast.serving.mirror import Mirror
from prime_common.shardcast.serving.server import StoreServer, serve


class _RunRules(Message):
    """All that a relay reads of them, so that it serves the runs of later releases too."""

    publisher: Address


class _Mirrors:
    """A relay reads no chain, so it takes its upstreams' word for which runs there are. Its clients do not."""

    def __init__(self, store: Store, upstreams: Sequence[str], publisher: Address | None) -> None:
        self._store, self._upstreams, self._publisher = store, upstreams, publisher
        self._lock = threading.Lock()
        # An upstream that is down counts as listing what it last did, or else all that is here.
        self._listed = {url: set(store.runs()) for url in upstreams}
        self._runs: dict[Hash, Mirror] = {}
        self._root = Mirror(store, upstreams, publisher, self._take_index)

    def start(self) -> None:
        self._follow_listed()
        self._root.start()

    def stop(self) -> None:
        for mirror in self._all():
            mirror.stop()

    def close(self) -> None:
        self._root.close()  # first, since its threads add runs
        for mirror in self._runs.values():
            mirror.close()

    def check_alive(self) -> None:
        with self._lock:
            check_alive(*(thread for mirror in self._all() for thread in mirror.threads))

    def pull(self, run: Hash | None, version: int | None, name: str) -> None:
        if mirror := self._runs.get(run) if run else self._root:
            mirror.pull(version, name)

    def _all(self) -> list[Mirror]:
        return [self._root, *self._runs.values()]

    def _take_index(self, url: str, index: Index) -> None:
        if index.runs:
            self._listed[url] = set(index.runs[:MAX_RUNS])
            self._follow_listed()

    def _follow_listed(self) -> None:
        with self._lock:
            listed = {name for names in self._listed.values() for name in names}
            for name in {*self._store.runs(), *self._runs} - listed:
                if mirror := self._runs.pop(name, None):
                    mirror.close()
                self._store.drop_run(name)
            for name in listed - self._runs.keys():
                try:
                    self._follow(name)
                except PrimeError as error:
                    warn_sparingly("a run is not mirrored", run=name, cause=str(error))

    def _follow(self, name: Hash) -> None:
        if (document := self._store.document(name)) is None:
            raise PrimeError("No upstream has given its rules.")
        publisher = _RunRules.decode(document, "Its rules").publisher
        if self._publisher and self._publisher.lower() != publisher.lower():
            raise PrimeError(f"Its publisher is {publisher}. Leave out --publisher to follow every run of the pool.")
        upstreams = [run_url(url, name) for url in self._upstreams]
        self._runs[name] = mirror = Mirror(self._store.add_run(name), upstreams, publisher)
        mirror.start()


@contextmanager
def relay(
    store_path: Path | str,
    upstreams: Sequence[str],
    publisher: Address | None = None,
    host: str = "127.0.0.1",
    port: int = 0,
    client_mbps: float | None = None,
    tls: ServerTls | None = None,
) -> Iterator[StoreServer]:
    """Mirrors and serves from background threads until the block ends. With a `publisher`, only its weights."""
    for url in upstreams:
        parse_url(url)
    store = Store(store_path)
    if (store.path / ".publish.lock").exists():
        raise PrimeError(f"{store.path} is a publisher's store, which a relay would prune. Use another folder.")
    with (
        own_folder(store.path),
        closing(_Mirrors(store, upstreams, publisher)) as mirrors,
        serve(store.path, host, port, client_mbps, mirrors.pull, tls) as server,
    ):
        mirrors.start()
        try:
            yield server
            mirrors.check_alive()
        finally:
            mirrors.stop()
