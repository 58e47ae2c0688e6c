"""Runs docs/research.md as a researcher would type it, with the tiny model in place of SmolLM2."""

import json
import re
from contextlib import ExitStack
from pathlib import Path

import pyarrow.parquet
import pytest

from prime_common.environments import Grader, Reply
from prime_common.shardcast import content_hash
from prime_trainer.cli.options import read_job
from tests.support.guide import Shell

ROOT = Path(__file__).parents[2]


def follow(page, folder, model):
    page = page.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model))
    with ExitStack() as stack:
        shell = Shell(folder, "http://127.0.0.1:9", stack)
        shell.run("unset PRIME_RPC_URL PRIME_ORCHESTRATOR_EPOCH_SECONDS PRIME_ORCHESTRATOR_CHAIN_SECONDS")
        for text, language, block in re.findall(r"(.*?)^```(\w*)\n(.*?)^```\n", page, re.DOTALL | re.MULTILINE):
            if name := re.search(r"Save this as `(.+?)`", text):
                (folder / name[1]).write_text(block)
            for line in block.splitlines() if language == "sh" else ():
                shell.run(line)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_trained(run):
    lines = read_lines(run / "metrics.jsonl")
    assert [line["step"] for line in lines if "eval/reward/correct" in line] == [6, 12]
    for line in lines:
        assert line["task_reward"] == pytest.approx(line["reward/correct"] + 0.2 * line["reward/brief"])
    assert content_hash(run / "final-model") != content_hash(run / "base-model")


def test_the_page_goes_from_a_csv_file_to_a_trained_model(tiny_model, tmp_path):
    follow((ROOT / "docs/research.md").read_text().partition("\n## 6.")[0], tmp_path, tiny_model)
    assert_trained(tmp_path / "run")
    assert len(read_lines(tmp_path / "held-out.jsonl")) == 32 * 4
    assert min(pyarrow.parquet.read_table(tmp_path / "good.parquet")["reward"].to_pylist()) >= 0.5


@pytest.mark.slow
def test_the_same_files_train_on_the_devnet(tiny_model, tmp_path):
    follow((ROOT / "docs/research.md").read_text(), tmp_path, tiny_model)
    assert_trained(tmp_path / "net/run")
    assert json.loads((tmp_path / "net/report.json").read_text())["eval"]["reward_parts"].keys() == {"correct", "brief"}


def test_the_example_reads_mawps_as_it_is_and_rewards_only_the_right_number(public_data, monkeypatch):
    monkeypatch.setenv("PRIME_DATA_SOURCES", json.dumps([str(public_data / "mawps_singleop.jsonl")]))
    job = read_job(ROOT / "examples/word-problems/run.toml")
    assert len(job.dataset.held_out) == 150
    problem = next(each for each in job.dataset.held_out if each.verification_info["columns"]["target"] == 9)
    texts = ["7 + 2 = 9", "It is 9.0.", "9 + 2 = 11", "-9", "19", ""]
    with Grader(job.rewards) as grader:
        assert grader.score(problem, list(map(Reply, texts)), [()] * 6).rewards == (1, 1, 0, 0, 0, 0)
