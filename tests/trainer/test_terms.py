import pytest

from prime_common.engines import vllm_models
from prime_common.environments.tools.code import ToolCode
from prime_common.errors import PrimeError
from prime_common.protocol.judging import may_slash
from prime_common.protocol.relative import SHIPPED_LIMITS
from prime_common.runtime.config import read_toml
from prime_common.shardcast import fetch_document, serve
from prime_trainer.cli.options import read_job
from prime_trainer.preparing import read_prepared_rules
from tests.support.calibration import make_calibration
from tests.support.tiny import tiny_model  # noqa: F401
from tests.support.training import PUBLISHER, prepare_job, write_config


@pytest.fixture
def prepare(tiny_model, tmp_path):  # noqa: F811
    def prepare(calibration=None, data=None, **run):
        config = write_config(tmp_path, tiny_model, run=run, data=data or {})
        if calibration:
            (tmp_path / "calibration.json").write_bytes(calibration.encode())
        else:
            config.write_text(config.read_text().replace('calibration = "calibration.json"', ""))
        assert bool(calibration) == ("calibration" in read_toml(config)["run"])
        return read_prepared_rules(prepare_job(config), PUBLISHER)

    return prepare


def test_a_new_model_needs_no_calibration_and_its_validators_are_paid(prepare):
    rules = prepare(temperature=0.7, price_per_token=500)
    assert (rules.limits, rules.calibration, rules.validator_price_per_token) == (SHIPPED_LIMITS, None, 50)
    assert may_slash(rules)
    assert prepare(temperature=0.7, price_per_token=500) == rules


def test_an_unmeasured_platform_turns_slashing_off_unless_the_operator_asked_for_it(prepare):
    with pytest.raises(PrimeError, match="not measured on torch/cuda"):
        prepare(device_classes=["cpu", "cuda"], slash_bps=5000)
    assert prepare(device_classes=["cpu", "cuda"]).slash_bps == 0


def test_a_run_may_not_permit_vllm_for_a_model_that_it_would_misread(prepare, monkeypatch):
    monkeypatch.setitem(vllm_models._AGREED, "llama", {"hidden_act": "gelu"})
    with pytest.raises(PrimeError, match=r'`hidden_act` is .silu.\. Remove "vllm"'):
        prepare(engines=["torch", "vllm"])
    assert prepare().engines == ("torch",)


def test_a_new_run_may_not_permit_vllm_for_more_positions_than_the_model_has(prepare, monkeypatch):
    run = {"engines": ["torch", "vllm"], "max_prompt_tokens": 96}
    with pytest.raises(PrimeError, match=r'4,096 positions, .* may take 4,097\. Remove "vllm"'):
        prepare(**run, max_tokens=4001)
    rules = prepare(**run, max_tokens=4000)
    monkeypatch.setattr(vllm_models, "read_positions", lambda _: 100)  # as if an earlier release had allowed it
    assert prepare(**run, max_tokens=4000) == rules


def test_a_calibration_of_another_model_gives_its_ratios(prepare):
    limits = SHIPPED_LIMITS.model_copy(update={"platforms": ("torch/cpu", "torch/cuda")})
    rules = prepare(make_calibration(relative=limits), device_classes=["cpu", "cuda"])
    assert (rules.limits, rules.calibration, rules.slash_bps) == (limits, None, 5000)


def test_the_rules_pin_the_limits_and_tools_of_episodes_and_the_store_serves_the_code(prepare, tmp_path):
    data = {"tools": ["calculator"], "episodes": {"max_turns": 2, "max_tokens": 40}}
    with pytest.raises(PrimeError, match="never measured on turns"):
        prepare(make_calibration(), data)
    rules = prepare(data=data, max_tokens=16, max_prompt_tokens=30)
    assert (rules.episodes.max_turns, rules.episodes.replayed, rules.max_context_tokens) == (2, True, 54)
    assert may_slash(rules) and prepare(data=data, max_tokens=16, max_prompt_tokens=30) == rules
    with serve(read_job(tmp_path / "run.toml").run.store_path) as origin:
        assert ToolCode.decode(fetch_document([origin.url], rules.grading.tools)).functions[0].name == "calc"
    for changes, words in (
        ({"tools": ["python"]}, "another tool"),
        ({"tools": []}, "another tool"),
        ({"episodes": data["episodes"] | {"replayed": False}}, r"another \[data.episodes]"),
    ):
        with pytest.raises(PrimeError, match=words):
            prepare(data=data | changes, max_tokens=16, max_prompt_tokens=30)
