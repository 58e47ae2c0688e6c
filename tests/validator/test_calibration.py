import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from prime_common.engines.torch_engine import TorchEngine
from prime_common.errors import PrimeError
from prime_common.policy import Policy, generate, replay
from prime_common.policy.loading.base_model import write_base_model
from prime_common.protocol.calibration import Calibration
from prime_common.protocol.judging import apply_limits, check_rules, summarise
from prime_common.protocol.limits import fraud_floor
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.relative import SHIPPED_LIMITS, reject_limits
from prime_common.shardcast import content_hash
from prime_validator.calibration.fitting import fit
from prime_validator.calibration.samples import Sample, Samples, Setup
from prime_validator.cli import app
from tests.support.calibration import make_rounding, make_statistics
from tests.support.tiny import cached_tiny_model
from tests.validator.conftest import TINY_TASK
from tests.validator.scene import Scene


def samples(
    engine="torch", device_class="cpu", longest=64, replay_dtype="float32", count=12, rounding=None, **statistics
):
    setup = Setup(engine=engine, device_class=device_class, dtype="bfloat16", attention="sdpa")
    sample = Sample(
        setup=setup,
        replay_dtype=replay_dtype,
        longest_completion=longest,
        statistics=make_statistics(**statistics),
        rounding=rounding,
    )
    return Samples(model_hash="0x" + "11" * 32, temperature=1.0, samples=(sample,) * count)


def outcome(statistics, calibration):
    return apply_limits(statistics, calibration.reject, calibration.fraud, True).outcome


def test_a_calibration_covers_its_run_and_accepts_fresh_honest_bf16(tiny_calibration):
    scene = Scene(tiny_calibration)
    assert tiny_calibration.model_hash == content_hash(scene.folder)
    assert (tiny_calibration.dtypes, tiny_calibration.max_tokens) == (("bfloat16", "float32"), 12)
    check_rules(scene.terms.rules)
    samplings = [scene.sampling(seed) for seed in range(60)]
    groups = generate(Policy(scene.folder, dtype=torch.bfloat16), samplings)
    measured = [summarise(6, replay(scene.policy, *pair)) for pair in zip(samplings, groups, strict=True)]
    assert all(statistics.mantissa_error_mean > 0 for statistics in measured)
    assert {outcome(statistics, tiny_calibration) for statistics in measured} == {Outcome.ACCEPT}


def test_merged_limits_follow_the_noisiest_machine_and_cover_only_what_all_reached():
    quiet = samples(count=500, longest=512, mantissa_error_mean=1)
    noisy = samples(device_class="cuda", replay_dtype="bfloat16", mantissa_error_mean=4, gap_max=2, gap_sum=3)
    alone, merged = fit([quiet]), fit([quiet, noisy])
    assert (merged.device_classes, merged.max_tokens, merged.replay_dtype) == (("cpu", "cuda"), 64, "bfloat16")
    assert outcome(noisy.samples[0].statistics, alone) == Outcome.REJECT
    assert outcome(noisy.samples[0].statistics, merged) == Outcome.ACCEPT


def test_the_errors_of_short_groups_do_not_loosen_the_limit_on_long_ones():
    sizes = {16: 2.0, 64: 1.5, 256: 1.25, 4096: 1.125}
    limits = fit([samples(tokens=tokens, mantissa_error_mean=error) for tokens, error in sizes.items()])
    for tokens, error in (*sizes.items(), (10**6, 1.125)):
        assert 1.1 * error < limits.reject.mantissa_error_mean.at(tokens) < 1.2 * error


def test_more_samples_tighten_the_limit_on_steady_bias_towards_the_honest_rate():
    few, many = (fit([samples(count=count, choices=20, gap_sum=0.1, gap_max=0.1)]).bias for count in (12, 1200))
    assert 0.005 < many.per_choice < 0.0061 < few.per_choice


def test_a_quiet_task_does_not_tighten_the_bias_limit_below_a_noisy_ones_rate():
    noisy = samples(choices=20, gap_sum=0.1, gap_max=0.1)
    assert fit([noisy, samples(count=1000, choices=20)]).bias == fit([noisy]).bias


def test_a_setup_with_one_sample_is_covered():
    lone = samples(count=1, replay_dtype="bfloat16", mantissa_error_mean=4)
    assert outcome(lone.samples[0].statistics, fit([samples(), lone])) == Outcome.ACCEPT


def test_noiseless_samples_still_give_fraud_limits_at_the_floor():
    limits, floor = fit([samples()]).fraud, fraud_floor(1.0)
    assert limits.gap_trimmed_sum == floor.gap_trimmed_sum
    assert limits.mantissa_error_mean.base == floor.mantissa_error_mean.base


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([samples(count=11)], "11 groups"),
        ([samples(count=0)], "0 groups"),
        ([samples(), samples("vllm", "cuda")], "'torch' on 'cuda'"),
        ([samples(), samples().model_copy(update={"temperature": 0.6})], "different models or temperatures"),
    ],
)
def test_samples_that_cannot_support_limits_are_refused(parts, words):
    with pytest.raises(PrimeError, match=words):
        fit(parts)


def test_the_command_measures_saves_and_merges(tmp_path):
    out, saved = tmp_path / "limits.json", tmp_path / "samples.json"
    measure = f"--model {cached_tiny_model()} --dataset {TINY_TASK} --group-size 2 --max-tokens 12 --groups 12"
    first = CliRunner().invoke(app, f"calibrate --out {out} {measure} --samples {saved}", catch_exceptions=False)
    assert "12 honest groups" in first.stdout
    second = CliRunner().invoke(app, f"calibrate --out {out} --merge {saved} --merge {saved} --json")
    assert json.loads(second.stdout)["groups"] == Calibration.decode(out.read_bytes()).groups == 24


def test_ratios_widen_only_where_a_platform_needs_it_and_merge_across_models():
    assert fit([samples()]).relative is None
    quiet = samples(rounding=make_rounding(), mantissa_error_mean=1.2)
    assert fit([quiet]).relative.ratios == SHIPPED_LIMITS.ratios
    noisy = samples("vllm", "cuda", rounding=make_rounding(), mantissa_error_mean=3)
    limits = fit([quiet, noisy.model_copy(update={"model_hash": "0x" + "22" * 32, "temperature": 0.6})]).relative
    assert limits.platforms == ("torch/cpu", "vllm/cuda")
    assert 3.6 < reject_limits(limits.ratios, make_rounding()).mantissa_error_mean.at(64) < 3.9
    assert limits.ratios.gap_max == SHIPPED_LIMITS.ratios.gap_max


@pytest.mark.parametrize(("changes", "words"), [({"count": 11}, "11 groups"), ({"gap_max": 9}, "cannot explain")])
def test_too_few_groups_or_a_broken_engine_give_no_ratios(changes, words):
    with pytest.raises(PrimeError, match=words):
        fit([samples("vllm", "cuda", rounding=make_rounding(), **changes)])


def test_a_stopped_calibration_goes_on_from_its_saved_groups(tmp_path, monkeypatch):
    config, generated, generate = tmp_path / "run.toml", [], TorchEngine.generate
    run = f'model = "{cached_tiny_model()}"\ngroup_size = 2\nmax_tokens = 20\nmax_prompt_tokens = 30'
    config.write_text(f'[run]\n{run}\n[data]\nsources = ["{TINY_TASK}"]\n')

    def fail_once(engine, samplings):
        generated.append(len(samplings))
        if len(generated) == 3:
            raise PrimeError("Out of memory.")
        return generate(engine, samplings)

    monkeypatch.setattr(TorchEngine, "generate", fail_once)
    command = f"calibrate --out {tmp_path}/out.json --config {config} --groups 12"
    assert CliRunner().invoke(app, command).exit_code == 1
    assert "also permits torch/cuda" in CliRunner().invoke(app, command, catch_exceptions=False).stdout
    assert sum(generated) == 12 + generated[2]
    calibration = Calibration.decode((tmp_path / "out.json").read_bytes())
    assert (calibration.relative.groups, calibration.max_prompt_tokens, calibration.max_tokens) == (12, 30, 20)
    assert {path.name for path in tmp_path.iterdir()} == {"run.toml", "out.json"}


def test_an_engine_that_cannot_run_here_is_refused_before_any_work(tmp_path):
    command = f"calibrate --out {tmp_path}/out --model absent --dataset {TINY_TASK} --engine torch --engine llama"
    with pytest.raises(PrimeError, match="no engine 'llama'"):
        CliRunner().invoke(app, command, catch_exceptions=False)


def test_the_base_model_of_an_fp32_copy_has_the_same_weights_and_no_stray_files(tmp_path):
    tiny = cached_tiny_model()
    assert content_hash(write_base_model(str(tiny), tmp_path / "same")) == content_hash(tiny)
    weights = load_file(tiny / "model.safetensors")
    save_file({name: weight.float() for name, weight in weights.items()}, tmp_path / "same" / "model.safetensors")
    (tmp_path / "same" / "trainer_state.json").write_text("{}")
    assert content_hash(write_base_model(str(tmp_path / "same"), tmp_path / "rounded")) == content_hash(tiny)
