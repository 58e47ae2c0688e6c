import math
import random
from itertools import count

import pytest
import torch

from prime_common.engines.torch_engine import TorchEngine
from prime_common.errors import PrimeError
from prime_common.policy import Policy, generate
from prime_common.policy.generation.decoding import Decoding
from prime_common.policy.generation.stream import generate_all
from prime_common.protocol.reasons import Outcome
from prime_common.replayer import Replayer
from tests.common.policy.test_generate import VARIANTS, assert_plainly_sampled, folder, policy  # noqa: F401
from tests.support.models import random_model, random_sampling
from tests.validator.scene import Scene

# ruff: noqa: F811


def run_roughly(stream, samplings, seed):
    """Groups join at random steps, beside others that are dropped, while the cache's room comes and goes."""
    rng, tickets, ended, preempted, doomed = random.Random(seed), [], {}, 0, None
    while len(ended) < len(samplings):
        if len(tickets) < len(samplings) and rng.random() < 0.15:
            tickets.append(stream.add(samplings[len(tickets)]))
        if rng.random() < 0.1:
            if doomed is None:
                doomed = stream.add(samplings[0].model_copy(update={"max_tokens": 999, "stop_tokens": ()}))
            else:
                doomed = stream.drop(doomed)
        if rng.random() < 0.2:
            stream.cache_tokens = rng.choice([0.6 * sum(stream._cache.lengths.values()), math.inf, math.inf])
        waiting = stream.waiting_rows
        ended |= stream.step()
        preempted += stream.waiting_rows > waiting
    assert preempted > 2 and sorted(ended) == tickets
    return [ended[ticket] for ticket in tickets]


@pytest.mark.parametrize("variant", ["llama", "mistral", "qwen2"])
def test_rows_that_join_late_or_are_preempted_sample_what_transformers_computes(tmp_path, variant):
    twin = random_model(tmp_path, **VARIANTS[variant])
    samplings = [
        random_sampling(seed, prompt_length=length, group_size=3, max_tokens=70, stop_tokens=(0, 1))
        for seed, length in enumerate([5, 300, 1, 40, 150, 9])
    ]
    groups = run_roughly(Decoding(Policy(tmp_path), 12), samplings, seed=1)
    for sampling, group in zip(samplings, groups, strict=True):
        assert_plainly_sampled(twin, sampling, group)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_validator_accepts_rows_that_joined_late_or_were_preempted(precision):
    scene, engine = Scene(), TorchEngine(precision=precision)
    replayer = Replayer(scene.terms.rules.model_copy(update={"max_tokens": 40}), ["cpu"])
    replayer.load(scene.folder, scene.terms.rules.model.hash)
    engine.load(scene.folder)
    samplings = [
        scene.sampling(seed, **({"max_tokens": 40, "stop_tokens": ()} if seed % 3 else {})) for seed in range(9)
    ]
    for sampling, group in zip(samplings, run_roughly(engine.decoding, samplings, seed=2), strict=True):
        assert replayer.examine(sampling, group).judgement.outcome is Outcome.ACCEPT


def test_a_group_starts_once_rows_free_up_and_comes_out_as_it_ends(policy):
    stream = Decoding(policy, 8)
    tickets = [stream.add(random_sampling(0, max_tokens=length, stop_tokens=())) for length in (20, 3, 5)]
    steps = {ticket: step for step in range(1, 21) for ticket in stream.step()}
    assert [steps[ticket] for ticket in tickets] == [20, 3, 8]
    assert stream.rows == 0


def test_a_short_row_is_not_padded_to_a_long_one(policy):
    stream = Decoding(policy, 64)
    for seed in range(8):
        stream.add(random_sampling(seed, prompt_length=5 if seed else 1000, stop_tokens=()))
    for _ in range(3):
        stream.step()
    cells = sum(shelf.layers[0].shape[1] * shelf.layers[0].shape[3] for shelf in stream._cache._shelves)
    assert cells < 1.5 * sum(stream._cache.lengths.values())


@pytest.mark.parametrize("where", ["forward", "logits"])
def test_running_out_of_memory_loses_no_token(policy, monkeypatch, where):
    samplings = [random_sampling(seed, stop_tokens=(0, 1)) for seed in range(4)]
    expected, real, calls = generate(policy, samplings), getattr(policy, where), count()

    def scarce(inputs, *rest):
        """After 20 steps, there is room for five rows."""
        if next(calls) >= 20 and len(inputs) > 5:
            torch.empty(2**60, dtype=torch.uint8)
        return real(inputs, *rest)

    monkeypatch.setattr(policy, where, scarce)
    stream, sampled = Decoding(policy, 16), []
    monkeypatch.setattr(
        "prime_common.policy.generation.decoding.best_tokens", lambda x: sampled.append(len(x)) or x.argmax(1)
    )
    groups = generate_all(stream, samplings)
    assert stream.memory_failures > 0
    assert [[one.tokens for one in group] for group in groups] == [[one.tokens for one in group] for group in expected]
    assert sum(sampled) == sum(len(one.tokens) for group in groups for one in group)


def test_weights_cannot_change_under_a_row(folder):
    engine = TorchEngine()
    engine.load(folder)
    ticket = engine.add(random_sampling(1, stop_tokens=()))
    engine.step()
    for call in (lambda: engine.load(folder), lambda: engine.generate([random_sampling(2)])):
        with pytest.raises(PrimeError, match="generating 4 completions"):
            call()
    engine.drop(ticket)
    engine.load(folder)
    assert engine.step() == {}
