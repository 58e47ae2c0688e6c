"""Policy versions on disk, within the disk cap, and their way into the engine."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Protocol, runtime_checkable

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from prime_common.engines import Engine
from prime_common.errors import PrimeError
from prime_common.protocol.base import Hash
from prime_common.protocol.group import PolicyVersion
from prime_common.protocol.rules import Rules
from prime_common.shardcast import Follower
from prime_common.shardcast.fetching.update import Update
from prime_node import metrics
from prime_node.settings import GIB

# Kept: a full copy and deltas of at most its size, or for an engine that reloads, the version in use and the next.
# A full download briefly adds two more: a base, and the version built from it.
_VERSIONS_KEPT = 2
_VERSIONS_AT_PEAK = _VERSIONS_KEPT + 2
_LEAST_RECORD_BYTES = 2**20
_USUAL_RECORD_BYTES = 4 * GIB
_BAR_FROM_BYTES = 8 * 2**20
_PATIENCE_SECONDS = 5
_SLOW_BYTES_PER_SECOND = 5 * 2**20


def model_bytes(rules: Rules) -> int:
    """The bf16 weights, and an allowance for the tokenizer."""
    return 2 * rules.model.parameters + 128 * rules.model.vocabulary_size


def weights_budget(rules: Rules) -> int:
    return _VERSIONS_AT_PEAK * model_bytes(rules)


def download_seconds(rules: Rules) -> float:
    """What a whole version may take to fetch and load, before another pool may have the machine."""
    return 60 + model_bytes(rules) / _SLOW_BYTES_PER_SECOND


def records_budget(rules: Rules, cap_bytes: int) -> int:
    """The size to prune the ledger to. The margin is for its write-ahead log, and its growth until the next pruning."""
    return (cap_bytes - weights_budget(rules) - _LEAST_RECORD_BYTES // 2) * 3 // 4


def disk_cap(rules: Rules, max_disk_gib: float | None) -> int:
    """The bytes that the state folder may take. Submissions kept as evidence get what the weights do not need."""
    if max_disk_gib is None:
        return weights_budget(rules) + _USUAL_RECORD_BYTES
    if max_disk_gib * GIB < (least := weights_budget(rules) + _LEAST_RECORD_BYTES):
        raise PrimeError(
            f"This pool's model needs room for {_VERSIONS_AT_PEAK} copies while it updates. "
            f"Raise --max-disk-gib to {least / GIB + 0.01:.2f} or more."
        )
    return int(max_disk_gib * GIB)


@runtime_checkable
class Patchable(Protocol):
    """An engine whose weights can change in place, as long as `can_patch` is set."""

    can_patch: bool

    def patch(self, update: Update) -> None: ...


class Weights:
    def __init__(
        self,
        folder: Path,
        relays: Callable[[], Sequence[str]],
        rules: Rules,
        cap_bytes: int,
        stop: threading.Event,
        check_folder: Callable[[Path], object] = lambda _: None,
    ) -> None:
        """`check_folder` raises for a version that no engine may load."""
        self._check_folder = check_folder
        self._follower = Follower(folder, relays, rules.publisher, _VERSIONS_KEPT, stop, self._show, _PATIENCE_SECONDS)
        self._cap_bytes = cap_bytes
        self._reporting = threading.Lock()
        self._counted_bytes = 0
        self._bar: Progress | None = None

    def close(self) -> None:
        self._follower.close()

    def prefetch(self, version: int, policy_hash: Hash) -> None:
        try:
            self._follower.prefetch(version, policy_hash)
        finally:
            self._end_download()

    def load(self, engine: Engine, loaded: PolicyVersion | None, version: PolicyVersion) -> None:
        """Brings an engine from `loaded` to a prefetched version. After an error it holds no known version."""
        if loaded and isinstance(engine, Patchable) and engine.can_patch:
            patched = self._follower.patch(engine.patch, loaded.hash, version.version, version.hash)
            self._end_download()
            if patched:
                return
        with self.using(version.version, version.hash) as folder:
            self._check_folder(folder)
            engine.load(folder)
        self._follower.in_place = isinstance(engine, Patchable) and engine.can_patch

    @contextmanager
    def using(self, version: int, policy_hash: Hash) -> Iterator[Path]:
        """The version's folder, which no other download can evict until the block ends."""
        with ExitStack() as pin:
            try:
                folder = pin.enter_context(self._follower.using(version, policy_hash))
            finally:
                self._end_download()
            yield folder

    def _end_download(self) -> None:
        with self._reporting:
            total = self._follower.bytes_downloaded
            metrics.DOWNLOADED_BYTES.inc(total - self._counted_bytes)
            self._counted_bytes = total
            if self._bar:
                self._bar.stop()
                self._bar = None

    def _show(self, done_bytes: int, total_bytes: int) -> None:
        if total_bytes > self._cap_bytes:
            raise PrimeError(f"The pool's weights ({total_bytes / GIB:.2f} GiB) are over the cap. See --max-disk-gib.")
        if total_bytes < _BAR_FROM_BYTES or not sys.stderr.isatty():
            return
        with self._reporting:
            if self._bar is None:
                columns = ("weights", BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
                self._bar = Progress(*columns, console=Console(stderr=True), transient=True)
                self._bar.add_task("")
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], completed=done_bytes, total=total_bytes)
