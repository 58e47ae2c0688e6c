"""The daemon against a real chain, origin and libp2p server. Only the orchestrator's choices are scripted."""

import errno
import queue
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from structlog.testing import capture_logs

from prime_common.errors import PrimeError
from prime_common.p2p.client import Refused, Server
from prime_common.protocol.group import PolicyVersion
from prime_common.protocol.messages import (
    Done,
    GetRules,
    Pulse,
    RefusalCode,
    RequestJob,
    ReturnCheck,
    ValidatorJob,
)
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.verdict import Accusation, sign_verdict
from prime_common.shardcast import Store, serve
from prime_validator.daemon import validate
from prime_validator.evidence.accusing import release_checkpoints
from prime_validator.evidence.bundles import EvidenceStore
from prime_validator.verdicts import Checker
from tests.support.chain import dev_chain  # noqa: F401
from tests.support.scripted_pool import LaterRules, RulesReply
from tests.validator.scene import Scene


class Network:
    def __init__(self, dev, scene, state_dir):
        self.dev, self.scene, self.state_dir = dev, scene, state_dir
        self.rules, self.charter = scene.terms.rules, scene.terms.charter
        self.jobs, self.answers = queue.Queue(), queue.Queue()
        self.refusals = self.pulses = 0

    def handle(self, _peer, request):
        if isinstance(request, GetRules):
            return RulesReply(rules=self.rules, charter=self.charter, time=0)
        if isinstance(request, RequestJob):
            served = {"rules_hash": self.rules.hash() if self.charter else None}
            return (ValidatorJob() if self.jobs.empty() else self.jobs.get()).model_copy(update=served)
        if isinstance(request, Pulse):
            self.pulses += 1
            raise Refused(RefusalCode.INVALID, "It does not know that kind of request.")  # as release 0.1.0 does
        self.answers.put(request)
        if self.refusals:
            self.refusals -= 1
            raise Refused(RefusalCode.INVALID, "too slow")
        return Done()

    def ask(self, check, accusation=None):
        self.jobs.put(ValidatorJob(checks=(check,), accusation=accusation))
        return self.answers.get(timeout=60)

    def validate(self, stop, key=None):
        validate(key or self.scene.validator, self.dev.chain, None, self.state_dir, ["cpu"], stop)

    @contextmanager
    def running(self):
        stop = threading.Event()
        with ThreadPoolExecutor(1) as threads:
            daemon = threads.submit(self.validate, stop)
            try:
                yield
            finally:
                stop.set()
                daemon.result()

    def accusation(self, check, verdict):
        """With a second validator's vote, whatever the first one said."""
        verdict = verdict.model_copy(update={"submission_hash": check.receipt.submission_hash})
        keys = (self.scene.validator, self.colleague)
        votes = tuple(sign_verdict(key, self.dev.chain.domain, verdict) for key in keys)
        return Accusation(submission=check.submission, verdicts=votes)


@pytest.fixture
def network(dev_chain, tiny_calibration, tmp_path):  # noqa: F811
    with open_network(dev_chain, Scene(tiny_calibration), tmp_path) as network:
        yield network


@contextmanager
def open_network(dev_chain, scene, tmp_path):  # noqa: F811
    operator = dev_chain.funded_key()
    network = Network(dev_chain, scene, tmp_path / "state")
    Store(tmp_path / "origin").publish(scene.folder, scene.publisher)
    with (
        serve(tmp_path / "origin") as origin,
        Server(scene.orchestrator, "/ip4/127.0.0.1/tcp/0", network.handle) as server,
    ):
        places = {"orchestrator": scene.orchestrator.address, "endpoints": server.endpoints, "relays": [origin.url]}
        pool = dev_chain.create_pool(operator, scene.terms.rules, **places)
        scene.terms = scene.terms.model_copy(update={"staking": dev_chain.deployment.staking})
        scene.validator, network.colleague = (dev_chain.add_validator(operator, pool) for _ in range(2))
        scene.node = dev_chain.add_node(dev_chain.funded_key(), pool)
        yield network


def test_it_accuses_only_what_it_replayed_as_fraud_and_keeps_the_checkpoint_while_the_case_is_open(network):
    scene, chain = network.scene, network.dev.chain
    honest, cheat, unseen = scene.check(0), scene.check(1, "prefill"), scene.check(2, "prefill")
    with network.running():
        assert network.ask(honest).verdict.verdict.outcome == Outcome.ACCEPT
        fraud = network.ask(cheat).verdict.verdict
        assert fraud.outcome == Outcome.FRAUD
        network.ask(honest, network.accusation(honest, fraud))
        network.ask(honest, network.accusation(unseen, fraud))
        assert chain.cases() == []
        assert network.pulses == 1, "an orchestrator that knows no pulse is not sent another"
    with network.running():  # after a restart
        for _ in range(2):
            network.ask(honest, network.accusation(cheat, fraud))
    (case,) = chain.cases()
    assert (case.node, case.submission_hash) == (scene.node.address, fraud.submission_hash)

    bundle = network.state_dir / "evidence" / fraud.submission_hash
    network.dev.advance(86_400)
    release_checkpoints(chain, EvidenceStore(bundle.parent))
    assert (bundle / "checkpoint" / "model.safetensors").is_file()
    chain.execute(network.colleague, case.id)
    release_checkpoints(chain, EvidenceStore(bundle.parent))
    assert [path.name for path in bundle.iterdir()] == ["evidence.json"]


def test_its_own_fault_returns_the_check_and_a_refused_answer_does_not_stop_it(network):
    check = network.scene.check()
    ungradable = check.model_copy(update={"problem": check.problem.model_copy(update={"task_type": "unheard_of"})})
    network.refusals = 1
    with network.running():
        answer = network.ask(ungradable)
        assert isinstance(answer, ReturnCheck) and "unheard_of" in answer.cause
        assert network.ask(check).verdict.verdict.outcome == Outcome.ACCEPT


def test_an_accusation_that_meets_a_full_disk_is_sent_when_it_is_offered_again(network, monkeypatch):
    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    honest, cheat = network.scene.check(0), network.scene.check(1, "prefill")
    with network.running():
        accusation = network.accusation(cheat, network.ask(cheat).verdict.verdict)
        with monkeypatch.context() as patch:
            patch.setattr("prime_contracts.transactions.journal.write_atomically", no_space)
            network.ask(honest, accusation)
        assert network.dev.chain.cases() == []
        network.ask(honest, accusation)
    assert len(network.dev.chain.cases()) == 1


def test_it_waits_as_long_as_the_pool_asks_up_to_ten_minutes(network):
    class Impatient(threading.Event):
        def wait(self, seconds=None):
            if threading.current_thread() is threading.main_thread() and seconds > 30:
                waits.append(seconds)
                if len(waits) == 2:
                    self.set()
                return self.is_set()
            return super().wait(seconds)

    waits = []
    for seconds in (90, 10**6):
        network.jobs.put(ValidatorJob(retry_seconds=seconds))
    network.validate(Impatient())
    assert waits == [90, 600]


def test_a_version_that_it_cannot_fetch_ahead_is_logged_and_stops_no_check(network):
    network.jobs.put(ValidatorJob(policy=PolicyVersion(version=0, hash="0x" + "66" * 32)))
    with capture_logs() as logs, network.running():
        assert network.ask(network.scene.check()).verdict.verdict.outcome == Outcome.ACCEPT
    assert [entry["version"] for entry in logs if entry["event"] == "could not fetch ahead"] == [0]


def test_an_idle_validator_loads_its_first_version_before_any_check(network, monkeypatch):
    lease, loaded, load = network.scene.check().submission.assignment, threading.Event(), Checker.load
    monkeypatch.setattr(Checker, "load", lambda *given: (load(*given), loaded.set()))
    with network.running():
        for _ in range(200):
            network.jobs.put(ValidatorJob(policy=PolicyVersion(version=0, hash=lease.policy_hash), retry_seconds=0.1))
        assert loaded.wait(60)


def test_it_refuses_rules_that_are_not_the_chains_and_a_key_that_is_not_admitted(network):
    network.rules = network.rules.model_copy(update={"max_lag": 3})
    with pytest.raises(PrimeError, match="not those of pool 1"):
        network.validate(threading.Event())
    with pytest.raises(PrimeError, match="not an admitted"):
        network.validate(threading.Event(), network.scene.node)


def test_rules_of_a_later_release_ask_for_an_upgrade(dev_chain, tiny_calibration, tmp_path):  # noqa: F811
    scene = Scene(tiny_calibration)
    scene.terms = scene.terms.model_copy(update={"rules": LaterRules(**dict(scene.terms.rules))})
    with open_network(dev_chain, scene, tmp_path) as network, pytest.raises(PrimeError, match="Upgrade prime-swarm"):
        network.validate(threading.Event())


@pytest.mark.slow
def test_the_command_validates_serves_metrics_and_stops_on_sigterm(network, tmp_path):
    (tmp_path / "key").write_text(network.scene.validator.secret.hex())
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--wallet {tmp_path}/key --deployment {network.dev.deployment_path} --rpc-url {network.dev.url}"
    options += f" --pool 1 --state-dir {network.state_dir} --shadow --metrics-port {port}"
    with subprocess.Popen([Path(sys.executable).with_name("prime-validator"), "start", *options.split()]) as process:
        try:
            assert network.ask(network.scene.check(cheat="prefill")).verdict.verdict.detail.startswith("shadow")
            metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
            assert 'prime_validator_verdicts_total{outcome="reject",reason="sampling-mismatch"} 1.0' in metrics
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()
