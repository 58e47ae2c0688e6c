"""The CUDA paths against the CPU's. Needs no chain or peer-to-peer packages."""

from contextlib import closing
from importlib.util import find_spec
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

from prime_common.engines import choose_engine
from prime_common.policy import Policy, check_reference, generate, make_reference, replay
from prime_common.policy.generation.decoding import Decoding
from prime_common.policy.generation.stream import generate_all
from prime_common.policy.noise import add_noise, fuses_exactly, gumbel
from prime_common.policy.verifying.control import measure_rounding, measure_roundings
from prime_common.policy.verifying.replaying import replay_group, replay_turns
from prime_common.toploc import build_proofs_bytes
from prime_trainer.islands.exchange import dequantise, sum_bucket
from tests.support.models import random_model, random_sampling
from tests.support.noise import DIGEST, keys, noise_digest
from tests.support.turns import on, play

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two NVIDIA GPUs")
with_vllm = pytest.mark.skipif(find_spec("vllm") is None, reason='needs vLLM: pip install ".[vllm]"')

SAMPLINGS = [
    random_sampling(1, group_size=8),
    random_sampling(2, prompt_length=1100, max_tokens=70, stop_tokens=()),
    random_sampling(3, prompt_length=1, max_tokens=1),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("model") for _ in range(2)]
    for seed, path in enumerate(paths):
        random_model(path, seed=seed, num_hidden_layers=4, head_dim=64)
    return paths


def assert_honest(validator, groups):
    """Within bf16's noise. Other weights give gaps above 1 and over 100 exponent mismatches."""
    for sampling, group in zip(SAMPLINGS, groups, strict=True):
        replays = replay(validator, sampling, group)
        assert fmean(gap for replayed in replays for gap in replayed.gaps) < 0.05
        assert max(proof.exp_mismatches for replayed in replays for proof in replayed.proofs) <= 38


def test_noise_is_the_cpus_bit_for_bit():
    assert noise_digest("cuda") == DIGEST
    scores, own = torch.randn(300, 151_936), keys(range(300), range(300))
    assert torch.equal(add_noise(scores.cuda(), own.cuda()).cpu(), scores + gumbel(own, 151_936))


@pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
@pytest.mark.parametrize("vocabulary_size", [96, 49_152, 50_257, 151_936])
def test_the_noise_is_fused_also_on_rows_that_are_slices(vocabulary_size):
    assert fuses_exactly(vocabulary_size, torch.device("cuda:0"))
    padded, own = torch.randn(33, vocabulary_size + 5), keys(range(33), range(33))
    on_gpu = padded.cuda()
    add_noise(on_gpu[:, :vocabulary_size], own.cuda())
    add_noise(padded[:, :vocabulary_size], own)
    assert torch.equal(on_gpu.cpu(), padded)


def test_noise_does_not_wait_for_the_device():
    scores, own = torch.randn(8, 1000, device="cuda"), keys(range(8), range(8), "cuda")
    add_noise(scores, own)  # the first call uploads the table
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert add_noise(scores, own) is scores
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_proofs_are_the_cpus_even_with_ties():
    states = (torch.randn(70, 5120) * 4).round().bfloat16()
    assert build_proofs_bytes(states.cuda(), 32, 128, True) == build_proofs_bytes(states, 32, 128, True)


@pytest.mark.parametrize("gpus", [[0], pytest.param([1, 0], marks=two_gpus)])
@pytest.mark.parametrize("name", ["torch", pytest.param("vllm", marks=with_vllm)])
def test_a_cpu_validator_agrees_with_the_engine_before_and_after_a_reload(folders, name, gpus):
    engine = choose_engine(name, gpus, max_sequence_tokens=1200)
    try:
        for folder in folders:
            validator = Policy(folder)
            engine.load(folder)
            check_reference(make_reference(validator, SAMPLINGS[0].prompt_tokens), engine.generate)
            assert_honest(validator, engine.generate(SAMPLINGS))
    finally:
        engine.close()


@pytest.mark.parametrize("devices", [["cuda:0"], pytest.param(["cuda:0", "cuda:1"], marks=two_gpus)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gpu_validator_agrees_with_a_cpu_worker(folders, devices, dtype):
    assert_honest(Policy(folders[0], devices, dtype), generate(Policy(folders[0]), SAMPLINGS))


@pytest.mark.parametrize("name", ["torch", pytest.param("vllm", marks=with_vllm)])
def test_an_engine_is_about_as_noisy_as_the_control_beside_an_exact_replay_of_bf16_weights(folders, name):
    with closing(choose_engine(name, [0], max_sequence_tokens=1200)) as engine:
        engine.load(folders[0])
        (group,) = engine.generate(SAMPLINGS[1:2])
    exact = Policy(folders[0], ["cuda:0"], torch.float32)
    replayed = replay_group(exact, SAMPLINGS[1], dict(enumerate(group)), keep_states=True)
    on_cpu = replay(Policy(folders[0]), SAMPLINGS[1], group)
    assert replayed.replays[0].logprobs == pytest.approx(on_cpu[0].logprobs, abs=1e-3)
    error = fmean(proof.mant_err_mean for each in replayed.replays for proof in each.proofs)
    assert 0.4 < error / measure_rounding(exact, replayed).mantissa_error_mean < 1.5


@pytest.mark.parametrize("gpus", [[0], pytest.param([1, 0], marks=two_gpus)])
@pytest.mark.parametrize("name", ["torch", pytest.param("vllm", marks=with_vllm)])
def test_turns_on_a_kept_cache_pass_one_replay_before_and_after_a_reload(folders, name, gpus):
    first = random_sampling(4, prompt_length=100, group_size=8)
    with closing(choose_engine(name, gpus, max_sequence_tokens=1600)) as engine:
        for folder in folders:
            engine.load(folder)
            played = play(on(engine), first, 4, lambda rng: rng.choices(range(96), k=rng.choice([0, 5, 400])))
            assert name == "vllm" or engine.decoding.kept.tokens > 0
            exact = Policy(folder, [f"cuda:{gpu}" for gpu in gpus], torch.float32)
            turns = replay_turns(exact, [(sampling, dict(enumerate(group))) for sampling, group in played], True)
            for (sampling, group), turn, rounding in zip(played, turns, measure_roundings(exact, turns), strict=True):
                for ours, alone in zip(turn.replays, replay(Policy(folder), sampling, group), strict=True):
                    assert ours.logprobs == pytest.approx(alone.logprobs, abs=1e-3)
                proofs = [proof for each in turn.replays for proof in each.proofs]
                assert max(proof.exp_mismatches for proof in proofs) <= 38
                assert fmean(proof.mant_err_mean for proof in proofs) < 2 * rounding.mantissa_error_mean
                assert fmean(gap for each in turn.replays for gap in each.gaps) < 0.05


def test_running_out_of_memory_preempts_rows_and_gives_the_memory_back(folders):
    policy = Policy(folders[0], ["cuda:0"])
    before, held = generate(policy, SAMPLINGS), torch.cuda.memory_allocated()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**28) / total)
    try:
        large, stream = random_sampling(1, prompt_length=1500, group_size=256), Decoding(policy, 256)
        (group,) = generate_all(stream, [large])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert stream.memory_failures > 0
    assert fmean(gap for replayed in replay(Policy(folders[0]), large, group) for gap in replayed.gaps) < 0.05
    assert torch.cuda.memory_allocated() <= held + 2**20
    assert generate(policy, SAMPLINGS) == before


def test_an_islands_int8_sum_is_the_cpus():
    alone = SimpleNamespace(place=0, count=1, swap=torch.clone, gather=lambda row: row[None])
    change, sums = torch.randn(100_000, generator=torch.Generator().manual_seed(0)), []
    for device in ("cpu", "cuda"):
        residual = torch.zeros_like(change)
        sums.append(dequantise(sum_bucket(alone, change, 0.5, residual, torch.device(device)))[: len(change)])
        torch.testing.assert_close(sums[-1] + residual, change / 2)
    torch.testing.assert_close(*sums, rtol=0, atol=0.02)
