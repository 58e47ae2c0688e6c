"""`prime-trainer sft`: its loop, its folder and its ranks."""

import json
import math
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from prime_common.errors import PrimeError
from prime_common.shardcast import content_hash
from prime_trainer.islands.team import Alone
from prime_trainer.learning.imitator import Imitator
from prime_trainer.supervised import starting
from prime_trainer.supervised.chats.batches import ChatBatches
from tests.support.chats import ROWS, make_chat_model, write_sft_config
from tests.support.text import json_lines, write_run
from tests.trainer.test_local import read_lines, run
from tests.trainer.test_start import TORCHRUN

SHORT = {"sft": {"batch_size": 3, "held_out": 1}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    make_chat_model(folder := tmp_path_factory.mktemp("model"))
    return folder


def sft(config, *flags):
    return run("sft", "--config", config, "--json", *flags)


def test_a_run_lowers_the_loss_and_leaves_its_records_and_a_model_that_transformers_loads(model, tmp_path):
    trainer = {"eval_every": 3, "checkpoint_every": 2}
    result = sft(write_sft_config(tmp_path, model, trainer=trainer, **SHORT), "--steps", 7)
    lines = read_lines(tmp_path / "run/metrics.jsonl")
    assert [line["step"] for line in lines] == [*range(8)]
    assert [line["step"] for line in lines if "eval/loss" in line] == [0, 3, 6, 7]
    assert result["held_out_loss"] == {"before": lines[0]["eval/loss"], "after": lines[7]["eval/loss"]}
    assert lines[7]["eval/loss"] < lines[0]["eval/loss"]
    assert sorted(path.name for path in tmp_path.glob("run/trainer/checkpoints/*")) == ["step-6", "step-7"]
    training = (tmp_path / "run/loss.svg").read_text().split('points="')[1].partition('"')[0]
    assert len(training.split()) == 7
    before, after = (transformers.AutoModelForCausalLM.from_pretrained(each) for each in (model, result["model"]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(result["model"])
    ids = tokenizer.apply_chat_template(ROWS[0]["messages"], return_dict=True, return_tensors="pt")["input_ids"]
    assert after(ids, labels=ids).loss < before(ids, labels=ids).loss


def test_more_steps_go_on_and_other_data_is_refused(model, tmp_path):
    sections = SHORT | {"trainer": {"learning_rate_decay": "none"}}
    whole = sft(write_sft_config(tmp_path / "whole", model, **sections))
    sft(config := write_sft_config(tmp_path, model, **sections), "--steps", 2)
    resumed = sft(config)
    assert resumed["held_out_loss"] == whole["held_out_loss"] and sft(config) == resumed
    assert content_hash(resumed["model"]) == content_hash(whole["model"])
    with pytest.raises(PrimeError, match="began with other data"):
        sft(write_sft_config(tmp_path, model, ROWS[1:], **sections))
    assert content_hash(resumed["model"]) == content_hash(whole["model"])


def test_pretraining_resumes_its_stream_where_it_stopped(tmp_path):
    def pretrain(name, *stages):
        config, _ = write_run(tmp_path / name, "data.jsonl")
        (tmp_path / name / "data.jsonl").write_bytes(json_lines(f"Document {number}" for number in range(2000)))
        return [run("pretrain", "--config", config, "--json", "--steps", steps) for steps in stages][-1]

    whole, resumed = pretrain("whole", 6), pretrain("resumed", 3, 6)
    assert content_hash(resumed["model"]) == content_hash(whole["model"])
    assert whole["held_out_loss"]["after"] < whole["held_out_loss"]["before"]


def test_a_run_that_has_saved_nothing_may_still_change(model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Imitator, "learn", lambda *_: 1 / 0)
        sft(write_sft_config(tmp_path, model, **SHORT))
    (first,) = read_lines(tmp_path / "run/metrics.jsonl")
    make_chat_model(tmp_path / "other", "qwen3")
    assert sft(write_sft_config(tmp_path, tmp_path / "other", **SHORT))["held_out_loss"]["before"] != first["eval/loss"]


def test_a_failure_of_the_data_loses_no_step(model, tmp_path, monkeypatch):
    def batch(self, step, cursor, read=ChatBatches.batch):
        if step == 3:
            raise PrimeError("The stream broke.")
        return read(self, step, cursor)

    monkeypatch.setattr(ChatBatches, "batch", batch)
    with pytest.raises(PrimeError, match="The stream broke"):
        sft(write_sft_config(tmp_path, model))
    assert (tmp_path / "run/trainer/checkpoints/step-2").is_dir()


@pytest.mark.parametrize(
    ("name", "message"),
    [("rules.json", "a pool's run"), ("trainer/local.json", "prime-trainer local"), ("base-model/x", "not from this")],
)
def test_a_folder_with_another_run_is_refused(model, tmp_path, name, message):
    (path := tmp_path / "run" / name).parent.mkdir(parents=True)
    path.write_text("{}")
    with pytest.raises(PrimeError, match=message):
        sft(write_sft_config(tmp_path, model))
    assert path.read_text() == "{}"


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"trainer": {"kl_coefficient": 0.1}}, r"reinforcement learning reads \[trainer\] kl_coefficient"),
        ({"run": {"max_tokens": 99}}, r"\[run\] max_tokens.*under \[sft\]"),
        ({"trainer": {"decay_steps": 2, "learning_rate_decay": "none"}}, "`decay_steps` needs"),
        ({"sft": {"sources": [{"path": "chats.jsonl", "weight": 2}]}}, "has no `weight`"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(model, tmp_path, sections, message):
    with pytest.raises(PrimeError, match=message):
        sft(write_sft_config(tmp_path, model, **sections))


def test_gradients_that_stay_infinite_stop_the_run(tmp_path):
    make_chat_model(tmp_path / "model")
    weights = load_file(path := tmp_path / "model/model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * math.inf}, path)
    with pytest.raises(PrimeError, match="not finite in 5 steps in a row"):
        sft(write_sft_config(tmp_path, tmp_path / "model"), "--steps", 9)
    assert not (tmp_path / "run/final-model").exists()


def test_records_and_checkpoints_are_made_only_when_the_islands_have_agreed(model, tmp_path, monkeypatch):
    reports = {}

    class LateIsland(Alone):
        inner_steps, alone = 3, False

        def join(self, trainee):
            trainee.step = 3

        def agree(self, trainee, metrics):
            reports[trainee.step] = metrics
            return {**metrics, "tokens": 2 * metrics["tokens"]}

    monkeypatch.setattr(starting, "open_team", contextmanager(lambda *_: iter([LateIsland()])))
    sft(write_sft_config(tmp_path, model, trainer={"checkpoint_every": 5}), "--steps", 10)
    assert [*reports] == [6, 9, 10] and reports[6]["tokens"] == 3 * reports[10]["tokens"]
    lines = read_lines(tmp_path / "run/metrics.jsonl")
    assert {line["step"]: line["tokens"] / 2 for line in lines} == {n: each["tokens"] for n, each in reports.items()}
    assert sorted(path.name for path in tmp_path.glob("run/trainer/checkpoints/*")) == ["step-10", "step-6"]


def start(config, *launcher):
    command = [sys.executable, *launcher, "-m", "prime_trainer", "sft", "--config", config, "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def interrupt(process, config, number):
    """Once it is past its first checkpoint."""
    while not any(config.parent.glob("run/trainer/checkpoints/step-*")):
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(number)
    assert process.communicate(timeout=20)[0] == "" and process.returncode
    assert not (config.parent / "run/final-model").exists()


def test_a_killed_run_resumes_to_the_same_weights(model, tmp_path):
    sections = SHORT | {"run": {"steps": 40}, "trainer": {"checkpoint_every": 3}}
    config = write_sft_config(tmp_path, model, **sections)
    interrupt(start(config), config, signal.SIGKILL)
    resumed, whole = sft(config), sft(write_sft_config(tmp_path / "whole", model, **sections))
    assert content_hash(resumed["model"]) == content_hash(whole["model"])
    assert [line["step"] for line in read_lines(tmp_path / "run/metrics.jsonl")] == [*range(41)]


@pytest.mark.slow
def test_two_ranks_stop_together_resume_and_learn_what_one_does(model, tmp_path):
    sections = SHORT | {"run": {"steps": 40}, "trainer": {"checkpoint_every": 7, "row_tokens": 60}}
    config = write_sft_config(tmp_path, model, **sections)
    interrupt(start(config, *TORCHRUN), config, signal.SIGTERM)
    last = read_lines(tmp_path / "run/metrics.jsonl")[-1]["step"]
    assert (tmp_path / f"run/trainer/checkpoints/step-{last}").is_dir()
    two = json.loads(start(config, *TORCHRUN).communicate(timeout=120)[0])
    one = sft(write_sft_config(tmp_path / "one", model, **sections))
    assert two["held_out_loss"] == pytest.approx(one["held_out_loss"], rel=1e-4)
    for ours, theirs in zip(
        *(read_lines(tmp_path / f"{each}run/metrics.jsonl")[1:] for each in ("", "one/")), strict=True
    ):
        for name in ("tokens", "loss", "gradient_norm"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4)
    weights = [load_file(f"{each['model']}/model.safetensors") for each in (two, one)]
    torch.testing.assert_close(*weights, rtol=2**-7, atol=1e-4)
