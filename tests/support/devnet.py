"""Drives `prime-devnet up` as a user would."""

import json
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import httpx

from prime_common.environments import Dataset, DataSettings
from prime_common.protocol.group import Problem
from prime_common.protocol.judging import judge
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.verdict import SignedVerdict
from prime_common.runtime.config import load_section
from prime_common.runtime.run import RunSettings
from prime_contracts.client import Chain
from prime_contracts.deployment import load_deployment
from prime_orchestrator.store.database import Database
from prime_orchestrator.store.tables import LeaseRow, SubmissionRow


def program(name):
    return str(Path(sys.executable).parent / name)


class Devnet:
    def __init__(self, folder, *flags, environment=None):
        self.folder, self._environment = Path(folder), environment
        self._command = [program("prime-devnet"), "up", "--dir", str(folder), *map(str, flags)]
        self._output = self.folder.with_name(self.folder.name + ".out")
        self.guests = []  # other processes whose death ends a wait

    def __enter__(self):
        (self.folder / "devnet.json").unlink(missing_ok=True)
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                self._command, stdout=output, stderr=output, stdin=subprocess.DEVNULL, env=self._environment
            )
        return self

    def __exit__(self, *_):
        self.interrupt()

    def interrupt(self):
        """Ctrl-C. Gives the exit code."""
        self.process.send_signal(signal.SIGINT)
        try:
            return self.process.wait(90)
        finally:
            self.process.kill()

    @property
    def output(self):
        return self._output.read_text()

    def wait_for(self, condition, seconds=500):
        deadline = time.monotonic() + seconds
        while True:
            running = self.process.poll() is None
            if found := condition():
                return found
            assert running, f"the devnet exited:\n{self.output}"
            assert all(guest.poll() is None for guest in self.guests), f"a guest exited: see {self.folder / 'logs'}"
            assert time.monotonic() < deadline, f"timed out:\n{self.output}"
            time.sleep(0.25)

    def _read(self, name, seconds=500):
        self.wait_for((self.folder / name).exists, seconds)
        return json.loads((self.folder / name).read_text())

    def directory(self):
        return self._read("devnet.json")

    def report(self, seconds=500):
        self.directory()  # a resumed run removes the old report before it is up
        return self._read("report.json", seconds)

    def chain(self):
        directory = self.directory()
        return Chain(load_deployment(directory["deployment"]), [directory["rpc_url"]])

    def api(self, route):
        """None while the orchestrator is down."""
        url = f"{self.directory()['api_url']}/v1/{route}"
        try:
            # Plain HTTP. Loading the certificates for each poll would take a tenth of a core.
            return httpx.get(url, trust_env=False, verify=False).raise_for_status().json()
        except httpx.HTTPError:
            return None


def assert_books_balance(net, report, restored=None):
    """What must hold after any run, checked against the chain. Needs --stay. After a restore, pass its records."""
    pool_id, advances = net.directory()["pool_id"], restored.advances if restored else Counter()
    trained = [group for step in report["steps"] for group in step["groups"]]
    counted = sum(node["trained_groups"] for node in report["nodes"])
    # A backup can hold a batch whose version it lacks, and the report lists no such step.
    # A group of episodes counts for each node that took one of its turns.
    may_exceed = restored or any(step["mean_turns"] for step in report["steps"])
    assert len(trained) == len(set(trained)) == counted or (may_exceed and len(set(trained)) == len(trained) < counted)
    with net.chain() as chain:
        for node in report["nodes"]:
            assert node["submitted"] == node["accepted"] + node["rejected"] + node["fraud"]
            assert node["trained_groups"] <= node["accepted"]
            assert chain.node(node["address"]).stake == int(node["stake_after"])
            assert node["earned"] == node["claimed"]
            paid = int(node["earned"]) + advances[node["owner"]]
            assert chain.token_balance(node["owner"]) == chain.claimed(pool_id, node["owner"]) == paid
            if node["cheat"] is None:
                assert node["fraud"] == 0
                assert node["stake_after"] == node["stake_before"]
        for validator in report["validators"]:
            address = validator["address"]
            paid = int(validator["earned"]) + advances[address]
            assert int(validator["claimed"]) == chain.claimed(pool_id, address) == paid
            assert chain.token_balance(address) == int(validator["claimed"])
        escrow, payees = chain.escrow(pool_id), report["nodes"] + report["validators"]
        assert escrow.paid == escrow.settled == sum(int(payee["earned"]) for payee in payees) + advances.total()
        assert chain.token_balance(chain.deployment.rewards) == escrow.funded - escrow.paid
        burned = sum(int(node["stake_before"]) - int(node["stake_after"]) for node in report["nodes"])
        minted = next(event for event in chain.events(chain.deployment.block)[0] if event.kind == "Transfer")
        assert chain.token_supply() == minted.args["value"] - burned
        for transaction in report["transactions"]:
            receipt = chain.receipt(transaction["hash"])
            assert receipt.succeeded
            assert receipt.gas_used == transaction["gas_used"]


def assert_trained_on_verified_work(net, report):
    """Every trained group is within the replay limits, and no held-out problem was ever leased."""
    plan = load_section(net.folder / "run.toml", "run", RunSettings)
    held_out = Dataset(load_section(net.folder / "run.toml", "data", DataSettings), plan.seed).held_out
    store = Database(f"sqlite:///{plan.dir}/orchestrator/store.sqlite")
    with store.transaction() as db:
        for group in (group for step in report["steps"] for group in step["groups"]):
            verdict = SignedVerdict.decode(db.get_one(SubmissionRow, group).votes[0].document).verdict
            assert (
                judge(verdict.statistics, plan.read_rules(), verdict.rounding).outcome
                is verdict.outcome
                is Outcome.ACCEPT
            )
        leased = {Problem.decode(lease.problem).messages[-1] for lease in db.query(LeaseRow) if lease.problem}
    store.close()
    assert leased
    assert leased.isdisjoint(problem.messages[-1] for problem in held_out)
