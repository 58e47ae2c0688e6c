import random

import pytest

from prime_common.errors import PrimeError
from prime_common.protocol.bias import Bias
from prime_common.protocol.judging import check_rules, is_typical, judge
from prime_common.protocol.limits import MeanLimit, Staleness, reject_floor
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.relative import RATIO_FLOOR, SHIPPED_LIMITS, Ratios
from prime_common.protocol.rules import Rules
from tests.support.calibration import make_calibration, make_rounding, make_statistics, relative_terms, released_limits
from tests.support.chain import make_rules

RULES, FIXED, ROUNDING = make_rules(**relative_terms()), make_rules(), make_rounding()
CHEAT = make_statistics(gap_max=9, gap_sum=60, gap_trimmed_sum=45)


def noisier(factor):
    return make_rounding(**{name: factor * value for name, value in ROUNDING.model_dump(exclude={"measured"}).items()})


@pytest.mark.parametrize(
    "figures",
    [
        {"mantissa_error_mean": 2.5},
        {"mantissa_error_max": 7},
        {"exponent_mismatches_mean": 9},
        {"exponent_mismatches_max": 21},
        {"gap_max": 0.5},
        {"gap_sum": 0.9},
    ],
)
def test_the_same_figures_are_rejected_beside_a_quiet_control_and_accepted_beside_a_noisy_one(figures):
    assert judge(make_statistics(**figures), RULES, ROUNDING).outcome is Outcome.REJECT
    assert judge(make_statistics(**figures), RULES, noisier(2)).outcome is Outcome.ACCEPT


def test_a_silent_control_never_brings_fraud_below_the_floor():
    near = make_statistics(mantissa_error_mean=9.9, exponent_mismatches_mean=37, gap_sum=9, gap_trimmed_sum=1.6)
    assert judge(near, RULES, noisier(0)).outcome is Outcome.REJECT
    assert judge(near.model_copy(update={"gap_trimmed_sum": 1.7}), RULES, noisier(0)).outcome is Outcome.FRAUD


@pytest.mark.parametrize("rules", [RULES, FIXED], ids=["relative", "fixed"])
def test_it_is_not_fraud_where_the_controls_own_draws_come_near_the_limit(rules):
    assert judge(CHEAT, rules, ROUNDING).outcome is Outcome.FRAUD
    assert judge(CHEAT, rules, make_rounding(gap_trimmed_sum=1)).outcome is Outcome.REJECT


def test_an_operators_tolerances_do_not_loosen_the_control():
    lax = make_calibration(reject=make_calibration().reject.model_copy(update={"gap_max": 1e9}))
    assert judge(CHEAT, make_rules(calibration=lax), make_rounding(gap_trimmed_sum=33)).outcome is Outcome.REJECT


def test_the_running_level_convicts_nobody_and_accepts_less_than_a_control():
    assert judge(CHEAT, RULES, make_rounding(measured=False)).outcome is Outcome.REJECT
    borderline = make_statistics(mantissa_error_mean=2.1)
    assert judge(borderline, RULES, ROUNDING).outcome is Outcome.ACCEPT
    assert not is_typical(borderline, RULES, ROUNDING)
    assert is_typical(make_statistics(mantissa_error_mean=1.2), RULES, ROUNDING)


@pytest.mark.parametrize("platform", [{"engines": ("torch", "vllm")}, {"device_classes": ("cuda",)}])
def test_an_unmeasured_platform_gets_wide_limits_and_no_slash(platform):
    rules = RULES.model_copy(update=platform)
    assert judge(make_statistics(mantissa_error_mean=5), rules, ROUNDING).outcome is Outcome.ACCEPT
    assert judge(CHEAT, rules, ROUNDING).outcome is Outcome.REJECT
    with pytest.raises(PrimeError, match="not measured on"):
        check_rules(rules)
    check_rules(rules.model_copy(update={"slash_bps": 0}))


def lowered(limits, name):
    value = getattr(limits, name)
    lower = value.model_copy(update={next(iter(type(value).model_fields)): 0}) if hasattr(value, "at") else 0.9 * value
    return limits.model_copy(update={name: lower})


@pytest.mark.parametrize("slash_bps", [0, 5000])
def test_a_worker_refuses_any_reject_limit_below_its_floor(slash_bps):
    floor = reject_floor(1.0)
    fixed = [{"calibration": make_calibration(reject=lowered(floor, name))} for name in floor.model_dump()]
    ratios = [lowered(RATIO_FLOOR, name) for name in Ratios.model_fields]
    ratios.append(RATIO_FLOOR.model_copy(update={"mantissa_error_mean": MeanLimit(base=9)}))
    relative = [relative_terms(limits=SHIPPED_LIMITS.model_copy(update={"ratios": each})) for each in ratios]
    for terms in (*fixed, *relative, relative_terms(temperature=1e-200), {"temperature": 1e-200}):
        with pytest.raises(PrimeError, match=r"floor|temperature"):
            check_rules(make_rules(slash_bps=slash_bps, **terms))
    check_rules(make_rules(slash_bps=slash_bps, calibration=make_calibration(reject=floor)))
    check_rules(make_rules(slash_bps=slash_bps, **relative_terms()))


@pytest.mark.parametrize("terms", [{"calibration": None}, {"limits": SHIPPED_LIMITS}])
def test_rules_have_exactly_one_kind_of_limits(terms):
    with pytest.raises(PrimeError, match="either"):
        Rules.decode(FIXED.model_copy(update=terms).encode())


def groups_until_cut_off(groups, rules, rounding=None):
    bias = Bias()
    for count, statistics in enumerate(groups, 1):
        if (bias := bias.add(statistics, rules, rounding)).cause(rules):
            return count
    return None


@pytest.mark.parametrize("tokens", [512, 16 * 4096])
@pytest.mark.parametrize("cheats_in_a_row", [1, 4])
def test_a_clean_group_does_not_reset_the_bias_sum(tokens, cheats_in_a_row):
    def cycle(honest_gaps, cheating_gaps):
        cheat, clean = (make_statistics(tokens=tokens, gap_sum=gaps) for gaps in (cheating_gaps, honest_gaps))
        return ([cheat] * cheats_in_a_row + [clean]) * 100

    expected, fixed = 0.001 * tokens, make_rules(calibration=released_limits())
    rounding = make_rounding(gap_expected=expected)
    assert groups_until_cut_off(cycle(expected, 3.5 * expected), RULES, rounding) < 40
    assert groups_until_cut_off(cycle(expected, 1.3 * expected), RULES, rounding) is None
    assert groups_until_cut_off(cycle(expected, 10 * expected), fixed) < 60
    assert groups_until_cut_off(cycle(expected, 3 * expected), fixed) is None


def test_a_node_gets_controls_of_its_own_before_the_level_can_cut_it_off():
    bias, wanted = Bias(), []
    while not (bias := bias.add(CHEAT, RULES, ROUNDING)).cause(RULES):
        wanted.append(bias.wants_control(RULES))
    assert wanted == [False, True, True]


@pytest.mark.parametrize("scatter", [0.3, 2, 12, 30])
def test_staleness_tests_spare_honest_slopes_however_small_the_step(scatter):
    chance, bias = random.Random(0), Bias()
    for _ in range(20_000):
        bias = bias.add_test(Staleness(slope=chance.gauss(0.1 * scatter, 0.15 * scatter), scatter=scatter))
        assert not bias.cause(RULES)


def test_old_work_is_cut_off_where_rounding_is_three_times_the_step():
    bias = Bias()
    for _ in range(15):
        bias = bias.add_test(Staleness(slope=0.85, scatter=3))
    assert bias.cause(RULES)


def test_old_work_is_followed_up_and_cut_off_but_not_on_one_test():
    bias = Bias(stale_tests=100)
    assert not bias.wants_stale_test(0.5)
    assert not bias.add_test(Staleness(slope=1e300, scatter=0)).cause(RULES)
    for _ in range(6):
        assert (bias := bias.add_test(Staleness(slope=1.15, scatter=2))).wants_stale_test(0.5)
    assert "version before" in bias.cause(RULES)
