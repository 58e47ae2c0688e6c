"""`prime-trainer pretrain`, as its user runs it."""

import json
import shutil
import subprocess
import sys

import pytest

from prime_common.shardcast import content_hash
from tests.support.installing import ROOT
from tests.support.text import json_lines, write_run

pytestmark = pytest.mark.slow


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, check=True).stdout


def pretrain(config, *flags):
    return json.loads(python("-m", "prime_trainer", "pretrain", "--config", config, "--json", *flags))


def test_a_resumed_run_ends_with_the_weights_of_one_that_never_stopped(tmp_path):
    (tmp_path / "data").write_bytes(json_lines(f"{number} squared is {number**2}." for number in range(100)))
    for name, stops in {"whole": [12], "resumed": [5, 12]}.items():
        config, _ = write_run(tmp_path / name, "../data")
        config.write_text(config.read_text() + '[trainer]\nlearning_rate = 0.01\nlearning_rate_decay = "none"\n')
        assert [pretrain(config, "--steps", steps)["steps"] for steps in stops] == stops
    first, whole, resumed = ("whole/run/base-model", "whole/run/final-model", "resumed/run/final-model")
    assert content_hash(tmp_path / first) != content_hash(tmp_path / whole) == content_hash(tmp_path / resumed)


def test_the_dna_example_learns_more_than_the_frequencies_of_its_tokens(tmp_path):
    made = shutil.ignore_patterns("run", "tokenizer.json", "*.gz")
    shutil.copytree(ROOT / "examples/dna", folder := tmp_path / "dna", ignore=made)
    python(folder / "make_reads.py")
    python(folder / "train_tokenizer.py")
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    assert len(vocabulary) == 512 and all(set(token) <= set("ACGT") for token in list(vocabulary)[257:])
    loss = pretrain(folder / "run.toml")["held_out_loss"]
    assert loss["before"] > 6 and loss["after"] < 2  # 255 merged tokens, all as likely, would give 5.5
