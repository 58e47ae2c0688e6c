import threading

import pytest
import torch

from prime_common.errors import PrimeError
from prime_common.policy import Cancelled, OutOfMemory, Policy, generate
from prime_common.policy.families import FAMILIES
from prime_common.policy.noise import completion_key, gumbel, row_keys
from prime_common.toploc import verify_proofs_bytes
from tests.support.models import VOCABULARY, random_model, random_sampling

VARIANTS = {
    **{kind: {"kind": kind, **family.debug_options} for kind, family in FAMILIES.items()},
    "llama3 positions": {
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
        }
    },
    "qwen2 with packed biases": {"kind": "qwen2", "hidden_size": 512},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    random_model(path)
    return path


@pytest.fixture(scope="module")
def policy(folder):
    return Policy(folder)


@torch.no_grad()
def assert_plainly_sampled(model, sampling, group):
    """Checks each completion alone, with transformers' own attention and no cache."""
    assert len(group) == sampling.group_size
    for index, completion in enumerate(group):
        tokens, length = completion.tokens, len(completion.tokens)
        output = model(torch.tensor([sampling.context(index) + tokens[:-1]]), output_hidden_states=True)
        hidden, logits = output.hidden_states[-1][0, -length:], output.logits[0, -length:]
        keys = row_keys(torch.full((length,), completion_key(sampling.seed, index)), torch.arange(length))
        scores = logits / sampling.temperature + gumbel(keys, VOCABULARY)
        assert tuple(scores.argmax(1).tolist()) == tokens
        assert not set(tokens[:-1]) & set(sampling.stop_tokens)
        assert tokens[-1] in sampling.stop_tokens or length == sampling.max_tokens
        for result in verify_proofs_bytes(hidden, completion.proofs, 32, 128, skip_prefill=True):
            assert result.exp_mismatches <= 2
            assert result.mant_err_median == 0


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_mixed_batch_samples_what_transformers_computes_for_each_row_alone(tmp_path, variant):
    twin = random_model(tmp_path, **VARIANTS[variant])
    samplings = [
        random_sampling(1, prompt_length=1),
        random_sampling(2, prompt_length=300, group_size=2, temperature=1.3),  # spans two blocks
        random_sampling(3, prompt_length=11, group_size=3, max_tokens=70, stop_tokens=()),
        random_sampling(4, group_size=1, max_tokens=1),
    ]
    groups = generate(Policy(tmp_path), samplings)
    assert len({len(completion.tokens) for group in groups for completion in group}) > 3
    for sampling, group in zip(samplings, groups, strict=True):
        assert_plainly_sampled(twin, sampling, group)


def test_tokens_depend_on_the_seed_but_not_on_the_batch_or_the_kernel(policy, folder):
    def tokens(group):
        return [completion.tokens for completion in group]

    sampling = random_sampling(1)
    alone = tokens(generate(policy, [sampling])[0])
    assert len(set(alone)) == sampling.group_size
    assert tokens(generate(policy, [random_sampling(2, prompt_length=20), sampling])[1]) == alone
    assert tokens(generate(Policy(folder, attention="eager"), [sampling])[0]) == alone
    assert tokens(generate(policy, [sampling.model_copy(update={"seed": "0x" + "ab" * 32})])[0]) != alone


def test_greedy_generation_matches_transformers_and_needs_no_proofs(tmp_path):
    twin = random_model(tmp_path)
    sampling = random_sampling(1, group_size=1, max_tokens=12, stop_tokens=())
    ((completion,),) = generate(Policy(tmp_path), [sampling], greedy=True, proofs=False)
    expected = twin.generate(torch.tensor([sampling.prompt_tokens]), max_new_tokens=12, eos_token_id=VOCABULARY)
    assert list(completion.tokens) == expected[0, -12:].tolist()
    assert completion.proofs == ()


def test_each_prompt_and_each_unfinished_row_is_computed_once(policy, monkeypatch):
    computed, forward = [], policy.forward
    monkeypatch.setattr(
        policy, "forward", lambda tokens, *rest: computed.append(tokens.numel()) or forward(tokens, *rest)
    )
    groups = generate(policy, [random_sampling(1, prompt_length=30), random_sampling(2, prompt_length=9)])
    assert sum(computed) == 39 + sum(len(completion.tokens) - 1 for group in groups for completion in group)


def test_cancelling_stops_within_a_step(policy, monkeypatch):
    cancel, calls, forward = threading.Event(), [], policy.forward

    def cancelling(*arguments):
        calls.append(None)
        if len(calls) == 3:
            cancel.set()
        return forward(*arguments)

    monkeypatch.setattr(policy, "forward", cancelling)
    with pytest.raises(Cancelled):
        generate(policy, [random_sampling(1, stop_tokens=())], cancel=cancel)
    assert len(calls) == 3


def test_a_failed_allocation_is_reported_and_the_policy_still_works(policy, monkeypatch):
    before = generate(policy, [random_sampling(1)])
    with monkeypatch.context() as patch:
        patch.setattr(policy, "logits", lambda _: torch.empty(2**60, dtype=torch.uint8))
        with pytest.raises(OutOfMemory, match="a single completion"):
            generate(policy, [random_sampling(1)])
    assert generate(policy, [random_sampling(1)]) == before


def test_a_prompt_outside_the_vocabulary_is_refused(policy):
    with pytest.raises(PrimeError, match="outside the model's 96 ids"):
        generate(policy, [random_sampling(1, prompt_tokens=(VOCABULARY,))])
