import pytest
from pydantic import ValidationError

from prime_common.errors import PrimeError
from prime_common.policy import generate, prefill, prove, replay
from prime_common.policy.replaying import replay_turns
from prime_common.protocol.group import Sampling
from tests.common.policy.test_generate import assert_plainly_sampled
from tests.common.policy.test_replay import folder, plain_logprobs, policy, twin  # noqa: F401
from tests.support.models import VOCABULARY, random_sampling
from tests.support.turns import play

# ruff: noqa: F811


def count_tokens(monkeypatch, policy):
    """The tokens that each forward pass takes."""
    counts, forward = [], policy.forward
    monkeypatch.setattr(policy, "forward", lambda *given: counts.append(given[0].numel()) or forward(*given))
    return counts


def test_a_sampling_has_a_prefix_for_each_completion_or_keeps_its_old_bytes(policy):
    plain = random_sampling(1, prompt_tokens=(3,), group_size=2, stop_tokens=())
    known = '{"group_size":2,"max_tokens":40,"prompt_tokens":[3],"seed":"%s","stop_tokens":[],"temperature":0.8}'
    assert plain.encode().decode() == known % plain.seed
    turn = random_sampling(1, group_size=2, prefixes=((), (4, 5)), episode=plain.seed)
    assert Sampling.decode(turn.encode()) == turn
    for prefixes, fault in [((), "as many prefixes, not 0"), (((1,),) * 3, "not 3"), (((1,), (-1,)), "prefixes.1.0")]:
        with pytest.raises(ValidationError, match=fault):
            random_sampling(1, group_size=2, prefixes=prefixes)
    with pytest.raises(PrimeError, match="outside the model"):
        generate(policy, [random_sampling(1, group_size=2, prefixes=((), (VOCABULARY,)))])


@pytest.mark.parametrize("max_tokens", [1, 40])
def test_each_completion_follows_its_own_prefix(policy, twin, max_tokens):
    prefixes = ((9, 10), (), (11,) * 300, (9, 10), (9, 10, 12), ())
    sampling = random_sampling(1, group_size=6, prefixes=prefixes, max_tokens=max_tokens)
    (group,) = generate(policy, [sampling])
    assert_plainly_sampled(twin, sampling, group)
    proven = prove(policy, sampling.prompt_tokens, [each.tokens for each in group], prefixes)
    for replayed in replay(policy, sampling, group) + replay(policy, sampling, proven):
        assert max(replayed.gaps) < 1e-4
        assert all(proof.exp_mismatches <= 2 and proof.mant_err_median == 0 for proof in replayed.proofs)


@pytest.mark.parametrize("block_tokens", [7, 256])
def test_one_prefill_replays_every_turn_and_computes_no_token_twice(policy, twin, monkeypatch, block_tokens):
    played = play(lambda sampling: generate(policy, [sampling])[0], random_sampling(2), 4)
    monkeypatch.setitem(prefill.BLOCK_TOKENS, "cpu", block_tokens)
    counts, inputs = count_tokens(monkeypatch, policy), set()
    for turn in replay_turns(policy, [(sampling, dict(enumerate(group))) for sampling, group in played]):
        for (index, completion), replayed in zip(turn.completions.items(), turn.replays, strict=True):
            context = turn.sampling.context(index)
            expected = plain_logprobs(twin, context, completion.tokens, turn.sampling.temperature)
            assert replayed.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
            assert max(replayed.gaps) < 1e-4 and all(proof.mant_err_median == 0 for proof in replayed.proofs)
            whole = context + completion.tokens
            inputs |= {whole[:length] for length in range(1, len(whole))}
    assert sum(counts) == len(inputs)


def test_completions_that_are_alike_are_not_all_held_at_once(policy, monkeypatch):
    monkeypatch.setitem(prefill.BLOCK_TOKENS, "cpu", 16)
    assert [len(some) for some in prefill.sampled_states(policy, [((1,), (2,) * 40)] * 5)] == [1] * 5
