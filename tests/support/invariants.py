"""What must hold after any faults. The orchestrator's store is held against records that it did not write."""

import json
import sqlite3
from collections import Counter, defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass

from prime_common.protocol.messages import Result
from prime_common.protocol.payload import decode_payload
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.verdict import SignedVerdict
from prime_common.protocol.work import Receipt, Submission
from prime_common.runtime.config import load_section
from prime_common.runtime.run import RunSettings
from prime_devnet.chain_setup import STAKE


@dataclass(frozen=True)
class Made:
    """A group, as the worker that made it has it on disk."""

    owner: str
    lease: str
    tokens: int
    acknowledged: bool


@dataclass
class Records:
    price: int
    validator_price: int
    made: dict  # from the workers
    told: dict  # the outcomes that the workers were sent
    outcomes: dict  # from the store
    signed_accepts: set  # by a validator's key
    once_accepted: set  # the same, with those that a recheck has since refused
    replays: dict  # the tokens that the store pays for, by submission and validator
    signed_replays: dict  # the same, from the signed verdicts that the store has kept
    batches: list  # from the report
    learned: list  # the trainer's metrics.jsonl
    attempts: list  # the trainer's log, which also has the steps that it repeated
    updates: int  # in the trainer's last checkpoint
    claimed: Counter  # from the chain, as is all below
    settled: int
    honest_stakes: list  # and validators' bonds
    accused_honest: list


def rows(path, query, *values):
    with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True, timeout=30)) as db:
        return db.execute(query, values).fetchall()


def store_rows(net, query, *values):
    return rows(net.folder / "run" / "orchestrator" / "store.sqlite", query, *values)


def read_records(net, report):
    """Needs --stay. Every worker's state folder must lie in the devnet's."""
    run = load_section(net.folder / "run.toml", "run", RunSettings)
    rules = run.read_rules()
    with net.chain() as chain:
        pool, domain = chain.pool(run.pool), chain.domain
        nodes = {node.address: node for node in chain.nodes(pool.id)}
        validators = {each.address: each.bond for each in chain.validators(pool.id)}
        events, cases, escrow = chain.events()[0], chain.cases(), chain.escrow(pool.id)
    honest = nodes.keys() - {node["address"] for node in report["nodes"] if node["cheat"]}

    made, told = {}, {}
    for ledger in net.folder.glob("*/ledger.sqlite"):
        told |= rows(ledger, "SELECT submission_hash, outcome FROM results")
        for body, receipt in rows(ledger, "SELECT body, receipt FROM submissions"):
            submission = Submission.decode(body)
            lease = submission.assignment
            completions = decode_payload(submission.payload, lease.sampling, rules.model)
            assert receipt is None or Receipt.decode(receipt).signer(domain) == pool.orchestrator
            tokens = sum(len(completion.tokens) for completion in completions)
            made[submission.hash(domain)] = Made(nodes[lease.node].owner, lease.hash(), tokens, receipt is not None)

    votes = [SignedVerdict.decode(document) for (document,) in store_rows(net, "SELECT document FROM votes")]
    replays = store_rows(net, "SELECT submission, validator, tokens FROM replays WHERE NOT forfeited")
    barred = {address for (address,) in store_rows(net, "SELECT address FROM validators WHERE forfeited_tokens")}
    results = (Result.decode(document) for (document,) in store_rows(net, "SELECT document FROM results"))

    def accepted_by(signed):
        return {
            vote.verdict.submission_hash
            for vote in signed
            if vote.verdict.outcome is Outcome.ACCEPT and vote.signer(domain) in validators
        }

    claimed = Counter()
    for event in (event for event in events if event.kind == "Claimed"):
        claimed[event.args["owner"]] += event.args["amount"]
    checkpoint = run.dir / "trainer" / "checkpoints" / f"step-{report['steps'][-1]['step']}"
    return Records(
        price=pool.price_per_token,
        validator_price=rules.validator_price_per_token or 0,
        made=made,
        told=told,
        outcomes=dict(store_rows(net, "SELECT hash, outcome FROM submissions")),
        signed_accepts=accepted_by(votes),
        once_accepted=accepted_by(vote for result in results for vote in result.verdicts),
        replays={(submission, validator): tokens for submission, validator, tokens in replays},
        signed_replays={
            (vote.verdict.submission_hash, vote.signer(domain)): vote.verdict.statistics.tokens
            for vote in votes
            if vote.verdict.statistics and vote.signer(domain) not in barred and rules.validator_price_per_token
        },
        batches=[step["groups"] for step in report["steps"]],
        learned=[json.loads(line) for line in (run.dir / "metrics.jsonl").read_text().splitlines()],
        attempts=[line for line in _log_lines(net.folder / "logs" / "trainer.log") if line["event"] == "step"],
        updates=json.loads((checkpoint / "position.json").read_text())["updates"],
        claimed=claimed,
        settled=escrow.settled,
        honest_stakes=[*(nodes[address].stake for address in honest), *validators.values()],
        accused_honest=[case.node for case in cases if case.node in honest],
    )


def _log_lines(path):
    for line in path.read_text().splitlines():
        with suppress(ValueError):  # a kill or a full disk cut it short
            yield json.loads(line)


def assert_nothing_acknowledged_is_lost(records):
    acknowledged = [name for name, group in records.made.items() if group.acknowledged]
    assert acknowledged
    assert [name for name in acknowledged if records.outcomes.get(name) is None] == []
    assert records.outcomes.keys() <= records.made.keys()
    assert records.told.items() <= records.outcomes.items()


def assert_each_group_is_trained_on_once(records):
    trained = [name for batch in records.batches for name in batch]
    assert len({records.made[name].lease for name in trained}) == len(trained)
    assert records.once_accepted.issuperset(trained)
    tokens = [sum(records.made[name].tokens for name in batch) for batch in records.batches]
    assert [(line["step"], line["tokens"]) for line in records.learned] == list(enumerate(tokens, 1))
    assert records.updates == sum(line["updates"] for line in records.learned)
    # A step that is repeated after a crash starts from the same state, with the same batch.
    results = defaultdict(set)
    for line in records.attempts:
        results[line["step"]].add((line["tokens"], line["loss"], line["gradient_norm"]))
    assert {step: found for step, found in results.items() if len(found) > 1} == {}


def assert_each_group_is_paid_once(records):
    """The pay is worked out afresh from the workers' own tokens, and must equal the chain's to the last unit."""
    accepted = [name for name, outcome in records.outcomes.items() if outcome == Outcome.ACCEPT]
    assert records.signed_accepts.issuperset(accepted)
    assert len({records.made[name].lease for name in accepted}) == len(accepted)
    owed = Counter()
    for name in accepted:
        owed[records.made[name].owner] += records.made[name].tokens * records.price
    assert records.signed_replays.items() <= records.replays.items()
    wages = Counter()
    for (name, validator), tokens in records.replays.items():
        assert tokens <= records.made[name].tokens
        wages[validator] += tokens * records.validator_price
    assert records.claimed in (owed, owed + wages)  # before the validators claim, and after
    assert owed.total() + wages.total() == records.settled > 0


def assert_no_honest_party_is_slashed(records):
    assert records.accused_honest == []
    assert set(records.honest_stakes) == {STAKE}


INVARIANTS = (
    assert_nothing_acknowledged_is_lost,
    assert_each_group_is_trained_on_once,
    assert_each_group_is_paid_once,
    assert_no_honest_party_is_slashed,
)


def assert_invariants(net, report):
    records = read_records(net, report)
    receipts = sum(group.acknowledged for group in records.made.values())
    repeats = len(records.attempts) - len({line["step"] for line in records.attempts})
    outcomes = dict(Counter(records.outcomes.values()))
    print(f"{receipts} receipts, {outcomes}, {len(records.batches)} steps, {repeats} repeated after a crash")
    for invariant in INVARIANTS:
        invariant(records)
