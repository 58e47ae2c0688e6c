import pytest

from prime_common.errors import PrimeError
from prime_common.protocol.judging import may_slash
from prime_common.protocol.relative import SHIPPED_LIMITS
from prime_common.runtime.config import read_toml
from prime_trainer.preparing import read_prepared_rules
from tests.support.calibration import make_calibration
from tests.support.tiny import tiny_model  # noqa: F401
from tests.support.training import PUBLISHER, prepare_job, write_config


@pytest.fixture
def prepare(tiny_model, tmp_path):  # noqa: F811
    def prepare(calibration=None, **run):
        config = write_config(tmp_path, tiny_model, run=run)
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


def test_a_calibration_of_another_model_gives_its_ratios(prepare):
    limits = SHIPPED_LIMITS.model_copy(update={"platforms": ("torch/cpu", "torch/cuda")})
    rules = prepare(make_calibration(relative=limits), device_classes=["cpu", "cuda"])
    assert (rules.limits, rules.calibration, rules.slash_bps) == (limits, None, 5000)
