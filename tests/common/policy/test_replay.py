from statistics import fmean

import pytest
import torch

from prime_common.errors import PrimeError
from prime_common.policy import (
    Policy,
    ReferenceMismatch,
    check_reference,
    generate,
    make_reference,
    prefill,
    prove,
    replay,
)
from prime_common.policy.families import FAMILIES
from prime_common.policy.packing import Pack
from prime_common.policy.verifying import replaying
from prime_common.protocol.group import Completion, Reference
from prime_common.toploc import ProofError
from tests.support.models import VOCABULARY, random_model, random_sampling


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def twin(folder):
    return random_model(folder)


@pytest.fixture(scope="module")
def policy(twin, folder):
    return Policy(folder)


@pytest.fixture(scope="module")
def other_policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    random_model(folder, seed=1)
    return Policy(folder)


def plain_logprobs(model, prompt, tokens, temperature=1):
    logits = model(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, -len(tokens) :] / temperature
    return logits.log_softmax(1)[range(len(tokens)), tokens]


@pytest.mark.parametrize(
    "shape",
    [
        {"prompt_length": 1, "group_size": 16},
        {"prompt_length": 600, "max_tokens": 1},
        {"prompt_length": 300, "max_tokens": 290, "stop_tokens": (), "group_size": 2},
    ],
)
def test_honest_work_has_no_gap_and_the_log_probabilities_of_transformers(policy, twin, shape):
    sampling = random_sampling(1, **shape)
    (group,) = generate(policy, [sampling])
    for completion, replayed in zip(group, replay(policy, sampling, group), strict=True):
        assert replayed.gaps == pytest.approx([0] * len(completion.tokens), abs=1e-4)
        expected = plain_logprobs(twin, sampling.prompt_tokens, completion.tokens, sampling.temperature)
        assert replayed.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
        assert len(replayed.proofs) == len(completion.proofs)
        assert all(proof.exp_mismatches <= 2 and proof.mant_err_median == 0 for proof in replayed.proofs)


def test_short_completions_compute_what_they_share_once(policy, twin, monkeypatch):
    tokens, sampling, widths = [(5, 6, 7, 8), (9,), (5, 6), (5, 6, 7, 8), (5, 4, 7, 8)], random_sampling(1), []
    group, forward = prove(policy, sampling.prompt_tokens, tokens), policy.forward
    monkeypatch.setattr(policy, "forward", lambda *given: widths.append(given[0].shape[1]) or forward(*given))
    for own, replayed in zip(tokens, replay(policy, sampling, group), strict=True):
        expected = plain_logprobs(twin, sampling.prompt_tokens, own, sampling.temperature)
        assert replayed.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert widths == [len(sampling.prompt_tokens) + 5]


def test_an_edited_token_has_a_gap_even_under_honest_proofs(policy):
    sampling = random_sampling(1, group_size=1, stop_tokens=())
    tokens = generate(policy, [sampling])[0][0].tokens
    edited = prove(policy, sampling.prompt_tokens, [(*tokens[:-1], (tokens[-1] + 1) % VOCABULARY)])
    (replayed,) = replay(policy, sampling, edited)
    assert max(replayed.gaps[:-1]) == 0
    assert replayed.gaps[-1] > 0.5
    assert {proof.exp_mismatches for proof in replayed.proofs} == {0}


def test_another_model_fails_the_proofs_and_reordered_completions_fail_the_sampling(policy, other_policy):
    sampling = random_sampling(1, stop_tokens=())
    foreign = replay(policy, sampling, generate(other_policy, [sampling])[0])
    assert min(proof.exp_mismatches for replayed in foreign for proof in replayed.proofs) > 100
    reordered = replay(policy, sampling, generate(policy, [sampling])[0][::-1])
    assert min(fmean(replayed.gaps) for replayed in reordered) > 1


def test_malformed_completions_are_refused_before_the_model_runs(policy, monkeypatch):
    sampling = random_sampling(1, group_size=1, stop_tokens=())
    ((good,),) = generate(policy, [sampling])
    monkeypatch.setattr(policy, "forward", None)
    with pytest.raises(ProofError, match="need 2 proofs, not 1"):
        replay(policy, sampling, [Completion(tokens=good.tokens, proofs=good.proofs[:1])])
    with pytest.raises(ProofError, match="modulus 0"):
        replay(policy, sampling, [Completion(tokens=good.tokens, proofs=(bytes(258),) * 2)])
    with pytest.raises(PrimeError, match="outside the model"):
        replay(policy, sampling, [Completion(tokens=(-1, *good.tokens[1:]), proofs=good.proofs)])


def test_memory_does_not_grow_with_the_group(policy, monkeypatch):
    prompt, completions = [1] * 50, [[index] * 300 for index in range(8)]
    monkeypatch.setitem(prefill.BLOCK_TOKENS, "cpu", 64)
    run = prefill.Prefill(policy, Pack([prompt + tokens for tokens in completions], [0] + [50] * 7, policy.device))
    assert max(run.states[0][0].shape[2] for _ in run.blocks()) <= 50 + 300 + 64

    rows, logits = [], policy.logits
    monkeypatch.setitem(replaying.LOGIT_VALUES, "cpu", 100 * VOCABULARY)
    monkeypatch.setattr(policy, "logits", lambda hidden: rows.append(len(hidden)) or logits(hidden))
    replay(policy, random_sampling(1, prompt_tokens=prompt), prove(policy, prompt, completions))
    assert max(rows) <= 100
    assert sum(rows) == 8 * 300


@pytest.mark.parametrize("block_tokens", [1, 3, 16])
@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_replays_as_transformers_computes_wherever_the_blocks_end(
    tmp_path, monkeypatch, kind, block_tokens
):
    twin, policy = random_model(tmp_path, kind, **FAMILIES[kind].debug_options), Policy(tmp_path)
    monkeypatch.setitem(prefill.BLOCK_TOKENS, "cpu", block_tokens)
    prompt, completions = (5, 6, 7, 8, 9), [[1], [1, 2, 3], [4], [9] * 12, [1, 2, 3]]
    sampling = random_sampling(1, prompt_tokens=prompt, temperature=1)
    for tokens, replayed in zip(completions, replay(policy, sampling, prove(policy, prompt, completions)), strict=True):
        assert replayed.logprobs == pytest.approx(plain_logprobs(twin, prompt, tokens).tolist(), abs=1e-4)


def test_a_reference_passes_honest_engines_and_stops_other_weights(policy, other_policy, folder):
    reference = Reference.decode(make_reference(policy, [4, 8, 15, 16]).encode())
    in_bf16 = Policy(folder, dtype=torch.bfloat16)
    check_reference(reference, lambda samplings: generate(policy, samplings))
    check_reference(reference, lambda samplings: generate(in_bf16, samplings))
    with pytest.raises(ReferenceMismatch, match="does not reproduce"):
        check_reference(reference, lambda samplings: generate(other_policy, samplings))
    with pytest.raises(ReferenceMismatch, match="does not fit"):
        check_reference(reference, lambda samplings: generate(policy, samplings, proofs=False))
    with pytest.raises(ReferenceMismatch, match="no bf16"):
        check_reference(Reference(prompt_tokens=(1,), hidden_state=b"odd"), None)
