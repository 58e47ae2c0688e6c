from collections import Counter

import pytest

from prime_common.protocol.experts import ExpertFacts
from prime_common.protocol.signing import Domain, Key
from prime_common.protocol.spot_checks import draw_completions, why_no_spot_checks
from prime_common.protocol.work import sign_receipt
from tests.support.calibration import relative_terms
from tests.support.chain import make_rules


def receipt(second, secret=1):
    return sign_receipt(Key(secret.to_bytes(32)), Domain(1, "0x" + "55" * 20), "0x" + "44" * 32, second)


def test_a_completion_is_drawn_as_often_as_its_share_of_the_pay_or_of_the_rewards():
    drawn = Counter(place for second in range(2000) for place in draw_completions(receipt(second), [1, 9, 30, 60], 1))
    assert [drawn[place] / 2000 for place in range(4)] == pytest.approx([0.25, 0.24, 0.3, 0.6], rel=0.1)


def test_completions_that_are_cut_short_to_make_the_rewards_equal_are_drawn():
    samples = [draw_completions(receipt(second), [4000] + [1] * 15, 1) for second in range(200)]
    assert sum(sample != (0,) for sample in samples) > 170


def test_the_draw_needs_the_orchestrators_key():
    assert len({draw_completions(receipt(0, secret), [5] * 16, 1) for secret in range(1, 200)}) == 16


def test_a_larger_sample_holds_the_smaller_and_repeats_nothing():
    samples = [draw_completions(receipt(0), range(1, 257), count) for count in (1, 2, 100, 256, 300)]
    assert [len(set(sample)) for sample in samples] == [1, 2, 100, 256, 256]
    assert set(samples[0]) < set(samples[1]) < set(samples[2])


def test_every_release_draws_the_same():
    assert draw_completions(receipt(0), range(1, 17), 3) == (10, 12, 15)


def test_sampling_needs_a_slash_that_costs_more_than_a_full_group_pays():
    rules = make_rules(**relative_terms(price_per_token=1))  # 128 for a full group, and a slash of a half
    assert why_no_spot_checks(rules, 258) is None
    assert "costs no more" in why_no_spot_checks(rules, 257)
    for changes in ({"slash_bps": 0}, {"engines": ("unmeasured",)}):
        assert "does not slash" in why_no_spot_checks(rules.model_copy(update=changes), 10**30)
    mixture = rules.model.model_copy(update={"experts": ExpertFacts(layers=1, count=4, chosen=2)})
    assert "forged routes" in why_no_spot_checks(rules.model_copy(update={"model": mixture}), 10**30)
    assert "fixed calibration" in why_no_spot_checks(make_rules(), 10**30)
