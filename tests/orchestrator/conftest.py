"""An orchestrator on a real chain and a real database, with a clock that tests move and peers that they play."""

import struct
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from sqlalchemy import text

import prime_devnet
from prime_common import shardcast
from prime_common.environments import Dataset, DataSettings, Prompter
from prime_common.protocol import messages
from prime_common.protocol.admin import Order, sign_order
from prime_common.protocol.charter import Charter
from prime_common.protocol.group import Completion, PolicyVersion
from prime_common.protocol.limits import RouteGaps
from prime_common.protocol.payload import decode_payload, encode_payload
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.signing import hash_bytes
from prime_common.protocol.verdict import Verdict, sign_verdict
from prime_common.protocol.work import sign_submission
from prime_common.runtime.run import RunSettings
from prime_contracts.units import TOKEN
from prime_orchestrator.admin.orders import Admin
from prime_orchestrator.api.feed import Feed, run_status
from prime_orchestrator.api.reports.base import Filter, Page
from prime_orchestrator.api.reports.nodes import node_summaries
from prime_orchestrator.daemon import open_context, read_run
from prime_orchestrator.duties import Duties
from prime_orchestrator.leasing.prompts import Prompts
from prime_orchestrator.members import presence
from prime_orchestrator.peers.router import Router
from prime_orchestrator.runs import hand_over, is_wound_up, publish_run
from prime_orchestrator.settings import OrchestratorSettings
from prime_orchestrator.store.database import Database
from prime_orchestrator.store.tables import Table
from prime_orchestrator.verdicts.queue import barred_validators
from tests.support.calibration import make_rounding, make_statistics
from tests.support.chain import embedded_chain, make_rules, new_key
from tests.support.postgres import new_postgres_url  # noqa: F401
from tests.support.tiny import tiny_model  # noqa: F401

PROBLEMS = Path(prime_devnet.__file__).parent / "tasks" / "tiny.jsonl"
PROOF = struct.pack(">H", 65_497) + bytes(256)
GAPS = {Outcome.ACCEPT: 0, Outcome.REJECT: 0.9, Outcome.FRAUD: 50}

# For a test whose queries other tests already run on both databases.
one_database = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


class Stage:
    """A pool on chain, with its validators. Making one costs more than most tests, so those of a file share it.

    Each test has a database of its own, to which the nodes that earlier tests staked are new.
    A test that changes anything else on chain is the last to use its stage.
    """

    def __init__(self, dev, validators=2, escrow=1000 * TOKEN, own_key=False, rules=None, stewarded=False):
        self.dev, self.operator, self.trainer, self._nodes = dev, dev.funded_key(), new_key(), []
        self.orchestrator = dev.funded_key(0) if own_key or stewarded else self.operator
        self.rules = make_rules(publisher=self.trainer.address, **rules or {})
        if stewarded:
            self.on_chain = dev.create_stewarded_pool(self.operator, self.orchestrator, self.rules, escrow=escrow)
        else:
            keys = {"orchestrator": self.orchestrator.address}
            self.on_chain = dev.create_pool(self.operator, self.rules, escrow=escrow, **keys)
        self.validators = [dev.add_validator(self.operator, self.on_chain) for _ in range(validators)]
        self._clean_block = self._newest_block()

    def nodes(self):
        """Staked nodes without end, each with an owner of its own."""
        yield from list(self._nodes)
        while True:
            clean = self.is_clean()
            self._nodes.append(self.dev.add_node(self.dev.funded_key(), self.on_chain))
            if clean:
                self._clean_block = self._newest_block()
            yield self._nodes[-1]

    def is_clean(self):
        return self._newest_block() == self._clean_block

    def _newest_block(self):
        request = {"jsonrpc": "2.0", "id": 1, "method": "eth_blockNumber"}
        return httpx.post(self.dev.url, json=request, trust_env=False, verify=False).json()["result"]


class Pool:
    def __init__(self, stage, folder, model, url, run=None, data=None, **settings):
        self.dev, self.url, self.model, self.ahead_seconds = stage.dev, url, model, 0
        self.operator, self.orchestrator, self.trainer = stage.operator, stage.orchestrator, stage.trainer
        self.rules, self.on_chain, self.validators = stage.rules, stage.on_chain, list(stage.validators)
        self._nodes = stage.nodes()
        plan = {"model": "test", "dir": folder, "pool": self.on_chain.id, "steps": 10, "groups_per_step": 2}
        self.plan = RunSettings(**plan | (run or {}))
        self.plan.rules_path.write_bytes(self.rules.encode())
        if self.on_chain.steward:
            self.plan.charter_path.write_bytes(Charter.around(self.rules).encode())
        defaults = {"audit_share": 0, "accusation_delay_seconds": 0, "lease_seconds": 100}
        self.settings = OrchestratorSettings(**defaults | settings)
        self.data = DataSettings(sources=[str(PROBLEMS)], **(data or {}))
        self.dataset = Dataset(self.data, 0)
        self.database = None
        self.restart()
        self.announce(0)

    def restart(self):
        if self.database:
            self.database.close()
        self.database = Database(self.url)
        run = read_run(self.dev.chain, self.orchestrator, self.plan, self.settings)
        run = replace(run, started_at=time.time() + self.ahead_seconds)
        self.origin, self.weights = shardcast.Store(run.origin_path), shardcast.Store(run.plan.store_path)
        opening = (self.database, run, self.dev.chain, self.dataset.digest, lambda: time.time() + self.ahead_seconds)
        self.context = open_context(*opening)
        if self.context.run is not run and is_wound_up(self.context):
            with self.database.transaction() as db:
                hand_over(db, self.context.run, run)
            self.context = open_context(*opening)
        self.rules = self.context.run.rules
        if run.charter:
            publish_run(self.origin, run)
        self.prompts = Prompts(self.dataset, Prompter(self.model), self.data.budgets, self.rules.max_prompt_tokens)
        self.router = Router(self.context, self.prompts)
        self.duties = Duties(self.context, self.origin)
        self.feed = Feed(self.context, self.duties.watcher, self.duties.monitor)

    def open_next_run(self, **changes):
        """On chain, and in the config of the next `restart`. Its trainer has a new key."""
        self.trainer, folder = new_key(), self.plan.dir / "next"
        rules = self.rules.model_copy(update={"publisher": self.trainer.address} | changes)
        self.plan = self.plan.model_copy(update={"dir": folder, "pool_dir": self.plan.pool_path})
        folder.mkdir()
        self.plan.rules_path.write_bytes(rules.encode())
        self.dataset = Dataset(self.data, 1)
        self.dev.chain.open_run(self.operator, self.on_chain.id, rules.hash())
        return rules

    def follow_cases(self):
        self.duties.watcher.read_cases()
        self.duties.watcher.follow_cases()

    def announce_cases(self):
        self.duties.watcher.read_cases()
        self.duties.announcer.announce_cases()

    def call(self, key, request):
        return self.router.handle(key.address, request)

    def admin_state(self):
        return Admin(self.context, self.duties.monitor).handle(self.operator.address, messages.GetAdminState())

    def order(self, action, target=None, reason=""):
        numbers = {"pool_id": self.on_chain.id, "sequence": self.admin_state().next_sequence(action)}
        order = Order(action=action, target=target, reason=reason, expires_at=2**40, **numbers)
        request = messages.GiveOrder(signed=sign_order(self.operator, self.dev.chain.domain, order))
        return Admin(self.context, self.duties.monitor).handle(self.operator.address, request)

    def status(self):
        with self.database.transaction() as db:
            return run_status(db, self.context)

    def summary(self, node):
        with self.database.transaction() as db:
            (summary,) = node_summaries(db, self.feed.view(), Filter(node=node.address), "first_seen", Page(0, 2))
        return summary

    def add_node(self, owner=None):
        node = self.dev.add_node(owner, self.on_chain) if owner else next(self._nodes)
        self.duties.read_chain()
        return node

    def announce(self, version, **fields):
        policy_hash = hash_bytes(b"%d" % version) if version else self.rules.model.hash
        self.call(
            self.trainer, messages.AnnouncePolicy(policy=PolicyVersion(version=version, hash=policy_hash), **fields)
        )

    def work(self, node, capacity=1, held=()):
        return self.call(
            node, messages.RequestWork(capacity=capacity, held=[lease.assignment.hash() for lease in held])
        )

    def sign(self, node, lease, tokens=(5, 6, 0)):
        payload = encode_payload([Completion(tokens=tokens, proofs=(PROOF,))] * self.rules.group_size)
        return sign_submission(node, self.dev.chain.domain, lease, payload)

    def submit(self, node, lease=None):
        submission = self.sign(node, lease or self.work(node).leases[0])
        return self.call(node, messages.Submit(submission=submission)).receipt.submission_hash

    def job(self, validator):
        return self.call(validator, messages.RequestJob(capacity=64))

    def next_check(self):
        """Whichever validator was drawn, and its check."""
        for validator in self.validators * 2:
            if checks := self.job(validator).checks:
                return validator, checks[0]
        return None

    def report(self, validator, check, outcome=Outcome.ACCEPT, rewards=(0.0, 1.0), **changes):
        domain, gap = self.dev.chain.domain, GAPS[outcome]
        completions = decode_payload(check.submission.payload, check.submission.assignment.sampling, self.rules.model)
        tokens = sum(len(completion.tokens) for completion in completions)
        logprobs = struct.pack(f"<{tokens}f", *[-1.0] * tokens)
        fields = {"statistics": make_statistics(tokens=tokens, gap_sum=gap, gap_trimmed_sum=gap)}
        if self.rules.model.experts:
            routes = RouteGaps(positions=tokens, gap_max=0, gap_sum=0)
            fields["statistics"] = fields["statistics"].model_copy(update={"routes": routes})
        if self.rules.limits:
            fields["rounding"] = make_rounding()
        if outcome is Outcome.ACCEPT:
            fields |= {
                "tokens": tokens,
                "task_rewards": rewards,
                "rewards": rewards,
                "logprobs_hash": hash_bytes(logprobs),
            }
        else:
            fields |= {"reason": Reason.SAMPLING_MISMATCH}
        verdict = Verdict(submission_hash=check.submission.hash(domain), outcome=outcome, **fields | changes)
        return messages.ReportVerdict(verdict=sign_verdict(validator, domain, verdict), logprobs=logprobs)

    def judge(self, outcome=Outcome.ACCEPT, **changes):
        validator, check = self.next_check()
        self.call(validator, self.report(validator, check, outcome, **changes))
        return validator

    def judge_all(self, outcome_of=lambda validator, submission_hash: Outcome.ACCEPT):
        """Until no validator has a check. One that is barred on the way is left out from then on."""
        while found := self.next_check():
            validator, check = found
            self.call(validator, self.report(*found, outcome_of(validator, check.receipt.submission_hash)))
            with self.database.transaction() as db:
                barred = barred_validators(db)
            self.validators = [each for each in self.validators if each.address not in barred]

    def only(self, *validators):
        """The other validators go away, and stay bonded."""
        self.validators = list(validators)
        self.context.validators._heard.clear()

    def accepted(self, node, **changes):
        submission_hash = self.submit(node)
        self.judge(**changes)
        return submission_hash

    def results(self, node):
        return self.call(node, messages.Heartbeat()).results

    def batch(self, step):
        return self.call(self.trainer, messages.RequestBatch(step=step))


@pytest.fixture(scope="session")
def shared_postgres(new_postgres_url):  # noqa: F811
    """Emptying one migrated database is many times quicker than making and removing one for each test."""
    with closing(Database(new_postgres_url())) as database:
        yield database


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/store.sqlite"
    shared = request.getfixturevalue("shared_postgres")
    with shared.transaction() as db:
        db.execute(text(f"TRUNCATE {', '.join(Table.metadata.tables)} RESTART IDENTITY"))
    return shared.engine.url.render_as_string()


@pytest.fixture(scope="module")
def clean_stage(tmp_path_factory):
    stages, chains = {}, defaultdict(ExitStack)

    def find(**terms):
        if (name := repr(terms)) not in stages or not stages[name].is_clean():
            chains[name].close()
            stages[name] = Stage(chains[name].enter_context(embedded_chain(tmp_path_factory.mktemp("chain"))), **terms)
        return stages[name]

    yield find
    for chain in chains.values():
        chain.close()


@pytest.fixture
def make_pool(clean_stage, tmp_path, tiny_model, database_url):  # noqa: F811
    pools = []

    def make(**options):
        of_stage = ("validators", "escrow", "own_key", "rules", "stewarded")
        terms = {name: options.pop(name) for name in of_stage if name in options}
        pools.append(Pool(clean_stage(**terms), tmp_path, tiny_model, database_url, **options))
        return pools[-1]

    yield make
    for pool in pools:
        pool.database.close()


@pytest.fixture
def pool(make_pool):
    return make_pool()


@pytest.fixture
def silence(monkeypatch):
    """Moves the monotonic clock by which peers fall silent."""
    ahead = [0]
    monkeypatch.setattr(
        presence, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + sum(ahead), sleep=lambda _: None)
    )
    return ahead.append
