"""The worker's Prometheus metrics."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

import structlog
from prometheus_client import Counter, Gauge
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from prime_common.errors import PrimeError
from prime_common.runtime.metrics import counter_by_outcome
from prime_node.machine.hardware import read_gpus


class OverStakes:
    """A gauge of the whole machine, to which each stake gives its part."""

    def __init__(self, gauge: Gauge, combine: Callable[[Iterable[float]], float] = sum) -> None:
        self._gauge, self._combine = gauge, combine
        self._parts: dict[tuple[str, ...], dict[object, float]] = {}
        self._lock = threading.Lock()

    def set(self, stake: object, value: float, *labels: str) -> None:
        """`stake` is any object that stands for one."""
        with self._lock:
            parts = self._parts.setdefault(labels, {})
            parts[stake] = value
            (self._gauge.labels(*labels) if labels else self._gauge).set(self._combine(parts.values()))

    def forget(self) -> None:
        with self._lock:
            self._parts.clear()


def _soonest(deadlines: Iterable[float]) -> float:
    return min(filter(None, deadlines), default=0)


STATE = OverStakes(Gauge("prime_worker_state", "1 for each state that a stake is in.", ["state"]), max)
POLICY_VERSION = Gauge("prime_worker_policy_version", "The policy version in the engine.")
TOKENS = Counter("prime_worker_tokens", "Completion tokens generated.")
GENERATION_SECONDS = Counter("prime_worker_generation_seconds", "Time spent generating.")
BATCH_GROUPS = Gauge("prime_worker_batch_groups", "Groups that the engine has, or has room and time for.")
OUT_OF_MEMORY = Counter("prime_worker_out_of_memory", "Times that the engine ran out of memory.")
LEASES_REFUSED = Counter("prime_worker_leases_refused", "Leases that the node refused, or could not finish in time.")
SUBMISSIONS = Counter("prime_worker_submissions", "Submissions that the orchestrator acknowledged.")
OUTBOX = OverStakes(Gauge("prime_worker_outbox", "Submissions that wait to be acknowledged."))
RESULTS = counter_by_outcome("prime_worker_results", "Results received.")
EARNED = OverStakes(Gauge("prime_worker_earned_swarm", "Pay for this node's accepted work, settled or not."))
SHORTFALL = OverStakes(Gauge("prime_worker_shortfall_swarm", "Pay that is overdue."))
STAKE = OverStakes(Gauge("prime_worker_stake_swarm", "This node's stake."))
APPEAL_DEADLINE = OverStakes(
    Gauge("prime_worker_appeal_deadline_seconds", "Unix time, or 0 with no open case."), _soonest
)
GAS = OverStakes(Gauge("prime_worker_gas_eth", "What the node keys hold."))
GAS_LOW = OverStakes(Gauge("prime_worker_gas_low", "1 while a node key needs more gas."), max)
CLAIMED = Counter("prime_worker_claimed_swarm", "Pay that this daemon has claimed for its owner.")
DOWNLOADED_BYTES = Counter("prime_worker_downloaded_bytes", "Bytes of weights downloaded.")
DISK_BYTES = Gauge("prime_worker_disk_bytes", "The size of the state folder.")


def forget_stakes() -> None:
    for gauge in (STATE, OUTBOX, EARNED, SHORTFALL, STAKE, APPEAL_DEADLINE, GAS, GAS_LOW):
        gauge.forget()


class GpuCollector(Collector):
    """Reads the cards at each scrape, so an idle node does no polling."""

    def __init__(self, gpus: Sequence[int] | None) -> None:
        self._gpus = gpus

    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            gpus = read_gpus(self._gpus)
        except PrimeError as error:  # a failed card must not fail the whole scrape
            structlog.get_logger().warning("cannot read the GPUs", cause=str(error))
            gpus = []
        for name, field, summary in (
            ("utilization_ratio", "utilization", "The share of time that the GPU was busy."),
            ("memory_used_bytes", "used_bytes", "GPU memory in use."),
            ("memory_total_bytes", "memory_bytes", "GPU memory."),
            ("temperature_celsius", "celsius", "GPU temperature."),
        ):
            family = GaugeMetricFamily(f"prime_worker_gpu_{name}", summary, labels=["gpu", "model"])
            for gpu in gpus:
                if (value := getattr(gpu, field)) is not None:
                    family.add_metric([str(gpu.index), gpu.name], value)
            yield family
