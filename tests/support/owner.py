"""A tiny devnet that keeps training, and a shell in which a user types the real commands at it."""

import json
import os
import subprocess
import time
from contextlib import contextmanager

import pytest

from tests.support.devnet import Devnet, program

# The model barely learns, so its groups keep their signal and the run keeps wanting work.
_ENDLESS_RUN = """
[trainer]
learning_rate = 1e-7
checkpoint_every = 1000

[orchestrator]
epoch_seconds = 3
"""


def _arguments(name, *rest):
    return [program(name), *map(str, rest)]


class Shell:
    def __init__(self, folder):
        self.folder = folder
        self.processes, self.may_end = {}, set()
        outer = {name: text for name, text in os.environ.items() if not name.startswith("PRIME_")}
        self.environment = outer | {"XDG_STATE_HOME": str(folder / "home"), "CUDA_VISIBLE_DEVICES": ""}
        self.environment["PRIME_TRANSACTIONS_DIR"] = str(folder / "devnet" / "transactions")
        self.environment["PRIME_WAIT"] = "1"  # a devnet's validators may still be starting

    def run(self, *command, fails=False):
        """The command's output, parsed if it is JSON. With `fails`, its error."""
        done = subprocess.run(
            _arguments(*command), cwd=self.folder, env=self.environment, input="", capture_output=True, text=True
        )
        assert bool(done.returncode) == fails and "Traceback" not in done.stderr, done.stdout + done.stderr
        if fails:
            return done.stderr
        return json.loads(done.stdout) if "--json" in command else done.stdout.strip()

    @contextmanager
    def running(self, name, *command, answer=""):
        """Ends the process with SIGTERM."""
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                _arguments(*command),
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        self.processes[name] = process
        try:
            process.stdin.write(answer.encode())
            process.stdin.close()
            yield process
        finally:
            del self.processes[name]
            process.terminate()
            try:
                process.wait(90)
            finally:
                process.kill()

    def wait_for(self, condition, seconds=240):
        """The condition's first true value. Fails at once if a process has died."""
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            for name, process in self.processes.items():
                assert process.poll() is None or (name in self.may_end and not process.returncode), (
                    self.folder / f"{name}.log"
                ).read_text()[-3000:]
            assert time.monotonic() < deadline, "the condition never came true"
            time.sleep(1)
        return value


@pytest.fixture
def shell(tmp_path):
    """Has `.devnet` (its folder), `.network` (its devnet.json) and `.chain`."""
    shell = Shell(tmp_path)
    shell.devnet = tmp_path / "devnet"
    (tmp_path / "run.toml").write_text(_ENDLESS_RUN)
    flags = ("--config", tmp_path / "run.toml", "--steps", 5000, "--workers", 1, "--cheater", "none")
    with Devnet(shell.devnet, "--model", "tiny", *flags) as net, net.chain() as shell.chain:
        shell.network = net.directory()
        shell.environment["PRIME_DEPLOYMENT"] = shell.network["deployment"]
        yield shell
