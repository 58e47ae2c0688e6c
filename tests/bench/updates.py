"""What taking a new version of SmolLM2-135M costs: patching in place, against release 0.1.0, which loads a folder.

A worker's cost runs from the first request to the end of the reference check. Each worker is a process, and they take
each version in turn. The origin is another process.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import structlog
import torch

from prime_common.environments import Prompter
from prime_common.policy import Policy, make_reference
from prime_common.protocol.group import ChatMessage, PolicyVersion, Problem
from prime_common.replayer import Replayer
from prime_common.shardcast import Client, Follower, Store
from tests.support.models import default_model
from tests.support.release import unpack_release
from tests.support.shardcast import COMMAND, PUBLISHER, free_port, listening, nudge
from tests.support.timing import report_ratio

VERSIONS = 20
CHANGED_SHARE = 0.0075  # as in the default devnet run
REFERENCE_TOKENS = 32  # as the trainer takes
QUESTION = "Ana has 12 pens and buys 5 more. How many pens does she have?"
RULES = SimpleNamespace(publisher=PUBLISHER.address, limits=True)
WORKER = Path(__file__).with_name("updates_worker.py")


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
    """0.1.0 knows only a reference's hidden state. The last worker, which is judged, also checks its logits."""
    plain = [
        each.model_copy(update={"reference": each.reference.model_copy(update={"logits": None})}) for each in versions
    ]
    cases = {
        "0.1.0": (plain, unpack_release(folder / "release")),
        "now, with the reference of 0.1.0": (plain, {}),
        "now": (versions, {}),
    }
    costs, workers = {name: np.zeros(2) for name in cases}, {}
    with ExitStack() as stack:
        for name, (_, variables) in cases.items():
            command = [sys.executable, "-P", WORKER, name, folder / name, url, PUBLISHER.address]
            workers[name] = stack.enter_context(
                subprocess.Popen(command, env=os.environ | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
        for number in range(VERSIONS + 1):
            for name, worker in workers.items():
                worker.stdin.write(cases[name][0][number].encode() + b"\n")
                worker.stdin.flush()
                cost = json.loads(worker.stdout.readline())
                costs[name] += np.divide(cost, (VERSIONS, VERSIONS * model_bytes)) if number else 0
    for name, (seconds, share) in costs.items():
        print(f"a worker's update, {name}: {seconds:.3f} CPU seconds, {share:.3f} models written")
    return [
        report_ratio("a worker's CPU time, now / 0.1.0", costs["now"][0] / costs["0.1.0"][0], at_most=0.25),
        report_ratio("bytes written for a version / the model", costs["now"][1], at_most=0.2),
    ]


def compare_validators(folder, url, versions):
    """The stale-policy test goes back a version and returns. Both versions are already on disk."""
    whole = patched = 0
    reloading, patching = Replayer(RULES, ["cpu"]), Replayer(RULES, ["cpu"])
    with (
        Client(folder / "whole", [url], PUBLISHER.address) as client,
        Follower(folder / "patched", [url], PUBLISHER.address, 3) as follower,
    ):
        for number, version in enumerate(versions[:2] * 6):
            start = time.process_time()
            reloading.load(client.fetch(version.version, version.hash), version.hash)
            middle = time.process_time()
            patching.follow(follower, version.version, version.hash)
            if number >= 2:
                whole, patched = whole + middle - start, patched + time.process_time() - middle
    print(f"a validator's step back and return: {whole / 5:.3f} whole, {patched / 5:.3f} patched")
    return report_ratio("a validator's CPU time, patched / whole", patched / whole, at_most=0.5)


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
