"""What taking a new version of SmolLM2-135M costs: patching in place, against making and loading a whole folder.

A worker's cost runs from the first request to the end of the reference check. The origin is another process.
"""

import shutil
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import structlog
import torch

from prime_common.engines.torch_engine import TorchEngine
from prime_common.environments import Prompter
from prime_common.policy import Policy, make_reference
from prime_common.protocol.group import ChatMessage, PolicyVersion, Problem
from prime_common.replayer import Replayer
from prime_common.shardcast import Client, Follower, Store
from prime_node.work.generator import Generator
from prime_node.work.weights import Weights
from tests.support.models import default_model
from tests.support.shardcast import COMMAND, PUBLISHER, free_port, listening, nudge
from tests.support.timing import report_ratio

VERSIONS = 20
CHANGED_SHARE = 0.0075  # as in the default devnet run
REFERENCE_TOKENS = 32  # as the trainer takes
QUESTION = "Ana has 12 pens and buys 5 more. How many pens does she have?"
RULES = SimpleNamespace(publisher=PUBLISHER.address, limits=True)


class Reloading(TorchEngine):
    """The whole-model path, which vLLM takes."""

    patch = None


class Earlier(Reloading):
    """As release 0.1.0 did it: the reference check also computes each of its five prompts apart."""

    def generate(self, samplings, cancel=None):
        return [Reloading.generate(self, [sampling], cancel)[0] for sampling in samplings]


class Meter:
    """CPU time of all threads, and every byte passed to `write`, whether or not it has reached the disk yet."""

    def __init__(self):
        self.seconds = self.written = 0

    def __enter__(self):
        self._start = time.process_time(), psutil.Process().io_counters().write_chars

    def __exit__(self, *_):
        self.seconds += time.process_time() - self._start[0]
        self.written += psutil.Process().io_counters().write_chars - self._start[1]


def publish(folder):
    model, store = shutil.copytree(default_model(), folder / "model"), Store(folder / "origin")
    messages = (ChatMessage(role="user", content=QUESTION),)
    problem = Problem(id="0", messages=messages, task_type="verifiable_math", verification_info={})
    policy, prompt = Policy(model), Prompter(model).encode(problem)[:REFERENCE_TOKENS]
    path, versions, random = model / "model.safetensors", [], np.random.default_rng(0)
    with path.open("rb") as file:
        words = np.memmap(path, np.uint16, "r+", offset=8 + int.from_bytes(file.read(8), "little"))
    for number in range(VERSIONS + 1):
        if number:
            nudge(words, random, CHANGED_SHARE)
            policy.reload(model)
        manifest, reference = store.publish(model, PUBLISHER), make_reference(policy, prompt)
        versions.append(PolicyVersion(version=number, hash=manifest.content_hash, reference=reference))
    print(f"{VERSIONS} versions, each delta 1/{manifest.full_bytes / manifest.update_bytes:.0f} of the model")
    return versions, manifest.full_bytes


def compare_workers(folder, url, versions, model_bytes):
    meters = {Earlier: Meter(), Reloading: Meter(), TorchEngine: Meter()}
    with ExitStack() as stack:
        workers = {}
        for kind in meters:
            weights = Weights(folder / kind.__name__, lambda: [url], RULES, 2**40, threading.Event())
            workers[kind] = Generator(kind, RULES, None), stack.enter_context(closing(weights))
        for version in versions:
            for kind, (generator, weights) in workers.items():
                with meters[kind] if version.version else Meter():
                    generator.load(version, weights)
    earlier, whole, patched = meters.values()
    for name, meter in (("whole, with five passes for the reference", earlier), ("whole", whole), ("patched", patched)):
        share = meter.written / VERSIONS / model_bytes
        print(f"a worker's update, {name}: {meter.seconds / VERSIONS:.3f} CPU seconds, {share:.3f} models written")
    print(f"a worker's CPU time, patched / whole: {patched.seconds / whole.seconds:.3f}")
    return [
        report_ratio("the same, against whole with five passes", patched.seconds / earlier.seconds, at_most=0.25),
        report_ratio("bytes written for a version / the model", patched.written / VERSIONS / model_bytes, at_most=0.2),
    ]


def compare_validators(folder, url, versions):
    """The stale-policy test goes back a version and returns. Both versions are already on disk."""
    whole, patched = Meter(), Meter()
    reloading, patching = Replayer(RULES, ["cpu"]), Replayer(RULES, ["cpu"])
    with (
        Client(folder / "whole", [url], PUBLISHER.address) as client,
        Follower(folder / "patched", [url], PUBLISHER.address, 3) as follower,
    ):
        for number, version in enumerate(versions[:2] * 6):
            with whole if number >= 2 else Meter():
                reloading.load(client.fetch(version.version, version.hash), version.hash)
            with patched if number >= 2 else Meter():
                patching.follow(follower, version.version, version.hash)
    print(f"a validator's step back and return: {whole.seconds / 5:.3f} whole, {patched.seconds / 5:.3f} patched")
    return report_ratio("a validator's CPU time, patched / whole", patched.seconds / whole.seconds, at_most=0.5)


def main():
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        versions, model_bytes = publish(folder)
        with listening([*COMMAND, "serve", "--store", folder / "origin", "--port", port], port) as origin:
            held = compare_workers(folder, origin.url, versions, model_bytes)
            return [*held, compare_validators(folder, origin.url, versions)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(not all(main()))
