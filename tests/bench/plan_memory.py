"""`prime-trainer plan` against the peak memory of real steps on a CPU: python -m tests.bench.plan_memory [MODEL]...

For each model, a new process runs the whole trainer: it loads the model, learns from one batch, publishes, and saves a
checkpoint. The batch has two rows, of random prompts and replies of the greatest length. The peak is the kernel's
record of that process's resident size, with nothing subtracted.
"""

import json
import multiprocessing
import subprocess
import sys
import tempfile
from pathlib import Path

from prime_common.policy.hardware.sizes import GIB
from prime_common.policy.loading.base_model import write_base_model
from prime_common.protocol.messages import Batch
from prime_trainer.base_model import read_shape
from prime_trainer.cli.options import read_job
from tests.support.batches import longest_groups
from tests.support.training import Swarm, prepare_job, train, write_config

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
TOLERANCE = 0.15
SECTIONS = {
    "run": {"steps": 1, "groups_per_step": 2, "group_size": 4, "max_prompt_tokens": 128, "max_tokens": 256},
    "data": {"held_out": 0},
    "trainer": {"row_tokens": 1152, "kl_coefficient": 0.001, "gradient_checkpointing": True},
}


def take_step(config, pipe):
    job = read_job(config)
    batch = Batch(groups=longest_groups(job.run, read_shape(job.run).vocabulary_size))
    assert train(job, Swarm(job, batches={1: batch})).steps == 1
    # Unlike getrusage, this does not start from the parent's peak.
    pipe.send(1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]))


def measure(model, folder):
    config = write_config(folder, write_base_model(model, folder / "run/base-model"), "default", **SECTIONS)
    prepare_job(config)
    command = [sys.executable, "-m", "prime_trainer", "plan", "--config", config, "--json"]
    planned = json.loads(subprocess.check_output(command))["trainer_gib_per_rank"]
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=take_step, args=(config, theirs))
    process.start()
    process.join()
    assert process.exitcode == 0
    return planned, ours.recv() / GIB


def main():
    errors = []
    for model in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            planned, measured = measure(model, Path(scratch))
        errors.append(planned / measured - 1)
        print(f"{model}: planned {planned:.2f} GiB, measured {measured:.2f} ({errors[-1]:+.1%})", flush=True)
    return max(map(abs, errors)) > TOLERANCE


if __name__ == "__main__":
    sys.exit(main())
