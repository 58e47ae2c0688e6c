"""Runs the engine. It checks each version against its reference, and knows how many more groups have room."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import structlog

from prime_common import policy
from prime_common.engines import Engine, OutOfMemory
from prime_common.engines.engine import Precision
from prime_common.errors import Cancelled, PrimeError
from prime_common.policy.generation.stream import Ended
from prime_common.protocol.base import Hash
from prime_common.protocol.group import PolicyVersion, Sampling
from prime_common.protocol.rules import Rules
from prime_node import metrics
from prime_node.settings import MAX_BATCH_GROUPS, WorkerSettings
from prime_node.work.weights import Weights

log = structlog.get_logger()


class EngineFactory(Protocol):
    def __call__(
        self,
        name: str,
        gpus: Sequence[int] | None,
        /,
        *,
        permitted: Sequence[str],
        max_sequence_tokens: int,
        precision: Precision | None,
    ) -> Engine: ...


def open_engine(factory: EngineFactory, settings: WorkerSettings, rules: Rules) -> Engine:
    """Refuses an engine or a device that the run's limits were not measured for."""
    engine = factory(
        settings.engine,
        settings.gpus,
        permitted=rules.engines,
        max_sequence_tokens=rules.max_sequence_tokens,
        precision=settings.precision,
    )
    if engine.name not in rules.engines or engine.device_class not in rules.device_classes:
        engine.close()
        raise PrimeError(
            f"This machine would run {engine.name} on {engine.device_class}, and the pool takes only the engines "
            f"{list(rules.engines)} on {list(rules.device_classes)}. Change --engine or --gpus, or choose another pool."
        )
    return engine


class Generator:
    def __init__(self, make_engine: Callable[[], Engine], rules: Rules, batch_groups: int | None) -> None:
        self.loaded: PolicyVersion | None = None
        self._make_engine = make_engine
        self._engine: Engine | None = None
        self._rules = rules
        self._wanted = batch_groups
        self._starved = False  # the last step left rows waiting

    def engine(self) -> Engine:
        if self._engine is None:
            self._engine = self._make_engine()
            if self._wanted:
                self._engine.batch_rows = self._wanted * self._rules.group_size
        return self._engine

    def room(self, running_groups: int) -> int:
        """The groups that would start at once. There are none while rows wait for memory."""
        engine = self.engine()
        if self._starved and engine.waiting_rows:
            return 0
        free = max((engine.batch_rows - engine.rows) // self._rules.group_size, 0 if engine.rows else 1)
        return min(free, (self._wanted or MAX_BATCH_GROUPS) - running_groups)

    def load(self, version: PolicyVersion, weights: Weights) -> None:
        """A version counts as loaded only once the engine has reproduced its reference."""
        if version == self.loaded:
            return
        if version.reference is None:
            raise PrimeError(f"The pool gives no reference for policy version {version.version}. Tell its operator.")
        if self._rules.limits and version.reference.logits is None:
            raise PrimeError(f"The pool's reference for version {version.version} has no logits. Tell its operator.")
        weights.prefetch(version.version, version.hash)
        before, self.loaded = self.loaded, None
        try:
            weights.load(self.engine(), before, version)
            policy.check_reference(version.reference, self.engine().generate)
        except PrimeError:
            # The next try starts from nothing, in case the fault was in a cache or in a reload.
            self.release()
            raise
        self.loaded = version
        metrics.POLICY_VERSION.set(version.version)
        log.info("policy loaded", version=version.version)

    def add(self, sampling: Sampling) -> int:
        with self._releasing_on_fault():
            return self.engine().add(sampling)

    def step(self, cancel: threading.Event) -> Ended:
        engine = self.engine()
        failures = engine.memory_failures
        with self._releasing_on_fault():
            ended = engine.step(cancel)
        self._starved = engine.waiting_rows > 0
        if engine.memory_failures > failures:
            metrics.OUT_OF_MEMORY.inc(engine.memory_failures - failures)
            log.warning("out of memory, so fewer rows run at once", rows=engine.rows - engine.waiting_rows)
        return ended

    def free_cache(self, episode: Hash) -> None:
        if self._engine:
            self._engine.release(episode)

    def release(self) -> None:
        """Gives the device's memory back."""
        engine, self._engine, self.loaded = self._engine, None, None
        if engine:
            engine.close()

    @contextmanager
    def _releasing_on_fault(self) -> Iterator[None]:
        """The fault may be in the weights or their folder, which only a load checks."""
        try:
            yield
        except (Cancelled, OutOfMemory):
            raise
        except PrimeError:
            self.release()
            raise
