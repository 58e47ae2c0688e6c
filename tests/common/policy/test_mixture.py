"""What a mixture of experts adds to a policy: routes that are recorded, followed and kept."""

import json
import random
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from prime_common.errors import PrimeError
from prime_common.policy import Policy, ReferenceMismatch, check_reference, generate, make_reference, prefill
from prime_common.policy.generation import roster
from prime_common.policy.generation.decoding import Decoding
from prime_common.policy.loading.base_model import write_base_model
from prime_common.policy.loading.folder import is_fixed, read_config, read_weights
from prime_common.policy.mixture.routing import RouteLog, Routing, choose, shortfalls
from prime_common.policy.mixture.shape import read_mixture
from prime_common.policy.prefill import completion_states, sampled_states
from prime_common.protocol.group import Reference
from prime_common.toploc import verify_proofs_bytes
from tests.support.models import MIXTURES, VOCABULARY, random_model, random_sampling
from tests.support.turns import on, play

EXPERT = {"granitemoe": "input_linear.weight", "mixtral": "experts.1.w1.weight"}


def make_fickle(policy):
    """Chooses experts at random, so that whatever is computed again without its routes comes out differently."""

    class Fickle(Routing):
        def choose(self, scores):
            return super().choose(torch.rand_like(scores))

    torch.manual_seed(0)
    policy.routing = lambda given=None: Fickle(policy.mixture, given)
    return policy


def assert_follows_its_routes(policy, sampling, group):
    for place, each in enumerate(group):
        (states,) = completion_states(policy, sampling.context(place), [each.tokens], [each.routes])
        for result in verify_proofs_bytes(states, each.proofs, 32, 128, skip_prefill=True):
            assert result.exp_mismatches <= 2 and result.mant_err_median == 0


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    random_model(path := tmp_path_factory.mktemp("model"), "granitemoe", intermediate_size=64)
    return path


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in MIXTURES),
        ("qwen3_moe", {"norm_topk_prob": True, "num_hidden_layers": 4, "decoder_sparse_step": 2}),
        ("glm4_moe", {"norm_topk_prob": False, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}),
    ],
)
def test_a_completion_names_the_experts_that_transformers_chooses(tmp_path, kind, options):
    twin, chosen = random_model(tmp_path, kind, **options), []
    for module in twin.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(lambda _, __, outputs: chosen.append(outputs[2].sort().values))
    (group,) = generate(policy := Policy(tmp_path), [sampling := random_sampling(1, max_tokens=9, group_size=2)])
    for each in group:
        chosen.clear()
        theirs = twin.model(torch.tensor([sampling.prompt_tokens + each.tokens[:-1]])).last_hidden_state[0]
        assert list(each.routes) == torch.stack(chosen, dim=1).flatten().tolist()
        (ours,) = completion_states(policy, sampling.prompt_tokens, [each.tokens], [each.routes])
        torch.testing.assert_close(ours, theirs[-len(ours) :], atol=1e-4, rtol=0)


def test_routes_pass_through_layers_that_are_spread_over_devices(folder):
    alone, spread = (make_fickle(Policy(folder, devices)) for devices in (["cpu"], ["cpu", "cpu"]))
    (group,) = generate(spread, [sampling := random_sampling(1, max_tokens=6)])
    assert_follows_its_routes(alone, sampling, group)
    assert_follows_its_routes(spread, sampling, group)


def test_sequences_share_only_what_is_equal_in_tokens_and_routes(folder, monkeypatch):
    monkeypatch.setitem(prefill.BLOCK_TOKENS, "cpu", 4)
    policy, span, log = Policy(folder), ((1, 2, 3, 4), (5, 6, 7)), RouteLog()
    first = bytes([0, 1] * 2 * 6)
    routes = [first[:8] + bytes([2, 3]) + first[10:], first, first]  # they part at the third position
    found = {place: rows for some in sampled_states(policy, [span] * 3, routes, log) for place, rows in some.items()}
    assert len(log.values) == 2 + 2 * 4
    assert not torch.allclose(found[0], found[1], atol=1e-3)
    for place, own in enumerate(routes):
        assert log.of(place).numpy().tobytes() == own
        torch.testing.assert_close(found[place], completion_states(policy, span[0], [span[1]], [own])[0])
    for wrong in (first[:-4], first[:-1], first[:-1] + b"\6"):
        with pytest.raises(PrimeError, match="routes"):
            completion_states(policy, span[0], [span[1]], [wrong])


def test_a_preempted_row_is_computed_again_with_the_routes_that_it_had(folder):
    stream, ended = Decoding(policy := make_fickle(Policy(folder)), 16), {}
    first = random_sampling(1, stop_tokens=(), max_tokens=12, group_size=3)
    samplings = [first, first.model_copy(update={"seed": "0x" + "ab" * 32}), random_sampling(2, max_tokens=12)]
    tickets, preempted = [stream.add(sampling) for sampling in samplings], 0
    for step in range(200):
        stream.cache_tokens = 50 if step % 3 != 2 else 10**6
        ended |= stream.step()
        preempted += sum(
            bool(row.tokens) and n not in stream._cache.lengths for n, row in stream._roster.unfinished.items()
        )
    assert preempted > 10
    for ticket, sampling in zip(tickets, samplings, strict=True):
        assert_follows_its_routes(policy, sampling, ended[ticket])


def test_a_later_turn_has_the_routes_of_the_row_that_was_kept(folder):
    policy = make_fickle(Policy(folder))
    played = play(on(Decoding(policy, 4)), random_sampling(4, stop_tokens=(), max_tokens=6), 3, leaving=0)
    for sampling, group in played:
        assert_follows_its_routes(policy, sampling, group)
    assert all(last.routes.startswith(first.routes) for first, last in zip(played[0][1], played[2][1], strict=True))


def test_a_preempted_row_does_not_go_on_from_a_kept_row_with_other_routes(folder):
    stream = Decoding(policy := make_fickle(Policy(folder)), 4)
    long = random_sampling(4, stop_tokens=(), max_tokens=6, group_size=1, episode="0x" + "11" * 32)
    ticket = stream.add(long)
    stream.step()
    stream.add(long.model_copy(update={"max_tokens": 1}))
    stream.step()
    assert stream.kept.tokens == len(long.prompt_tokens)
    stream._cache.remove([0])
    while not (ended := stream.step()):
        pass
    assert_follows_its_routes(policy, long, ended[ticket])


@pytest.mark.parametrize("kind", ["mixtral", "glm4_moe"])
def test_a_shortfall_is_within_the_noise_that_caused_it_and_large_for_other_experts(tmp_path, kind):
    random_model(tmp_path, kind, intermediate_size=8)
    mixture = read_mixture(read_config(tmp_path))
    scores = torch.rand(4000, mixture.count)
    exact, noisy = choose(mixture, scores), choose(mixture, scores + 0.01 * torch.rand_like(scores))
    assert not shortfalls(mixture, scores, exact).any()
    found = shortfalls(mixture, scores, noisy).amax(1)
    assert 0 < found.max() <= 0.02 and found.bool().equal((exact != noisy).any(1))
    assert shortfalls(mixture, scores, choose(mixture, -scores)).amax(1).median() > 0.3


@pytest.mark.parametrize("kind", ["granitemoe", "mixtral"])
def test_packed_experts_are_patched_in_place(tmp_path, kind):
    random_model(tmp_path, kind)
    policy, weights = Policy(tmp_path), {name: weight.clone() for name, weight in read_weights(tmp_path)}
    name = f"model.layers.1.block_sparse_moe.{EXPERT[kind]}"
    places = np.arange(3, weights[name].numel(), 7)
    weights[name].view(-1).view(torch.int16)[places] += 40

    class Update:
        def changes(self):
            yield name, places, np.full(len(places), 40, np.int16)

        def check(self, read):
            for each, weight in weights.items():
                assert np.array_equal(np.concatenate([*read(each)]), weight.view(-1).view(torch.int16)), each

    before = generate(policy, [sampling := random_sampling(1)])
    policy.patch(Update())
    (loaded := Policy(tmp_path)).load_weights(weights.items())
    assert generate(policy, [sampling]) == generate(loaded, [sampling]) != before


def test_glms_bias_is_not_rounded_and_its_draft_layer_is_not_loaded(tmp_path):
    random_model(source := tmp_path / "source", "glm4_moe")
    before, weights = generate(Policy(source), [random_sampling(1)]), load_file(source / "model.safetensors")
    widened = {name: weight.float() for name, weight in weights.items()}
    save_file(widened | {"model.layers.2.eh_proj.weight": torch.ones(2)}, source / "wide")
    (source / "wide").rename(source / "model.safetensors")
    base = write_base_model(str(source), tmp_path / "base")
    torch.testing.assert_close(dict(read_weights(base)), weights, rtol=0, atol=0)
    assert [weight.dtype for name, weight in weights.items() if is_fixed(name)] == [torch.float32]
    assert generate(Policy(base), [random_sampling(1)]) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_local_experts": 257}, "at most 256"),
        ({"num_experts_per_tok": 7}, "cannot choose 7 of 6"),
        ({"num_local_experts": None}, "must give num_local_experts"),
    ],
)
def test_experts_that_cannot_be_routed_are_refused(folder, change, message):
    with pytest.raises(PrimeError, match=message):
        read_mixture(json.loads((folder / "config.json").read_text()) | change)


def test_a_reference_passes_an_engine_that_flips_a_route_and_stops_a_faulty_one(tmp_path, monkeypatch):
    random_model(tmp_path / "one", "mixtral", intermediate_size=128)
    random_model(tmp_path / "other", "mixtral", seed=1, intermediate_size=128)
    policy, flipping = Policy(tmp_path / "one"), Policy(tmp_path / "one")
    prompt = random.Random(0).sample(range(VOCABULARY), 24)
    reference = Reference.decode(make_reference(policy, prompt).encode())
    forward = flipping.forward

    def flip_at_the_last_token(tokens, positions, attend, routing):
        routing.choose = lambda scores: choose(policy.mixture, scores.where(tokens.view(-1, 1) != prompt[-1], -scores))
        return forward(tokens, positions, attend, routing)

    flipping.forward = flip_at_the_last_token
    check_reference(reference, partial(generate, flipping))
    check_reference(reference, partial(generate, policy.variant(torch.bfloat16)))
    with pytest.raises(ReferenceMismatch, match="does not reproduce"):
        check_reference(reference.model_copy(update={"earlier_states": None}), partial(generate, flipping))
    with pytest.raises(ReferenceMismatch, match="does not reproduce"):
        check_reference(reference, partial(generate, Policy(tmp_path / "other")))
    monkeypatch.setattr(roster, "completion_key", lambda _, index: index)
    with pytest.raises(ReferenceMismatch, match="not its tokens"):
        check_reference(reference, partial(generate, policy))
