"""One disk cap over all stakes. The weights in use come first, then the ledgers, and then other runs' weights."""

import shutil
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import structlog

from prime_common.protocol.rules import Rules
from prime_common.runtime.machine import free_disk_bytes
from prime_node import metrics
from prime_node.pool.membership import PoolMember
from prime_node.pool.model_size import stated_shape
from prime_node.pool.runs import Runs
from prime_node.state.folder import StateFolder, folder_bytes
from prime_node.work.weights import Weights, disk_cap, records_budget, weights_budget

log = structlog.get_logger()

_UNLIMITED = 2**62


class Disk:
    def __init__(self, home: StateFolder, max_disk_gib: float | None) -> None:
        self._home, self._max_disk_gib = home, max_disk_gib
        self._stakes: list[tuple[StateFolder, Runs]] = []
        self._in_use: tuple[Path, Rules] | None = None
        self._lock = threading.Lock()

    def add(self, state: StateFolder, runs: Runs) -> None:
        self._stakes.append((state, runs))

    def ledger_bytes(self) -> int:
        """The size to prune each ledger to."""
        if (largest := self._largest()) is None:
            return _UNLIMITED
        return records_budget(largest, disk_cap(largest, self._max_disk_gib)) // len(self._stakes)

    @contextmanager
    def weights(self, member: PoolMember, rules: Rules, cancel: threading.Event) -> Iterator[Weights]:
        """A run's weights, with room made for them. Only one run's are in use at a time."""
        folder, cap_bytes = member.weights_path(rules), disk_cap(rules, self._max_disk_gib)

        def relays() -> list[str]:
            return member.terms_of(rules).weight_relays(member.standing.pool.relays)

        def check_size(version: Path) -> None:
            """A relay may have shown another config.json, or none, when the run was accepted."""
            from prime_common.policy.loading.folder import read_config  # imports torch

            stated_shape(read_config(version), rules)

        with self._lock:
            self._in_use = folder, rules
        try:
            self.tidy()
            with closing(Weights(folder, relays, rules, cap_bytes, cancel, check_size)) as weights:
                folder.touch()
                yield weights
        finally:
            self._in_use = None

    def tidy(self) -> None:
        """Drops the weights that were last used longest ago, until those in use have room to grow."""
        with self._lock:
            total = folder_bytes(self._home.path)
            if in_use := self._in_use:
                folder, rules = in_use
                growth = max(weights_budget(rules) - folder_bytes(folder), 0)
                cap_bytes = disk_cap(self._largest() or rules, self._max_disk_gib)
                for other in sorted(set(self._home.weights_folders()) - {folder}, key=lambda one: one.stat().st_mtime):
                    if total + growth <= cap_bytes and growth <= free_disk_bytes(self._home.path):
                        break
                    log.info("dropping another run's weights, to make room", folder=str(other))
                    total -= folder_bytes(other)
                    shutil.rmtree(other, ignore_errors=True)
            metrics.DISK_BYTES.set(total)

    def _largest(self) -> Rules | None:
        """Of the runs that the node has accepted, so it fits under the cap."""
        accepted = (rules for _, runs in self._stakes if (rules := runs.current))
        return max(accepted, key=weights_budget, default=None)
