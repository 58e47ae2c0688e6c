"""A batch's way from the wire to each rank's rows."""

import pickle
import struct
from collections import Counter
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prime_common.errors import PrimeError
from prime_common.p2p.frames import pack
from prime_common.protocol.messages import Batch, TrainingGroup
from prime_common.protocol.payload import pack_logprobs
from prime_trainer.learning.learner import Learner
from prime_trainer.learning.shares import deal_shares, read_samples
from prime_trainer.settings import TrainerSettings
from tests.support.batches import ALONE, TEMPERATURE, make_groups, make_model
from tests.support.pages import VOCABULARY_SIZE, made_up_routes, packed, read_frames, routed, write_frames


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
    shares = deal_shares(groups, TrainerSettings(optimizer_steps=2, row_tokens=1024), 8, VOCABULARY_SIZE)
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
        samples = read_samples(group, "grpo", 2**32)
    except PrimeError as error:
        assert group.submission_hash in str(error)
        assert not (fitting and tokens and all(tokens) and mask is None)
        return
    assert [struct.pack(f"<{len(each.completion)}I", *each.completion) for each in samples] == tokens
    assert all(0 < each.trained_tokens <= len(each.completion) == len(each.sampler_logprobs) for each in samples)
    assert sum(each.trained_tokens for each in samples) == (length if mask is None else length - mask.count(0))


def test_routes_reach_only_the_rank_that_trains_on_their_completion():
    long = {"completions": tuple((place,) * 1000 for place in range(4)), "logprobs": bytes(16_000)}
    groups = [routed(packed(group.model_copy(update=long)), 8, 4) for group in make_groups(4)]
    shares = deal_shares(groups, TrainerSettings(optimizer_steps=2, row_tokens=1024), 8, VOCABULARY_SIZE)
    for own in map(pickle.dumps, shares):
        assert len(own) < 1.2 * 16 * 1000 * (8 + 32) / 8
        samples = [each for part in pickle.loads(own) for row in part.rows for each in row]
        assert len(samples) == 2
        for each in samples:
            assert_own_routes(each, 8, 4)


def assert_own_routes(sample, layers, chosen):
    assert sample.routes == made_up_routes((*sample.prompt, *sample.completion), layers, chosen)


@given(st.integers(1, 4), st.integers(1, 3), st.integers(-12, 12), st.integers(1, 3))
def test_each_token_keeps_its_routes_and_any_other_length_is_refused(layers, chosen, surplus, size):
    groups = [routed(packed(group), layers, chosen) for group in make_groups(3)]
    for samples in read_frames(write_frames(groups, size)):
        for sample in samples:
            assert_own_routes(sample, layers, chosen)
    *rows, last = groups[0].routes.rows
    wrong = (*rows, last[:surplus] if surplus < 0 else last + bytes(surplus)) if surplus else tuple(rows)
    groups[0] = groups[0].model_copy(update={"routes": groups[0].routes.model_copy(update={"rows": wrong})})
    with pytest.raises(PrimeError, match=f"{groups[0].submission_hash} has expert routes that do not fit"):
        read_frames(write_frames(groups, size))


TOKENS = st.integers(0, VOCABULARY_SIZE - 1)
# A completion: for each token, its id, its log-probability and whether it is trained on.
COMPLETIONS = st.lists(st.tuples(TOKENS, st.floats(-30, 0, width=32), st.booleans()), min_size=1, max_size=5).filter(
    lambda completion: any(trained for *_, trained in completion)
)


@given(st.lists(st.lists(COMPLETIONS, min_size=1, max_size=3), min_size=1, max_size=4), st.integers(1, 4))
def test_each_token_keeps_its_log_probability_and_mask_however_the_pages_are_cut(content, size):
    groups = [
        packed(
            TrainingGroup(
                submission_hash=f"0x{place:064x}",
                policy_version=0,
                prompt_tokens=(place,),
                completions=tuple(tuple(token for token, *_ in completion) for completion in group),
                logprobs=pack_logprobs([logprob for completion in group for _, logprob, _ in completion]),
                mask=bytes(trained for completion in group for *_, trained in completion),
                task_rewards=(),
                rewards=tuple(range(len(group))),
            )
        )
        for place, group in enumerate(content)
    ]
    read = read_frames(write_frames(groups, size))
    assert content == [
        [list(zip(each.completion, each.sampler_logprobs.tolist(), each.mask.tolist(), strict=True)) for each in group]
        for group in read
    ]
    assert [{each.prompt for each in group} for group in read] == [{(place,)} for place in range(len(content))]


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_frame_is_refused_or_is_still_fit_to_train_on(data):
    frames = write_frames([routed(packed(group), 2, 1) for group in make_groups(2)], 1)
    place = data.draw(st.integers(0, 1))
    start = data.draw(st.integers(0, len(frames[place])))
    cut, put = data.draw(st.integers(0, 4)), data.draw(st.text('019AQ_-e.,"', max_size=4))
    frames[place] = frames[place][:start] + put.encode() + frames[place][start + cut :]
    with suppress(PrimeError):
        read_frames(frames)


GROUP = make_groups(1)[0]


@pytest.mark.parametrize(
    "changes",
    [
        {"packed": tuple(struct.pack("<I", VOCABULARY_SIZE) * length for length in GROUP.lengths)},
        {"packed": None, "completions": tuple((-1,) * length for length in GROUP.lengths)},
        {"prompt_tokens": (VOCABULARY_SIZE,)},
        {"completions": ((1,),)},
        {"sample": (0, 4)},
        {"rewards": (1e308,) * 4},
    ],
    ids=["a token too high", "a negative token", "a prompt token", "two sets of tokens", "a sample", "rewards"],
)
def test_a_group_that_contradicts_itself_or_the_model_is_named(changes):
    with pytest.raises(PrimeError, match=GROUP.submission_hash):
        read_frames(write_frames([packed(GROUP, **changes)], 1))


@pytest.mark.parametrize(
    "second",
    [
        Batch(retry_seconds=1),
        Batch(stop_reason="Too hard."),
        Batch(groups=make_groups(2)[1:], task_reward=0.25),
        Batch(groups=(GROUP,), task_reward=0.5),
        Batch(task_reward=0.5, next_offset=1),
    ],
    ids=["no batch yet", "a stop", "another batch", "a group again", "no progress"],
)
def test_pages_that_are_not_of_one_batch_are_refused(second):
    """As when the orchestrator's database is restored between two of them."""
    with pytest.raises(PrimeError, match="pages of step 1"):
        read_frames([pack(Batch(groups=(GROUP,), task_reward=0.5, next_offset=1)), pack(second)])
