"""The whole verified network beside TRL's GRPOTrainer: `python -m tests.bench.beside_trl`, with the `bench` extra.

TRL, the devnet and `prime-trainer local` train the devnet's default model on its sums, in the same order, with its
batch size and optimiser, in fp32. Each clock runs from the first rollout until the rewards are known that bring the
mean of five steps to 0.7.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime
from pathlib import Path
from statistics import fmean

import httpx
import psutil
import tomli_w
from prometheus_client.parser import text_string_to_metric_families

from prime_common.environments import Dataset, DataSettings, Grader, Prompter
from prime_common.policy.loading.base_model import read_stop_tokens, write_base_model
from prime_common.runtime.config import load_section, read_toml
from prime_trainer.settings import TrainerSettings
from tests.support.devnet import Devnet, program
from tests.support.training import DEVNET

PRESET = DEVNET / "configs/default.toml"
GOAL, WINDOW, MAX_STEPS = 0.7, 5, 60
MOST = 0.45  # of TRL's time, for the network


def reached(rewards):
    return len(rewards) >= WINDOW and fmean(rewards[-WINDOW:]) >= GOAL


def run_trl(model, seed, folder):
    """Seconds and steps. TRL gets its quickest settings here: both cores, and no gradient checkpointing."""
    import datasets
    import trl

    run, settings = read_toml(PRESET)["run"], load_section(PRESET, "trainer", TrainerSettings)
    dataset = Dataset(DataSettings(sources=load_section(PRESET, "data", DataSettings).sources, held_out=0), seed)
    prompter, stop_tokens, grader = Prompter(model), read_stop_tokens(model), Grader()
    problems = [dataset.draw(number).problem for number in range(MAX_STEPS * run["groups_per_step"])]
    rewards, times = [], []

    class Reached(Exception):
        pass

    def reward(completion_ids, draw, **_):
        replies = [prompter.reply(tokens, stop_tokens) for tokens in completion_ids]
        grades = [grader.grade(problems[number], reply).reward for number, reply in zip(draw, replies, strict=True)]
        rewards.append(fmean(grades))
        times.append(time.monotonic())
        if reached(rewards):
            raise Reached
        return grades

    rows = [
        {"prompt": [message.model_dump() for message in prompter.messages(problem)], "draw": number}
        for number, problem in enumerate(problems)
    ]
    config = trl.GRPOConfig(
        output_dir=str(folder),
        seed=seed,
        max_steps=MAX_STEPS,
        shuffle_dataset=False,
        per_device_train_batch_size=run["groups_per_step"] * run["group_size"],
        num_generations=run["group_size"],
        max_completion_length=run["max_tokens"],
        temperature=run["temperature"],
        learning_rate=settings.learning_rate,
        lr_scheduler_type="constant",
        adam_beta1=settings.betas[0],
        adam_beta2=settings.betas[1],
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.max_gradient_norm,
        beta=settings.kl_coefficient,
        epsilon=settings.clip_epsilon,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = trl.GRPOTrainer(str(model), reward, config, datasets.Dataset.from_list(rows))
    started = time.monotonic()
    try:
        trainer.train()
    except Reached:
        return times[-1] - started, rewards
    raise SystemExit(f"TRL did not reach {GOAL} in {MAX_STEPS} steps: {rewards}")


def events(net, name, event):
    lines = (net.folder / "logs" / f"{name}.log").read_text().split("\n")[:-1]
    return [entry for line in lines if line.startswith("{") and (entry := json.loads(line))["event"] == event]


def read_metric(process, name):
    families = text_string_to_metric_families(httpx.get(process["metrics_url"], trust_env=False).text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def cpu_by_role(processes):
    seconds = Counter()
    for process in processes:
        seconds[process["role"]] += sum(psutil.Process(process["pid"]).cpu_times()[:2])
    return seconds


def run_network(seed, folder):
    """Seconds, each step's reward, and a line on where the time went. TRL evaluates nothing, so nothing is held out."""
    (config := folder.with_suffix(".toml")).write_text("[data]\nheld_out = 0\n")
    with Devnet(folder, "--config", config, "--cheater", "none", "--seed", seed, "--steps", MAX_STEPS) as net:
        processes = net.directory()["processes"]
        (orchestrator,) = (each for each in processes if each["role"] == "orchestrator")
        before, started = None, None

        def first_lease():
            nonlocal before, started
            if before and read_metric(orchestrator, "prime_orchestrator_leases_total"):
                return True
            before, started = cpu_by_role(processes), time.time()
            return False

        def batches_to_goal():
            batches = events(net, "orchestrator", "batch")
            ends = (end for end in range(len(batches) + 1) if reached([each["task_reward"] for each in batches[:end]]))
            return batches[: next(ends, 0)]

        net.wait_for(first_lease)
        batches = net.wait_for(batches_to_goal, seconds=1800)
        elapsed, cpu = time.time() - started, cpu_by_role(processes) - before
        workers = [each for each in processes if each["role"] == "worker"]
        generating = fmean(read_metric(each, "prime_worker_generation_seconds_total") for each in workers)
        steps = events(net, "trainer", "step")
    seconds = datetime.fromisoformat(batches[-1]["timestamp"]).timestamp() - started
    training = sum(step["learn_seconds"] + step["publish_seconds"] for step in steps)
    profile = (
        f"\n  trainer idle {1 - training / seconds:.0%}, workers idle {1 - generating / elapsed:.0%}; CPU seconds: "
    )
    profile += ", ".join(f"{role} {spent:.0f}" for role, spent in cpu.most_common())
    return seconds, [batch["task_reward"] for batch in batches], profile


def run_local(seed, folder):
    """Seconds and each step's reward, of `prime-trainer local` with the same settings."""
    sections = read_toml(PRESET)
    sections["run"] |= {"dir": str(folder), "seed": seed, "steps": MAX_STEPS}
    sections["data"] = {"sources": [str(PRESET.parent / sections["data"]["sources"][0])], "held_out": 0}
    (config := folder.with_suffix(".toml")).write_text(tomli_w.dumps(sections))
    steps = []
    with subprocess.Popen([program("prime-trainer"), "local", "--config", config], stderr=subprocess.PIPE) as process:
        for line in process.stderr:
            if line.startswith(b"{") and (entry := json.loads(line))["event"] == "step":
                steps.append(entry)
                if reached(rewards := [step["task_reward"] for step in steps]):
                    process.kill()
                    seconds = sum(step["wait_seconds"] + step["learn_seconds"] for step in steps)
                    return seconds - entry["learn_seconds"], rewards
    raise SystemExit(f"prime-trainer local did not reach {GOAL} in {len(steps)} steps")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seeds", type=int, nargs="*", default=(0, 1, 2))
    parser.add_argument("--keep", type=Path, help="leave each devnet's folder here")
    options = parser.parse_args()
    times = {"TRL": [], "the network": [], "local": []}

    def note(name, seconds, rewards, *details):
        times[name].append(seconds)
        print(f"seed {seed}, {name}: {seconds:.0f} s, {len(rewards)} steps, from {fmean(rewards[:3]):.2f}", *details)
        sys.stdout.flush()

    with tempfile.TemporaryDirectory() as scratch:
        (kept := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        model = write_base_model(read_toml(PRESET)["run"]["model"], Path(scratch) / "model")
        for seed in options.seeds:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                note("TRL", *pool.submit(run_trl, model, seed, Path(scratch) / "trl").result())
            note("the network", *run_network(seed, kept / f"net-{seed}"))
            note("local", *run_local(seed, Path(scratch) / f"local-{seed}"))
    theirs = times.pop("TRL")
    for name, ours in times.items():
        each = sorted(own / other for own, other in zip(ours, theirs, strict=True))
        print(f"{name} takes {sum(ours) / sum(theirs):.2f}x TRL's time, from {each[0]:.2f} to {each[-1]:.2f} by seed")
    sys.exit(sum(times["the network"]) > MOST * sum(theirs))


if __name__ == "__main__":
    main()
