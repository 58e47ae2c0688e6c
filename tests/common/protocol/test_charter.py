import pytest

from prime_common.errors import PrimeError, TooNew
from prime_common.protocol.charter import Charter, charter_faults, check_charter
from prime_common.protocol.episode import EpisodeRules
from prime_common.protocol.relative import RATIO_FLOOR, RelativeLimits, widen
from tests.support.calibration import make_calibration
from tests.support.chain import make_rules

LIMITS = RelativeLimits(platforms=("torch/cpu", "torch/cuda"), groups=400, ratios=widen(RATIO_FLOOR, 1.5))
FIRST = make_rules(calibration=None, limits=LIMITS, price_per_token=100, validator_price_per_token=10)
CHARTER = Charter.around(FIRST)


def later(parameters=1, ratios=None, platforms=LIMITS.platforms, **changes):
    limits = RelativeLimits(platforms=platforms, groups=1, ratios=LIMITS.ratios.model_copy(update=ratios))
    model = FIRST.model.model_copy(update={"parameters": parameters})
    return FIRST.model_copy(update={"model": model, "limits": limits} | changes)


@pytest.mark.parametrize(
    "rules",
    [
        FIRST,
        later(parameters=4, group_size=8, max_prompt_tokens=256, max_tokens=256, max_lag=4),
        later(price_per_token=50, validator_price_per_token=5, publisher="0x" + "22" * 20),
        later(device_classes=("cuda",)),
        later(episodes=EpisodeRules(max_turns=9, max_tokens=256)),
        later(slash_bps=0, engines=("vllm",)),
    ],
)
def test_a_charter_leaves_room_to_grow(rules):
    check_charter(rules, Charter.decode(CHARTER.encode()))


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        (later(price_per_token=49), "price_per_token is 49, and the least is 50"),
        (later(validator_price_per_token=None), "validator_price_per_token is 0, and the least is 5"),
        (later(parameters=5), "parameters is 5, and the most is 4"),
        (later(group_size=9), "group_size is 9"),
        (later(max_prompt_tokens=257), "max_prompt_tokens is 257"),
        (later(episodes=EpisodeRules(max_turns=2, max_tokens=257)), "earlier turns is 257"),
        (later(max_tokens=257), "max_tokens is 257"),
        (later(max_lag=5), "max_lag is 5"),
        (later(slash_bps=100), "slash_bps is 100, and the pool's is 5000"),
        (later(engines=("vllm",), platforms=("vllm/cpu",)), "permits vllm/cpu"),
        (later(limits=None, calibration=make_calibration()), "fixed or stricter"),
        *((later(ratios={name: least}), "fixed or stricter") for name, least in RATIO_FLOOR),
    ],
)
def test_each_breach_is_named(rules, words):
    (fault,) = charter_faults(rules, CHARTER)
    assert words in fault
    with pytest.raises(PrimeError, match="outside its pool's charter"):
        check_charter(rules, CHARTER)


def test_no_charter_lowers_the_protocols_floors():
    strict = later(ratios={"gap_max": 0.1})
    with pytest.raises(PrimeError, match="below the protocol's floor"):
        check_charter(strict, Charter.around(strict))


def test_a_later_format_is_refused():
    with pytest.raises(TooNew):
        Charter.decode(CHARTER.encode().replace(b'"format":1', b'"format":2'))


def test_the_smallest_price_and_fixed_limits_have_a_charter_too():
    rules = make_rules(price_per_token=1)
    check_charter(rules, Charter.around(rules))
