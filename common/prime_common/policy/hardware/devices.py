"""Which devices to use, and what running out of their memory looks like."""

import ctypes
import os
import platform
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from prime_common.errors import PrimeError
from prime_common.policy.errors import OutOfMemory
from prime_common.policy.hardware.sizes import KEPT_FREE_BYTES

_GLIBC_TRIM_THRESHOLD, _GLIBC_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT_BYTES = 2**28


def choose_devices(gpus: Sequence[int] | None = None) -> tuple[str, ...]:
    """None means the first GPU, or else the CPU, with a warning if a GPU is unusable. An empty list means the CPU."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus is None:
        gpus = [0] if count else []
        if not count and not _hidden() and (cause := _explain_unseen_gpu()):
            import structlog

            structlog.get_logger().warning("this machine's GPU cannot be used, so the CPU computes", cause=cause)
    if len(set(gpus)) != len(gpus):
        raise PrimeError("--gpus names a GPU twice. List each one once, as in --gpus 0,1.")
    for gpu in gpus:
        if not 0 <= gpu < count:
            raise PrimeError(f"There is no GPU {gpu}: PyTorch {torch.__version__} sees {count}. {_missing_fix(count)}")
        if torch.cuda.get_device_capability(gpu) < (8, 0):
            raise PrimeError(
                f"GPU {gpu} ({torch.cuda.get_device_name(gpu)}) has no bf16 arithmetic. "
                "Use a GPU of compute capability 8.0 or later, or the CPU by setting CUDA_VISIBLE_DEVICES to nothing."
            )
    return tuple(f"cuda:{gpu}" for gpu in gpus) or ("cpu",)


def _hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")


def _missing_fix(count: int) -> str:
    if count:
        return "Check --gpus, the ranks on this host, and CUDA_VISIBLE_DEVICES."
    if _hidden():
        return "CUDA_VISIBLE_DEVICES hides them all. Unset it."
    return _explain_unseen_gpu() or "No NVIDIA card was found. Use the CPU, or a machine that has one."


def _explain_unseen_gpu() -> str | None:
    # A bare PyTorch machine may have no NVML package.
    from prime_common.policy.hardware.driver import explain_unseen_gpu

    return explain_unseen_gpu()


def keep_freed_memory() -> None:
    """For a process that computes on the CPU. Otherwise each pass gives its pages back, and faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_GLIBC_MMAP_THRESHOLD, _LARGEST_KEPT_BYTES):  # an old one refuses, and the second alone would harm
            mallopt(_GLIBC_TRIM_THRESHOLD, KEPT_FREE_BYTES)


@contextmanager
def reporting_memory(activity: str, fix: str) -> Iterator[None]:
    """Turns an allocator's failure into OutOfMemory, and frees what the failed work held."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # The CPU allocator raises a plain RuntimeError.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        traceback.clear_frames(error.__traceback__)
        torch.cuda.empty_cache()
        raise OutOfMemory(f"Out of memory while {activity}. {fix}") from None
