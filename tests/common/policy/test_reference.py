"""The part of the reference check that covers the LM head and the noise. Each fault leaves the hidden state right."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from prime_common.engines.torch_engine import TorchEngine
from prime_common.errors import PrimeError
from prime_common.policy import Policy, ReferenceMismatch, check_reference, generate, make_reference
from prime_common.policy.generation import roster
from prime_common.policy.loading.folder import EMBEDDINGS, HEAD
from prime_common.policy.prefill import completion_states
from prime_common.policy.verifying.reference import MAX_MEAN_GAP, is_reference_check, measure_mean_gap
from prime_common.protocol.group import Reference
from tests.support.tiny import tiny_model, tiny_sampling  # noqa: F401


@pytest.fixture(scope="module")
def policy(tiny_model):  # noqa: F811
    return Policy(tiny_model)


@pytest.fixture(params=range(3))
def prompt(tiny_model, request):  # noqa: F811
    return tiny_sampling(tiny_model, request.param).prompt_tokens


@pytest.fixture
def with_head(tiny_model, tmp_path):  # noqa: F811
    def write(change):
        folder = shutil.copytree(tiny_model, tmp_path / "changed")
        weights, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
        weights[HEAD] = change(weights.get(HEAD, weights[EMBEDDINGS]).float()).bfloat16()
        save_file(weights, folder / "next", {"format": "pt"})
        (folder / "next").replace(folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
        return Policy(folder)

    return write


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_honest_engines_pass_with_room_to_spare(policy, prompt, dtype):
    reference = Reference.decode(make_reference(policy, prompt).encode())
    assert measure_mean_gap(reference, partial(generate, policy.variant(dtype))) < MAX_MEAN_GAP / 4


def test_a_constant_added_to_all_logits_stops_bf16_and_not_fp32(policy, prompt, with_head):
    with torch.inference_mode():
        (states,) = completion_states(policy, prompt[:3], [(*prompt[3:], 0)])
    mean = states.mean(0)
    hostile = with_head(lambda head: head + 250 * mean / mean.dot(mean))
    reference = make_reference(hostile, prompt)
    check_reference(reference, partial(generate, hostile))
    with pytest.raises(ReferenceMismatch, match="too coarse"):
        check_reference(reference, partial(generate, hostile.variant(torch.bfloat16)))


def test_a_wrong_head_is_found(policy, prompt, with_head):
    wrong = with_head(lambda head: head.roll(1, dims=0))
    with pytest.raises(ReferenceMismatch, match="LM head or its sampling noise"):
        check_reference(make_reference(policy, prompt), partial(generate, wrong))


@pytest.mark.parametrize("noise", ["other", "none"])
def test_wrong_noise_is_found(policy, prompt, monkeypatch, noise):
    monkeypatch.setattr(roster, "completion_key", lambda _, index: index)
    with pytest.raises(ReferenceMismatch, match="LM head or its sampling noise"):
        check_reference(make_reference(policy, prompt), partial(generate, policy, greedy=noise == "none"))


def test_the_check_is_small_and_can_be_told_from_an_assignment(policy, tiny_model):  # noqa: F811
    assignment, asked = tiny_sampling(tiny_model, max_tokens=1), []
    reference = make_reference(policy, assignment.prompt_tokens)
    check_reference(reference, lambda samplings: asked.extend(samplings) or generate(policy, samplings))
    assert [is_reference_check(sampling) for sampling in (*asked, assignment)] == [True] * 5 + [False]
    assert len(reference.encode()) - len(reference.model_copy(update={"logits": None}).encode()) < 1000


def test_an_engine_checks_a_reference_in_one_pass_over_its_prompt(policy, prompt, tiny_model, monkeypatch):  # noqa: F811
    engine, reference, passes = TorchEngine(), make_reference(policy, prompt), []
    engine.load(tiny_model)
    forward = engine.policy.forward
    monkeypatch.setattr(engine.policy, "forward", lambda *inputs: passes.append(inputs[0].numel()) or forward(*inputs))
    check_reference(reference, engine.generate)
    assert passes in ([len(prompt)], [len(prompt) + 1])


def test_a_prompt_of_one_token_has_a_reference(policy):
    check_reference(make_reference(policy, [5]), partial(generate, policy))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt_length": 99}, "past the end"),
        ({"below_best": [0]}, "one logit"),
        ({"tokens": [0, 2**40]}, "less"),
    ],
)
def test_malformed_logits_are_refused_by_name(policy, change, message):
    content = json.loads(make_reference(policy, [5, 6, 7]).encode())
    content["logits"][0] |= change
    with pytest.raises(PrimeError, match=message):
        check_reference(Reference.decode(json.dumps(content)), partial(generate, policy))
