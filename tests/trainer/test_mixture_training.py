"""A mixture of experts in the trainer: its samplers' routes, its idle experts, and its shards."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from prime_common.policy import Policy
from prime_common.policy.loading.folder import is_fixed, read_config
from prime_common.policy.mixture.shape import read_mixture
from prime_common.policy.prefill import completion_states
from prime_common.protocol.experts import pack_routes
from prime_common.protocol.messages import ExpertRoutes
from prime_common.runtime.run import RunSettings
from prime_trainer.learning.checkpoints import Checkpoints
from prime_trainer.learning.learner import Learner
from prime_trainer.learning.network import whole
from prime_trainer.learning.packing import build_row, count_tokens
from prime_trainer.learning.ranks import join_ranks
from prime_trainer.learning.shares import read_samples
from prime_trainer.origin import Origin
from prime_trainer.settings import TrainerSettings
from prime_trainer.weights import published_weights
from tests.support.batches import ALONE, make_groups
from tests.support.models import MIXTURES, VOCABULARY, random_model
from tests.trainer.test_local import own_config, read_lines, run

RECIPE = {"learning_rate": 0.01, "warmup_steps": 0, "optimizer_steps": 1, "weight_decay": 0.5, "row_tokens": 12}
RUN_HASH = "0x" + "11" * 32


def make_mixture(folder, kind, **options):
    return random_model(folder, kind, hidden_size=32, intermediate_size=24, head_dim=8, **options)


def routed_groups(folder, count=3):
    """Each completion goes through one of two runs of experts, prompt and all. None uses the last expert."""
    facts, groups = read_mixture(read_config(folder)).facts, []
    for number, group in enumerate(make_groups(count)):
        routes = [
            bytes(range(first := number + place // 3, first + facts.chosen))
            * (facts.layers * (len(group.prompt_tokens) + len(tokens) - 1))
            for place, tokens in enumerate(group.completions)
        ]
        own = ExpertRoutes(experts=facts, rows=tuple(pack_routes(routes, facts)))
        groups.append(group.model_copy(update={"routes": own}))
    return groups


def learn(folder, ranks=ALONE, **changes):
    learner, gradients = Learner(folder, TrainerSettings(**RECIPE | changes), 1, 0, ranks), {}
    weights = learner.network.weights()
    metrics = learner.learn(
        routed_groups(folder), lambda: gradients.update({name: whole(w.grad).clone() for name, w in weights.items()})
    )
    return learner, gradients, metrics


@pytest.mark.parametrize("kind", MIXTURES)
@torch.no_grad()
def test_the_trainer_follows_each_samples_routes(tmp_path, kind):
    make_mixture(tmp_path, kind)
    network, policy = Learner(tmp_path, TrainerSettings(), 1, 0, ALONE).network, Policy(tmp_path)
    samples = read_samples(routed_groups(tmp_path)[2], "grpo", VOCABULARY)
    row = build_row(samples, ALONE.device, network.mixture)
    assert len(row.pack.tokens) <= count_tokens(samples)

    def expected(follow):
        for each in samples:
            (states,) = completion_states(policy, each.prompt, [each.completion], [each.routes] if follow else None)
            yield from policy.logits(states).log_softmax(1)[range(len(states)), each.completion].tolist()

    with network.rounded():
        followed, own = (sorted(network(row, own_routes)[0].tolist()) for own_routes in (False, True))
    assert followed == pytest.approx(sorted(expected(True)), abs=1e-4)
    assert own == pytest.approx(sorted(expected(False)), abs=1e-4)
    assert own != pytest.approx(followed, abs=1e-3)


@pytest.mark.parametrize("kind", MIXTURES)
def test_a_routers_gradient_is_the_one_that_transformers_gives(tmp_path, kind):
    twin, group = make_mixture(tmp_path, kind), make_groups(4)[3]
    network = Learner(tmp_path, TrainerSettings(), 1, 0, ALONE).network
    with network.rounded():
        network(build_row(read_samples(group, "grpo", VOCABULARY), ALONE.device))[0].sum().backward()
    for tokens in group.completions:
        logits = twin(torch.tensor([group.prompt_tokens + tokens[:-1]])).logits[0, -len(tokens) :]
        logits.log_softmax(1)[range(len(tokens)), tokens].sum().backward()
    ours, theirs = (
        [
            weight.grad
            for name, weight in model.named_parameters()
            if any(map(name.count, (".gate.", "router", "embed")))
        ]
        for model in (network.model, twin)
    )
    assert len(ours) > 1 and all(each.any() for each in ours)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ["glm4_moe", "granitemoe"])
def test_recomputed_layers_follow_the_routes_and_the_base_model_does_not(tmp_path, kind):
    make_mixture(tmp_path, kind)
    (_, recomputed, metrics), (_, held, _) = (learn(tmp_path, gradient_checkpointing=on) for on in (True, False))
    torch.testing.assert_close(recomputed, held)
    assert metrics["kl"] > 1e-4, "at the first step, only the routes can differ"


@pytest.mark.parametrize("kind", ["glm4_moe", "granitemoe"])
def test_a_step_leaves_idle_experts_the_bias_and_a_draft_layer_as_they_were(tmp_path, kind):
    origin = Origin(settings := RunSettings(model="unused", dir=tmp_path))
    make_mixture(base := settings.base_model_path, kind)
    before = {name: weight.clone() for name, weight in load_file(base / "model.safetensors").items()}
    before |= {"model.layers.2.enorm.weight": torch.ones(4).bfloat16()} if kind == "glm4_moe" else {}
    save_file(before, base / "model.safetensors")
    learner, _, _ = learn(base)
    staged = origin.stage(published_weights(learner)) / "model.safetensors"
    save_file({name: 0 * weight for name, weight in before.items()}, staged)  # damage that must not be published
    after = load_file(origin.stage(published_weights(learner)) / "model.safetensors")
    for name, weight in before.items():
        if weight.dim() == 3:
            assert (weight != after[name]).flatten(1).any(1).tolist() == [True] * 5 + [False]
        else:
            untouched = is_fixed(name) or "layers.2." in name or any(f"experts.{idle}." in name for idle in (6, 7))
            assert weight.equal(after[name]) == untouched, name
    Policy(base).load_weights(published_weights(learner))


def test_a_local_run_trains_on_the_routes_that_it_sampled(tiny_model, tmp_path, monkeypatch):
    config, routes = json.loads((tiny_model / "config.json").read_text()), []
    make_mixture(model := tmp_path / "model", "glm4_moe", vocab_size=config["vocab_size"])
    for path in tiny_model.iterdir():
        if path.name not in ("config.json", "model.safetensors"):
            shutil.copyfile(path, model / path.name)
    step = Learner.learn
    monkeypatch.setattr(
        Learner,
        "learn",
        lambda own, groups, *rest, **named: (
            routes.extend(g.routes for g in groups) or step(own, groups, *rest, **named)
        ),
    )
    run("local", "--config", own_config(tmp_path, model))
    assert len(routes) == 6 and all(routes)
    assert read_lines(tmp_path / "run/metrics.jsonl")[0]["sampler_logprob_gap"] < 0.02
    assert Policy(tmp_path / "run/final-model").mixture


@pytest.mark.slow
def test_two_ranks_shard_the_experts_and_learn_what_one_does(tmp_path):
    for kind in MIXTURES:
        make_mixture(tmp_path / kind, kind)
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    command = [sys.executable, *torchrun, "-m", "tests.trainer.test_mixture_training", tmp_path]
    subprocess.run(
        command, check=True, timeout=600, cwd=Path(__file__).parents[2], env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    for kind in MIXTURES:
        alone, gradients, _ = learn(tmp_path / kind)
        torch.testing.assert_close(torch.load(tmp_path / f"{kind}.pt"), gradients, rtol=1e-3, atol=1e-6)
        resumed = Learner(tmp_path / kind, TrainerSettings(), 1, 0, ALONE)
        Checkpoints(tmp_path / f"{kind}-saved", RUN_HASH, ALONE).restore(resumed)
        for name, weight in resumed.network.weights().items():
            # Adam magnifies the rounding error of a gradient near zero. An idle expert's is exactly zero.
            clear = (gradients[name].abs() > 1e-5) | (gradients[name] == 0)
            torch.testing.assert_close(weight[clear], alone.network.weights()[name][clear], rtol=0, atol=1e-4)


def learn_as_a_rank(folder):
    with join_ranks("cpu") as ranks:
        for kind in MIXTURES:
            learner, gradients, _ = learn(folder / kind, ranks)
            assert all(2 * weight.to_local().numel() == weight.numel() for weight in learner.network.parameters())
            assert learner.reference(tuple(range(9))).earlier_states
            (saved := Checkpoints(folder / f"{kind}-saved", RUN_HASH, ranks)).save(learner)
            saved.wait()
            if ranks.leads:
                torch.save(gradients, folder / f"{kind}.pt")


if __name__ == "__main__":
    learn_as_a_rank(Path(sys.argv[1]))
