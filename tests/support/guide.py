"""Types the lines of docs/deployment.md into a shell, against a local chain."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import closing
from importlib.resources import files
from itertools import chain
from pathlib import Path

import tomlkit

from prime_common.runtime.wallets import load_wallet
from prime_contracts.rpc.failover import Rpc
from tests.support.shardcast import free_port
from tests.support.tiny import cached_tiny_model

GUIDE = Path(__file__).parents[2] / "docs/deployment.md"
FAUCET_WEI = 5 * 10**16
FIRST_SECTION = "From nothing to training"


def guide_sections():
    """Each heading's shell lines."""
    sections = re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", GUIDE.read_text(), re.DOTALL | re.MULTILINE)
    return {name: "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines() for name, text in sections}


class Shell:
    """Keeps variables from line to line. A `start` command stays running, until the same service is started again."""

    def __init__(self, folder, rpc_url, stack):
        self.folder, self.rpc_url, self._stack, self._services = folder, rpc_url, stack, []
        self._started = {}
        self._variables = {name: value for name, value in os.environ.items() if not name.startswith("PRIME_")} | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "XDG_STATE_HOME": str(folder / "state"),
            "CUDA_VISIBLE_DEVICES": "",
            "PRIME_RPC_URL": rpc_url,  # no command may fall back on the public URL
            "PRIME_ORCHESTRATOR_EPOCH_SECONDS": "5",
            "PRIME_ORCHESTRATOR_CHAIN_SECONDS": "1",
        }

    def run(self, line):
        if " start " in line:
            name = line.split()[0] if "--config" in line else line
            if earlier := self._started.get(name):
                earlier.terminate()
                assert earlier.wait(120) == 0
            self._started[name] = self.start(["bash", "-c", f"exec {line}"])
            return
        options = {"cwd": self.folder, "env": self._variables, "stdin": subprocess.DEVNULL, "text": True}
        done = subprocess.run(["bash", "-aec", f"{line}\nenv -0 > .variables"], capture_output=True, **options)
        assert done.returncode == 0, f"{line}\n{done.stderr}"
        print(f"$ {line}\n{done.stdout}")
        self._variables = dict(pair.split("=", 1) for pair in (self.folder / ".variables").read_text().split("\0")[:-1])

    def give_gas(self, wallet):
        """What the guide says to get from a faucet."""
        with closing(Rpc([self.rpc_url])) as rpc:
            rpc.request("anvil_setBalance", load_wallet(self.folder / wallet).address, hex(FAUCET_WEI))

    def start(self, command):
        log = self._stack.enter_context((self.folder / f"service-{len(self._services)}.log").open("w"))
        options = {"cwd": self.folder, "env": self._variables, "stdin": subprocess.DEVNULL}
        service = self._stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, **options))
        self._stack.callback(service.kill)
        self._services.append((service, Path(log.name)))
        return service

    def wait_for(self, condition):
        deadline = time.monotonic() + 240
        while not condition():
            for service, log in self._services:
                assert not service.poll(), log.read_text()[-3000:]
            assert time.monotonic() < deadline, f"see the logs in {self.folder}"
            time.sleep(0.5)


def guide_lines(shell, arbiter):
    """Gives the guide's shell lines, with this machine in place of every public address, and `y` to every question.

    Between them it does what the guide leaves to the reader: it sends ETH, and chooses the model and the problems.
    """
    shutil.copy(files("prime_devnet") / "tasks/tiny.jsonl", shell.folder / "problems.jsonl")
    for line in chain.from_iterable(guide_sections().values()):
        line = line.replace("203.0.113.7", "127.0.0.1").replace("0x...", arbiter)
        if line.startswith("prime-orchestrator init"):
            yield f"{line} --model {cached_tiny_model()} --port {free_port()} --origin-port {free_port()}"
            shell.give_gas("operator.json")
            document = tomlkit.parse((config := shell.folder / "run.toml").read_text())
            document["run"].update(steps=4, rpc_urls=[shell.rpc_url])
            document["orchestrator"].update(api_port=free_port(), admin_listen=f"/ip4/127.0.0.1/tcp/{free_port()}")
            config.write_text(tomlkit.dumps(document))
        else:
            yield f"{line} --yes" if line.startswith(("prime-orchestrator open", "prime-worker start")) else line
        if made := re.search(r"wallet new --wallet ([\w.-]+)", line):
            shell.give_gas(made[1])
