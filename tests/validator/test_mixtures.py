"""A mixture's work before the real checker: honest workers with a GPU's noise, and each kind of cheater."""

import pytest
import torch

from prime_common.errors import PrimeError
from prime_common.levels import Level
from prime_common.policy import generate
from prime_common.protocol.judging import check_rules, judge, may_slash
from prime_common.protocol.payload import decode_payload, encode_payload
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.replayer import Replayer
from prime_devnet.cheaters.cheat import Cheat
from prime_devnet.cheaters.routes import OtherExperts, forge_routes
from prime_validator.calibration.fitting import fit
from prime_validator.calibration.measuring import collect_samples
from prime_validator.calibration.ratios import fit_relative
from tests.validator.scene import Scene


@pytest.fixture(scope="module")
def scene():
    return Scene(mixture=True)


@pytest.fixture(scope="module")
def replayer(scene):
    replayer = Replayer(scene.terms.rules, ["cpu"])
    replayer.load(scene.folder, scene.terms.rules.model.hash)
    return replayer


def examine(scene, replayer, sampling, group, **options):
    model = scene.terms.rules.model
    return replayer.examine(sampling, decode_payload(encode_payload(group, model.experts), sampling, model), **options)


def cheat(scene, replayer, kind):
    """Its groups after the first."""
    worker, samplings = Cheat(kind, scene.policy), [scene.sampling(seed) for seed in range(4)]
    worker.load(scene.folder)
    groups = zip(samplings, worker.generate(samplings), strict=True)
    return [examine(scene, replayer, *each) for each in groups][1:]


def test_honest_bf16_work_is_accepted_though_its_near_ties_fall_otherwise(scene, replayer):
    samplings, level = [scene.sampling(seed) for seed in range(16)], Level()
    groups = zip(samplings, generate(scene.policy.variant(torch.bfloat16), samplings), strict=True)
    found = [examine(scene, replayer, *each, level=level) for each in groups]
    assert {each.judgement.outcome for each in found} == {Outcome.ACCEPT}
    assert any(each.statistics.routes.gap_max > 0 for each in found)
    assert any(not each.rounding.measured for each in found)


def test_other_experts_are_refused_by_name_though_proofs_and_tokens_fit_them(scene, replayer):
    fewer, other, _ = cheat(scene, replayer, "forge-routes")
    assert other.judgement[:2] == (Outcome.REJECT, Reason.ROUTE_MISMATCH)
    assert other.statistics.mantissa_error_mean < 0.05 and other.statistics.gap_max < 1e-3
    assert fewer.judgement.outcome is Outcome.FRAUD


def test_a_prompts_routes_are_checked_and_count_once(scene, replayer):
    sampling = scene.sampling(max_tokens=1)
    (forged,) = generate(forge_routes(scene.policy, OtherExperts), [sampling])
    for only in (None, [3]):
        found = examine(scene, replayer, sampling, forged, only=only)
        assert found.judgement.reason is Reason.ROUTE_MISMATCH
        assert found.statistics.routes.positions == len(sampling.prompt_tokens)


def test_many_small_gaps_are_refused_by_their_sum(scene, replayer):
    found = examine(scene, replayer, scene.sampling(), scene.work(scene.sampling()))
    gap, positions = found.rounding.route_unit, found.statistics.routes.positions
    for count, outcome in ((1, Outcome.ACCEPT), (positions, Outcome.REJECT)):
        routes = found.statistics.routes.model_copy(update={"gap_max": gap, "gap_sum": count * gap})
        statistics = found.statistics.model_copy(update={"routes": routes})
        assert judge(statistics, scene.terms.rules, found.rounding).outcome is outcome


@pytest.mark.parametrize("kind", ["wrong-model", "int4", "prefill", "wrong-prompt", "replay", "garbage", "truncate"])
def test_other_cheaters_send_sound_routes_and_are_refused(scene, replayer, kind):
    outcomes = {each.judgement.outcome for each in cheat(scene, replayer, kind)}
    assert Outcome.FRAUD in outcomes and Outcome.ACCEPT not in outcomes


def test_turns_replayed_together_each_answer_for_their_own_routes(scene, replayer):
    first = scene.sampling(1, max_tokens=3)
    (opening,) = generate(scene.policy, [first])
    second = scene.sampling(2, max_tokens=3, prefixes=tuple(each.tokens for each in opening))
    (forged,), (honest,) = (generate(it, [second]) for it in (forge_routes(scene.policy, OtherExperts), scene.policy))
    turns = [(first, opening), (second, forged), (second, honest)]
    found = replayer.examine_turns(turns)
    assert [each.judgement.reason for each in found] == [None, Reason.ROUTE_MISMATCH, None]
    for together, turn in zip(found, turns, strict=True):
        alone = replayer.examine(*turn).statistics.routes
        assert together.statistics.routes.model_dump() == pytest.approx(alone.model_dump(), abs=1e-3)


def test_rules_that_misdescribe_the_experts_give_no_verdict(scene):
    rules = scene.terms.rules
    experts = rules.model.experts.model_copy(update={"layers": 1, "chosen": 4})
    replayer = Replayer(
        rules.model_copy(update={"model": rules.model.model_copy(update={"experts": experts})}), ["cpu"]
    )
    replayer.load(scene.folder, rules.model.hash)
    with pytest.raises(PrimeError, match="do not describe this model's experts"):
        replayer.examine(scene.sampling(), scene.work(scene.sampling()))


def test_an_engine_may_be_slashed_on_a_mixture_only_if_it_was_measured_on_one(scene):
    shape = {"temperature": 1.0, "group_size": 2, "max_tokens": 6, "groups": 12}
    measured = collect_samples(scene.folder, [scene.sampling().prompt_tokens], **shape)
    setup = measured.samples[0].setup.model_copy(update={"engine": "vllm"})
    samples = tuple(each.model_copy(update={"setup": setup}) for each in measured.samples)
    calibration = fit([measured.model_copy(update={"samples": samples})])
    rules = scene.terms.rules.model_copy(update={"engines": ("torch", "vllm"), "limits": calibration.relative})
    assert may_slash(rules)
    dense = rules.model_copy(update={"limits": rules.limits.model_copy(update={"mixture_platforms": None})})
    assert not may_slash(dense)
    with pytest.raises(PrimeError, match="not measured on vllm/cpu with a mixture"):
        check_rules(dense)
    with pytest.raises(PrimeError, match="only fixed limits"):
        check_rules(rules.model_copy(update={"limits": None, "calibration": calibration}))
    # Merged with a dense model's groups, in either order
    figures = (each.statistics.model_copy(update={"routes": None}) for each in samples)
    others = [each.model_copy(update={"statistics": own}) for each, own in zip(samples, figures, strict=True)]
    assert fit_relative([*others, *samples]).mixture_platforms == ("vllm/cpu",)
    with pytest.raises(PrimeError, match="1 groups of vllm/cpu on a mixture"):
        fit_relative([samples[0], *others])


def test_a_run_whose_routes_would_not_fit_a_frame_is_refused(scene):
    check_rules(scene.terms.rules.model_copy(update={"max_tokens": 2**23}))
    with pytest.raises(PrimeError, match="could take 257 MiB, and the most is 256"):
        check_rules(scene.terms.rules.model_copy(update={"max_tokens": 2**24}))
