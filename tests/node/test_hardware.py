"""NVML is faked here, because these tests must run without a GPU."""

import pynvml
import pytest

from prime_common.errors import PrimeError
from prime_node.machine.hardware import read_gpus
from prime_node.metrics import GpuCollector
from tests.support.nvml import fake_three_cards


@pytest.fixture(autouse=True)
def three_cards(monkeypatch):
    fake_three_cards(monkeypatch)


@pytest.mark.parametrize(
    ("visible", "chosen", "names"),
    [("2,0", None, ["card 2"]), ("GPU-1a,0", (1, 0), ["card 0", "card 1"]), ("", None, []), ("0,1", (), [])],
)
def test_gpus_count_as_cuda_counts_them(monkeypatch, visible, chosen, names):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.name for gpu in read_gpus(chosen)] == names


def test_a_missing_gpu_is_named():
    with pytest.raises(PrimeError, match="no GPU 3: this machine shows 3"):
        read_gpus((0, 3))


def test_metrics_leave_out_a_reading_that_a_card_lacks():
    samples = [sample for family in GpuCollector((1, 2)).collect() for sample in family.samples]
    values = {(sample.name.removeprefix("prime_worker_gpu_"), sample.labels["gpu"]): sample.value for sample in samples}
    assert (values["temperature_celsius", "1"], values["utilization_ratio", "2"]) == (61, 0.5)
    assert values["memory_used_bytes", "2"] == 20 and ("temperature_celsius", "2") not in values


def test_the_temperature_is_read_where_only_the_newer_call_exists(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTemperatureV", pynvml.nvmlDeviceGetTemperature)
    monkeypatch.delattr(pynvml, "nvmlDeviceGetTemperature")
    assert [gpu.celsius for gpu in read_gpus((1, 2))] == [61, None]
