"""Runs in vLLM's own environment: takes versions as a worker does, and writes down what the engine then holds."""

import json
import os
import site
import sys
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import torch


def main(plan_path, results_path):
    from prime_common.engines.vllm_engine import VllmEngine
    from prime_common.errors import PrimeError
    from prime_common.protocol.group import Sampling
    from prime_node.work.weights import Weights
    from tests.vllm.drive import CPU_OPTIONS

    class Watched(VllmEngine):
        loads = 0

        def load(self, folder):
            self.loads += 1
            self.ran_before_load = runs()
            super().load(folder)

    def runs():
        try:
            engine.drop(engine.add(sampling))
        except PrimeError:
            return False
        return True

    def note(name):
        (group,) = engine.generate([sampling])
        digests, addresses = zip(*engine._engine.collective_rpc("describe_weights"), strict=True)
        results[name] = {
            "state": [digests, [completion.encode().decode() for completion in group]],
            "addresses": addresses,
            "loads": engine.loads,
            "ran_before_load": engine.ran_before_load,
            "copies": [f"0x{path.name}" for path in cache.glob("models/*")],
        }

    def take(loaded, number):
        weights.prefetch(number, versions[number].hash)
        weights.load(engine, None if loaded is None else versions[loaded], versions[number])

    plan, cache, results = json.loads(plan_path.read_text()), plan_path.with_name("weights"), {}
    versions = [SimpleNamespace(version=number, hash=each) for number, each in enumerate(plan["hashes"])]
    sampling, rules = Sampling.decode(plan["sampling"]), SimpleNamespace(publisher=plan["publisher"])
    engine = Watched(["cpu"] * plan["ranks"], 128, CPU_OPTIONS)
    with closing(engine), closing(Weights(cache, lambda: [plan["url"]], rules, 2**30, threading.Event())) as weights:
        for loaded, number in ((None, 0), (0, 1), (1, 3), (3, 2)):
            take(loaded, number)
            note(f"followed {number}")
        engine._engine.step = lambda: torch.empty(2**60, dtype=torch.uint8)
        note("started again")
        engine._engine.collective_rpc("damage_a_norm", args=(0,))
        take(2, 4)
        note("damaged")
        for number, folder in enumerate(plan["folders"]):
            engine.load(Path(folder))
            note(f"loaded {number}")
    results_path.write_text(json.dumps(results))


if __name__ == "__main__":
    # After vLLM's own packages, so that it supplies only what they lack: SHARDCAST's libraries.
    site.addsitedir(os.environ["PRIME_TEST_SITE_PACKAGES"])
    main(Path(sys.argv[1]), Path(sys.argv[2]))
