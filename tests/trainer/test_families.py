"""Every row of the table of families, with all that is unusual about it turned on, against transformers."""

import pytest
import torch
import transformers

from prime_common.policy import Policy, generate, read_weights, replay
from prime_common.policy import attention as kernels
from prime_common.policy.families import FAMILIES
from prime_common.policy.verifying.reference import make_reference
from prime_common.protocol.payload import pack_logprobs
from prime_common.runtime.run import RunSettings
from prime_trainer.learning import attention
from prime_trainer.learning.learner import Learner
from prime_trainer.learning.packing import TrainingSample, build_row
from prime_trainer.origin import Origin
from prime_trainer.settings import TrainerSettings
from tests.support.batches import ALONE, make_groups
from tests.support.models import random_model, random_sampling

SAMPLING = random_sampling(1, prompt_length=9, max_tokens=12, stop_tokens=(), group_size=2)
SETTINGS = TrainerSettings(learning_rate=0.02, warmup_steps=0, optimizer_steps=1, kl_coefficient=0, weight_decay=0)


def as_transformers_loads(folder):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(found.values())
    return model


@torch.no_grad()
def their_logprobs(model, tokens):
    logits = model(torch.tensor([SAMPLING.prompt_tokens + tokens[:-1]])).logits[0, -len(tokens) :]
    return (logits / SAMPLING.temperature).log_softmax(-1)[range(len(tokens)), tokens].tolist()


@torch.no_grad()
def trainers_logprobs(learner, tokens):
    row = build_row([TrainingSample(SAMPLING.prompt_tokens, tokens, 0.0, torch.zeros(len(tokens)))], ALONE.device)
    with learner.network.rounded():
        return learner.network(row)[0].tolist()


@pytest.fixture(params=FAMILIES)
def run(request, tmp_path):
    run = RunSettings(model="random", dir=tmp_path)
    sizes = {"hidden_size": 72, "intermediate_size": 48}  # bf16 cannot hold the root of 72, which Gemma scales by
    random_model(run.base_model_path, request.param, **sizes | FAMILIES[request.param].debug_options)
    return run


def test_the_worker_and_the_trainer_give_transformers_logprobs(run, monkeypatch):
    monkeypatch.setattr(kernels, "CAPPED_QUERIES", 7)
    folder = run.base_model_path
    theirs, policy = as_transformers_loads(folder), Policy(folder)
    learner = Learner(folder, SETTINGS, SAMPLING.temperature, 0, ALONE)
    (group,) = generate(policy, [SAMPLING])
    for completion, replayed, dense_nodes in zip(group, replay(policy, SAMPLING, group), (0, 1024), strict=True):
        monkeypatch.setattr(attention, "DENSE_NODES", dense_nodes)
        expected = pytest.approx(their_logprobs(theirs, completion.tokens), abs=1e-4)
        assert replayed.logprobs == expected and max(replayed.gaps) < 1e-4
        assert trainers_logprobs(learner, completion.tokens) == expected
    published, own = learner.reference(SAMPLING.prompt_tokens), make_reference(policy, SAMPLING.prompt_tokens)
    for place, same in zip(published.logits, own.logits, strict=True):
        assert place.below_best == pytest.approx(same.below_best, abs=0.011)


def test_after_a_step_transformers_loads_the_published_folder_as_the_trainer_changed_it(run):
    learner = Learner(run.base_model_path, SETTINGS, SAMPLING.temperature, 0, ALONE)
    replies = torch.randint(96, (4, 60), generator=torch.Generator().manual_seed(0)).tolist()  # to reach every expert
    long = {"completions": (*map(tuple, replies),), "logprobs": pack_logprobs([-5.0] * 240)}
    learner.learn([group.model_copy(update=long) for group in make_groups(2)])
    trained = learner.network.weights()
    folder = Origin(run).stage((name, weight.detach()) for name, weight in trained.items())

    before, after = dict(read_weights(run.base_model_path)), dict(read_weights(folder))
    assert before.keys() == after.keys()
    assert all(after[name].equal(weight.bfloat16()) for name, weight in trained.items())
    theirs = as_transformers_loads(folder)
    for (name, new), old in zip(
        theirs.named_parameters(), as_transformers_loads(run.base_model_path).parameters(), strict=True
    ):
        # transformers stacks a layer's experts in one weight.
        assert (new != old).reshape(len(new) if new.dim() == 3 else 1, -1).any(dim=1).all(), name
    tokens = tuple(range(20, 50))
    assert trainers_logprobs(learner, tokens) == pytest.approx(their_logprobs(theirs, tokens), abs=1e-4)
