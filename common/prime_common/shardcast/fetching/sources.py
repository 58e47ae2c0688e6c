"""Gets each file from the relay most likely to deliver it, and from another when that one fails."""

import random
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import structlog

from prime_common.errors import Cancelled, PrimeError
from prime_common.protocol.base import Hash
from prime_common.protocol.signing import hash_bytes
from prime_common.runtime.tls import extra_trust
from prime_common.shardcast.errors import Corrupt, Unavailable
from prime_common.shardcast.fetching.transfer import Endpoint, HttpReply, RequestWatch
from prime_common.shardcast.manifest import MAX_DOCUMENT_BYTES, Shard, digest_of, document_path, shard_path

STALL_SECONDS = 15.0
_MAX_RELAYS = 64
_SMOOTHING = 0.3
_SLOWEST_BYTES_PER_SECOND = 16e3
_MEASURED_BYTES = 256 << 10  # a smaller reply shows latency, not bandwidth
_LIAR_REST_SECONDS = 300

Result = TypeVar("Result")

log = structlog.get_logger()


@dataclass
class ScoredRelay:
    url: str
    endpoint: Endpoint
    success: float = 1.0
    bytes_per_second: float | None = None  # of one connection
    measured_at: float = 0.0
    failures: int = 0  # in a row
    rests_until: float = 0.0

    def record(self, succeeded: bool) -> None:
        self.success += _SMOOTHING * (succeeded - self.success)
        self.failures = 0 if succeeded else self.failures + 1

    def rest(self, seconds: float) -> None:
        """A resting relay is asked only when all the others have failed."""
        self.rests_until = max(self.rests_until, time.monotonic() + seconds)

    def measure(self, size: int, seconds: float) -> None:
        speed = max(size, 1) / max(seconds, 1e-6)
        known = self.bytes_per_second or speed
        self.bytes_per_second = known + _SMOOTHING * (speed - known)
        self.measured_at = time.monotonic()


class Sources:
    """Thread-safe. The scores are estimates, so their updates take no lock."""

    def __init__(self, stop: threading.Event | None = None) -> None:
        self.bytes_downloaded = 0  # failed attempts and HTTP headers included
        self.shards_downloaded = 0
        self._stop = stop or threading.Event()
        self._also_trusted = extra_trust()
        self._closed = False
        self._lock = threading.Lock()
        self._sources: dict[str, ScoredRelay] = {}

    def use(self, urls: Iterable[str]) -> None:
        """Relays that stay on the list keep their scores. One bad URL does not spoil the rest."""
        with self._lock:
            current: dict[str, ScoredRelay] = {}
            for url in list(urls)[:_MAX_RELAYS]:
                try:
                    current[url] = self._sources.get(url) or ScoredRelay(url, Endpoint(url, self._also_trusted))
                except PrimeError as error:
                    log.warning("skipping a relay", cause=str(error))
            for url in self._sources.keys() - current.keys():
                self._sources[url].endpoint.close()
            self._sources = current

    def close(self) -> None:
        self._closed = True
        self.use(())

    def stopped(self) -> bool:
        return self._closed or self._stop.is_set()

    def pause(self, seconds: float) -> None:
        self._stop.wait(seconds)
        if self.stopped():
            raise Cancelled

    def ranked(self) -> list[ScoredRelay]:
        """A draw weighted by success and bandwidth, so that clients spread out and keep measuring every relay."""
        sources = list(self._sources.values())
        fastest = max((source.bytes_per_second or 0 for source in sources), default=0) or 1
        now = time.monotonic()

        def rank(source: ScoredRelay) -> tuple[float, float]:
            weight = max(source.success**2 * (source.bytes_per_second or fastest) / fastest, 0.01)
            return max(source.rests_until, now), random.expovariate(weight)

        return sorted(sources, key=rank)

    def shard(self, version: int, shard: Shard, buffer: memoryview) -> memoryview:
        def check(body: memoryview) -> memoryview:
            if len(body) != shard.size or digest_of(body) != shard.digest:
                raise Corrupt("the shard does not match its hash")
            return body

        body = self.get(f"a shard of version {version}", shard_path(version, shard.digest), buffer[: shard.size], check)
        self.shards_downloaded += 1
        return body

    def document(self, document_hash: Hash) -> bytes:
        def check(body: memoryview) -> bytes:
            if hash_bytes(data := bytes(body)) != document_hash:
                raise Corrupt("the document does not match its hash")
            return data

        return self.get(f"document {document_hash}", document_path(document_hash), MAX_DOCUMENT_BYTES, check)

    def get(self, what: str, path: str, into: memoryview | int, check: Callable[[memoryview], Result]) -> Result:
        """The first reply that passes `check`, which raises Corrupt. Each relay is asked once."""
        sources = self.ranked()
        causes = []
        for position, source in enumerate(sources):
            try:
                return self.ask(source, path, into, lambda reply: check(reply.body), sources[position + 1 :])
            except Unavailable as error:
                causes.append(str(error))
        raise Unavailable(f"Cannot get {what}. {' '.join(causes[:5]) or 'No relay is listed.'}")

    def ask(
        self,
        source: ScoredRelay,
        path: str,
        into: memoryview | int,
        check: Callable[[HttpReply], Result],
        rivals: Sequence[ScoredRelay] = (),
        headers: Mapping[str, str] | None = None,
    ) -> Result:
        """Asks one relay, and scores it. The request is dropped if it is far slower than one of the `rivals`."""
        if self.stopped():
            raise Cancelled
        started = time.monotonic()

        def slowest_bytes_per_second() -> float:
            # Only fresh measurements count. When a new version crowds every relay, a switch would waste the shard.
            fresh = [rival for rival in rivals if rival.measured_at > started - STALL_SECONDS and not rival.failures]
            return max([_SLOWEST_BYTES_PER_SECOND, *((rival.bytes_per_second or 0) / 8 for rival in fresh)])

        watch = RequestWatch(STALL_SECONDS, slowest_bytes_per_second, self.stopped)
        try:
            reply = source.endpoint.get(path, into, watch, headers)
            seconds = time.monotonic() - started
            if reply.status == 404:
                source.success *= 0.9
                raise Unavailable(f"{source.url} does not have it.")
            if reply.status != 200 and not (reply.status == 304 and headers):
                raise ConnectionError(f"HTTP status {reply.status}")
            result = check(reply)
        except (Corrupt, OSError) as error:
            if not source.failures:
                log.warning("leaving a relay", relay=source.url, cause=str(error))
            source.record(False)
            source.rest(_LIAR_REST_SECONDS if isinstance(error, Corrupt) else 2.0 ** min(source.failures, 6))
            if isinstance(error, TimeoutError):
                source.measure(watch.received, time.monotonic() - started)
                source.rest(4 * STALL_SECONDS)
            raise Unavailable(f"{source.url}: {getattr(error, 'strerror', None) or error}.") from None
        finally:
            with self._lock:
                self.bytes_downloaded += watch.received
        source.record(True)
        if len(reply.body) >= _MEASURED_BYTES:
            source.measure(len(reply.body), seconds)
        return result
