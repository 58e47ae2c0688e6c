"""Release 0.1.0, taken from git, and this checkout in one pool.

0.1.0 starts a tiny devnet, which a worker and a validator of this checkout join. It is interrupted. This checkout
resumes the folder, a worker of 0.1.0 joins, and the run finishes.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import PIPE
from types import SimpleNamespace

import psutil
import pytest

import tests.support.chain  # noqa: F401 - keeps this process out of the user's own journal
from prime_common.p2p import client, server
from prime_common.protocol.messages import RequestBatch
from prime_common.runtime.wallets import create_key_file, load_wallet
from prime_devnet.chain import give_gas
from prime_devnet.chain_setup import STAKE
from tests.common.p2p.test_link import ANY_PORT, CLIENT, SERVER, echo
from tests.support.devnet import Devnet, assert_books_balance, assert_trained_on_verified_work
from tests.support.owner import Shell
from tests.support.release import unpack_release

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

STEPS = 16
RUN = """
[run]
groups_per_step = 2

[data]
held_out = 8

[trainer]
checkpoint_every = 1

[orchestrator]
epoch_seconds = 3
audit_share = 0.5
check_seconds = 15  # checks wait this long for a frozen validator
"""
# Python runs this at the start of every process that has it on its path.
WITNESS = """
import atexit, json, os, sys

@atexit.register
def record():
    files = [module.__file__ for name, module in list(sys.modules.items()) if name.startswith("prime_")]
    with open(os.path.join(os.path.dirname(__file__), f"{os.getpid()}.imports"), "w") as file:
        json.dump({"command": os.path.basename(sys.argv[0]), "files": files}, file)
"""
# Only the release has the module `runtime.link`.
OLD_PEER = """
import sys
from prime_common.protocol.messages import Batch, RequestBatch
from prime_common.protocol.signing import Key
from prime_common.runtime.link import Link, Refused, Server
SERVER, CLIENT = Key(bytes([1]) * 32), Key(bytes([2]) * 32)
"""
OLD_SERVER = """
with Server(SERVER, "/ip4/127.0.0.1/tcp/0", lambda _, request: Batch(task_reward=request.step)) as server:
    print(server.endpoints[0], flush=True)
    sys.stdin.read()
"""
OLD_CLIENT = """
with Link(CLIENT, SERVER.address, lambda: sys.argv[1:]) as link:
    try:
        print(link.call(RequestBatch(step=7)).task_reward)
    except Refused as refused:
        print(refused)
"""


def witnessed_release(folder):
    variables = unpack_release(folder)
    (folder / "sitecustomize.py").write_text(WITNESS)
    return variables


@contextmanager
def frozen(net, name):
    """Leaves the devnet's own process no part in the work, so that the run needs the guest."""
    (process,) = (psutil.Process(each["pid"]) for each in net.directory()["processes"] if each["name"] == name)
    process.suspend()
    try:
        yield
    finally:
        process.resume()


class Guest:
    """Someone from outside the devnet, who has gas and one stake."""

    def __init__(self, net, name, variables):
        self._net, self._name, wallet = net, name, net.folder / "wallets" / f"{name}.key"
        self._operator, self._key = load_wallet(wallet.with_stem("operator")), create_key_file(wallet)
        self.address = self._key.address
        self._flags = ("--wallet", wallet, "--state-dir", net.folder / name)
        self._shell = Shell(net.folder.parent)
        self._shell.environment |= variables | {"PRIME_DEPLOYMENT": net.directory()["deployment"]}
        give_gas(net.directory()["rpc_url"], self.address)
        with net.chain() as chain:
            chain.transfer(self._operator, self.address, STAKE)

    @contextmanager
    def validating(self):
        pool_id = self._net.directory()["pool_id"]
        with self._net.chain() as chain:
            chain.admit_validator(self._operator, pool_id, self.address)
            chain.bond_validator(self._key, pool_id, STAKE)
            with self._running("prime-validator"):
                yield
            chain.remove_validator(self._operator, pool_id, self.address)  # or audits would wait for it

    def working(self):
        return self._running("prime-worker", "--yes")

    @contextmanager
    def _running(self, program, *flags):
        with self._shell.running(self._name, program, "start", *self._flags, *flags) as process:
            self._net.guests.append(process)
            yield
            self._net.guests.remove(process)
        assert process.returncode == 0

    def submissions(self):
        return self._net.api(f"submissions?owner={self.address}") or []

    def accepted_by(self):
        accepted = (each for each in self.submissions() if each["outcome"] == "accept")
        return {verdict["validator"] for each in accepted for verdict in each["verdicts"]}

    def collect(self):
        """Claims once all of its work is paid for, and gives that work."""

        def settled():
            work = self.submissions()
            return all(each["outcome"] and (each["epoch"] or each["pay"] == "0") for each in work) and work

        def claimed():
            self._shell.run("prime-worker", "claim", *self._flags, "--json")
            with self._net.chain() as chain:
                return chain.token_balance(self.address) == sum(int(each["pay"]) for each in work)

        work = self._net.wait_for(settled)
        self._net.wait_for(claimed, seconds=120)  # the relay may lack the last pay roll at first
        return work


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    return SimpleNamespace(folder=folder, variables=witnessed_release(folder))


@pytest.fixture(scope="module")
def old_pool(tmp_path_factory, release):
    seen = SimpleNamespace(folder=tmp_path_factory.mktemp("mixed") / "devnet")
    (config := seen.folder.with_name("run.toml")).write_text(RUN)
    flags = ("--model", "tiny", "--config", config, "--steps", STEPS, "--workers", 1, "--validators", 1)
    environment = os.environ | release.variables | {"HF_HUB_OFFLINE": "1"}
    with Devnet(seen.folder, *flags, "--cheater", "none", environment=environment) as net:
        with frozen(net, "worker-1"), ExitStack() as validating:
            with ExitStack() as working:
                with frozen(net, "validator-1"):
                    worker, seen.validator = Guest(net, "new-worker", {}), Guest(net, "new-validator", {})
                    working.enter_context(worker.working())
                    validating.enter_context(seen.validator.validating())
                    net.wait_for(lambda: seen.validator.address in worker.accepted_by())
                net.wait_for(lambda: len(worker.accepted_by()) == 2 and len(net.api("steps") or ()) >= 2)
            seen.work = worker.collect()
        seen.steps = net.api("steps")
        seen.exit_code = net.interrupt()
    return seen


@pytest.fixture(scope="module")
def resumed(old_pool, release):
    with Devnet(old_pool.folder, "--stay", environment=os.environ | {"HF_HUB_OFFLINE": "1"}) as net:
        with frozen(net, "worker-1"):
            worker = Guest(net, "old-worker", release.variables)
            with worker.working():
                net.wait_for(worker.accepted_by)
            work = worker.collect()
        yield SimpleNamespace(net=net, report=net.report(), work=work)


def test_a_worker_and_a_validator_of_this_checkout_serve_a_pool_of_the_release(old_pool):
    assert {each["outcome"] for each in old_pool.work} == {"accept"}
    assert sum(int(each["pay"]) for each in old_pool.work) > 0
    validators = {verdict["validator"] for each in old_pool.work for verdict in each["verdicts"]}
    assert validators == {old_pool.validator.address, load_wallet(old_pool.folder / "wallets/validator-1.key").address}


def test_a_devnet_that_the_release_left_in_mid_run_resumes_and_finishes(old_pool, resumed):
    assert old_pool.exit_code == 130 and 2 <= len(old_pool.steps) < STEPS
    assert [step["step"] for step in resumed.report["steps"]] == list(range(1, STEPS + 1))
    for before, after in zip(old_pool.steps, resumed.report["steps"], strict=False):
        assert before["groups"] == after["groups"]
    assert_books_balance(resumed.net, resumed.report)
    assert_trained_on_verified_work(resumed.net, resumed.report)


def test_a_worker_of_the_release_earns_in_a_pool_of_this_checkout(resumed):
    assert {each["outcome"] for each in resumed.work} == {"accept"}
    assert sum(int(each["pay"]) for each in resumed.work) > 0


def test_the_old_processes_ran_only_the_code_of_the_release(release, resumed):
    records = [json.loads(path.read_text()) for path in release.folder.glob("*.imports")]
    roles = {f"prime-{role}" for role in ("devnet", "orchestrator", "shardcast", "trainer", "validator", "worker")}
    assert roles <= {record["command"] for record in records if record["files"]}
    assert all(Path(file).is_relative_to(release.folder) for record in records for file in record["files"])


def run_old(release, program, *arguments):
    command = [sys.executable, "-c", OLD_PEER + program, *arguments]
    return subprocess.Popen(command, env=os.environ | release.variables, stdin=PIPE, stdout=PIPE, text=True)


def test_a_later_peer_steps_down_to_the_release_or_says_that_the_pool_must_upgrade(release, monkeypatch):
    with run_old(release, OLD_SERVER) as process:
        endpoints = [process.stdout.readline().strip()]
        monkeypatch.setattr(client, "PROTOCOLS", (1, 3))
        with client.Link(CLIENT, SERVER.address, lambda: endpoints) as link:
            assert link.call(RequestBatch(step=7)).task_reward == 7
        monkeypatch.setattr(client, "PROTOCOLS", (2, 3))
        with client.Link(CLIENT, SERVER.address, lambda: endpoints) as link, pytest.raises(client.Refused) as caught:
            link.call(RequestBatch(step=7))
        assert caught.value.detail == "This pool speaks protocol 1. Upgrade prime-swarm on the orchestrator."


@pytest.mark.parametrize(("protocols", "said"), [((1, 3), "7.0"), ((2, 3), "Upgrade prime-swarm on this machine.")])
def test_a_later_orchestrator_serves_the_release_or_tells_it_to_upgrade(release, monkeypatch, protocols, said):
    monkeypatch.setattr(server, "PROTOCOLS", protocols)
    with server.Server(SERVER, ANY_PORT, echo) as listening, run_old(release, OLD_CLIENT, *listening.endpoints) as old:
        assert old.stdout.read().strip().endswith(said)
