import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest

from prime_common import policy
from prime_common.engines import choose_engine
from prime_common.engines.choice import VLLM_VERSION
from prime_common.errors import PrimeError
from prime_common.policy import Policy, check_reference, make_reference, replay
from tests.support.tiny import cached_tiny_model, tiny_sampling


@pytest.fixture
def machine(monkeypatch):
    """Pretends that a GPU and a release of vLLM are there, or not. Only the choice is under test."""

    def pretend(gpu, vllm):
        real = metadata.version

        def version(name):
            return vllm if name == "vllm" and vllm else real("no-such-package" if name == "vllm" else name)

        monkeypatch.setattr(metadata, "version", version)
        monkeypatch.setattr(policy, "choose_devices", lambda _: ("cuda:0",) if gpu else ("cpu",))
        module = SimpleNamespace(VllmEngine=lambda *_: SimpleNamespace(name="vllm"))
        monkeypatch.setitem(sys.modules, "prime_common.engines.vllm_engine", module)

    return pretend


def test_the_torch_engine_follows_each_policy_version():
    engine = choose_engine("torch", [])
    assert (engine.name, engine.device_class) == ("torch", "cpu")
    for folder in (cached_tiny_model(0), cached_tiny_model(1)):
        sampling, validator = tiny_sampling(folder), Policy(folder)
        engine.load(folder)
        check_reference(make_reference(validator, sampling.prompt_tokens), engine.generate)
        (group,) = engine.generate([sampling])
        assert max(gap for replayed in replay(validator, sampling, group) for gap in replayed.gaps) < 1e-3
    engine.close()
    with pytest.raises(PrimeError, match="no model"):
        engine.generate([sampling])


@pytest.mark.parametrize(
    ("gpu", "vllm", "permitted", "expected"),
    [
        (True, VLLM_VERSION, ("torch", "vllm"), "vllm"),
        (True, VLLM_VERSION + "+cu130", ("vllm",), "vllm"),
        (True, VLLM_VERSION, ("torch",), "torch"),
        (True, "0.1.0", ("torch", "vllm"), "torch"),
        (True, None, ("torch", "vllm"), "torch"),
        (False, VLLM_VERSION, ("torch", "vllm"), "torch"),
    ],
)
def test_auto_takes_vllm_only_where_it_can_run(machine, gpu, vllm, permitted, expected):
    machine(gpu, vllm)
    assert choose_engine("auto", permitted=permitted).name == expected


@pytest.mark.parametrize(
    ("name", "gpu", "vllm", "permitted", "message"),
    [
        ("vllm", False, VLLM_VERSION, ("torch", "vllm"), "needs an NVIDIA GPU.*--engine torch"),
        ("vllm", True, "0.1.0", ("torch", "vllm"), "0.1.0 is installed.*pip install"),
        ("auto", True, None, ("vllm",), "not installed"),
        ("torch", True, None, ("vllm",), "permits only"),
        ("tensorrt", True, None, ("torch",), "no engine 'tensorrt'"),
    ],
)
def test_an_engine_that_cannot_run_says_why(machine, name, gpu, vllm, permitted, message):
    machine(gpu, vllm)
    with pytest.raises(PrimeError, match=message):
        choose_engine(name, permitted=permitted)


@pytest.mark.parametrize(("precision", "dtype"), [(None, "float32"), ("float32", "float32"), ("bfloat16", "bfloat16")])
def test_the_torch_engine_computes_in_the_chosen_precision(precision, dtype):
    engine = choose_engine("torch", [], precision=precision)
    engine.load(cached_tiny_model())
    assert str(engine.policy.dtype) == f"torch.{dtype}"


def test_float32_rules_out_vllm(machine):
    machine(True, VLLM_VERSION)
    assert choose_engine("auto", precision="bfloat16").name == "vllm"
    assert choose_engine("auto", precision="float32").name == "torch"
    with pytest.raises(PrimeError, match=r"only in bfloat16.*--engine torch"):
        choose_engine("vllm", precision="float32")


def test_importing_the_package_does_not_import_torch():
    code = "import sys, prime_common.engines; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
