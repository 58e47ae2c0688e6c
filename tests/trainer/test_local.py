"""`prime-trainer local`, and what a run leaves to look at."""

import csv
import gzip
import json
import shutil
import threading
from itertools import groupby
from statistics import fmean

import pyarrow.parquet
import pytest
from structlog.testing import capture_logs
from typer.testing import CliRunner

from prime_common.environments import RewardError
from prime_common.errors import FatalError, PrimeError
from prime_common.protocol.messages import Batch, RequestBatch, UngradedGroup
from prime_common.shardcast import content_hash
from prime_trainer.cli import app
from prime_trainer.cli.options import read_job
from prime_trainer.local import train_locally
from prime_trainer.preparing import read_prepared_rules
from prime_trainer.records.exporting import export_records
from prime_trainer.records.metrics import MetricsLog
from tests.support.training import PUBLISHER, Swarm, prepare_job, train, write_config, zero_some

REWARD = """
def right(completions, answer, **columns):
    return [text.endswith(str(digit)) for text, digit in zip(completions, answer)]

def brief(completion_ids):
    return [-len(tokens) for tokens in completion_ids]
"""
REWARDS = ["reward.py:right", {"function": "reward.py:brief", "weight": 0.01}]


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout.splitlines()[-1]) if "--json" in arguments else result.stdout


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def own_config(folder, model, source=REWARD, steps=2, **trainer):
    sizes = {"steps": steps, "groups_per_step": 3}
    config = write_config(folder, model, run=sizes, data={"rewards": REWARDS, "held_out": 4}, trainer=trainer)
    (folder / "reward.py").write_text(source)
    return config


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    """Do not write to its folder."""
    config = own_config(tmp_path_factory.mktemp("local"), tiny_model, steps=4, eval_every=2)
    return config, run("local", "--config", config, "--json")


def test_it_learns_with_no_chain_key_or_calibration(tiny_model, tmp_path):
    config = write_config(tmp_path, tiny_model)
    for name in ("wallet", "calibration.json"):
        (tmp_path / name).unlink()
    result = run("local", "--config", config, "--json")
    assert (result["steps"], result["eval"]["problems"]) == (20, 64)
    assert result["eval"]["after"] - result["eval"]["before"] > 0.25
    assert run("eval", "--config", config, "--json")["accuracy"] == result["eval"]["after"]


def test_rollouts_hold_the_rewards_that_each_step_logged(finished):
    config, _ = finished
    rows, lines = run("rollouts", "--config", config, "--json"), read_lines(config.parent / "run/metrics.jsonl")
    for line, (step, own) in zip(lines, groupby(rows, lambda row: row["step"]), strict=True):
        own = list(own)
        assert (line["step"], line["task_reward"]) == (step, pytest.approx(fmean(row["reward"] for row in own)))
        assert line["reward/brief"] == pytest.approx(-fmean(row["tokens"] for row in own))
        assert sum(row["use"] == "trained" for row in own) == 3 * 8
    for row in rows:
        right = row["completion"].endswith(next(filter(str.isdigit, row["prompt"])))
        assert row["reward"] == pytest.approx(right - 0.01 * row["tokens"])
        assert [message["content"] for message in row["messages"][-2:]] == [row["prompt"], row["completion"]]
    good = [row for row in rows if row["step"] == 2 and row["reward"] >= 0.5]
    assert run("rollouts", "--config", config, "--step", 2, "--min-reward", 0.5, "--json") == good != []
    shown = run("rollouts", "--config", config)
    assert shown.startswith("step 4, ") and f"> {next(row['prompt'] for row in rows if row['step'] == 4)}\n" in shown
    with pytest.raises(PrimeError, match=r"no rollouts of step 9\. It has steps 1 to 4"):
        run("rollouts", "--config", config, "--step", 9)


def test_rollouts_export_as_a_data_set_and_overwrite_nothing(finished, tmp_path):
    config, _ = finished
    rows = run("rollouts", "--config", config, "--json")
    for name in ("out.jsonl", "out.json", "out.parquet"):
        run("rollouts", "--config", config, "--out", tmp_path / name)
    assert read_lines(tmp_path / "out.jsonl") == json.loads((tmp_path / "out.json").read_text()) == rows
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert table["messages"] == [row["messages"] for row in rows]
    assert table["reward/right"] == [row["reward_parts"]["right"] for row in rows]
    with pytest.raises(PrimeError, match="already exists"):
        run("rollouts", "--config", config, "--out", tmp_path / "out.jsonl")


def test_a_completion_stays_text_in_a_spreadsheet(tmp_path):
    export_records(tmp_path / "out.csv", [{"completion": text, "reward": -1.0} for text in ("=1+1", ' @x"\n', "ż")])
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file))[1:] == [["'=1+1", "-1.0"], ["' @x\"\n", "-1.0"], ["ż", "-1.0"]]


def test_evaluations_on_the_way_are_those_of_the_saved_model(finished, tmp_path):
    config, result = finished
    lines = read_lines(config.parent / "run/metrics.jsonl")
    assert ["eval/reward/right" in line for line in lines] == [False, True, False, True]
    summary = run("eval", "--config", config, "--out", tmp_path / "eval.jsonl", "--json")
    rows = read_lines(tmp_path / "eval.jsonl")
    assert len(rows) == 4 * 4 and {"prompt", "completion"} < set(rows[0])
    assert lines[-1]["eval/accuracy"] == result["eval"]["after"] == summary["accuracy"]
    assert summary["accuracy"] == pytest.approx(fmean(row["reward"] for row in rows))


def test_the_offline_filter_uses_the_runs_own_rewards(finished, tmp_path):
    rows = [{"question": f"say digit {digit} now", "answer": answer} for digit in (3, 7) for answer in ("", "x")]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "reward.py").write_text("f = lambda answer: [not text for text in answer]")
    config = tmp_path / "run.toml"
    config.write_text('[run]\nmodel = ""\nmax_tokens = 2\n[data]\nsources = ["in.jsonl"]\nrewards = ["reward.py:f"]')
    options = ("--config", config, "--model", finished[0].parent / "run/final-model", "--max-rate", 1, "--json")
    counts = run("data", "filter", tmp_path / "in.jsonl", tmp_path / "out.jsonl", *options)
    assert (counts["kept"], counts["too_hard"]) == (2, 2)
    assert run("eval", "--dataset", tmp_path / "out.jsonl", *options[:4], "--json")["accuracy"] == 1


def test_a_stopped_run_resumes_to_the_same_bytes(finished, tiny_model, tmp_path, monkeypatch):
    config, stop, record = own_config(tmp_path, tiny_model, steps=3), threading.Event(), MetricsLog.record
    monkeypatch.setattr(MetricsLog, "record", lambda *given: record(*given) or (given[1] == 2 and stop.set()))
    assert train_locally(read_job(config), stop) is None
    assert run("local", "--config", config, "--json")["steps"] == 3
    assert run("local", "--config", config, "--steps", 4, "--json")["eval"] == finished[1]["eval"]
    assert content_hash(tmp_path / "run/final-model") == content_hash(finished[0].parent / "run/final-model")


def test_a_damaged_checkpoint_costs_only_time_and_two_say_what_to_do(finished, tiny_model, tmp_path):
    config, checkpoints = (
        own_config(tmp_path, tiny_model, steps=3, checkpoint_every=1),
        tmp_path / "run/trainer/checkpoints",
    )
    run("local", "--config", config)
    zero_some(checkpoints / "step-3/__0_0.distcp")
    assert run("local", "--config", config, "--steps", 4, "--json")["eval"] == finished[1]["eval"]
    assert content_hash(tmp_path / "run/final-model") == content_hash(finished[0].parent / "run/final-model")
    for step in (3, 4):
        zero_some(checkpoints / f"step-{step}/__0_0.distcp")
    with pytest.raises(FatalError, match=r"step-4 is damaged.*step-3 is damaged.*delete that folder"):
        run("local", "--config", config, "--steps", 5)
    shutil.rmtree(checkpoints)
    assert run("local", "--config", config, "--steps", 5, "--json")["steps"] == 5


def test_an_edited_reward_or_a_pool_starts_afresh_and_loses_nothing(tiny_model, tmp_path):
    config = own_config(tmp_path, tiny_model, steps=1)
    first = run("local", "--config", config, "--json")
    (tmp_path / "reward.py").write_text(REWARD.replace("-len", "100 - len"))
    second = run("local", "--config", config, "--json")
    assert second["eval"]["before"] == pytest.approx(first["eval"]["before"] + 1)
    job = prepare_job(config)
    assert not (tmp_path / "run/metrics.jsonl").exists()
    rewards = [read_lines(tmp_path / f"run/earlier/{number}/metrics.jsonl")[0]["task_reward"] for number in (1, 2)]
    assert rewards[1] == pytest.approx(rewards[0] + 1)
    with pytest.raises(PrimeError, match="holds a pool's run"):
        run("local", "--config", config)
    assert job.rules.grading.rewards == job.rewards.hash()
    (tmp_path / "reward.py").write_text(REWARD)
    with pytest.raises(PrimeError, match="has another reward file"):
        read_prepared_rules(read_job(config), PUBLISHER)


def test_a_new_run_takes_the_model_folder_as_it_is_now_and_never_replaces_it(
    finished, tiny_model, tmp_path, monkeypatch
):
    shutil.copytree(tiny_model, model := tmp_path / "model")
    config = own_config(tmp_path, model, steps=1)
    run("local", "--config", config)
    (tmp_path / "empty").mkdir()
    for name, cause in (
        ("run/final-model", "would replace"),
        ("run/base-model", "would replace"),
        ("empty", "holds no"),
    ):
        monkeypatch.setenv("PRIME_RUN_MODEL", str(tmp_path / name))
        with pytest.raises(PrimeError, match=cause):
            run("local", "--config", config)
    assert not (tmp_path / "run/earlier").exists()
    assert content_hash(tmp_path / "run/base-model") == content_hash(model)
    monkeypatch.delenv("PRIME_RUN_MODEL")
    shutil.copy(finished[0].parent / "run/final-model/model.safetensors", model)
    assert run("local", "--config", config, "--json")["eval"]["before"] == finished[1]["eval"]["after"]


def test_a_reward_that_validators_would_disagree_on_is_refused(tiny_model, tmp_path):
    config = own_config(tmp_path, tiny_model, "import time\n" + REWARD.replace("-len(tokens)", "time.time()"))
    with pytest.raises(FatalError, match="brief gave one group two different results"):
        read_job(config).try_rewards()


@pytest.mark.parametrize(("section", "groups"), [("", 20), ("[orchestrator]\nmin_nodes = 2\ngive_up_factor = 3", 3)])
def test_a_reward_that_never_varies_ends_the_run_and_shows_why(tiny_model, tmp_path, section, groups):
    source = "right = brief = lambda completions: [0.0] * len(completions)"
    config = write_config(tmp_path, tiny_model, run={"groups_per_step": 1}, data={"rewards": REWARDS, "held_out": 1})
    config.write_text(config.read_text().partition("[orchestrator]")[0] + section)
    (tmp_path / "reward.py").write_text(source)
    result = run("local", "--config", config, "--json")
    assert result["steps"] == 0
    assert result["stop_reason"].startswith(f"Step 1 cannot fill its batch: 0 of {groups} groups")
    assert len(run("rollouts", "--config", config, "--json")) == groups * 8


def test_a_reward_that_raises_stops_a_local_run_and_a_pools_trainer(tiny_model, tmp_path):
    source = REWARD.replace("-len(tokens)", "1 / (tokens == [0, 1, 2, 3, 4, 5] or len(tokens) == 1)")
    config = write_config(tmp_path, tiny_model, data={"rewards": REWARDS, "held_out": 0})
    (tmp_path / "reward.py").write_text(source)
    with pytest.raises(RewardError, match=r"brief raised ZeroDivisionError at reward\.py, line 6"):
        run("local", "--config", config)
    job = prepare_job(config)
    group = UngradedGroup(problem=job.dataset.draw(0).problem, prompt_tokens=(1,), completions=((5, 6),) * 8)
    halted = Batch(stop_reason="Halted.", ungraded=group)
    with pytest.raises(FatalError, match=r'(?s)File "reward.py", line 6.*division by zero.*halted'):
        train(job, Swarm(job, hook=lambda request: halted if isinstance(request, RequestBatch) else None))


@pytest.mark.parametrize("name", ["trainer/local.json", "rollouts/step-1.jsonl.gz"])
def test_a_later_format_is_refused(finished, tmp_path, name):
    shutil.copytree(finished[0].parent, tmp_path, dirs_exist_ok=True)
    path, packed = tmp_path / "run" / name, name.endswith(".gz")
    path.write_bytes(gzip.compress(b'{"format": 2}') if packed else b'{"format": 2}')
    with pytest.raises(PrimeError, match="Upgrade prime-swarm"):
        run("rollouts" if packed else "local", "--config", tmp_path / "run.toml", "--json")


def test_weights_and_biases_gets_the_metrics_and_no_rpc_url(tiny_model, tmp_path, monkeypatch):
    import wandb  # slow, and every process of the suite imports this file

    variables = {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": "http://127.0.0.1:9"}
    for name, value in (variables | dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path))).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("PRIME_RUN_RPC_URLS", '["http://127.0.0.1:9/hunter2"]')
    config = own_config(tmp_path, tiny_model, wandb_project="trial")
    try:
        run("local", "--config", config)
    finally:
        wandb.teardown()  # its service writes the file out as it ends
    (path,) = (tmp_path / "run/wandb").glob("offline-run-*/*.wandb")
    logged = path.read_bytes()
    for line in read_lines(tmp_path / "run/metrics.jsonl"):
        assert repr(line["reward/brief"]).removesuffix(".0").encode() in logged
    assert all(word in logged for word in (b"trial", b"eval/reward/right", b"learning_rate"))
    assert b"hunter2" not in logged


def test_a_local_run_warns_of_limits_that_are_longer_than_the_model(tiny_model, tmp_path):
    config = write_config(tmp_path, tiny_model, run={"steps": 1, "max_prompt_tokens": 5000})
    with capture_logs() as logs:
        train_locally(read_job(config), threading.Event())
    assert sum("made for 4,096 tokens" in each.get("advice", "") for each in logs) == 1
