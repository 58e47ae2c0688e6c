import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from prime_common.environments import DataSettings, read_problems
from prime_common.environments.arithmetic import BriefArithmetic
from prime_common.errors import PrimeError
from prime_common.policy import read_weights
from prime_common.policy.generation.decoding import Decoding
from prime_common.protocol.signing import Key
from prime_common.runtime.config import load_section
from prime_common.runtime.run import RunSettings
from prime_common.shardcast import Store, content_hash
from prime_trainer.cli import app
from prime_trainer.evaluating.evaluation import pass_at
from prime_trainer.preparing import read_prepared_rules
from prime_trainer.settings import TrainerSettings
from prime_trainer.supervised.folder import claim_folder
from tests.support.training import DEVNET, PUBLISHER, Swarm, prepare_job, train, write_config

CONFIGS = Path(__file__).parents[2] / "configs"


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout.splitlines()[-1])


def prepare(config):
    return run("prepare", "--config", config, "--wallet", config.with_name("wallet"))


@pytest.mark.parametrize(
    ("path", "budgets"),
    [
        (DEVNET / "configs/default.toml", ()),
        (DEVNET / "configs/tiny.toml", ()),
        (CONFIGS / "one-gpu.toml", ()),
        (CONFIGS / "glm-4.5-air.toml", ()),
        (CONFIGS / "target-short.toml", (1000, 2000, 3000, 4000)),
        (CONFIGS / "target-long.toml", (2000, 4000, 6000, 8000, 10_000)),
    ],
    ids=lambda value: getattr(value, "stem", ""),
)
def test_a_shipped_config_loads_and_its_longest_sample_fits_a_row(path, budgets):
    settings, trainer = load_section(path, "run", RunSettings), load_section(path, "trainer", TrainerSettings)
    assert load_section(path, "data", DataSettings).budgets == budgets
    assert max(budgets, default=0) < settings.max_tokens <= trainer.row_tokens - settings.max_prompt_tokens
    assert settings.groups_per_step % trainer.optimizer_steps == 0


def test_prepare_can_be_repeated_and_publishes_once(short_config, tiny_model, tmp_path):
    config = short_config(tmp_path)
    first = prepare(config)
    assert prepare(config) == first
    store = Store(tmp_path / "run/origin")
    assert store.versions() == [0]
    assert store.newest().content_hash == first["model_hash"] == content_hash(tiny_model)
    assert str(tiny_model.parent) not in Path(first["rules"]).read_text()


@pytest.mark.parametrize("start", [prepare, lambda config: run("local", "--config", config)], ids=["prepare", "local"])
def test_the_folder_of_a_fine_tuning_run_is_refused(short_config, tmp_path, start):
    config = short_config(tmp_path)
    claim_folder(load_section(config, "run", RunSettings))
    with pytest.raises(PrimeError, match="holds a run of `prime-trainer sft`"):
        start(config)
    assert not (tmp_path / "run/base-model").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"group_size": 4}, "has another group_size"), ({"model": "org/other"}, "made from another model")],
)
def test_prepare_never_changes_the_rules(short_config, tmp_path, change, message):
    rules = Path(prepare(short_config(tmp_path))["rules"])
    content = rules.read_bytes()
    with pytest.raises(PrimeError, match=message):
        prepare(short_config(tmp_path, run=change))
    assert rules.read_bytes() == content


@pytest.mark.parametrize(
    ("change", "message"),
    [({"temperature": 0.5}, "could slash an honest worker"), ({"calibration": "none.json"}, "validator calibrate")],
)
def test_prepare_publishes_nothing_without_a_fitting_calibration(short_config, tmp_path, change, message):
    with pytest.raises(PrimeError, match=message):
        prepare(short_config(tmp_path, run=change))
    assert not (tmp_path / "run/rules.json").exists()
    assert not Store(tmp_path / "run/origin").versions()


def test_start_refuses_another_wallet_or_changed_rules(recorded):
    job = recorded.job
    with pytest.raises(PrimeError, match="Pass the wallet of"):
        read_prepared_rules(job, Key(bytes([8]) * 32))
    with pytest.raises(PrimeError, match="has another temperature"):
        read_prepared_rules(replace(job, run=job.run.model_copy(update={"temperature": 0.9})), PUBLISHER)


def test_an_fp32_model_in_several_files_trains_like_its_single_bf16_file(recorded, tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    model.save_pretrained(tmp_path / "model", max_shard_size="500KB")
    sections = {"data": {"held_out": 0}, "trainer": recorded.job.settings.model_dump(exclude_none=True)}
    job = prepare_job(write_config(tmp_path, tmp_path / "model", run={"steps": 5, "slash_bps": 0}, **sections))
    assert train(job, Swarm(job, batches=recorded.batches))
    assert len(list((job.run.dir / "final-model").glob("*.safetensors"))) > 1
    ours, theirs = (dict(read_weights(each.run.dir / "final-model")) for each in (job, recorded.job))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_export_gives_any_kept_version_and_overwrites_nothing(recorded, finished, tmp_path):
    assert run("export", tmp_path / "new", "--config", finished)["version"] == 5
    run("export", tmp_path / "old", "--config", finished, "--policy-version", 2)
    with pytest.raises(PrimeError, match="already exists"):
        run("export", tmp_path / "old", "--config", finished)
    with pytest.raises(PrimeError, match="has no version 9"):
        run("export", tmp_path / "none", "--config", finished, "--policy-version", 9)
    assert content_hash(tmp_path / "new") == recorded.policies[5].hash
    assert content_hash(tmp_path / "old") == recorded.policies[2].hash


def test_eval_repeats_the_runs_figure_even_when_memory_is_short(recorded, finished, monkeypatch):
    forward, failures = Decoding._forward, []

    def cramped(decoding, joining, cancel):
        if decoding.rows - decoding.waiting_rows + len(joining) > 12:
            failures.append(len(joining))
            raise MemoryError
        return forward(decoding, joining, cancel)

    monkeypatch.setattr(Decoding, "_forward", cramped)
    summary = run("eval", "--config", finished)
    assert failures and summary["accuracy"] == recorded.evaluations["after"].evaluation.accuracy
    assert summary["pass_at"]["1"] == pytest.approx(summary["accuracy"])
    assert summary["pass_at"]["1"] < summary["pass_at"]["2"] < summary["pass_at"]["4"]


def test_eval_reports_each_budget_and_cuts_only_the_strict_reply(finished, problems, monkeypatch):
    monkeypatch.setenv("PRIME_DATA_BUDGETS", "[4, 8]")
    monkeypatch.setenv("PRIME_RUN_MAX_TOKENS", "3")
    monkeypatch.setenv("PRIME_TRAINER_EVAL_MAX_TOKENS", "12")
    summary = run("eval", "--config", finished, "--dataset", problems)
    assert [budget["target_tokens"] for budget in summary["budgets"]] == [4, 8]
    assert (summary["problems"], summary["accuracy"]) == (30, 0)
    assert summary["mean_tokens"] <= 3 and summary["lenient_accuracy"] > 0


def test_pass_at_k_counts_draws_without_replacement():
    assert [pass_at(k, [1, 0, 0.5, 0]) for k in (1, 2, 4)] == [0.25, 0.5, 1]


def test_a_problem_that_cannot_be_graded_is_counted_and_costs_no_other(finished, problems, monkeypatch):
    broken, grade = read_problems(problems)[3], BriefArithmetic.grade
    monkeypatch.setattr(BriefArithmetic, "grade", lambda self, p, reply: grade(self, p, None if p == broken else reply))
    summary = run("eval", "--config", finished, "--dataset", problems)
    assert (summary["problems"], summary["ungraded"], summary["too_long"]) == (29, 1, 0)
