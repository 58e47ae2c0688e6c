from functools import partial

import pytest
import torch
from pydantic import ValidationError

from prime_common.errors import PrimeError
from prime_common.policy import Policy, generate, prefill, prove, read_weights, replay
from prime_common.policy.families import FAMILIES
from prime_common.policy.generation.decoding import Decoding
from prime_common.policy.verifying.replaying import replay_turns
from prime_common.protocol.group import Sampling
from tests.common.policy.test_generate import assert_plainly_sampled
from tests.common.policy.test_replay import folder, plain_logprobs, policy, twin  # noqa: F401
from tests.support.models import VOCABULARY, random_model, random_sampling
from tests.support.turns import on, play, tokens_of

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
    played = play(on(Decoding(policy, 4)), random_sampling(2), 4)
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


def long_or_short(rng):
    return rng.choices(range(VOCABULARY), k=rng.choice([0, 3, 80]))


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_kept_cache_computes_only_new_tokens_and_samples_what_transformers_computes(tmp_path, monkeypatch, kind):
    twin, policy = random_model(tmp_path, kind, **FAMILIES[kind].debug_options), Policy(tmp_path)
    monkeypatch.setitem(prefill.BLOCK_TOKENS, "cpu", 50)
    counts, first = count_tokens(monkeypatch, policy), random_sampling(3, prompt_length=30)
    played, inputs = play(on(Decoding(policy, 4)), first, 4, long_or_short), set()
    for sampling, group in played:
        assert_plainly_sampled(twin, sampling, group)
        wholes = [sampling.context(index) + each.tokens for index, each in enumerate(group)]
        inputs |= {whole[:length] for whole in wholes for length in range(1, len(whole))}
    assert len(inputs) <= sum(counts) <= len(inputs) + 4  # rows that begin alike are still decoded apart


def test_groups_resume_in_one_pass_beside_running_rows_and_give_the_tokens_of_no_cache(policy, monkeypatch):
    firsts = [random_sampling(seed, max_tokens=length) for seed, length in enumerate([9, 1, 5])]
    expected = [play(lambda sampling: generate(policy, [sampling])[0], first, 3) for first in firsts]
    stream, counts = Decoding(policy, 16), count_tokens(monkeypatch, policy)
    stream.add(random_sampling(9, max_tokens=99, stop_tokens=()))
    for turns in zip(*expected, strict=True):
        tickets, passes = [stream.add(sampling) for sampling, _ in turns], len(counts)
        ended = stream.step()
        assert len(counts) - passes <= 2
        while len(ended) < len(tickets):
            ended |= stream.step()
        assert tokens_of((None, ended[ticket]) for ticket in tickets) == tokens_of(turns)
        assert stream.kept.tokens == sum(
            len(sampling.context(index) + each.tokens) - 1
            for sampling, group in turns
            for index, each in enumerate(group)
        )
    for first in firsts:
        assert stream.kept.bytes
        stream.release(first.seed)
    assert stream.kept.bytes == stream.kept.tokens == 0


@pytest.fixture(scope="module")
def two_turns(policy):
    return play(
        on(Decoding(policy, 4)), random_sampling(4, prompt_length=20, stop_tokens=(), max_tokens=6), 2, leaving=0
    )


def test_what_is_kept_serves_no_other_tokens(policy, twin, two_turns):
    (first, _), (second, _) = two_turns
    edited = tuple((prefix[0], (prefix[1] + 1) % VOCABULARY, *prefix[2:]) for prefix in second.prefixes)
    for change in (
        {"prompt_tokens": ((first.prompt_tokens[0] + 1) % VOCABULARY, *first.prompt_tokens[1:])},
        {"prefixes": edited},
        {"prefixes": tuple(prefix[:5] for prefix in second.prefixes)},  # exactly what is kept
        {"prefixes": tuple((*second.prefixes[0], token) for token in (1, 2, 2, 3))},  # one row goes on in three ways
    ):
        run, sampling = on(Decoding(policy, 4)), second.model_copy(update=change)
        run(first)
        assert_plainly_sampled(twin, sampling, run(sampling))


@pytest.mark.parametrize("added_before", [False, True])
def test_what_is_kept_serves_no_other_weights(folder, two_turns, tmp_path, added_before):
    ((first, _), (second, _)), stream = two_turns, Decoding(Policy(folder), 4)
    on(stream)(first)
    if added_before:
        stream.add(second)
    other = random_model(tmp_path, seed=1)
    stream.policy.load_weights(read_weights(tmp_path))
    if not added_before:
        stream.add(second)
    while not (ended := stream.step()):
        pass
    assert_plainly_sampled(other, second, *ended.values())


def test_what_is_kept_is_bounded_and_the_oldest_goes_first(policy, twin, two_turns, monkeypatch):
    ((first, _), (second, _)), stream = two_turns, Decoding(policy, 4)
    on(stream)(first)
    stream.kept.most_bytes = 1.5 * stream.kept.bytes
    on(stream)(first.model_copy(update={"episode": second.seed}))
    assert stream.kept.bytes == stream.kept.most_bytes
    stream.release(second.seed)
    assert stream.kept.tokens == 2 * 25
    assert_plainly_sampled(twin, second, on(stream)(second))


def test_what_is_kept_makes_room_before_any_row_waits(policy, two_turns):
    stream = Decoding(policy, 4)
    on(stream)(two_turns[0][0])
    stream.add(random_sampling(1, prompt_length=100, stop_tokens=()))
    stream.step()
    assert stream.kept.tokens == 100
    stream.cache_tokens = 4 * 102 + 30
    stream.step()
    assert (stream.kept.tokens, stream.waiting_rows) == (25, 0)


@pytest.mark.parametrize("where", ["a step", "keeping"])
def test_running_out_of_memory_gives_up_what_is_kept_and_nothing_else(policy, two_turns, monkeypatch, where):
    ((first, _), (second, group)), stream = two_turns, Decoding(policy, 4)
    on(stream)(first.model_copy(update={"episode": second.seed}))

    def scarce(real, *given):
        if stream.kept.bytes:
            torch.empty(2**60, dtype=torch.uint8)
        return real(*given)

    owner, name = (policy, "forward") if where == "a step" else (stream._cache, "copy_row")
    monkeypatch.setattr(owner, name, partial(scarce, getattr(owner, name)))
    held, alone = stream.kept.bytes, second.model_copy(update={"group_size": 1, "prefixes": second.prefixes[:1]})
    assert on(stream)(alone)[0].tokens == group[0].tokens
    assert stream.memory_failures == (where == "a step")
    assert stream.kept.bytes <= stream.kept.most_bytes < held
    assert stream.cache_tokens == float("inf")
