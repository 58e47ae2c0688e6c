"""The trainer's CPU time and memory on the default devnet settings: python -m tests.bench.training_step

A child process samples one real batch. This process then runs the whole trainer on it for a few steps.
"""

import multiprocessing
import resource
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch

from prime_common.policy.loading.base_model import write_base_model
from prime_common.protocol.messages import Batch, ReportEvaluation, RequestBatch
from prime_common.runtime.config import read_toml
from prime_common.runtime.logs import configure_logs
from tests.support.training import DEVNET, Swarm, prepare_job, train, write_config

STEPS = 3


def sample_batch(config, path):
    path.write_bytes(Swarm(prepare_job(config)).sample(0).encode())


def main():
    configure_logs()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        name = read_toml(DEVNET / "configs/default.toml")["run"]["model"]
        config = write_config(
            folder, write_base_model(name, folder / "run/base-model"), "default", run={"steps": STEPS}
        )
        sampler = multiprocessing.get_context("spawn").Process(target=sample_batch, args=(config, folder / "batch"))
        sampler.start()
        sampler.join()
        batch = Batch.decode((folder / "batch").read_bytes())
        marks = {}

        def mark(request):
            """A step's batch is asked for more than once."""
            if isinstance(request, RequestBatch | ReportEvaluation):
                marks.setdefault(
                    request.step if isinstance(request, RequestBatch) else request.stage, time.process_time()
                )

        job = prepare_job(config)
        began = time.process_time()
        train(job, Swarm(job, batches=dict.fromkeys(range(1, STEPS + 1), batch), hook=mark))
    first, loading, *steps, rest = (later - earlier for earlier, later in pairwise([began, *marks.values()]))
    print(f"first evaluation {first:.1f} CPU-s, loading {loading:.1f} CPU-s")
    print(f"a step, published, {statistics.mean(steps):.1f} CPU-s (target 8), each {[round(s, 1) for s in steps]}")
    print(f"last step, checkpoint, export and evaluation {rest:.1f} CPU-s")
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB (target 3.5)")


if __name__ == "__main__":
    main()
