"""The Prometheus endpoint of a process, and the kinds of metric that several roles have."""

import math
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from prometheus_client import Counter, Gauge, disable_created_metrics, start_http_server

from prime_common.errors import PrimeError
from prime_common.protocol.reasons import Outcome, Reason

WEI_PER_ETH = 10**18

_DISK = Gauge("prime_disk_bytes", "The file system that holds this process's data.", ["space"])


def serve_metrics(port: int | None) -> None:
    """Serves /metrics on loopback, or on PRIME_METRICS_HOST. Without a port, serves nothing."""
    if port is None:
        return
    host = os.environ.get("PRIME_METRICS_HOST", "127.0.0.1")
    disable_created_metrics()  # type: ignore[no-untyped-call]
    try:
        start_http_server(port, addr=host)
    except OSError as error:
        raise PrimeError(f"Cannot serve metrics on {host}:{port} ({error.strerror}). Choose another port.") from None


def watch_disk(folder: Path) -> None:
    """Reads at each scrape, so the figures stay true when a full disk has stopped everything else."""

    def read(space: str) -> float:
        try:
            return float(getattr(shutil.disk_usage(folder), space))
        except OSError:
            return math.nan

    _DISK.labels("free").set_function(lambda: read("free"))
    _DISK.labels("total").set_function(lambda: read("total"))


def reading(name: str, summary: str) -> Gauge:
    """A gauge that is NaN until it is first set, since a zero would raise a false alert."""
    gauge = Gauge(name, summary)
    gauge.set(math.nan)
    return gauge


def counter_by(name: str, summary: str, label: str, values: Iterable[str]) -> Counter:
    """Every series starts at zero. Prometheus sees no increase in one that first appears with its event."""
    counter = Counter(name, summary, [label])
    for value in values:
        counter.labels(value)
    return counter


def counter_by_outcome(name: str, summary: str) -> Counter:
    """Labelled by outcome and reason, with every series started at zero."""
    counter = Counter(name, summary, ["outcome", "reason"])
    counter.labels(Outcome.ACCEPT, "")
    for reason in Reason:
        counter.labels(Outcome.REJECT, reason)
    for reason in (Reason.TOPLOC_MISMATCH, Reason.SAMPLING_MISMATCH):
        counter.labels(Outcome.FRAUD, reason)
    return counter
