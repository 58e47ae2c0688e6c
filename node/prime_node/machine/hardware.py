"""What this machine has, read through NVML so that no CUDA context is needed."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import pynvml

from prime_common.errors import PrimeError


@dataclass(frozen=True)
class Gpu:
    """A reading that the card does not offer is None."""

    index: int
    name: str
    memory_bytes: int | None
    used_bytes: int | None
    utilization: float | None
    celsius: int | None


def read_gpus(chosen: Sequence[int] | None = None) -> list[Gpu]:
    """The chosen GPUs, or the first one. Empty without an NVIDIA driver.

    Numbers count within CUDA_VISIBLE_DEVICES, in PCI order, as the engines do.
    """
    with _driver() as present:
        handles = _visible_handles() if present else []
        if missing := [index for index in chosen or () if index >= len(handles)]:
            raise PrimeError(
                f"There is no GPU {missing[0]}: this machine shows {len(handles)}. "
                "Check --gpus, CUDA_VISIBLE_DEVICES and `nvidia-smi`."
            )
        indices = range(min(1, len(handles))) if chosen is None else chosen
        return [_read(index, handles[index]) for index in indices]


@contextmanager
def _driver() -> Iterator[bool]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value not in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            raise PrimeError(f"The NVIDIA driver fails ({error}). Reboot, or install the driver again.") from None
        yield False
        return
    try:
        yield True
    except pynvml.NVMLError as error:
        raise PrimeError(f"A GPU does not answer ({error}). Check it with `nvidia-smi`.") from None
    finally:
        pynvml.nvmlShutdown()


def _visible_handles() -> list[Any]:
    handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return handles
    shown = []
    for name in (part.strip() for part in visible.split(",")):
        if name.startswith("MIG-"):
            matches = [pynvml.nvmlDeviceGetHandleByUUID(name)]
        elif name.startswith("GPU-"):
            matches = [handle for handle in handles if pynvml.nvmlDeviceGetUUID(handle).startswith(name)]
        else:
            matches = [handle for index, handle in enumerate(handles) if str(index) == name]
        # CUDA ignores everything from the first name that it does not know.
        if not matches:
            break
        shown.append(matches[0])
    return shown


def _read(index: int, handle: Any) -> Gpu:
    def reading(query: Callable[[], Any]) -> Any:
        try:
            return query()
        except pynvml.NVMLError:
            return None

    # Old drivers have only the first call, and those from CUDA 14 on only the second.
    calls = [getattr(pynvml, name, None) for name in ("nvmlDeviceGetTemperature", "nvmlDeviceGetTemperatureV")]
    temperatures = (reading(partial(call, handle, pynvml.NVML_TEMPERATURE_GPU)) for call in calls if call)
    return Gpu(
        index=index,
        name=pynvml.nvmlDeviceGetName(handle),
        memory_bytes=reading(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).total),
        used_bytes=reading(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).used),
        utilization=reading(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100),
        celsius=next((celsius for celsius in temperatures if celsius is not None), None),
    )
