"""Real chains for tests: `from tests.support.chain import dev_chain`, or `anvil_url`."""

import os
import re
import secrets
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from prime_common.protocol.charter import Charter
from prime_common.protocol.group import Sampling
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.rules import ModelFacts, Rules
from prime_common.protocol.signing import Key
from prime_common.protocol.verdict import Accusation, Verdict, sign_verdict
from prime_common.protocol.work import Assignment, sign_assignment, sign_submission
from prime_contracts.client import Chain
from prime_contracts.deploy import deploy
from prime_contracts.records import Cap, Hardware
from prime_contracts.units import TOKEN
from prime_devnet.chain import advance_time, give_gas
from tests.support.calibration import make_calibration

FOUNDRY = Path(__file__).parents[2] / "contracts/tools/foundry"

# Keeps the tests, and the processes that they start, out of the user's own journal.
_JOURNAL = tempfile.TemporaryDirectory(prefix="prime-transactions-")
os.environ["PRIME_TRANSACTIONS_DIR"] = _JOURNAL.name


def new_key():
    return Key(secrets.token_bytes(32))


def make_rules(**changes):
    calibration = make_calibration()
    model = ModelFacts(
        name="test", hash=calibration.model_hash, parameters=1, vocabulary_size=64, hidden_size=128, stop_tokens=(0,)
    )
    fields = {
        "model": model,
        "publisher": "0x" + "11" * 20,
        "group_size": 2,
        "temperature": 1.0,
        "max_prompt_tokens": 64,
        "max_tokens": 64,
        "max_lag": 2,
        "length_penalty": 0,
        "engines": ("torch",),
        "device_classes": ("cpu",),
        "calibration": calibration,
        "price_per_token": 10**15,
        "slash_bps": 5_000,
    }
    return Rules(**fields | changes)


class DevChain:
    """Fresh contracts on a dev chain. `admin` holds the supply and is the arbiter."""

    def __init__(self, url, folder, parameters=None, pace=None):
        self.url, self.pace = url, pace
        self.admin = new_key()
        give_gas(url, self.admin.address)
        self.deployment_path = folder / "deployment.json"
        self.deployment = deploy(self.admin, [url], self.deployment_path, parameters, pace=pace)
        self.chain = Chain(self.deployment, pace=pace)

    def funded_key(self, tokens=100_000 * TOKEN):
        key = new_key()
        give_gas(self.url, key.address)
        if tokens:
            self.chain.transfer(self.admin, key.address, tokens)
        return key

    def create_pool(self, operator, rules=None, **overrides):
        """By default the operator is also the orchestrator, the least stake is 100 tokens and the escrow 10,000."""
        settings = {"orchestrator": operator.address, "escrow": 10_000 * TOKEN} | overrides
        return self.chain.create_pool(operator, rules or make_rules(), **settings)

    def create_stewarded_pool(self, operator, orchestrator, rules=None, **overrides):
        """With its first run open. By default the cap is the whole escrow."""
        rules = rules or make_rules()
        settings = {"orchestrator": orchestrator.address, "cap": Cap(10_000 * TOKEN)} | overrides
        pool = self.create_pool(operator, Charter.around(rules), **settings)
        self.chain.open_run(operator, pool.id, rules.hash())
        return self.chain.choose_pool(pool.id)

    def add_validator(self, operator, pool):
        """A key that is admitted and bonded."""
        key = self.funded_key()
        self.chain.admit_validator(operator, pool.id, key.address)
        self.chain.bond_validator(key, pool.id, pool.min_stake)
        return key

    def add_node(self, owner, pool):
        """A node key with the least stake."""
        key = new_key()
        self.chain.join(owner, key, pool.id, pool.min_stake, Hardware(cpu_cores=2))
        return key

    def accusation(self, pool, node_key, validator_keys):
        """Evidence that the contracts accept. Its payload is no real group."""
        domain, now = self.chain.domain, self.chain.time()
        sampling = Sampling(
            prompt_tokens=(1,), group_size=2, temperature=1, max_tokens=4, stop_tokens=(0,), seed=pool.run_hash
        )
        assignment = Assignment(
            pool_id=pool.id,
            run_hash=pool.run_hash,
            policy_version=0,
            policy_hash=pool.run_hash,
            node=node_key.address,
            sampling=sampling,
            issued_at=now,
            deadline=now + 60,
        )
        submission = sign_submission(node_key, domain, sign_assignment(self.admin, domain, assignment), b"payload")
        verdict = Verdict(submission_hash=submission.hash(domain), outcome=Outcome.FRAUD, reason=Reason.TOPLOC_MISMATCH)
        return Accusation(
            submission=submission, verdicts=tuple(sign_verdict(key, domain, verdict) for key in validator_keys)
        )

    def advance(self, seconds):
        advance_time(self.url, seconds)


@contextmanager
def embedded_chain(folder, parameters=None):
    """For a fixture of a wider scope than `dev_chain`."""
    from prime_devnet.chain.server import serve_chain

    with serve_chain(folder / "chain") as url:
        dev = DevChain(url, folder, parameters)
        with dev.chain:
            yield dev


@pytest.fixture
def dev_chain(tmp_path_factory):
    with embedded_chain(tmp_path_factory.mktemp("chain")) as dev:
        yield dev


@contextmanager
def anvil(*options):
    """Yields the URL of an anvil that poses as Base Sepolia, unless given other options."""
    options = options or ("--network", "optimism", "--chain-id", "84532")
    command = [FOUNDRY, "anvil", "--host", "127.0.0.1", "--port", "0", "--prune-history", "400", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            found = next(filter(None, (re.search(r"Listening on (\S+)", line) for line in process.stdout)), None)
            if found is None and process.wait() == 127:
                pytest.skip("anvil is not installed: npm ci --prefix contracts")
            assert found, "anvil did not start"
            drain = threading.Thread(target=lambda: all(process.stdout), daemon=True)
            drain.start()
            yield f"http://{found[1]}"
        finally:
            process.kill()


@pytest.fixture
def anvil_url():
    with anvil() as url:
        yield url
