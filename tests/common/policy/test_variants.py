import pytest
import torch

from prime_common.policy import Policy, generate, replay
from prime_common.policy.families import FAMILIES
from tests.support.models import random_model, random_sampling


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_variant_computes_as_a_policy_loaded_that_way(tmp_path, kind, tied):
    """bf16 weights that are widened a matrix at a time are how a GPU replays exactly."""
    random_model(tmp_path, kind, tie_word_embeddings=tied)
    exact, narrow = Policy(tmp_path), Policy(tmp_path, dtype=torch.bfloat16, attention="eager")
    (group,) = generate(exact, [sampling := random_sampling(1)])

    def logprobs(policy):
        return torch.tensor([value for each in replay(policy, sampling, group) for value in each.logprobs])

    rounding = (logprobs(narrow) - logprobs(exact)).abs().mean()
    assert rounding > 1e-3
    torch.testing.assert_close(logprobs(narrow.variant(torch.float32)), logprobs(exact), atol=1e-4, rtol=0)
    assert 0.5 < (logprobs(exact.variant(torch.bfloat16, "eager")) - logprobs(exact)).abs().mean() / rounding < 2
