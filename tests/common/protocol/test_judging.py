import math
import random
import struct
from types import SimpleNamespace

import pytest

from prime_common.errors import PrimeError
from prime_common.protocol.bias import Bias
from prime_common.protocol.judging import ReplayFault, check_rules, compare_accepts, judge, summarise
from prime_common.protocol.limits import MeanLimit, SumLimit, fraud_floor
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.rules import ModelFacts, Rules
from prime_common.protocol.verdict import Verdict
from tests.support.calibration import make_calibration, make_statistics

CALIBRATION = make_calibration()
RULES = Rules(
    model=ModelFacts(
        name="m", hash=CALIBRATION.model_hash, parameters=1, vocabulary_size=10, hidden_size=128, stop_tokens=(0,)
    ),
    publisher="0x" + "22" * 20,
    group_size=8,
    temperature=1.0,
    max_prompt_tokens=8192,
    max_tokens=64,
    max_lag=2,
    length_penalty=0,
    engines=("torch",),
    device_classes=("cpu",),
    calibration=CALIBRATION,
    price_per_token=1,
    slash_bps=5000,
)
CHEAT = make_statistics(gap_max=9, gap_sum=40, gap_trimmed_sum=25)


def proof(exponents=0, mantissa=0.0):
    return SimpleNamespace(exp_mismatches=exponents, mant_err_mean=mantissa)


def summary(gaps, proofs, chance=0.5):
    return summarise(20, [SimpleNamespace(gaps=gaps, logprobs=[math.log(chance)] * len(gaps), proofs=proofs)])


def with_gaps(*gaps, tokens=64):
    return summary([*gaps] + [0.0] * (tokens - len(gaps)), [proof()] * 8)


def with_fraud_limits(**changes):
    return {"calibration": make_calibration(fraud=fraud_floor(1.0).model_copy(update=changes))}


def test_a_summary_holds_the_means_the_extremes_and_the_trimmed_sum():
    assert summary([0.5, 3, 0, 2, 0.25], [proof(2, 1.0), proof(128, 128.0)]) == make_statistics(
        tokens=5,
        exponent_mismatches_mean=65,
        exponent_mismatches_max=128,
        mantissa_error_mean=64.5,
        mantissa_error_max=128,
        gap_max=3,
        gap_sum=5.75,
        gap_trimmed_sum=0.75,
    )


@pytest.mark.parametrize(("gap", "mantissa"), [(math.nan, 0), (math.inf, 0), (0, math.nan)])
def test_a_replay_that_is_not_finite_gives_no_verdict(gap, mantissa):
    with pytest.raises(ReplayFault):
        summary([gap], [proof(0, mantissa)])


@pytest.mark.parametrize(
    ("statistics", "outcome", "reason"),
    [
        (with_gaps(0.1, 0.2), Outcome.ACCEPT, None),
        (with_gaps(0.5, tokens=512), Outcome.REJECT, Reason.SAMPLING_MISMATCH),
        (with_gaps(0.3, 0.3, 0.3), Outcome.REJECT, Reason.SAMPLING_MISMATCH),
        (with_gaps(0.3, 0.3, 0.3, tokens=512), Outcome.ACCEPT, None),
        (with_gaps(1e30, 1e30), Outcome.REJECT, Reason.SAMPLING_MISMATCH),
        (with_gaps(5, 5, 5), Outcome.FRAUD, Reason.SAMPLING_MISMATCH),
        (make_statistics(mantissa_error_mean=2.5), Outcome.ACCEPT, None),
        (make_statistics(mantissa_error_mean=2.5, tokens=512), Outcome.REJECT, Reason.TOPLOC_MISMATCH),
        (make_statistics(mantissa_error_max=9), Outcome.REJECT, Reason.TOPLOC_MISMATCH),
        (make_statistics(exponent_mismatches_mean=10), Outcome.REJECT, Reason.TOPLOC_MISMATCH),
        (make_statistics(exponent_mismatches_max=128), Outcome.REJECT, Reason.TOPLOC_MISMATCH),
        (make_statistics(mantissa_error_mean=11), Outcome.FRAUD, Reason.TOPLOC_MISMATCH),
        (make_statistics(exponent_mismatches_mean=39), Outcome.FRAUD, Reason.TOPLOC_MISMATCH),
    ],
)
def test_the_three_levels(statistics, outcome, reason):
    assert judge(statistics, RULES)[:2] == (outcome, reason)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"engines": ("torch", "vllm")}, "vllm"),
        ({"device_classes": ("cuda",)}, "cuda"),
        ({"max_tokens": 4097}, "4097"),
        ({"temperature": 0.6}, "temperature"),
        ({"calibration": make_calibration("0x" + "33" * 32)}, "another model"),
        (with_fraud_limits(mantissa_error_mean=MeanLimit(base=9)), "floor"),
        (with_fraud_limits(exponent_mismatches_mean=MeanLimit(base=37, spread=100)), "floor"),
        (with_fraud_limits(gap_trimmed_sum=SumLimit(burst=0.9, per_token=1)), "floor"),
        (with_fraud_limits(gap_trimmed_sum=SumLimit(burst=9, per_token=0)), "floor"),
    ],
)
def test_rules_that_could_slash_honest_work_only_reject_and_workers_refuse_them(changes, words):
    rules = RULES.model_copy(update=changes)
    assert judge(CHEAT, rules).outcome == Outcome.REJECT
    with pytest.raises(PrimeError, match=words):
        check_rules(rules)
    check_rules(rules.model_copy(update={"slash_bps": 0}))


def test_no_fraud_without_a_slash_share_or_on_a_prompt_longer_than_any_calibrated():
    check_rules(RULES)
    assert judge(CHEAT, RULES).outcome == Outcome.FRAUD
    assert judge(CHEAT, RULES.model_copy(update={"slash_bps": 0})).outcome == Outcome.REJECT
    assert judge(CHEAT.model_copy(update={"prompt_tokens": 4097}), RULES).outcome == Outcome.REJECT


def groups_until_cut_off(changed_tokens_per_group, limit):
    """Simulates groups of 512 tokens in which a changed token has a gap of 0.04 on average."""
    generator, bias = random.Random(0), Bias()
    for count in range(1, limit + 1):
        changed = sum(generator.random() < changed_tokens_per_group / 32 for _ in range(32))
        total = sum(generator.expovariate(25) for _ in range(changed))
        bias = bias.add(make_statistics(tokens=512, gap_sum=total), RULES)
        if bias.cause(RULES):
            return count
    return None


def test_a_steady_bias_costs_assignments_and_honest_noise_does_not():
    assert groups_until_cut_off(4, 5000) is None
    assert 5 < groups_until_cut_off(12, 5000) < 30


def test_certain_tokens_hide_no_bias_and_open_ones_are_allowed_more():
    def excess(chance):
        return Bias().add(summary([0.1] * 4 + [0.0] * 508, [proof()], chance), RULES).excess

    assert excess(chance=1) == pytest.approx(0.4)
    assert excess(chance=0.9) > excess(chance=0.5) > excess(chance=0.1) == 0


def test_one_wild_group_does_not_cost_assignments_and_a_clean_record_buys_no_credit():
    assert not Bias().add(CHEAT, RULES).cause(RULES)
    assert Bias().add(make_statistics(tokens=10**6), RULES) == Bias()


def accept(logprobs, **changes):
    fields = {"tokens": 64, "task_rewards": (1.0, 0.0), "rewards": (0.9, 0.0)} | changes
    verdict = Verdict(submission_hash="0x" + "44" * 32, outcome=Outcome.ACCEPT, **fields)
    return verdict, struct.pack(f"<{len(logprobs)}f", *logprobs)


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (accept([-1.0] * 64, tokens=65), "token counts"),
        (accept([-1.0] * 64, task_rewards=(1.0, 1.0)), "rewards"),
        (accept([-1.0] * 64, rewards=(0.9,)), "rewards"),
        (accept([-1.0] * 63), "per token"),
        (accept([-1.0] * 63 + [math.nan]), "finite"),
        (accept([-1.0] * 63 + [-3.0]), "differ by"),
        (accept([-1.3] * 64), "differ by"),
    ],
)
def test_an_audit_names_the_disagreement(second, words):
    assert words in compare_accepts(*accept([-1.0] * 64), *second, RULES)


def test_an_audit_allows_for_rounding():
    assert compare_accepts(*accept([-1.0] * 64), *accept([-1.04] * 63 + [-1.3]), RULES) is None


def test_an_audit_compares_the_tokens_that_both_replayed():
    first_half, second_half = [-1.0] * 32 + [math.nan] * 32, [math.nan] * 32 + [-1.0] * 32
    sampled = accept(first_half, sample=(0,))
    for other in (sampled, accept([-1.0] * 32 + [-9.0] * 32)):
        assert compare_accepts(*sampled, *other, RULES) is compare_accepts(*other, *sampled, RULES) is None
    assert "differ by" in compare_accepts(*sampled, *accept([-3.0] * 64), RULES)
    assert "finite" in compare_accepts(*sampled, *accept(second_half), RULES)
    assert "different completions" in compare_accepts(*sampled, *accept(second_half, sample=(1,)), RULES)
