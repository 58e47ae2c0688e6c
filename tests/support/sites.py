"""Runs `prime-trainer` as the islands of one pre-training run would, each in processes of its own."""

import json
import os
import subprocess
import sys
import time
from contextlib import nullcontext, suppress

import psutil
import tomli_w

from prime_devnet.plan import choose_ports


def write_run(folder, hidden_size, layers, **sections):
    """A Llama over bytes, from random weights."""
    shape = {"hidden_size": hidden_size, "intermediate_size": 3 * hidden_size, "num_hidden_layers": layers}
    config = {"model_type": "llama", "vocab_size": 264, "num_attention_heads": 4, **shape}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    defaults = {
        "run": {"model": "config.json"},
        "pretrain": {"tokenizer": "bytes"},
        "trainer": {"device": "cpu", "gradient_checkpointing": False, "learning_rate": 3e-3, "row_tokens": 1024},
    }
    content = {name: defaults.get(name, {}) | sections.get(name, {}) for name in defaults | sections}
    (folder / "run.toml").write_text(tomli_w.dumps(content))
    return folder / "run.toml"


class Site:
    """One command, with `[run] dir` named after it. `host` is a network namespace."""

    def __init__(self, config, name, command="pretrain", ranks=1, module="prime_trainer", host=None, **variables):
        self.folder, self._log = config.parent / name, config.parent / f"{name}.log"
        port = choose_ports({}, ["store"])["store"]
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={port}"]
        line = [sys.executable, *(torchrun if ranks > 1 else []), "-m", module, command, "--config", str(config)]
        own = {"PRIME_RUN_DIR": str(self.folder), "PRIME_ISLANDS_NAME": name, "OMP_NUM_THREADS": "1"}
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | own | variables
        with self._log.open("ab") as log, host.inside() if host else nullcontext():
            self.process = subprocess.Popen(line, stdout=log, stderr=log, stdin=subprocess.DEVNULL, env=environment)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                for process in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
                    process.kill()
        self.process.wait()

    def finish(self, seconds=900):
        assert self.process.wait(seconds) == 0, self.output[-3000:]
        return self.metrics()

    def wait_for(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.output[-3000:]
            time.sleep(0.05)
        return found

    @property
    def output(self):
        return self._log.read_text()

    def metrics(self, name="metrics.jsonl"):
        path = self.folder / name
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
