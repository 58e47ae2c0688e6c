"""A thief gets the orchestrator's key in mid-run. Everyone else uses only the commands."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack, suppress
from importlib.resources import files

import httpx
import pytest
import tomlkit

from prime_common.errors import PrimeError
from prime_common.protocol.merkle import Leaves, Shares
from prime_common.runtime.files import write_atomically
from prime_common.runtime.wallets import load_wallet
from prime_contracts.errors import Reverted
from prime_contracts.units import TOKEN
from prime_devnet.chain import give_gas
from tests.support.chain import dev_chain, new_key  # noqa: F401
from tests.support.devnet import program
from tests.support.shardcast import free_port
from tests.support.tiny import cached_tiny_model

STEPS, PRICE, THIEF = 20, 10**15, new_key().address
OPERATOR = "--wallet operator.json"


class Site:
    """One folder, in which every party types its commands."""

    def __init__(self, folder, url, stack):
        self.folder, self.services, self._stack = folder, {}, stack
        variables = {name: value for name, value in os.environ.items() if not name.startswith("PRIME_")} | {
            "XDG_STATE_HOME": str(folder / "state"),
            "CUDA_VISIBLE_DEVICES": "",
            "PRIME_RPC_URL": url,
            "PRIME_DEPLOYMENT": "deployment.json",
            "PRIME_CONFIG": "run.toml",
        }
        self._options = {"cwd": folder, "env": variables, "stdin": subprocess.DEVNULL, "text": True}

    def run(self, line):
        """Gives what it printed, if the line asks for JSON."""
        name, *arguments = line.split()
        done = subprocess.run([program(name), *arguments], capture_output=True, **self._options)
        assert done.returncode == 0, f"{line}\n{done.stderr}"
        return json.loads(done.stdout) if "--json" in arguments else None

    def start(self, role, line):
        name, *arguments = line.split()
        log = self._stack.enter_context((self.folder / f"{role}.log").open("w"))
        process = subprocess.Popen([program(name), *arguments], stdout=log, stderr=log, **self._options)
        self.services[role] = self._stack.enter_context(process)
        self._stack.callback(process.kill)

    def wait_for(self, condition):
        deadline = time.monotonic() + 600
        while not (found := condition()):
            for role, process in self.services.items():
                assert not process.poll(), (self.folder / f"{role}.log").read_text()[-3000:]
            assert time.monotonic() < deadline, f"see the logs in {self.folder}"
            time.sleep(0.5)
        return found


def open_pool(site, dev):
    """Gives the API's URL."""
    shutil.copy(dev.deployment_path, site.folder)
    shutil.copy(files("prime_devnet") / "tasks/tiny.jsonl", site.folder / "problems.jsonl")
    for name in ("operator", "orchestrator", "trainer", "validator-1", "validator-2", "owner", "new"):
        write_atomically(site.folder / f"{name}.json", new_key().secret.hex().encode(), mode=0o600)  # quick to load
    ports = f"--port {free_port()} --origin-port {free_port()}"
    site.run(f"prime-orchestrator init --model {cached_tiny_model()} {ports}")
    config, api_port = tomlkit.parse((site.folder / "run.toml").read_text()), free_port()
    config["run"].update(steps=STEPS, groups_per_step=4, price_per_token=PRICE, rpc_urls=[dev.url])
    config["pool"].update(escrow=500, cap_per_hour=20)
    config["orchestrator"].update(epoch_seconds=3, chain_seconds=1, lease_seconds=120, api_port=api_port)
    config["orchestrator"].update(audit_share=0)  # only one of the two validators runs
    config["orchestrator"].update(admin_listen=f"/ip4/127.0.0.1/tcp/{free_port()}")
    (site.folder / "run.toml").write_text(tomlkit.dumps(config))
    for wallet in ("operator.json", "owner.json", "new.json"):
        give_gas(dev.url, address := load_wallet(site.folder / wallet).address)
        dev.chain.transfer(dev.admin, address, 1000 * TOKEN)
    site.run(f"prime-orchestrator open {OPERATOR} --yes")
    return f"http://127.0.0.1:{api_port}/v1"


def plunder(chain, key, pool):
    """Gives itself all that is settled and all that the cap allows, in a root with nobody else, and claims first."""
    with pytest.raises(Reverted, match="cap allows only"):
        chain.vouch(key, pool.id, Leaves.of(pool.id, 1, {THIEF: chain.escrow(pool.id).funded}).leaves)
    for _ in range(50):
        with suppress(PrimeError):  # the true orchestrator races it for the nonce, the epoch and the allowance
            amount = chain.promises(pool.id, [THIEF])[THIEF] + chain.allowance(pool.id).left
            chain.settle(key, leaves := Leaves.of(pool.id, chain.latest_epoch(pool.id).index + 1, {THIEF: amount}))
            chain.claim(key, pool.id, leaves.epoch, THIEF, amount, ())
            false = Shares(pool_id=pool.id, run=1, model_hash=pool.run_hash, policy_version=1, tokens={THIEF: 1})
            return chain.finish_run(key, false)
    pytest.fail("the thief never won a race")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_stolen_key_is_replaced_the_run_goes_on_and_nobody_loses_settled_pay(dev_chain, tmp_path):  # noqa: F811
    chain = dev_chain.chain

    def api(route):
        with suppress(httpx.HTTPError):
            return httpx.get(f"{api_url}/{route}", trust_env=False).raise_for_status().json()

    with ExitStack() as stack:
        site = Site(tmp_path, dev_chain.url, stack)
        api_url = open_pool(site, dev_chain)
        pool, stolen = chain.choose_pool(None), load_wallet(tmp_path / "orchestrator.json")
        owner, new = (load_wallet(tmp_path / f"{name}.json").address for name in ("owner", "new"))
        site.start("orchestrator", "prime-orchestrator start --wallet orchestrator.json")
        site.start("trainer", "prime-trainer start --wallet trainer.json")
        site.start("validator", "prime-validator start --wallet validator-1.json --state-dir validator")
        site.start(
            "worker", "prime-worker start --wallet owner.json --state-dir worker --yes --wait --gas 0 --no-auto-claim"
        )
        site.wait_for(lambda: chain.promises(pool.id, [owner])[owner])

        stolen_at = chain.time()
        site.services["trainer"].send_signal(signal.SIGSTOP)  # so small a run could end before the operator has typed
        plunder(chain, stolen, pool)
        site.run(f"prime-orchestrator pause {OPERATOR}")
        site.services["trainer"].send_signal(signal.SIGCONT)
        settled_then = chain.promises(pool.id, [owner])[owner]
        assert len(api("steps")) < STEPS - 3 and chain.claimed(pool.id, owner) == 0
        old = site.services.pop("orchestrator")
        site.run(f"prime-contracts pool replace-key {new} {OPERATOR}")
        assert old.wait(120) == 1 and "replaced this key" in (tmp_path / "orchestrator.log").read_text()
        with pytest.raises(Reverted, match="Only the orchestrator"):
            chain.settle(stolen, Leaves.of(pool.id, chain.latest_epoch(pool.id).index + 1, {THIEF: 1}))

        site.run(f"prime-contracts pool strike-outcome 1 {OPERATOR}")
        site.run(f"prime-contracts pool set-cap 60 {OPERATOR}")
        site.start("successor", "prime-orchestrator start --wallet new.json")
        site.wait_for(lambda: api("status"))
        site.run(f"prime-orchestrator resume {OPERATOR}")
        run = site.wait_for(lambda: (found := chain.choose_pool(pool.id).run).finished and found)
        assert site.services["trainer"].wait(120) == 0 and len(api("steps")) == STEPS

        (node,), books = api("nodes"), api("pool")
        assert node["submitted"] == node["accepted"] > 0
        earned, loot = int(node["earned"]), chain.token_balance(THIEF)
        assert site.run("prime-worker claim --wallet owner.json --json")["claimed"] == str(earned)
        assert earned > settled_then and chain.token_balance(owner) == 1000 * TOKEN - pool.min_stake + earned
        wages = int(site.run("prime-validator claim --wallet validator-1.json --json")["claimed"])
        escrow, (former,) = chain.escrow(pool.id), chain.choose_pool(pool.id).former_keys
        assert wages == int(books["validators_earned"]) and escrow.paid == escrow.settled == earned + wages + loot
        assert pool.cap.amount // 2 < loot <= pool.cap.most_taken(former.replaced_at - stolen_at)

        checked = site.run(f"prime-contracts pool share {owner} --model run/final-model --json")
        assert (run.recorded_by, checked["policy_version"]) == (new, STEPS)
        assert [(part["tokens"] * PRICE, part["share"]) for part in checked["owners"]] == [(earned, 1)]
