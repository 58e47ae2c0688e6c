import random

import pytest
import torch

from prime_common.levels import Level
from prime_common.policy import Policy, generate, prove
from prime_common.policy.generation.decoding import Decoding
from prime_common.protocol.reasons import InvalidSubmission, Outcome
from tests.support.tiny import tiny_sampling
from tests.support.turns import on, play
from tests.validator.test_control import loaded, scene  # noqa: F401

# ruff: noqa: F811


@pytest.fixture(scope="module")
def worker(scene):
    return on(Decoding(Policy(scene.folder, dtype=torch.bfloat16), 8))


def episodes(scene, generate, seed=0, turns=4, **changes):
    """Each answer asks for another digit."""
    return play(generate, scene.sampling(seed, **changes), turns, lambda rng: ask(scene, rng.randrange(10)))


def ask(scene, digit):
    return tiny_sampling(scene.folder, digit).prompt_tokens


def outcomes(found):
    return [each.judgement.outcome for each in found]


def passes(monkeypatch):
    """The type that each forward pass computes in."""
    types, forward = [], Policy.forward
    monkeypatch.setattr(Policy, "forward", lambda self, *given: types.append(self.dtype) or forward(self, *given))
    return types


def test_each_turn_gets_the_examination_that_it_would_get_alone(scene, worker):
    replayer, played = loaded(scene), episodes(scene, worker)
    for found, (sampling, group) in zip(replayer.examine_turns(played), played, strict=True):
        alone = replayer.examine(sampling, group)
        assert found.judgement == alone.judgement == (Outcome.ACCEPT, None, "")
        assert found.logprobs == pytest.approx(alone.logprobs, abs=1e-4)
        assert dict(found.statistics) == pytest.approx(dict(alone.statistics), abs=0.02)
        assert found.statistics.prompt_tokens == max(len(sampling.context(i)) for i in range(len(group)))
        # A sum in another order can flip a rounding in bf16.
        for name in ("mantissa_error_mean", "gap_expected", "score_error_mean"):
            assert getattr(found.rounding, name) == pytest.approx(getattr(alone.rounding, name), rel=0.05)


def test_all_turns_share_a_replay_and_a_control_which_the_level_can_spare(scene, worker, monkeypatch):
    replayer, played, level = loaded(scene), episodes(scene, worker, group_size=2), Level(random.Random(0))
    types = passes(monkeypatch)
    assert all(each.rounding.measured for each in replayer.examine_turns(played, level=level))
    assert types == [torch.float32, torch.bfloat16]
    spared = replayer.examine_turns(played, level=level)
    assert outcomes(spared) == [Outcome.ACCEPT] * 4 and not any(each.rounding.measured for each in spared)
    assert types[2:] == [torch.float32]


def forge_tool(scene, sampling):
    """Generates as if the environment had asked for another digit."""
    asked = [ask(scene, digit) for digit in range(10)]
    size = len(asked[0])
    prefixes = tuple(prefix[:-size] + asked[asked.index(prefix[-size:]) - 1] for prefix in sampling.prefixes)
    return generate(scene.policy, [sampling.model_copy(update={"prefixes": prefixes})])[0]


def edit_token(scene, sampling):
    """Its proofs are right for the edited tokens."""
    (first, *rest) = [each.tokens for each in generate(scene.policy, [sampling])[0]]
    edited = (first[0], ask(scene, 0)[1], *first[2:])
    assert edited != first
    return prove(scene.policy, sampling.prompt_tokens, [edited, *rest], sampling.prefixes)


@pytest.mark.parametrize("cheat", [forge_tool, edit_token])
@pytest.mark.parametrize("turn", [1, 2])
def test_a_cheat_in_a_middle_turn_is_refused_in_that_turn_alone(scene, worker, cheat, turn):
    numbers = iter(range(4))
    played = episodes(scene, lambda sampling: cheat(scene, sampling) if next(numbers) == turn else worker(sampling))
    found = outcomes(loaded(scene).examine_turns(played))
    assert [outcome is not Outcome.ACCEPT for outcome in found] == [number == turn for number in range(4)]


def test_a_malformed_proof_names_its_turn(scene, worker):
    first, (sampling, group) = episodes(scene, worker, turns=2, group_size=1)
    with pytest.raises(InvalidSubmission, match=r"turn 2: .*modulus 0"):
        loaded(scene).examine_turns([first, (sampling, [group[0].model_copy(update={"proofs": (bytes(258),)})])])


@pytest.mark.parametrize("max_tokens", [1, 3])
def test_the_shortest_honest_turns_are_never_fraud(scene, worker, max_tokens):
    played = episodes(scene, worker, turns=25, group_size=1, max_tokens=max_tokens)
    assert Outcome.FRAUD not in outcomes(loaded(scene).examine_turns(played))
