"""A pool for the worker's tests: a real chain, link, store and model, and an orchestrator that a test steers."""

import itertools
import secrets
import shutil
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest
from pydantic import SerializeAsAny
from safetensors.torch import load_file, save_file

from prime_common.p2p.client import Refused, Server
from prime_common.policy import Policy, make_reference
from prime_common.protocol import messages
from prime_common.protocol.charter import Charter
from prime_common.protocol.group import PolicyVersion
from prime_common.protocol.leases import Terms
from prime_common.protocol.merkle import Leaves
from prime_common.protocol.payload import decode_payload
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.rules import ModelFacts, Rules
from prime_common.protocol.verdict import Accusation, Verdict, sign_verdict
from prime_common.protocol.work import Assignment, sign_assignment, sign_receipt
from prime_common.runtime.wallets import create_key_file
from prime_common.shardcast import Store, content_hash, serve
from prime_contracts.deploy import DEV_PARAMETERS
from prime_contracts.units import TOKEN
from prime_devnet.chain import give_gas
from prime_node.commands.start import Start
from prime_node.settings import WorkerSettings
from prime_node.state.folder import StateFolder
from prime_node.state.ledger import Ledger
from tests.support.calibration import make_calibration, make_statistics
from tests.support.chain import embedded_chain, make_rules, new_key
from tests.support.tiny import cached_tiny_model, tiny_sampling
from tests.support.waiting import eventually


class LaterRules(Rules):
    """As a later release might write them."""

    turns: int = 2


class RulesReply(messages.RulesReply):
    """Sends all the fields of later rules."""

    rules: SerializeAsAny[Rules]


class ScriptedPool:
    """Deals `wanted` leases, by default accepts whatever comes back, and settles only when told to."""

    def __init__(self, dev, folder, stack, chartered=False, model=None, sampling=None, **rule_changes):
        self.dev, self.chain, self.folder = dev, dev.chain, folder
        self.operator, self.publisher = dev.funded_key(), new_key()
        self.model = shutil.copytree(model or cached_tiny_model(), folder / "model")
        self._policy = Policy(self.model)
        self.sampling = sampling or tiny_sampling(self.model)
        model_hash = content_hash(self.model)
        facts = ModelFacts(
            name="tiny",
            hash=model_hash,
            parameters=sum(weight.numel() for weight in load_file(self.model / "model.safetensors").values()),
            vocabulary_size=self._policy.vocabulary_size,
            hidden_size=self._policy.hidden_size,
            stop_tokens=self.sampling.stop_tokens,
        )
        fields = {"model": facts, "calibration": make_calibration(model_hash), "publisher": self.publisher.address}
        self.rules = make_rules(**fields | {"group_size": 8, "max_tokens": 12} | rule_changes)

        self.wanted, self.finished, self.epoch_seconds = 0, False, 3600
        self.on_submission = lambda submission: self.decide(submission, Outcome.ACCEPT)
        self.receipt_signer, self.receipt_delay = self.operator, 0
        self.refusals = {}  # kind of request -> RefusalCode
        self.clock_offset = self.retry_seconds = self.next_seconds = 0
        self.leases, self.submissions, self.results, self.requests = {}, {}, {}, []
        self.gaps, self.reclaimed, self.news, self.leaves = [], [], None, None
        self._lock = threading.RLock()
        self.store = self.run_store = Store(folder / "origin")
        self.charter, self.outlook = Charter.around(self.rules) if chartered else None, None
        self._publish_run()
        self.origin = stack.enter_context(ExitStack())
        relay = self.origin.enter_context(serve(folder / "origin"))
        self.orchestrator = stack.enter_context(ExitStack())
        self.endpoints = ["/ip4/127.0.0.1/tcp/0"]
        self.start_orchestrator()
        servers = {"endpoints": self.endpoints, "relays": [relay.url]}
        if chartered:
            self.manager = dev.funded_key()  # `operator` is then the hot key
            self.pool = dev.create_stewarded_pool(self.manager, self.operator, self.rules, **servers)
        else:
            self.pool = dev.create_pool(self.operator, self.rules, **servers)

    def terms(self, rules=None):
        return Terms.of(self.chain.domain, self.pool.id, self.operator.address, rules or self.rules, self.charter)

    def train(self, **claims):
        """Makes it a pool in which a new node could earn."""
        for _ in range(self.pool.quorum):
            self.dev.add_validator(self.manager if self.charter else self.operator, self.pool)
        fields = {"state": "training", "steps_left": 10**6, "groups_per_step": 8, "validators": 2, "unmet_share": 1}
        self.outlook = messages.Outlook(**fields | claims)
        return self

    def next_run(self, **rule_changes):
        """With another publisher, from the weights that the last run ended with."""
        with self._lock:
            self.publisher, self.finished = new_key(), False
            model = self.rules.model.model_copy(update={"hash": content_hash(self.model)})
            changes = {"model": model, "calibration": make_calibration(model.hash), "publisher": self.publisher.address}
            self.rules = self.rules.model_copy(update=changes | rule_changes)
            self._publish_run()
            self.chain.open_run(self.manager, self.pool.id, self.rules.hash())

    def _publish_run(self):
        if self.charter:
            self.run_store = Store(path := self.folder / self.rules.hash())
            self.store.add_run(self.rules.hash(), path)
            self.store.put_document(self.charter.encode())
        self.publish()
        self.store.put_document(self.rules.encode())

    def start_orchestrator(self):
        address = self.endpoints[0].split("/p2p")[0]
        self.endpoints = self.orchestrator.enter_context(Server(self.operator, address, self._handle)).endpoints

    def publish(self):
        """After the first, each version changes a few weights."""
        if self.run_store.newest():
            weights = load_file(self.model / "model.safetensors")
            name = min(name for name in weights if "mlp" in name)
            weights[name] = weights[name].clone()
            weights[name].view(-1)[self.policy.version] += 0.05
            save_file(weights, self.model / "next", {"format": "pt"})
            (self.model / "next").replace(self.model / "model.safetensors")
            self._policy.reload(self.model)
        manifest = self.run_store.publish(self.model, self.publisher)
        reference = make_reference(self._policy, self.sampling.prompt_tokens)
        self.policy = PolicyVersion(version=manifest.version, hash=manifest.content_hash, reference=reference)

    def deal(self, to, signer=None, **changes):
        now = int(time.time() + self.clock_offset)
        assignment = Assignment(
            pool_id=self.pool.id,
            run_hash=self.terms().run_hash,
            rules_hash=self.terms().rules_hash,
            policy_version=self.policy.version,
            policy_hash=self.policy.hash,
            node=to,
            sampling=self.sampling.model_copy(update={"seed": "0x" + secrets.token_hex(32)}),
            issued_at=now,
            deadline=now + 300,
        ).model_copy(update=changes)
        lease = sign_assignment(signer or self.operator, self.chain.domain, assignment)
        with self._lock:
            self.leases[assignment.hash()] = (to, lease)
        return lease

    def completions(self, submission):
        return decode_payload(submission.payload, submission.assignment.sampling, self.rules.model)

    def decide(self, submission, outcome, validator=None, reason=None, detail="", signed=True, **figures):
        """Unless `figures` say otherwise, the statistics support the outcome."""
        tokens = sum(len(one.tokens) for one in self.completions(submission)) if outcome is Outcome.ACCEPT else 0
        statistics = make_statistics(**{"gap_max": 0 if outcome is Outcome.ACCEPT else 1000} | figures)
        verdict = Verdict(
            submission_hash=submission.hash(self.chain.domain), outcome=outcome, tokens=tokens, statistics=statistics
        )
        with self._lock:
            results = self.results.setdefault(submission.assignment.node, [])
            result = messages.Result(
                sequence=len(results) + 1,
                submission_hash=verdict.submission_hash,
                outcome=outcome,
                reason=reason,
                detail=detail,
                pay=tokens * self.rules.price_per_token,
                verdicts=(sign_verdict(validator or self.operator, self.chain.domain, verdict),) if signed else (),
            )
            results.append(result)

    def earned(self, node):
        return sum({result.submission_hash: result.pay for result in self.results.get(node, ())}.values())

    def settle(self, cumulative):
        latest = self.chain.latest_epoch(self.pool.id)
        leaves = Leaves.of(self.pool.id, latest.index + 1 if latest else 1, cumulative)
        self.store.put_document(leaves.encode())
        self.chain.settle(self.operator, leaves)
        self.leaves = leaves

    def accuse(self, submission):
        operator = self.manager if self.charter else self.operator
        validators = [self.dev.add_validator(operator, self.pool) for _ in range(self.pool.quorum)]
        domain = self.chain.domain
        verdict = Verdict(submission_hash=submission.hash(domain), outcome=Outcome.FRAUD, reason=Reason.TOPLOC_MISMATCH)
        verdicts = tuple(sign_verdict(key, domain, verdict) for key in validators)
        receipt = self.chain.accuse(self.operator, Accusation(submission=submission, verdicts=verdicts))
        return receipt.event("Accused").args["case_id"]

    def count(self, kind):
        return self.requests.count(kind)

    def _handle(self, peer, request):
        with self._lock:
            self.requests.append(type(request))
            if code := self.refusals.get(type(request)):
                raise Refused(code, "Upgrade prime-swarm." if code == "upgrade" else "The test says no.")
            return self._answer(peer, request)

    def _answer(self, peer, request):
        match request:
            case messages.GetRules():
                now = time.time() + self.clock_offset
                return RulesReply(
                    rules=self.rules, time=now, lease_seconds=300, charter=self.charter, outlook=self.outlook
                )
            case messages.Heartbeat():
                results = self.results.get(peer, [])[request.results_after :][:100]
                return messages.NodeReport(
                    policy=self.policy,
                    finished=self.finished,
                    results=results,
                    earned=0,
                    epoch_seconds=self.epoch_seconds,
                    next_seconds=self.next_seconds,
                    news=self.news,
                    rules_hash=self.terms().rules_hash,
                    gaps=[gap for gap in self.gaps if gap.until > request.filled_until],
                )
            case messages.Reclaim():
                self.reclaimed.append(request)
                return messages.Done()
            case messages.RequestWork():
                count = min(request.capacity, self.wanted)
                self.wanted -= count
                for _ in range(count):
                    self.deal(peer)
                leases = [lease for name, (to, lease) in self.leases.items() if to == peer and name not in request.held]
                return messages.Work(
                    leases=leases,
                    policy=self.policy,
                    idle_reason="Nothing is wanted.",
                    retry_seconds=self.retry_seconds,
                    rules_hash=self.terms().rules_hash,
                )
            case messages.Submit(submission=submission):
                name = submission.hash(self.chain.domain)
                if self.leases.pop(submission.assignment.hash(), None):
                    # Tests read the pay as soon as they see the submission.
                    self.on_submission(submission)
                    self.submissions[name] = submission
                return messages.Submitted(
                    receipt=sign_receipt(
                        self.receipt_signer, self.chain.domain, name, int(time.time()) + self.receipt_delay
                    )
                )
            case messages.GetPayProof(owner=owner) if self.leaves and self.leaves.cumulative(owner):
                facts = {"cumulative": self.leaves.cumulative(owner), "proof": self.leaves.tree().proof(owner)}
                return messages.PayProof(epoch=self.leaves.epoch, **facts)
            case messages.GetPayProof():
                raise Refused(messages.RefusalCode.INVALID, "It has no leaf.")
            case messages.RelayAppeal():
                self.chain.relay_appeal(self.operator, request.case_id, request.signature)
                return messages.Done()
        raise AssertionError(request)


class Worker:
    """An owner with a funded wallet, and one state folder."""

    def __init__(self, pool, name="worker", owner_of=None):
        self.pool, self.state = pool, StateFolder(pool.folder / name)
        self.address = self.state.node_key().address
        self.wallet = owner_of.wallet if owner_of else pool.folder / f"{name}.key"
        self.owner = owner_of.owner if owner_of else create_key_file(self.wallet)
        if not owner_of:
            give_gas(pool.dev.url, self.owner.address)
            pool.chain.transfer(pool.dev.admin, self.owner.address, 1000 * TOKEN)

    def start(self, settings=None, **changes):
        fields = {"state_dir": self.state.path, "deployment": str(self.pool.dev.deployment_path), "gpus": ()}
        chosen = WorkerSettings(**fields | {"pool": self.pool.pool.id, "gas_eth": 0, "wait": True} | (settings or {}))
        return replace(Start(chosen, wallet=self.wallet, yes=True), **changes)

    @contextmanager
    def running(self, settings=None, **changes):
        """The daemon, on a thread of this process."""
        stop, errors = threading.Event(), []

        def run():
            try:
                self.start(settings, **changes).run(stop)
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(60)
            if errors:
                raise errors[0]
        assert not thread.is_alive()

    def read(self, question):
        if not self.state.ledger_path.exists():
            return None
        ledger = Ledger(self.state.ledger_path)
        try:
            return question(ledger)
        finally:
            ledger.close()

    def reaches(self, state):
        """Waits for the state, and returns its detail."""

        def snapshot():
            note = self.read(lambda ledger: ledger.note("activity"))
            return note if note and note["state"] == state else None

        return eventually(snapshot)["detail"]


@pytest.fixture
def make_pool(tmp_path, monkeypatch):
    """Also quickens the daemon's timers. Its pools have no validators, so workers are told to wait."""
    monkeypatch.setenv("PRIME_WAIT", "1")
    monkeypatch.setattr("prime_node.daemon.REVIEW_SECONDS", 0.05)
    monkeypatch.setattr("prime_node.pool.heartbeat.HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr("prime_node.state.activity.REPORT_SECONDS", 0.05)
    monkeypatch.setattr("prime_node.pool.clock.LOOK_SECONDS", 0.05)
    monkeypatch.setattr("prime_node.pool.standing.MAX_POLL_SECONDS", 0.1)
    monkeypatch.setattr("prime_node.work.loop.OBSTACLE_SECONDS", 0.05)
    monkeypatch.setattr("prime_node.work.asking.LEAST_PAUSE_SECONDS", 0.05)
    monkeypatch.setattr("prime_node.pay.watch.LEAST_PAUSE_SECONDS", 0.1)
    monkeypatch.setattr("prime_common.runtime.retrying.Backoff.delay", lambda _: 0.1)
    with ExitStack() as stack:
        dev = stack.enter_context(embedded_chain(tmp_path, replace(DEV_PARAMETERS, appeal_window=120)))
        folders = (tmp_path / f"pool-{number}" if number > 1 else tmp_path for number in itertools.count(1))
        yield lambda kind=ScriptedPool, **rule_changes: kind(dev, next(folders), stack, **rule_changes)


@pytest.fixture
def pool(make_pool):
    return make_pool()


@pytest.fixture
def worker(pool):
    return Worker(pool)
