"""Do two tiny models that learned different tasks, once merged, beat their base on both? In how much memory?

One learns to end its sentence in the digit that was asked for, and the other to name a bird in it. Each model is then
scored on both tasks, on prompts that neither saw. Every method has its default settings.

The pair is trained in two ways. With `local`, the digit's model also settles on one sentence, mostly one with no
bird, so the two models conflict. With `sft`, each imitates those of the base's own replies that earned its reward.

python -m tests.bench.merging [local] [sft] [memory]
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean

import structlog
import tomli_w
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM
from typer.testing import CliRunner

from prime_trainer.cli import app
from prime_trainer.cli.options import read_job
from tests.support.timing import report_ratio
from tests.support.tiny import cached_tiny_model
from tests.support.training import DEVNET, write_config

SEEDS = (0, 1, 2)
METHODS = ("mean", "sum", "ties")
SAMPLES = 16
TASKS = ("digit", "bird")
REWARDS = """
def digit(completions, answer, **columns):
    return [text.endswith(str(digit)) for text, digit in zip(completions, answer)]

def bird(completions, **columns):
    return [bool({"owl", "hen", "jay"} & set(text.split()[4:5])) for text in completions]
"""
# 64 MiB in the embeddings and in the head, and 192 MiB in all.
LARGE = LlamaConfig(vocab_size=2**16, hidden_size=512, intermediate_size=2048, num_hidden_layers=8)
SMALL = LlamaConfig(vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=8)
MEASURED = """
import re, sys, time
from prime_trainer.cli import app

def peak_mib():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024

def merge(size):
    models = [f"{size}-{number}" for number in (1, 2, 3)]
    flags = ["--base", f"{size}-0", "--out", f"{size}-{sys.argv[1]}", "--method", sys.argv[1]]
    app(["merge", *models, *flags], standalone_mode=False)

merge("small")  # loads the libraries
before, start = peak_mib(), time.process_time()
merge("large")
print(before, peak_mib() - before, time.process_time() - start)
"""


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout.splitlines()[-1])


def configure(folder, seed, tasks):
    data = {"rewards": [f"reward.py:{task}" for task in tasks]}
    config = write_config(folder, cached_tiny_model(), run={"seed": seed}, data=data)
    (folder / "reward.py").write_text(REWARDS)
    return config


def train_locally(config, _):
    return run("local", "--config", config)["model"]


def fine_tune(config, base):
    job, folder = read_job(config), config.parent
    unseen = {problem.messages[-1].content for problem in job.dataset.held_out}
    every = [json.loads(line) for line in (DEVNET / "tasks/tiny.jsonl").read_text().splitlines()]
    rows = [row for row in every if row["prompt"] not in unseen]
    assert len(rows) == len(every) - job.data.held_out
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = ["--dataset", folder / "train.jsonl", "--out", folder / "replies.jsonl"]
    run("eval", "--config", config, "--model", base, "--samples", SAMPLES, *files)
    settings = {
        "run": {"model": str(base), "steps": 40, "seed": job.run.seed},
        "trainer": {"device": "cpu", "learning_rate": job.settings.learning_rate, "gradient_checkpointing": False},
        "sft": {"sources": ["replies.jsonl"], "min_reward": 1, "held_out": 0},
    }
    (folder / "sft.toml").write_text(tomli_w.dumps(settings))
    return run("sft", "--config", folder / "sft.toml")["model"]


def score_models(folder, seed, train):
    """Each model's reward on each task."""
    base, exam = cached_tiny_model(), configure(folder / "exam", seed, TASKS)
    parents = {}
    for task in TASKS:
        config = configure(folder / task, seed, [task])
        assert read_job(config).dataset.held_out == read_job(exam).dataset.held_out
        parents[f"{task} parent"] = train(config, base)
    models = {"base": base} | parents
    for method in METHODS:
        models[method] = run("merge", *parents.values(), "--base", base, "--method", method, "--out", folder / method)[
            "path"
        ]
    return {
        name: run("eval", "--config", exam, "--model", model, "--samples", SAMPLES)["reward_parts"]
        for name, model in models.items()
    }


def compare_methods(folder, train):
    seeds = [score_models(folder / str(seed), seed, train) for seed in SEEDS]
    for name in seeds[0]:
        scores = {task: [each[name][task] for each in seeds] for task in TASKS}
        cells = (f"{task} {fmean(own):.3f} ({' '.join(f'{one:.3f}' for one in own)})" for task, own in scores.items())
        print(f"{name:14}{'   '.join(cells)}")
    holds = []
    for method in METHODS:
        least = min(each[method][task] / each["base"][task] for each in seeds for task in TASKS)
        holds.append(report_ratio(f"{method} over the base, on its worst task and seed", least, at_least=1))
    return holds


def measure_memory(folder):
    """Of three random models and a base, so that every value has changed, which costs TIES the most."""
    for size, config in (("small", SMALL), ("large", LARGE)):
        with torch.device("meta"):
            shapes = {name: each.shape for name, each in LlamaForCausalLM(config).state_dict().items()}
        for number in range(4):
            config.save_pretrained(model := folder / f"{size}-{number}")
            save_file(
                {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}, model / "model.safetensors"
            )
    largest_mib, holds = 2 * LARGE.vocab_size * LARGE.hidden_size / 2**20, []
    for method in METHODS:
        command = [sys.executable, "-c", MEASURED, method]
        output = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
        libraries_mib, added_mib, seconds = map(float, output.splitlines()[-1].split())
        print(f"{method}: {added_mib:.0f} MiB beside the libraries' {libraries_mib:.0f}, and {seconds:.1f} CPU-seconds")
        holds.append(report_ratio("  in copies of the largest tensor", added_mib / largest_mib, at_most=3))
    return holds


def main():
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    parts = {
        "local": partial(compare_methods, train=train_locally),
        "sft": partial(compare_methods, train=fine_tune),
        "memory": measure_memory,
    }
    holds = []
    for name in sys.argv[1:] or parts:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            holds += parts[name](Path(scratch))
    sys.exit(not all(holds))


if __name__ == "__main__":
    main()
