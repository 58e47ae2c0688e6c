"""A fake NVML, for tests that must run without a GPU."""

from types import SimpleNamespace

import pynvml


def fake_three_cards(monkeypatch):
    """The third card has no thermometer."""

    def temperature(handle, _):
        if handle == 2:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return 60 + handle

    for name, fake in {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "SystemGetDriverVersion": lambda: "570.86.15",
        "SystemGetCudaDriverVersion": lambda: 12080,
        "DeviceGetCount": lambda: 3,
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetUUID": lambda handle: f"GPU-{handle}abc",
        "DeviceGetName": lambda handle: f"card {handle}",
        "DeviceGetMemoryInfo": lambda _: SimpleNamespace(total=80, used=20),
        "DeviceGetUtilizationRates": lambda _: SimpleNamespace(gpu=50),
        "DeviceGetTemperature": temperature,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", fake)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
