"""Plays the first two steps of a miniature run, and leaves every role with work in hand."""

import threading
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from prime_common import shardcast
from prime_common.environments import Grader
from prime_common.environments.episodes.opening import EnvironmentCode
from prime_common.policy import Policy, generate
from prime_common.protocol import messages
from prime_common.protocol.admin import Order, sign_order
from prime_common.protocol.charter import Charter
from prime_common.protocol.payload import encode_payload
from prime_common.protocol.work import sign_submission
from prime_common.replayer import Replayer
from prime_common.runtime.files import write_atomically
from prime_contracts.pool_terms import read_terms
from prime_contracts.records import Hardware
from prime_contracts.transactions.journal import Journal
from prime_contracts.units import TOKEN
from prime_devnet.chain import give_gas
from prime_node.defence.appeal import Defence
from prime_node.pay.check import PayCheck
from prime_node.pool.heartbeat import Policies, Reports
from prime_node.pool.rules import save_terms
from prime_node.state.activity import Activity, State
from prime_node.state.folder import Profile, StateFolder
from prime_node.state.ledger import Ledger
from prime_validator.evidence.accusing import accuse
from prime_validator.evidence.bundles import EvidenceStore
from prime_validator.verdicts import Checker
from tests.formats.miniature import VALIDATORS, key, open_pool, read_job
from tests.support.shardcast import Folders
from tests.support.training import train


class Players:
    """The trainer, two validators and a worker, around a pool with a charter in the current folder."""

    def __init__(self, chain):
        self.chain, self.state = chain, StateFolder(Path("worker"))

    def join(self, dev, config="run.toml"):
        """Creates the pool with that config's run, and stakes everyone."""
        run = read_job(Path(), config).run
        self.state.path.mkdir()
        self.state.key_path.write_text(f"0x{key('node').secret.hex()}\n")
        self.state.remember(Profile(source="deployment.json", deployment=self.chain.deployment, pool_id=1))
        for name in ("operator", "owner", "cheat-owner", *VALIDATORS):
            give_gas(dev.url, key(name).address)
            self.chain.transfer(dev.admin, key(name).address, 20_000 * TOKEN)
        write_atomically(run.charter_path, Charter.around(run.read_rules()).encode())
        pool = self.on_chain = dev.create_stewarded_pool(key("operator"), key("operator"), run.read_rules())
        for name in VALIDATORS:
            self.chain.admit_validator(key("operator"), pool.id, key(name).address)
            self.chain.bond_validator(key(name), pool.id, pool.min_stake)
        for owner, node in (("owner", "node"), ("cheat-owner", "cheater")):
            self.chain.join(key(owner), key(node), pool.id, pool.min_stake, Hardware(cpu_cores=2))

    @contextmanager
    def serving(self, config="run.toml", clock=time.time):
        """Every role, started on that config's run."""
        self.job = read_job(Path(), config)
        rules, code = self.job.rules, EnvironmentCode.read(self.job.data)
        with ExitStack() as stack:
            self.pool = stack.enter_context(open_pool(Path(), self.chain, clock, config))
            self.relay = stack.enter_context(shardcast.serve(self.pool.context.run.origin_path)).url
            terms = read_terms(self.chain, replace(self.chain.choose_pool(1), relays=(self.relay,)))
            save_terms(terms, self.state)
            cache, relays = self.state.path / f"weights-{rules.hash()[2:18]}", terms.weight_relays([self.relay])
            self.weights = stack.enter_context(shardcast.Client(cache, relays, rules.publisher, keep=1))
            self.ledger = stack.enter_context(closing(Ledger(self.state.ledger_path)))
            self.policies = Policies(self.ledger)
            self.reports = Reports(self.pool.link("node"), self.ledger, lambda _: terms, self.policies, lambda _: True)
            self.evidence, self.checkers = EvidenceStore(Path("validator/evidence")), {}
            grader, folders = stack.enter_context(Grader(code.rewards)), Folders(self.weights.fetch)
            for name in VALIDATORS:
                checker = Checker(key(name), terms, folders, Replayer(rules, ["cpu"]), grader, self.evidence, code=code)
                self.checkers[name] = stack.enter_context(closing(checker))
            self.pool.call("node", messages.GetRules())
            if rules.episodes:  # none begins until a node has asked
                self.pool.call("node", messages.RequestWork(capacity=1, only_turns=True))
            yield

    def train(self):
        """This object is the trainer's link."""
        return train(self.job, self, key=key("trainer"))

    def ask(self, request):
        """The trainer's request. Groups are made and checked for as long as the orchestrator says to wait."""
        while (reply := self.pool.call("trainer", request)) and getattr(reply, "retry_seconds", 0):
            self.send(self.work("node"))
            self.check()
        return reply

    def work(self, name, **changes):
        self.pool.conduct()
        reply = self.pool.call(name, messages.RequestWork(capacity=1, held=self.ledger.outbox()))
        assert reply.leases, reply.idle_reason
        self.policies.learn(reply.policy, reply.leases[0].assignment.rules_hash, reply.older or ())
        lease, domain = reply.leases[0], self.chain.domain
        policy = Policy(self.weights.fetch(lease.assignment.policy_version, lease.assignment.policy_hash))
        (completions,) = generate(policy, [lease.assignment.sampling.model_copy(update=changes)])
        submission = sign_submission(
            key(name), domain, lease, encode_payload(completions, self.job.rules.model.experts)
        )
        if name == "node":
            self.ledger.add(submission.hash(domain), submission, sum(len(one.tokens) for one in completions))
        return submission

    def send(self, submission):
        receipt = self.pool.call("node", messages.Submit(submission=submission)).receipt
        self.ledger.mark_sent(receipt.submission_hash, receipt)
        self.pool.conduct()

    def check(self):
        for name in VALIDATORS * 3:
            job = self.pool.call(name, messages.RequestJob(capacity=4))
            for check in job.checks:
                self.pool.call(name, self.checkers[name].check(check))
            if job.accusation:
                accuse(self.chain, key(name), self.evidence, job.accusation)

    def settle(self):
        time.sleep(self.pool.context.run.settings.epoch_seconds)
        self.pool.duties.settle()
        self.pool.duties.settle()  # sees the root on chain
        self.reports.beat()
        pay = PayCheck(self.chain, self.ledger, self.chain.node(key("node").address))
        pay.run(replace(self.on_chain, relays=(self.relay,)), grace_seconds=0)
        assert pay.complaint is None


class CheatedPlayers(Players):
    """With a dense model and a cheater."""

    def play(self):
        """Ends with the batch of step 3 made, an epoch paid, a case open, a check waiting and a group unsent."""
        self.train()
        self.reports.beat()
        self.weights.fetch_newest()
        activity = Activity(self.ledger)
        activity.set(State.STOPPED)
        activity.save()
        self.pay_and_crash()

    def call_until(self, request, stop: threading.Event):
        """Stops the trainer once the last batch is made."""
        if request == messages.RequestBatch(step=2, offset=0):
            self.cheat()
        if last := request == messages.RequestBatch(step=3, offset=0):
            self.settle()
        reply = self.ask(request)
        if last:
            self.send(self.work("node"))
            self.work("node")
        return None if last else reply

    def cheat(self):
        """The cheater samples with a seed of its own, is accused, signs an appeal that nobody sends, and is banned."""
        self.pool.call("cheater", messages.Submit(submission=self.work("cheater", seed="0x" + "00" * 32)))
        self.check()
        self.pool.follow_cases()
        self.pool.duties.read_chain()
        case, nowhere = self.chain.open_case(key("cheater").address), SimpleNamespace(call=lambda _: None)
        defence = Defence(self.chain, nowhere, key("cheater"), StateFolder(Path("accused")), auto_appeal=True)
        defence.conclude(case, "No relay has the weights.")
        defence.press(case)
        self.pool.announce_cases()
        target, expires_at = key("cheat-owner").address, int(time.time()) + 600
        order = Order(pool_id=1, sequence=1, expires_at=expires_at, action="ban", target=target, reason="fraud")
        self.pool.call("operator", messages.GiveOrder(signed=sign_order(key("operator"), self.chain.domain, order)))
        self.pool.call("operator", messages.GetAdminState())

    def pay_and_crash(self):
        """The operator's journal is left as it was when a payment, since mined, was about to be sent."""
        operator, journal = key("operator"), self.chain.state.journal
        with patch.object(Journal, "write", autospec=True, side_effect=Journal.write) as write:
            self.chain.transfer(operator, key("payee").address, TOKEN)
        histories = (call.args[-1] for call in write.call_args_list)
        journal.write(operator.address, next(one for one in histories if one.pending and one.pending.hashes))
