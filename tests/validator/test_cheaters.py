import shutil

import pytest
from safetensors.torch import load_file, save_file

from prime_common.policy import Policy, check_reference, generate, make_reference, replay
from prime_common.protocol.payload import decode_payload, encode_payload
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.replayer import Replayer
from prime_devnet.cheaters import KINDS
from prime_devnet.cheaters.engine import Withholder, make_engine
from tests.validator.scene import Scene


@pytest.fixture(scope="module", params=["relative", "fixed"])
def scene(tiny_calibration, request):
    return Scene(tiny_calibration if request.param == "fixed" else None)


def findings(scene, kind, groups=4):
    """A cheater's groups after its first. They are well-formed, so only a replay can refuse them."""
    engine, replayer = make_engine(kind, "auto", []), Replayer(scene.terms.rules, ["cpu"])
    engine.load(scene.folder)
    samplings = [scene.sampling(seed) for seed in range(groups + 1)]
    for sampling, group in list(zip(samplings, engine.generate(samplings), strict=True))[1:]:
        replayer.load(scene.folder, scene.terms.rules.model.hash)
        yield replayer.examine(sampling, decode_payload(encode_payload(group), sampling, scene.terms.rules.model))


@pytest.mark.parametrize("kind", ["wrong-model", "int4", "wrong-prompt", "replay", "garbage"])
def test_other_weights_prompts_or_work_are_fraud(scene, kind):
    assert {finding.judgement.outcome for finding in findings(scene, kind)} == {Outcome.FRAUD}


@pytest.mark.parametrize("kind", ["prefill", "resample", "truncate"])
def test_sampling_replay_convicts_what_has_perfect_proofs(scene, kind):
    for finding in findings(scene, kind):
        assert finding.statistics.mantissa_error_mean < 0.05
        assert finding.judgement[:2] == (Outcome.FRAUD, Reason.SAMPLING_MISMATCH)


@pytest.mark.parametrize("kind", ["fp8", "edit-answer", "temperature"])
def test_mild_cheats_are_refused(scene, kind):
    assert Outcome.ACCEPT not in {finding.judgement.outcome for finding in findings(scene, kind)}


@pytest.mark.parametrize(("kind", "honest_proofs"), [("int8", False), ("int8-prefill", True)])
def test_int8_is_too_near_bf16_to_be_called_fraud(scene, kind, honest_proofs):
    found = list(findings(scene, kind, groups=12))
    assert Outcome.FRAUD not in {finding.judgement.outcome for finding in found}
    assert sum(finding.statistics.gap_sum for finding in found) > 0
    assert all((finding.statistics.mantissa_error_mean < 0.05) == honest_proofs for finding in found)


@pytest.mark.parametrize("kind", KINDS)
def test_every_cheater_passes_the_workers_self_check(scene, kind):
    engine = make_engine(kind, "auto", [])
    engine.load(scene.folder)
    check_reference(make_reference(scene.policy, scene.sampling().prompt_tokens), engine.generate)


def test_the_withholder_sends_only_its_longer_groups_unchanged(scene):
    short, full = scene.work(scene.sampling(max_tokens=2)), scene.work(scene.sampling())
    withhold = Withholder()
    assert [withhold(None, group, None) for group in (short, full, short)] == [None, encode_payload(full), None]
    assert max(gap for each in replay(scene.policy, scene.sampling(), full) for gap in each.gaps) < 1e-3


def test_a_stale_policy_is_the_one_seen_before_also_when_a_lease_goes_back(scene, tmp_path):
    def work_of(version):
        return generate(Policy(tmp_path / str(version)), [scene.sampling()])

    for version in range(3):
        path = shutil.copytree(scene.folder, tmp_path / str(version)) / "model.safetensors"
        save_file({name: weight * (1 + version / 8) for name, weight in load_file(path).items()}, path)
    assert work_of(0) != work_of(1) != work_of(2)
    engine = make_engine("stale-policy", "auto", [])
    for leased, run in [(0, 0), (1, 0), (1, 0), (2, 1), (1, 0), (2, 1)]:
        engine.load(tmp_path / str(leased))
        assert engine.generate([scene.sampling()]) == work_of(run)
