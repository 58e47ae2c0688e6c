"""Turns of episodes on the real vLLM wheel."""

from prime_common.protocol.group import Sampling
from prime_common.protocol.reasons import Outcome
from tests.support.tiny import tiny_sampling
from tests.vllm.test_real_wheel import drive, judge, needs_vllm, samplings, versions  # noqa: F401

# ruff: noqa: F811
pytestmark = needs_vllm


def test_a_turn_goes_on_from_its_cached_pages_until_the_weights_change(versions, judge, tmp_path):
    """The prompt fills no page, so any hit is on tokens that an earlier turn sampled."""
    first = tiny_sampling(versions[0], 1, "be brief . " * 6 + "say digit 7 now", group_size=2, stop_tokens=())
    assert len(first.prompt_tokens) < 32 < len(first.prompt_tokens) + first.max_tokens
    overlong = first.model_copy(update={"prefixes": ((), (1,) * 100)})
    plan = {
        "start": {"load": str(versions[0])},
        "before": {"episode": first.encode().decode(), "turns": 3},
        "overlong": {"samplings": [overlong.encode().decode()]},
        "reload": {"load": str(versions[1])},
        "after": {"last_turn_of": "before"},
    }
    results = drive(plan, tmp_path)
    turns = [Sampling.decode(sampling) for sampling, _ in results["before"]["value"]]
    assert len(set(turns[-1].prefixes)) == 2
    assert judge(0, turns, {"value": [group for _, group in results["before"]["value"]]}) == {Outcome.ACCEPT}
    assert results["before"]["prefix_hits"] == 4
    assert "exceed the engine's 128 tokens" in results["overlong"]["message"]
    assert judge(1, turns[-1:], results["after"]) == {Outcome.ACCEPT}
    assert results["after"]["prefix_hits"] == 0
