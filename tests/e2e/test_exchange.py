"""One worker and two pools, all through the real commands."""

import json
import shutil
import tomllib
from contextlib import ExitStack
from importlib.resources import files

import pytest
import tomlkit

from prime_contracts.units import TOKEN
from prime_devnet.chain import give_gas
from tests.support.chain import embedded_chain
from tests.support.owner import Shell
from tests.support.shardcast import free_port
from tests.support.tiny import cached_tiny_model

pytestmark = pytest.mark.slow

FIRST_PRICE, SECOND_PRICE, CHEAP_PRICE = 5 * 10**16, 7 * 10**16, 10**14
PROBLEMS = (files("prime_devnet") / "tasks/tiny.jsonl").read_text().splitlines(keepends=True)
TINY = tomllib.loads((files("prime_devnet") / "configs/tiny.toml").read_text())
OWNER = ("--wallet", "owner.json")


class Operator:
    """One pool's folder and services."""

    def __init__(self, shell, dev, name, stack):
        self.shell, self.name, self.folder, self._stack = shell, name, shell.folder / name, stack
        self._run = stack.enter_context(ExitStack())
        ports = ("--port", free_port(), "--origin-port", free_port())
        made = shell.run("prime-orchestrator", "init", name, "--model", cached_tiny_model(), *ports, "--json")
        shutil.copy(dev.deployment_path, self.folder / "deployment.json")
        give_gas(dev.url, made["addresses"]["operator"])
        dev.chain.transfer(dev.admin, made["addresses"]["operator"], 5000 * TOKEN)
        self.pool = None

    def open_run(self, name, problems, escrow, **run):
        (self.folder / f"{name}.jsonl").write_text("".join(problems))
        config = tomlkit.parse((self.folder / "run.toml").read_text())
        sizes = {key: value for key, value in TINY["run"].items() if key != "model"}
        config["run"].update(sizes | {"groups_per_step": 4, "dir": name} | run)
        config["data"] = {"sources": [f"{name}.jsonl"], "held_out": 8}
        config["trainer"] = TINY["trainer"] | {"learning_rate": 1e-7}  # so that its groups keep their signal
        config["orchestrator"].update(epoch_seconds=5, chain_seconds=1, api_port=free_port())
        config["orchestrator"]["admin_listen"] = f"/ip4/127.0.0.1/tcp/{free_port()}"
        config["pool"].update(escrow=escrow, cap_per_hour=1000)
        (self.folder / "run.toml").write_text(tomlkit.dumps(config))
        given = ("--config", self.folder / "run.toml")
        opened = self.shell.run("prime-orchestrator", "open", *given, *self.key("operator"), "--yes", "--json")
        self._run.close()
        for role in ("orchestrator", "trainer"):
            self._start(self._run, f"{name}-{role}", f"prime-{role}", "start", *given, *self.key(role))
        if self.pool is None:
            self.pool = opened["pool"]
            for role in ("validator-1", "validator-2"):
                where = ("--pool", self.pool, "--state-dir", self.folder / role)
                self._start(self._stack, role, "prime-validator", "start", *where, *self.key(role))

    def key(self, role):
        return "--wallet", self.folder / f"{role}.json"

    def _start(self, stack, name, *command):
        stack.enter_context(self.shell.running(f"{self.name}-{name}", *command))
        if name.endswith("trainer"):  # it ends with its run
            self.shell.may_end.add(f"{self.name}-{name}")


def test_a_worker_picks_the_better_pool_follows_its_runs_moves_on_and_is_paid_in_both(tmp_path):
    with ExitStack() as stack:
        dev, shell = stack.enter_context(embedded_chain(tmp_path)), Shell(tmp_path)
        chain, wait_for = dev.chain, shell.wait_for
        shell.environment |= {"PRIME_DEPLOYMENT": str(dev.deployment_path), "OMP_NUM_THREADS": "1"}
        shell.environment |= {"PRIME_WORKER_STAY_MINUTES": "0.5", "PRIME_WORKER_CLAIM_MINUTES": "0.01"}
        del shell.environment["PRIME_WAIT"]
        cheap, dear = (Operator(shell, dev, name, stack) for name in ("cheap", "dear"))
        cheap.open_run("run", PROBLEMS, 50, price_per_token=CHEAP_PRICE, steps=5000)
        dear.open_run("run", PROBLEMS[::2], 500, price_per_token=FIRST_PRICE, steps=4)
        owner = shell.run("prime-worker", "wallet", "new", *OWNER)
        give_gas(dev.url, owner)
        chain.transfer(dev.admin, owner, 1000 * TOKEN)

        def listed():
            rows = shell.run("prime-worker", "pools", "--json")
            return all(row["state"] == "training" for row in rows) and rows

        def served():
            lines = (tmp_path / "worker.log").read_text().splitlines()
            return [json.loads(line)["pool"] for line in lines if '"event": "serving"' in line]

        def stake_in(pool):
            return next(
                one for one in shell.run("prime-worker", "status", "--json")["stakes"] if one["pool_id"] == pool
            )

        best, other = wait_for(listed)
        assert (best["pool"], other["pool"]) == (dear.pool, cheap.pool)
        assert int(best["pay_per_hour"]) > int(other["pay_per_hour"]) > 0
        with shell.running("first", "prime-worker", "start", *OWNER, "--pool", "auto", "--yes"):
            (node,) = wait_for(lambda: chain.nodes_of(owner))
            wait_for(lambda: chain.gas_balance(node.address))
        assert node.pool_id == dear.pool

        with shell.running("worker", "prime-worker", "start", *OWNER, "--pool", cheap.pool, "--yes"):
            wait_for(lambda: chain.pool(dear.pool).run.finished)
            assert served()[0] == dear.pool
            dear.open_run("run-2", PROBLEMS[1::2], 500, price_per_token=SECOND_PRICE, steps=4)
            wait_for(lambda: chain.pool(dear.pool).run.finished)
            before = stake_in(cheap.pool)["accepted"]
            wait_for(lambda: stake_in(cheap.pool)["accepted"] > before + 4)
            assert served()[-1] == cheap.pool
            shell.run("prime-contracts", "pool", "close", "--pool", cheap.pool, *cheap.key("operator"), "--yes")
            wait_for(lambda: chain.allowance(cheap.pool).signed_off)

            first, second = chain.runs(dear.pool)
            pay = {dear.pool: first.total_shares * FIRST_PRICE + second.total_shares * SECOND_PRICE}
            pay[cheap.pool] = chain.promises(cheap.pool, [owner])[owner]
            wait_for(lambda: all(chain.claimed(pool, owner) == amount for pool, amount in pay.items()))
            wait_for(lambda: all(stake_in(pool)["earned"] == str(amount) for pool, amount in pay.items()))
        assert first.total_shares and second.total_shares and pay[cheap.pool] and not pay[cheap.pool] % CHEAP_PRICE
        assert [(one.pool_id, one.stake) for one in chain.nodes_of(owner)] == [(pool, 100 * TOKEN) for pool in pay]
        assert chain.token_balance(owner) == 800 * TOKEN + sum(pay.values())
