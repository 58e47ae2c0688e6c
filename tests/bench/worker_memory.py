"""Are a worker's memory and disk flat over 200 weight updates? The real `prime-worker start`, with the tiny model."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import structlog

from prime_node.state.folder import folder_bytes
from prime_node.work.weights import weights_budget
from tests.support.chain import embedded_chain
from tests.support.scripted_pool import ScriptedPool, Worker
from tests.support.waiting import eventually

UPDATES = 200
GROUPS_PER_UPDATE = 2
IDLE_SECONDS = 15
MAX_GROWTH = 1.02


def measure(pool, worker, process):
    """One sample after each update's groups have come back."""
    samples = []
    for update in range(UPDATES + 1):
        if update:
            pool.publish()
        pool.wanted = GROUPS_PER_UPDATE
        eventually(lambda done=(update + 1) * GROUPS_PER_UPDATE: len(pool.submissions) == done, 180)
        samples.append(
            {
                "memory (MiB)": process.memory_info().rss / 2**20,
                "disk (MiB)": folder_bytes(worker.state.path) / 2**20,
                "threads": process.num_threads(),
                "open files": process.num_fds(),
            }
        )
    return samples[1:]


def main():
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pool = ScriptedPool(stack.enter_context(embedded_chain(folder)), folder, stack)
        worker = Worker(pool)
        # Evidence is kept until it expires or meets the cap. This cap is the least, so the run reaches it early.
        cap_bytes = weights_budget(pool.rules) + 2**20 + 1
        flags = ("--wallet", worker.wallet, "--deployment", pool.dev.deployment_path, "--state-dir", worker.state.path)
        flags += ("--yes", "--wait", "--max-disk-gib", cap_bytes / 2**30)
        process = psutil.Popen(
            [sys.executable, "-m", "prime_node", "start", *map(str, flags)],
            stdout=subprocess.DEVNULL,
            stderr=stack.enter_context((folder / "log").open("w")),
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        )
        stack.callback(process.wait)
        stack.callback(process.kill)
        samples = measure(pool, worker, process)

        pool.retry_seconds = 1
        time.sleep(1)
        before = sum(process.cpu_times()[:2])
        time.sleep(IDLE_SECONDS)
        idle = (sum(process.cpu_times()[:2]) - before) / IDLE_SECONDS
        loads = sum(json.loads(line)["event"] == "policy loaded" for line in (folder / "log").read_text().splitlines())

    print(f"{loads - 1} weight updates, {len(pool.submissions)} groups")
    print(f"{'median':<14}{'updates 51-100':>16}{'updates 151-200':>17}{'ratio':>8}  target")
    passed = loads == UPDATES + 1
    for name in samples[0]:
        early, late = (statistics.median(one[name] for one in part) for part in (samples[50:100], samples[150:]))
        passed &= late / early <= MAX_GROWTH
        print(f"{name:<14}{early:>16.2f}{late:>17.2f}{late / early:>8.3f}  <= {MAX_GROWTH}")
    share = max(one["disk (MiB)"] for one in samples) * 2**20 / cap_bytes
    print(f"largest disk use / cap: {share:.2f} (target <= 1)")
    print(f"CPU while idle, asked to poll each second: {idle:.1%} of a core")
    return passed and share <= 1


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
