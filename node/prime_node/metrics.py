"""The worker's Prometheus metrics."""

from collections.abc import Iterator, Sequence

import structlog
from prometheus_client import Counter, Gauge
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from prime_common.errors import PrimeError
from prime_common.runtime.metrics import counter_by_outcome
from prime_node.machine.hardware import read_gpus

STATE = Gauge("prime_worker_state", "1 for the state that the node is in.", ["state"])
POLICY_VERSION = Gauge("prime_worker_policy_version", "The policy version in the engine.")
TOKENS = Counter("prime_worker_tokens", "Completion tokens generated.")
GENERATION_SECONDS = Counter("prime_worker_generation_seconds", "Time spent generating.")
BATCH_GROUPS = Gauge("prime_worker_batch_groups", "Groups that the engine has, or has room and time for.")
OUT_OF_MEMORY = Counter("prime_worker_out_of_memory", "Times that the engine ran out of memory.")
LEASES_REFUSED = Counter("prime_worker_leases_refused", "Leases that the node refused, or could not finish in time.")
SUBMISSIONS = Counter("prime_worker_submissions", "Submissions that the orchestrator acknowledged.")
OUTBOX = Gauge("prime_worker_outbox", "Submissions that wait to be acknowledged.")
RESULTS = counter_by_outcome("prime_worker_results", "Results received.")
EARNED = Gauge("prime_worker_earned_tokens", "Pay for this node's accepted work, settled or not.")
SHORTFALL = Gauge("prime_worker_shortfall_tokens", "Pay that is overdue.")
STAKE = Gauge("prime_worker_stake_tokens", "This node's stake.")
APPEAL_DEADLINE = Gauge("prime_worker_appeal_deadline_seconds", "Unix time, or 0 with no open case.")
DOWNLOADED_BYTES = Counter("prime_worker_downloaded_bytes", "Bytes of weights downloaded.")
DISK_BYTES = Gauge("prime_worker_disk_bytes", "The size of the state folder.")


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
