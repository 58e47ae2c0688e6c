"""Training on episodes, with the tiny model that has a calculator."""

import threading
from itertools import compress
from statistics import fmean

import pyarrow.parquet
import pytest
import torch
import transformers

from prime_common.environments import Grader
from prime_common.errors import PrimeError
from prime_common.protocol.payload import pack_logprobs
from prime_trainer.base_model import fetch_base_model
from prime_trainer.cli.options import read_job
from prime_trainer.learning.learner import Learner
from prime_trainer.supply.local import LocalSupply
from prime_trainer.supply.local_folder import LocalFolder
from tests.support.batches import ALONE
from tests.support.tiny import cached_tiny_model
from tests.support.training import prepare_job, write_config
from tests.trainer.test_learner import plain_token_loss
from tests.trainer.test_local import read_lines, run


def configure(folder, **sections):
    return write_config(folder, cached_tiny_model(calculator=True), "tiny-calculator", **sections)


def test_the_tiny_model_learns_to_call_the_tool_and_use_its_result(tmp_path):
    config = configure(tmp_path, run={"steps": 11, "groups_per_step": 4})
    result = run("local", "--config", config, "--json")
    assert result["eval"]["after"] - result["eval"]["before"] > 0.25
    steps, rows = read_lines(tmp_path / "run/metrics.jsonl"), run("rollouts", "--config", config, "--json")
    first = [row for row in rows if row["step"] == 1]
    for name in ("turns", "tool_calls", "tool_errors"):
        assert steps[0][f"mean_{name}"] == pytest.approx(fmean(row[name] for row in first))
    assert steps[0]["tokens"] == sum(row["tokens"] for row in first if row["use"] == "trained")
    assert 1 < steps[0]["mean_turns"] < steps[-1]["mean_turns"]
    good = next(row for row in rows if row["reward"] and row["turns"] == 2)
    assert [message["role"] for message in good["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert " ) -> " in run("rollouts", "--config", config)

    summary = run("eval", "--config", config, "--out", tmp_path / "out.parquet", "--json")
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert summary["accuracy"] == result["eval"]["after"]
    assert summary["episode_means"]["mean_turns"] == pytest.approx(fmean(row["turns"] for row in table))
    assert fmean(row["completion"].endswith(row["messages"][1]["content"]) for row in table if row["turns"] == 2) > 0.4


def test_the_loss_on_episodes_is_the_plain_one_over_sampled_tokens_alone(tmp_path):
    terms = {"kl_coefficient": 0.2, "entropy_coefficient": 0.05, "max_gradient_norm": 1e9}
    job = read_job(configure(tmp_path, run={"groups_per_step": 1}, trainer=terms))
    folder, path = LocalFolder(job), job.run.base_model_path
    fetch_base_model(job)
    supply, learner = (
        LocalSupply(job, folder, Grader(), "cpu", threading.Event()),
        Learner(path, job.settings, 1, 0, ALONE),
    )
    (group,) = supply.next_batch(learner).groups
    (episodes,) = (each.episodes for each in supply.rollouts(1) if each.use == "trained")
    assert {len(episode.turns) for episode in episodes} >= {1, 2}

    base, model = (transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for _ in range(2))
    model.load_state_dict(learner.network.model.state_dict())
    rewards, losses = torch.tensor(group.rewards), []
    sent = torch.frombuffer(bytearray(group.logprobs), dtype=torch.float32)
    sampler = compress(sent, group.mask)
    for episode, advantage in zip(episodes, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True):
        context = list(group.prompt_tokens)
        for turn in episode.turns:
            for token in turn.sampled:
                now, first = (each(torch.tensor([context])).logits[0, -1].log_softmax(-1) for each in (model, base))
                others = now[token].detach(), next(sampler), first[token].detach()
                assert others[1].item() == pytest.approx(first[token].item(), abs=1e-3)
                losses.append(plain_token_loss(job.settings, now[token], -(now.exp() * now).sum(), advantage, *others))
                context.append(token)
            context += turn.response
    (loss := sum(losses) / len(losses)).backward()

    # Nothing about a tool's token may reach the loss, not even its log-probability.
    poisoned = [value if own else float("nan") for value, own in zip(sent.tolist(), group.mask, strict=True)]
    gradients = {}
    metrics = learner.learn(
        [group.model_copy(update={"logprobs": pack_logprobs(poisoned)})],
        lambda: gradients.update({name: weight.grad.clone() for name, weight in learner.network.weights().items()}),
    )
    assert metrics["tokens"] == len(losses) < sum(group.lengths)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    for name, weight in model.named_parameters():
        torch.testing.assert_close(gradients[name], weight.grad, rtol=1e-3, atol=1e-5)


def test_data_check_shows_the_tools_and_a_pool_refuses_fixed_limits_for_them(tmp_path):
    config = configure(tmp_path)
    preview = run("data", "check", "--config", config, "--json")
    assert (preview["tools"], preview["samples"][0]["prompt"]) == (
        ["calc"],
        "Tools:\ncalc(expression): Does arithmetic.\n\nwhat 0 + 0",
    )
    assert preview["lengths"]["tokens"]["max"] == 16
    with pytest.raises(PrimeError, match="only fixed limits"):
        prepare_job(config)
