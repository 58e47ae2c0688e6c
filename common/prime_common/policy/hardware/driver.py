"""Why PyTorch sees no GPU on a machine that has one."""

import os
import warnings
from contextlib import suppress
from pathlib import Path

import pynvml
import torch

_SYSTEM = Path("/")
_NVIDIA, _DISPLAY = "0x10de", "0x03"  # a PCI vendor, and the start of a class
_LEAST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


def explain_unseen_gpu() -> str | None:
    """The cause and its fix, or None if there is no sign of an NVIDIA GPU."""
    try:
        pynvml.nvmlInit()
        try:
            count, driver = pynvml.nvmlDeviceGetCount(), pynvml.nvmlSystemGetDriverVersion()
            supported = pynvml.nvmlSystemGetCudaDriverVersion()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value not in _NO_DRIVER:
            return f"The NVIDIA driver fails ({error}). Reboot, or install the driver again."
        if not _has_card():
            return None
        return (error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED and _locked_out()) or (
            f"There is an NVIDIA card, but no working driver ({error}). Install one, or give the container the GPU."
        )
    if not count:
        return None
    if not (built := torch.version.cuda):
        return f"PyTorch {torch.__version__} is built without CUDA. Install its CUDA build."
    if (major := int(built.split(".")[0])) > supported // 1000:
        least = f"driver {_LEAST_DRIVERS[major]} or later" if major in _LEAST_DRIVERS else "a later driver"
        return (
            f"NVIDIA driver {driver} supports CUDA {supported // 1000}.{supported % 1000 // 10}, and PyTorch is built "
            f"for CUDA {built}. Install {least}, or a PyTorch built for CUDA {supported // 1000}."
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    hint = "Check `nvidia-smi`" + (f", and CUDA_VISIBLE_DEVICES, which is {visible!r:.100}" if visible else "")
    return _locked_out() or f"CUDA does not start with NVIDIA driver {driver}{_starting_error()}. {hint}."


def _has_card() -> bool:
    return any(
        _read(device / "vendor").startswith(_NVIDIA) and _read(device / "class").startswith(_DISPLAY)
        for device in _SYSTEM.glob("sys/bus/pci/devices/*")
    )


def _locked_out() -> str | None:
    """After a reboot, a setuid helper makes the device files on first use, and a hardened service cannot run it."""
    if "NoNewPrivs:\t1" not in _read(_SYSTEM / "proc/self/status") or (_SYSTEM / "dev/nvidia-uvm").exists():
        return None
    return (
        "/dev/nvidia-uvm is missing, and NoNewPrivileges keeps this process from making it. "
        "Run `sudo nvidia-smi && sudo nvidia-modprobe -u -c 0`, and start again."
    )


def _starting_error() -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return f" ({' '.join(str(error).split()):.300})"
    return ""


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""
