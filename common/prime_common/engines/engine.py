"""What the daemon needs from an engine."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Protocol

from prime_common.policy.generation.stream import Stream, generate_all
from prime_common.protocol.group import Completion, Sampling

Precision = Literal["float32", "bfloat16"]


class Engine(Stream, Protocol):
    """A stream that holds a model."""

    name: str  # as in a run's rules: "torch" or "vllm"
    device_class: str  # as in a run's rules: "cpu" or "cuda"

    def load(self, folder: Path) -> None:
        """The first call loads the model. Later calls replace its weights in place, and refuse while it has rows."""

    def close(self) -> None:
        """Drops every group, and frees the model's memory."""

    def generate(self, samplings: Sequence[Sampling], cancel: threading.Event | None = None) -> list[list[Completion]]:
        """Each sampling's group, however many there are. Raises OutOfMemory or Cancelled, and stays usable after."""
        return generate_all(self, samplings, cancel)
