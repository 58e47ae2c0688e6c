"""The engine that runs wherever PyTorch does."""

import threading
from collections.abc import Sequence
from pathlib import Path

import torch

from prime_common.engines.engine import Precision
from prime_common.errors import PrimeError
from prime_common.policy import Policy, generate
from prime_common.protocol.group import Completion, Sampling


class TorchEngine:
    name = "torch"

    def __init__(self, devices: Sequence[str] = ("cpu",), precision: Precision | None = None) -> None:
        self._dtype: torch.dtype | None = getattr(torch, precision) if precision else None
        self._devices = tuple(devices)
        self._policy: Policy | None = None
        self.device_class = torch.device(devices[0]).type
        self.batch_rows = 32 if self.device_class == "cpu" else 128

    @property
    def policy(self) -> Policy:
        if self._policy is None:
            raise PrimeError("The engine has no model. Load one first.")
        return self._policy

    def load(self, folder: Path) -> None:
        if self._policy is None:
            self._policy = Policy(folder, self._devices, self._dtype)
        else:
            self._policy.reload(folder)

    def generate(self, samplings: Sequence[Sampling], cancel: threading.Event | None = None) -> list[list[Completion]]:
        return generate(self.policy, samplings, cancel=cancel)

    def close(self) -> None:
        self._policy = None
        torch.cuda.empty_cache()
