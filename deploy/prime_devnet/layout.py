"""A devnet's folder, keys, ports and the command of each role."""

import os
import sys
import sysconfig
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from prime_common.protocol.base import Address
from prime_common.protocol.signing import Key
from prime_common.runtime.wallets import create_key_file, load_wallet
from prime_common.text import printable
from prime_devnet.plan import Plan
from prime_devnet.rogues import ROGUES
from prime_devnet.supervisor import Child
from prime_node.pay.watch import saved_complaint
from prime_node.state.activity import read_halt
from prime_node.state.folder import StateFolder
from prime_node.state.ledger import Ledger

SILENCE_BORNE_SECONDS = 20  # how long a silent operator's workers work unpaid


@dataclass(frozen=True)
class Layout:
    folder: Path
    plan: Plan
    external_rpc_url: str | None

    @property
    def workers(self) -> dict[str, str | None]:
        """Each worker's name, and its cheat."""
        honest: dict[str, str | None] = {f"worker-{number + 1}": None for number in range(self.plan.workers)}
        return honest | {f"cheater-{number + 1}": kind for number, kind in enumerate(self.plan.cheaters)}

    @property
    def validators(self) -> list[str]:
        return [f"validator-{number + 1}" for number in range(self.plan.validators)]

    @property
    def trainers(self) -> list[str]:
        return [f"trainer-{number + 1}" for number in range(self.plan.islands or 0)] or ["trainer"]

    @cached_property
    def names(self) -> dict[Address, str]:
        """Of the workers' owners and the validators."""
        return {self.key(name).address: name for name in (*self.workers, *self.validators)}

    @property
    def rogue_name(self) -> str | None:
        """The process that the rogue plays."""
        role = ROGUES[self.plan.rogue].role if self.plan.rogue else None
        return self.validators[-1] if role == "validator" else role

    @property
    def pays(self) -> bool:
        return self.plan.rogue != "silent-operator"

    def why_stopped(self, worker: str) -> str | None:
        """What `prime-worker status` gives as `stopped`."""
        if not (path := StateFolder(self.folder / worker).ledger_path).exists():
            return None
        with closing(Ledger(path)) as ledger:
            return printable(why) if (why := saved_complaint(ledger) or read_halt(ledger)) else None

    @property
    def port_names(self) -> list[str]:
        both = ["chain", "relay", *(["lighthouse"] if self.plan.islands else [])]  # a process and a port of that name
        processes = [*both, "orchestrator", *self.trainers, *self.validators, *self.workers]
        return [*both, "peers", "admin", "api", "origin", *(f"{name}.metrics" for name in processes)]

    def url(self, name: str) -> str:
        return f"http://127.0.0.1:{self.plan.ports[name]}"

    @property
    def rpc_url(self) -> str:
        return self.external_rpc_url or self.url("chain")

    @property
    def endpoint(self) -> str:
        return f"/ip4/127.0.0.1/tcp/{self.plan.ports['peers']}"

    @property
    def config(self) -> Path:
        return self.folder / "run.toml"

    @property
    def deployment(self) -> Path:
        return self.folder / "deployment.json"

    def wallet(self, name: str) -> Path:
        return self.folder / "wallets" / f"{name}.key"

    def key(self, name: str) -> Key:
        path = self.wallet(name)
        return load_wallet(path) if path.exists() else create_key_file(path)

    def environment(self) -> dict[str, str]:
        """The RPC URL may hold an API key, so it travels here and not on a command line or in a file."""
        inherited = ("PRIME_LOG_LEVEL", "PRIME_TRANSACTIONS_DIR")
        outer = {name: text for name, text in os.environ.items() if name in inherited or not name.startswith("PRIME_")}
        busy_processes = len(self.trainers) + len(self.validators) + len(self.workers)
        if not self.plan.gpu:
            outer["CUDA_VISIBLE_DEVICES"] = ""
        return outer | {
            "PRIME_RPC_URL": self.rpc_url,
            "PRIME_RUN_RPC_URLS": f'["{self.rpc_url}"]',
            "OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // busy_processes, 1)),
            "TOKENIZERS_PARALLELISM": "false",
        }

    def chain(self) -> Child:
        command = [sys.executable, "-m", "prime_devnet.chain", "--port", self.plan.ports["chain"]]
        return self._child("chain", "chain", [*command, "--dir", self.folder / "chain"])

    def roles(self, pool_id: int) -> list[Child]:
        relay: list[object] = [_program("prime-shardcast"), "relay", "--upstream", self.url("origin")]
        relay += ["--store", self.folder / "relay", "--port", self.plan.ports["relay"]]
        if not (self.folder / "run" / "charter.json").exists():  # a pool that release 0.1.0 began
            relay += ["--publisher", self.key("trainer").address]
        children = [
            self._child("orchestrator", "orchestrator", self._operated("orchestrator")),
            *self._trainers(),
            self._child("relay", "relay", relay),
        ]
        for name in self.validators:
            command = [*self._program_of("validator", name), "start", *self._member(name, pool_id)]
            children.append(self._child("validator", name, command))
        for name, cheat in self.workers.items():
            program = [sys.executable, "-m", "prime_devnet.cheaters", cheat] if cheat else [_program("prime-worker")]
            worker = self._child("worker", name, [*program, "start", *self._member(name, pool_id), "--yes", "--wait"])
            worker.environment["PRIME_GAS"] = "0"  # so the orchestrator relays appeals, and owners claim at the end
            if not cheat:
                worker.environment["PRIME_WORKER_PRECISION"] = self.plan.precision
            if not self.pays:
                worker.environment["PRIME_WORKER_MAX_UNSETTLED_HOURS"] = str(SILENCE_BORNE_SECONDS / 3600)
            children.append(worker)
        return children

    def claim_command(self, name: str, pool_id: int) -> list[str]:
        if name in self.validators:
            return [_program("prime-validator"), "claim", *map(str, self._party(name, pool_id)), "--json"]
        return [_program("prime-worker"), "claim", *map(str, self._member(name, pool_id)), "--json"]

    def _trainers(self) -> list[Child]:
        trainers = [self._child("trainer", name, self._operated("trainer")) for name in self.trainers]
        if not self.plan.islands:
            return trainers
        for child in trainers:
            child.environment |= {"PRIME_RUN_DIR": str(self.folder / child.name), "PRIME_ISLANDS_NAME": child.name}
        lighthouse = [_program("prime-trainer"), "lighthouse", "--config", self.config]
        return [self._child("lighthouse", "lighthouse", lighthouse), *trainers]

    def _operated(self, role: str) -> list[object]:
        return [*self._program_of(role, role), "start", "--config", self.config, "--wallet", self.wallet(role)]

    def _program_of(self, role: str, name: str) -> list[object]:
        if name == self.rogue_name:
            return [sys.executable, "-m", "prime_devnet.rogues", self.plan.rogue]
        return [_program(f"prime-{role}")]

    def _party(self, name: str, pool_id: int) -> list[object]:
        return ["--wallet", self.wallet(name), "--deployment", self.deployment, "--pool", pool_id]

    def _member(self, name: str, pool_id: int) -> list[object]:
        return [*self._party(name, pool_id), "--state-dir", self.folder / name]

    def _child(self, role: str, name: str, command: list[object]) -> Child:
        port = self.plan.ports[f"{name}.metrics"]
        return Child(role, name, [str(part) for part in command], port, may_finish=role == "trainer")


def _program(name: str) -> str:
    """The command from this very installation, whatever PATH holds."""
    folders = (Path(sysconfig.get_path("scripts")), Path(sys.argv[0]).resolve().parent)
    return next((str(folder / name) for folder in folders if (folder / name).is_file()), name)
