"""An owner from outside the devnet, who stakes a worker in its pool with the real commands."""

import subprocess
from contextlib import contextmanager, nullcontext

import tests.support.chain  # noqa: F401 - keeps this process out of the user's own journal
from prime_common.runtime.wallets import create_key_file, load_wallet
from prime_devnet.chain import give_gas
from prime_devnet.chain_setup import STAKE
from tests.support.devnet import program
from tests.support.owner import Shell


class Visitor:
    """`at_home` is entered whenever one of its processes is started."""

    def __init__(self, net, rpc_url=None, at_home=nullcontext):
        self._net, self._at_home = net, at_home
        directory, wallet = net.directory(), net.folder / "wallets" / "visitor.key"
        self.owner = create_key_file(wallet).address
        give_gas(directory["rpc_url"], self.owner)
        with net.chain() as chain:
            chain.transfer(load_wallet(wallet.with_stem("operator")), self.owner, STAKE)
        self._shell = Shell(net.folder.parent)
        self._shell.environment |= {
            "PRIME_DEPLOYMENT": directory["deployment"],
            "PRIME_RPC_URL": rpc_url or directory["rpc_url"],
        }
        self._flags = ("--wallet", wallet, "--state-dir", net.folder / "visitor")

    @contextmanager
    def working(self, worker=None, variables=None):
        """Ends with SIGKILL: the machine is gone, with whatever leases it holds."""
        command = [*(worker or [program("prime-worker")]), "start", *self._flags, "--yes"]
        with (self._net.folder / "logs" / "visitor.log").open("ab") as log, self._at_home():
            process = subprocess.Popen(command, env=self._shell.environment | (variables or {}), stdout=log, stderr=log)
        self._net.guests.append(process)
        try:
            yield process
        finally:
            self._net.guests.remove(process)
            process.kill()
            process.wait()

    def run(self, command):
        with self._at_home():
            return self._shell.run("prime-worker", command, *self._flags, "--json")

    def summary(self):
        """The orchestrator's line on its node. Waits for one."""
        return self._net.wait_for(lambda: self._net.api(f"nodes?owner={self.owner}"))[0]

    def collect(self):
        """Claims until all of its work is decided and paid."""

        def is_paid():
            node = self.summary()
            decided = node["submitted"] == node["accepted"] + node["rejected"]
            with self._net.chain() as chain:
                if chain.latest_epoch(self._net.directory()["pool_id"]):
                    self.run("claim")
                return decided and chain.token_balance(self.owner) == int(node["earned"])

        self._net.wait_for(is_paid)
