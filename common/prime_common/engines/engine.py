"""What the daemon needs from an engine."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Protocol

from prime_common.protocol.group import Completion, Sampling

Precision = Literal["float32", "bfloat16"]


class Engine(Protocol):
    """Used from one thread at a time."""

    name: str  # as in a run's rules: "torch" or "vllm"
    device_class: str  # as in a run's rules: "cpu" or "cuda"
    batch_rows: int  # how many completions to ask for in one call, until OutOfMemory shows that to be too many

    def load(self, folder: Path) -> None:
        """The first call loads the model. Later calls replace its weights in place."""

    def generate(self, samplings: Sequence[Sampling], cancel: threading.Event | None = None) -> list[list[Completion]]:
        """Each sampling's group. Raises OutOfMemory or Cancelled, and stays usable after either."""

    def close(self) -> None:
        """Frees the model's memory."""
