import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from prime_common.levels import Level
from prime_common.policy import Policy, generate
from prime_common.policy.prefill import completion_states
from prime_common.protocol.judging import judge
from prime_common.protocol.reasons import Outcome
from prime_common.replayer import Replayer
from tests.support.calibration import make_rounding, make_statistics
from tests.validator.scene import Scene


@pytest.fixture(scope="module")
def scene():
    return Scene()


def loaded(scene, folder=None, version="0"):
    replayer = Replayer(scene.terms.rules, ["cpu"])
    replayer.load(folder or scene.folder, version)
    return replayer


def work(scene, folder=None, seeds=range(1), dtype=torch.bfloat16):
    samplings = list(map(scene.sampling, seeds))
    return list(zip(samplings, generate(Policy(folder or scene.folder, dtype=dtype), samplings), strict=True))


def changed(scene, folder, change):
    weights = load_file(shutil.copytree(scene.folder, folder) / "model.safetensors")
    save_file({name: change(name, w.float()).bfloat16() for name, w in weights.items()}, folder / "model.safetensors")
    return folder


def test_an_honest_bf16_worker_is_as_far_from_the_exact_replay_as_the_control(scene):
    replayer = loaded(scene)
    found = [replayer.examine(*pair) for pair in work(scene, seeds=range(40))]
    assert {each.judgement.outcome for each in found} == {Outcome.ACCEPT}
    assert all(0.7 < each.statistics.mantissa_error_mean / each.rounding.mantissa_error_mean < 1.3 for each in found)
    expected = sum(each.rounding.gap_expected for each in found)
    assert 0.5 * expected < sum(each.statistics.gap_sum for each in found) < 1.5 * expected


@pytest.mark.parametrize("kind", ["relative", "fixed"])
def test_a_constant_added_to_all_logits_does_not_frame_an_honest_worker(tiny_calibration, kind, tmp_path):
    scene = Scene(tiny_calibration if kind == "fixed" else None)
    ((sampling, group),) = work(scene)
    with torch.inference_mode():
        tokens = [completion.tokens for completion in group]
        states = completion_states(scene.policy, sampling.prompt_tokens, tokens)
    states = torch.cat(states)
    direction = torch.linalg.solve(states.T @ states + torch.eye(states.shape[1]), states.sum(0))
    hostile = changed(
        scene, tmp_path / "m", lambda name, weight: weight + 1000 * direction if "head" in name else weight
    )
    replayer = loaded(scene, hostile)
    found = [replayer.examine(*pair) for pair in work(scene, hostile, range(8))]
    by_the_true_weights = [judge(each.statistics, scene.terms.rules, make_rounding()).outcome for each in found]
    assert by_the_true_weights.count(Outcome.FRAUD) >= 4
    assert {each.judgement.outcome for each in found} == {Outcome.REJECT if kind == "fixed" else Outcome.ACCEPT}


def test_most_honest_groups_need_no_control_and_every_refused_one_gets_it(scene):
    replayer, level = loaded(scene), Level(random.Random(0))
    pairs = work(scene, seeds=range(30))
    measured = [replayer.examine(*pair, level=level).rounding.measured for pair in pairs]
    assert measured[:4] == [True] * 4
    assert sum(measured) < 10
    assert replayer.examine(*pairs[5], level=level, closely=True).rounding.measured
    before = level.estimate(make_statistics())
    for cheat in ("fp8", "garbage"):
        found = replayer.examine(sampling := scene.sampling(), scene.work(sampling, cheat), level=level)
        assert found.judgement.outcome is not Outcome.ACCEPT
        assert found.rounding.measured
    assert level.estimate(make_statistics()) == before
    assert loaded(scene, version="1").examine(*pairs[5], level=level).rounding.measured


def test_the_level_expects_gaps_in_proportion_to_a_groups_choices():
    level = Level()
    for expected in (0.1, 0.3):
        level.add("0", make_statistics(choices=100), make_rounding(gap_expected=expected))
    estimate = level.estimate(make_statistics(choices=50))
    assert (estimate.gap_expected, estimate.mantissa_error_mean) == pytest.approx((0.1, 1.2))


def test_part_of_a_group_replays_as_it_does_in_the_whole(scene):
    ((sampling, group),) = work(scene)
    whole, part = (loaded(scene).examine(sampling, group, only=only).group.replays for only in (None, [5, 2]))
    for ours, theirs in zip(part, (whole[5], whole[2]), strict=True):
        assert ours.gaps + ours.logprobs == pytest.approx(theirs.gaps + theirs.logprobs, abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_work_of_the_version_before_passes_the_replay_and_shows_in_its_slope(scene, tmp_path, dtype):
    torch.manual_seed(0)
    newer = changed(scene, tmp_path / "m", lambda _, weight: weight * (1 + 0.002 * torch.randn_like(weight)))
    replayer, earlier = loaded(scene, newer), loaded(scene, version="before")
    for folder, slope in ((newer, 0), (scene.folder, 1)):
        for pair in work(scene, folder, range(3), dtype):
            found = replayer.examine(*pair)
            assert found.judgement.outcome is Outcome.ACCEPT
            assert earlier.compare(found.group).slope == pytest.approx(slope, abs=0.35)


def test_a_step_that_changes_nothing_gives_no_staleness(scene):
    ((sampling, group),) = work(scene)
    replayer = loaded(scene)
    assert replayer.compare(replayer.examine(sampling, group, only=[0]).group) is None


def test_a_gpu_that_may_replay_in_bf16_calls_nothing_fraud_before_an_exact_replay(tiny_calibration, tmp_path):
    """A constant this large makes all bf16 logits equal, in the replay and in its controls alike."""
    scene = Scene(tiny_calibration.model_copy(update={"replay_dtype": "bfloat16"}))

    def swamp(name, weight):
        if "head" in name:
            weight[:, 0] = 2.0**18
        return weight

    hostile = changed(scene, tmp_path / "m", swamp)
    replayer = loaded(scene, hostile)
    replayer._policy.device_class = "cuda"
    for pair in work(scene, hostile, range(2), torch.float32):
        assert replayer.examine(*pair).judgement.outcome is not Outcome.FRAUD
    replayer.load(scene.folder, "1")
    sampling = scene.sampling()
    assert replayer.examine(sampling, scene.work(sampling, "garbage")).judgement.outcome is Outcome.FRAUD


def test_validators_that_share_a_seed_test_the_same_completions_for_staleness(scene, tmp_path, monkeypatch):
    monkeypatch.setattr("prime_common.replayer._STALE_TEST_PROOFS", 2)
    ((sampling, group),) = work(scene)
    replayer, before = loaded(scene), changed(scene, tmp_path / "m", lambda _, weight: 1.01 * weight)
    found = replayer.examine(sampling, group)
    replayer.load(before, "before")
    first, again, other = (replayer.compare(found.group, seed) for seed in "aab")
    assert first == again != other
