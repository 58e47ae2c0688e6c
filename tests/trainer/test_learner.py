"""The packed, chunked, accumulated step against a plain one that takes a token at a time."""

import copy
import math
import struct
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from prime_common.errors import PrimeError
from prime_common.policy.families import FAMILIES
from prime_trainer.learning import attention
from prime_trainer.learning.learner import Learner
from prime_trainer.learning.loss import group_advantages, token_losses
from prime_trainer.learning.network import dither
from prime_trainer.learning.packing import TrainingSample, build_row, count_tokens, deal_rows, plan_rows
from prime_trainer.settings import TrainerSettings
from tests.support.batches import ALONE, TEMPERATURE, make_groups, make_model


def plain_token_loss(settings, logprob, entropy, advantage, start, sampler, base):
    ratio = torch.exp(logprob - start)
    clipped = max(min(ratio, 1 + settings.clip_epsilon), 1 - settings.clip_epsilon)
    gain = min(min(ratio, settings.clip_delta) * advantage, clipped * advantage)
    weight = min(torch.exp(start - sampler), settings.max_staleness_weight)
    kl = torch.exp(base - logprob) - (base - logprob) - 1
    return weight * (settings.kl_coefficient * kl - gain) - settings.entropy_coefficient * entropy


def plain_loss(settings, model, start, base, groups):
    """One unpacked forward pass per sample, through transformers' own attention and head."""
    losses = []
    for group in groups:
        rewards = torch.tensor(group.rewards)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        sampler = (value for (value,) in struct.iter_unpack("<f", group.logprobs))
        for completion, advantage in zip(group.completions, advantages, strict=True):
            tokens = torch.tensor([group.prompt_tokens + completion])
            now, then, first = ((m(tokens).logits[0] / TEMPERATURE).log_softmax(-1) for m in (model, start, base))
            for at, token in enumerate(completion, len(group.prompt_tokens) - 1):
                entropy = -(now[at].exp() * now[at]).sum()
                others = then[at, token].detach(), next(sampler), first[at, token].detach()
                losses.append(plain_token_loss(settings, now[at, token], entropy, advantage, *others))
    return sum(losses) / len(losses)


def test_the_objective_and_its_gradient_match_the_formula_on_every_branch():
    settings = TrainerSettings(kl_coefficient=0.3, entropy_coefficient=0.1)
    ratios, advantages, weights = torch.cartesian_prod(
        torch.tensor([0.5, 0.9, 1.1, 2.0, 9.0]), torch.tensor([-1.5, 0.0, 0.7]), torch.tensor([0.3, 5.0])
    ).unbind(1)
    start = torch.full_like(ratios, -3)
    logprobs, entropy = (start + ratios.log()).requires_grad_(), torch.ones_like(ratios, requires_grad=True)
    inputs = {"logprobs": logprobs, "entropy": entropy, "advantages": advantages, "start_logprobs": start}
    inputs |= {"sampler_logprobs": start - weights.log(), "base_logprobs": start + 0.5}
    known = {"sampler_logprobs": inputs["sampler_logprobs"], "replayed": torch.tensor(True)}
    row = replace(build_row([], ALONE.device), advantages=advantages, **known)
    losses, diagnostics = token_losses(settings, row, logprobs, entropy, start, inputs["base_logprobs"])
    plain = torch.stack([plain_token_loss(settings, *token) for token in zip(*inputs.values(), strict=True)])
    torch.testing.assert_close(losses, plain)
    gradients = [torch.autograd.grad(each.sum(), (logprobs, entropy)) for each in (losses, plain)]
    torch.testing.assert_close(*gradients)
    assert (gradients[0][0][advantages == 0] != 0).all(), "the KL term has a gradient"
    clipped = ((advantages > 0) & (ratios > 1.2)) | ((advantages < 0) & ((ratios < 0.8) | (ratios > 4)))
    assert torch.equal(diagnostics["clipped_share"].bool(), clipped)


def test_a_stale_token_that_the_policy_has_ruled_out_barely_moves_it():
    logprobs, one = torch.tensor([-18.0], requires_grad=True), torch.ones(1)
    row = build_row([TrainingSample((1,), (2,), 1.0, -one)], ALONE.device)
    losses, _ = token_losses(TrainerSettings(), row, logprobs, one, logprobs.detach(), -one)
    (gradient,) = torch.autograd.grad(losses, logprobs)
    assert -0.01 < gradient < 0


@pytest.mark.parametrize(
    ("architecture", "dense_nodes", "layout"),
    [
        *((name, nodes, {}) for name, family in FAMILIES.items() if not family.experts for nodes in (0, 1024)),
        ("llama", 1024, {"row_tokens": 1, "gradient_checkpointing": False}),
        ("llama", 1024, {"row_tokens": 14, "loss_chunk_tokens": 3}),
    ],
)
def test_a_batch_gives_the_plain_loss_gradients_and_weights(tmp_path, monkeypatch, architecture, dense_nodes, layout):
    monkeypatch.setattr(attention, "DENSE_NODES", dense_nodes)
    terms = {"kl_coefficient": 0.2, "entropy_coefficient": 0.05}
    settings = TrainerSettings(learning_rate=0.02, warmup_steps=4, optimizer_steps=2, **terms, **layout)
    base, groups = make_model(tmp_path, architecture), make_groups()
    learner = Learner(tmp_path, settings, TEMPERATURE, 0, ALONE)
    start = copy.deepcopy(base)
    start.load_state_dict(learner.network.model.state_dict())
    moments = []

    def note():
        weights = learner.network.weights().items()
        moments.append({name: (weight.detach().clone(), weight.grad.clone()) for name, weight in weights})

    metrics = learner.learn(groups, before_update=note)

    model, total = copy.deepcopy(start), 0
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), weight_decay=0.01)
    for part, moment in enumerate(moments):
        loss = plain_loss(settings, model, start, base, groups[part::2])
        loss.backward()
        total += loss.item() * sum(len(group.logprobs) // 4 for group in groups[part::2])
        for name, weight in model.named_parameters():
            torch.testing.assert_close(weight.detach(), moment[name][0], rtol=1e-4, atol=5e-6)
            rounding = 5e-6 * max(1, weight.grad.abs().max().item())
            torch.testing.assert_close(weight.grad, moment[name][1], rtol=1e-4, atol=rounding)
            # Adam magnifies the rounding error of a gradient near zero, so both sides step from the same one.
            weight.grad = moment[name][1]
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.param_groups[0]["lr"] = 0.02 * (part + 1) / 4
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(learner.network.weights(), dict(model.named_parameters()))
    assert len(moments) == 2
    assert metrics["loss"] == pytest.approx(total / metrics["tokens"], rel=5e-6, abs=1e-5)
    assert metrics["clipped_share"] > 0 and 0 < metrics["staleness_capped_share"] < 1


@pytest.mark.parametrize("loss", ["grpo", "dapo", "dr_grpo", "gspo", "cispo"])
def test_the_trainers_own_logprobs_stand_in_for_those_that_no_validator_replayed(tmp_path, loss):
    model = make_model(tmp_path, "llama")
    recipe = {"optimizer_steps": 2, "learning_rate": 0.02, "warmup_steps": 0, "kl_coefficient": 0.3}
    settings = TrainerSettings(loss=loss, gradient_checkpointing=False, **recipe)

    def learn(sample):
        """Completion 1 has a validator's figures. The others have the starting policy's, or none."""
        learner, groups, gradients = Learner(tmp_path, settings, TEMPERATURE, 0, ALONE, max_tokens=9), [], []
        model.load_state_dict(learner.network.weights(), strict=False)
        for group in make_groups(2):
            values = []
            for place, completion in enumerate(group.completions):
                logits = model(torch.tensor([group.prompt_tokens + completion])).logits[0, -len(completion) - 1 : -1]
                own = (logits / TEMPERATURE).log_softmax(-1)[range(len(completion)), completion]
                values += (own + (0.5 if place == 1 else math.nan if sample else 0)).tolist()
            logprobs = struct.pack(f"<{len(values)}f", *values)
            groups.append(group.model_copy(update={"logprobs": logprobs, "sample": sample}))
        weights = list(learner.network.parameters())
        return learner.learn(groups, lambda: gradients.append([each.grad.clone() for each in weights])), gradients

    (metrics, gradients), (_, expected) = learn((1,)), learn(None)
    torch.testing.assert_close(gradients, expected, rtol=1e-2, atol=1e-4)
    assert metrics["updates"] == 2 and all(map(math.isfinite, metrics.values()))
    assert metrics["sampler_logprob_gap"] == pytest.approx(0.5, abs=1e-4)


def test_a_group_with_the_wrong_number_of_logprobs_is_named(tmp_path):
    make_model(tmp_path, "llama")
    (group,) = make_groups(1)
    with pytest.raises(PrimeError, match=group.submission_hash):
        Learner(tmp_path, TrainerSettings(), 1, 0, ALONE).learn([group.model_copy(update={"logprobs": b""})])


def test_equal_rewards_give_no_advantage():
    assert group_advantages([0.1] * 7) == [0] * 7


def test_dithered_weights_round_back_and_then_move_without_bias():
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    every = every[every.isfinite()].repeat(8)
    assert torch.equal(dither(every, "w", 0).bfloat16().view(torch.int16), every.view(torch.int16))
    weight = torch.full((1_000_000,), 0.1875, dtype=torch.bfloat16)
    assert torch.equal((weight.float() + 1e-5).bfloat16(), weight), "undithered, the step is lost"
    moved = (dither(weight, "w", 0) + 1e-5).bfloat16().double() - weight.double()
    assert moved.mean().item() == pytest.approx(1e-5, rel=0.05)


TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple)


@given(st.lists(st.tuples(TOKENS, TOKENS), min_size=1, max_size=12), st.integers(1, 30), st.integers(1, 4))
def test_every_token_is_predicted_once_from_its_own_prefix(pairs, row_tokens, ranks):
    samples = [TrainingSample(p, c, float(i), torch.arange(len(c)).float()) for i, (p, c) in enumerate(pairs)]
    hands = [deal_rows(plan_rows(samples, row_tokens), rank, ranks) for rank in range(ranks)]
    assert len({len(hand) for hand in hands}) == 1
    found = []
    for members in (members for hand in hands for members in hand):
        assert len(members) <= 1 or count_tokens(members) <= row_tokens
        row = build_row(members, ALONE.device)
        nodes = torch.arange(len(row.pack.tokens))
        visible = row.pack.visible(nodes, nodes, None)
        for source, target, number, offset in zip(
            row.sources, row.targets, row.advantages, row.sampler_logprobs, strict=True
        ):
            seen = visible[row.predictors[source]]
            assert row.pack.positions[seen].tolist() == list(range(seen.sum()))
            found.append((int(number), int(offset), (*row.pack.tokens[seen].tolist(), int(target))))
    assert sorted(found) == [(i, j, p + c[: j + 1]) for i, (p, c) in enumerate(pairs) for j in range(len(c))]
