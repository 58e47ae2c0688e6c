"""A batch's way from the wire to each rank's rows."""

import pickle
import struct
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from prime_common.errors import PrimeError
from prime_common.protocol.messages import TrainingGroup
from prime_trainer.learning.learner import Learner
from prime_trainer.learning.shares import deal_shares, read_samples
from prime_trainer.settings import TrainerSettings
from tests.support.batches import ALONE, TEMPERATURE, make_groups, make_model


def packed(group, **changes):
    tokens = tuple(struct.pack(f"<{len(each)}I", *each) for each in group.completions)
    return TrainingGroup.decode(group.model_copy(update={"completions": (), "packed": tokens} | changes).encode())


def learn(folder, groups, loss):
    learner, gradients = Learner(folder, TrainerSettings(loss=loss), TEMPERATURE, 0, ALONE), []
    weights = list(learner.network.parameters())
    return learner.learn(groups, lambda: gradients.append([each.grad.clone() for each in weights])), gradients


@pytest.mark.parametrize("loss", ["grpo", "gspo"])
def test_packed_tokens_teach_the_same_and_masked_ones_are_only_context(tmp_path, loss):
    make_model(tmp_path, "llama")
    groups = make_groups(2)
    expected = learn(tmp_path, groups, loss)
    torch.testing.assert_close(learn(tmp_path, list(map(packed, groups)), loss), expected, rtol=0, atol=0)

    def with_context(group):
        """The prompt's last token moves to the start of each completion, and one more follows each."""
        values, logprobs = iter(struct.iter_unpack("4s", group.logprobs)), b""
        for completion in group.completions:
            logprobs += bytes(4) + b"".join(next(values)[0] for _ in completion) + bytes(4)
        completions = tuple((group.prompt_tokens[-1], *each, 9) for each in group.completions)
        mask = b"".join(b"\0" + b"\1" * len(each) + b"\0" for each in group.completions)
        moved = group.model_copy(update={"prompt_tokens": group.prompt_tokens[:-1], "completions": completions})
        return packed(moved, logprobs=logprobs, mask=mask)

    torch.testing.assert_close(learn(tmp_path, list(map(with_context, groups)), loss), expected, rtol=1e-3, atol=1e-5)


def test_each_completion_goes_to_one_rank_and_no_rank_is_sent_more():
    long = {"completions": tuple((place,) * 1000 for place in range(4)), "logprobs": bytes(16_000)}
    groups = [packed(group.model_copy(update=long)) for group in make_groups(4)]
    shares = deal_shares(groups, TrainerSettings(optimizer_steps=2, row_tokens=1024), 8)
    sent = Counter(
        (each.prompt, each.completion[0]) for own in shares for part in own for row in part.rows for each in row
    )
    assert (len(sent), set(sent.values())) == (16, {1})
    assert {(part.completions, part.tokens) for own in shares for part in own} == {(8, 8000)}
    assert max(len(pickle.dumps(own)) for own in shares) < 1.2 * (16 * 8000) / 8


@given(
    st.lists(st.binary(max_size=12), max_size=3), st.integers(0, 9), st.none() | st.binary(max_size=6), st.booleans()
)
def test_any_page_is_read_whole_or_refused_by_name(tokens, length, mask, fitting):
    if fitting:
        tokens = [each + bytes(-len(each) % 4) for each in tokens]
        length = sum(map(len, tokens)) // 4
        mask = mask and (mask * length)[:length]
    group = packed(
        make_groups(1)[0], packed=tuple(tokens), logprobs=bytes(4 * length), mask=mask, rewards=(1.0,) * len(tokens)
    )
    try:
        samples = read_samples(group, "grpo")
    except PrimeError as error:
        assert group.submission_hash in str(error)
        assert not (fitting and tokens and all(tokens) and mask is None)
        return
    assert [struct.pack(f"<{len(each.completion)}I", *each.completion) for each in samples] == tokens
    assert all(0 < each.trained_tokens <= len(each.completion) == len(each.sampler_logprobs) for each in samples)
    assert sum(each.trained_tokens for each in samples) == (length if mask is None else length - mask.count(0))
