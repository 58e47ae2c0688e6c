"""NVML, PyTorch's build and the system's files are faked, to make each fault without a GPU."""

import pynvml
import pytest
import torch
from structlog.testing import capture_logs

from prime_common.errors import PrimeError
from prime_common.policy import choose_devices
from prime_common.policy.hardware import driver
from prime_trainer.learning.ranks import choose_device
from tests.support.nvml import fake_three_cards

CARD = {"sys/bus/pci/devices/0/vendor": "0x10de\n", "sys/bus/pci/devices/0/class": "0x030200\n"}
BRIDGE = CARD | {"sys/bus/pci/devices/0/class": "0x068000\n"}
HARDENED = {"proc/self/status": "Name:\tpython\nNoNewPrivs:\t1\n"}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def make(cuda="12.8", nvml_error=None, files=None):
        def fail():
            raise pynvml.NVMLError(getattr(pynvml, f"NVML_ERROR_{nvml_error}"))

        fake_three_cards(monkeypatch)
        if nvml_error:
            monkeypatch.setattr(pynvml, "nvmlInit", fail)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(driver, "_SYSTEM", tmp_path)
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return make


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (
            {"cuda": "13.0"},
            "driver 570.86.15 supports CUDA 12.8, and PyTorch is built for CUDA 13.0. Install driver 580",
        ),
        ({"cuda": None}, "is built without CUDA"),
        ({"nvml_error": "LIB_RM_VERSION_MISMATCH"}, "Reboot"),
        ({"nvml_error": "LIBRARY_NOT_FOUND", "files": CARD | HARDENED}, "no working driver"),
        ({"nvml_error": "DRIVER_NOT_LOADED", "files": CARD | HARDENED}, "nvidia-modprobe"),
        ({"files": HARDENED}, "nvidia-modprobe"),
        ({"files": HARDENED | {"dev/nvidia-uvm": ""}}, "CUDA does not start with NVIDIA driver 570.86.15"),
    ],
)
def test_an_unusable_gpu_is_a_warning_by_default_and_an_error_when_asked_for(machine, fault, cause):
    machine(**fault)
    with capture_logs() as logs:
        assert choose_devices() == ("cpu",) and choose_device("auto").type == "cpu"
    assert [(line["log_level"], cause in line["cause"]) for line in logs] == [("warning", True)] * 2
    for ask in (lambda: choose_devices([0]), lambda: choose_device("cuda")):
        with pytest.raises(PrimeError, match=cause):
            ask()


def test_a_machine_without_a_card_gets_no_warning(machine):
    machine(nvml_error="LIBRARY_NOT_FOUND", files=BRIDGE)
    with capture_logs() as logs:
        assert choose_devices() == ("cpu",) and not logs
    with pytest.raises(PrimeError, match="No NVIDIA card"):
        choose_devices([0])


def test_choosing_the_cpu_gets_no_warning(machine, monkeypatch):
    machine(cuda="13.0")
    with capture_logs() as logs:
        assert choose_device("cpu").type == "cpu"
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert choose_devices() == ("cpu",) and not logs
    with pytest.raises(PrimeError, match="hides them all"):
        choose_devices([0])
