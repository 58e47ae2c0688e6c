"""The engine that runs wherever PyTorch does."""

import threading
from collections.abc import Sequence
from pathlib import Path

import torch

from prime_common.engines.engine import Engine, Precision
from prime_common.errors import PrimeError
from prime_common.policy import Policy
from prime_common.policy.generation.decoding import Decoding
from prime_common.policy.generation.stream import Ended, refuse_if_busy
from prime_common.policy.loading.patching import WeightUpdate
from prime_common.protocol.group import Sampling


class TorchEngine(Engine):
    name = "torch"
    can_patch = True

    def __init__(self, devices: Sequence[str] = ("cpu",), precision: Precision | None = None) -> None:
        self._dtype: torch.dtype | None = getattr(torch, precision) if precision else None
        self._devices = tuple(devices)
        self._decoding: Decoding | None = None
        self.device_class = torch.device(devices[0]).type
        self.batch_rows = 32 if self.device_class == "cpu" else 128

    @property
    def decoding(self) -> Decoding:
        if self._decoding is None:
            raise PrimeError("The engine has no model. Load one first.")
        return self._decoding

    @property
    def policy(self) -> Policy:
        return self.decoding.policy

    @property
    def rows(self) -> int:
        return self._decoding.rows if self._decoding else 0

    @property
    def waiting_rows(self) -> int:
        return self._decoding.waiting_rows if self._decoding else 0

    @property
    def memory_failures(self) -> int:
        return self._decoding.memory_failures if self._decoding else 0

    def load(self, folder: Path) -> None:
        refuse_if_busy(self)
        if self._decoding is None:
            self._decoding = Decoding(Policy(folder, self._devices, self._dtype), self.batch_rows)
        else:
            self.decoding.kept.release_all()
            self.policy.reload(folder)

    def patch(self, update: WeightUpdate) -> None:
        refuse_if_busy(self)
        self.decoding.kept.release_all()
        self.policy.patch(update)

    def add(self, sampling: Sampling) -> int:
        return self.decoding.add(sampling)

    def drop(self, ticket: int) -> None:
        if self._decoding:
            self._decoding.drop(ticket)

    def release(self, episode: str) -> None:
        if self._decoding:
            self._decoding.release(episode)

    def step(self, cancel: threading.Event | None = None) -> Ended:
        self.decoding.batch_rows = self.batch_rows
        return self.decoding.step(cancel)

    def close(self) -> None:
        self._decoding = None
        torch.cuda.empty_cache()
