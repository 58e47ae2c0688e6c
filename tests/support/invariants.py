"""What must hold after any faults. The orchestrator's store is held against records that it did not write."""

import json
import sqlite3
from collections import Counter, defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import combinations

import psycopg

from prime_common.protocol.messages import Result
from prime_common.protocol.payload import decode_payload
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.verdict import SignedVerdict
from prime_common.protocol.work import Receipt, Submission
from prime_common.runtime.config import load_section, read_toml
from prime_common.runtime.run import RunSettings
from prime_devnet.chain_setup import STAKE


@dataclass(frozen=True)
class Restore:
    """As the test saw it."""

    backed_up_at: float
    restored_at: float
    steps: range  # that the origin published in between
    versions: list  # that the origin still had
    batches: dict  # from the database that was thrown away


@dataclass
class Harm:
    """What the test itself has destroyed. Every exception to an invariant must be traced to this."""

    restores: list = field(default_factory=list)
    groups: set = field(default_factory=set)  # that have a damaged file


@dataclass(frozen=True)
class Made:
    """A group, as the worker that made it has it on disk."""

    owner: str
    honest: bool
    lease: str
    version: int
    lengths: tuple
    deadline: int
    received_at: int | None  # by its receipt
    was_accepted: bool  # the worker was ever told so

    @property
    def tokens(self):
        return sum(self.lengths)


@dataclass
class Records:
    harm: Harm
    price: int
    validator_price: int
    made: dict  # from the workers
    told: dict  # the outcomes that the workers were sent
    outcomes: dict  # from the store
    reasons: dict
    advances: Counter  # what the store says that lost epochs paid beyond its books
    signed_accepts: set  # by a validator's key
    once_accepted: set  # the same, with those that a recheck has since refused
    replays: dict  # the tokens that the store pays for, by submission and validator
    signed_replays: dict  # the same, from the signed verdicts that the store has kept
    logged_replays: Counter  # the same, from the validators' logs, up to the last restore
    batches: dict  # by step, with those that a restore lost
    reported: dict  # the same, from the report
    learned: list  # the trainer's metrics.jsonl
    attempts: list  # the trainer's log, which also has the steps that it repeated
    skips: list  # the same: the steps that it could not repeat or take
    updates: int  # in the trainer's last checkpoint
    claimed: Counter  # from the chain, as is all below
    settled: int
    honest_stakes: list  # and validators' bonds
    accused_honest: list


def rows(path, query, *values):
    with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True, timeout=30)) as db:
        return db.execute(query, values).fetchall()


def postgres_url(net):
    """None for a run on SQLite."""
    return read_toml(net.folder / "run.toml")["orchestrator"].get("database_url", "").replace("+psycopg", "") or None


def store_rows(net, query, *values):
    if not (url := postgres_url(net)):
        return rows(net.folder / "run" / "orchestrator" / "store.sqlite", query, *values)
    with psycopg.connect(url) as db:
        return db.execute(query.replace("?", "%s"), values).fetchall()


def trained_groups(net):
    batches = defaultdict(list)
    for step, name in store_rows(net, "SELECT step, hash FROM submissions WHERE use = 'trained' ORDER BY 1, 2"):
        batches[step].append(name)
    return dict(batches)


def logged(net, role, event=None):
    lines = []
    for line in (net.folder / "logs" / f"{role}.log").read_text(errors="replace").splitlines():
        with suppress(ValueError):  # a kill or a full disk cut it short
            lines.append(json.loads(line))
    return [line for line in lines if isinstance(line, dict) and event in (None, line.get("event"))]


def _read_ledgers(net, rules, domain, pool, nodes, honest):
    made, told = {}, {}
    query = "SELECT body, receipt FROM submissions"
    for ledger in net.folder.glob("*/ledger.sqlite"):
        told |= rows(ledger, "SELECT submission_hash, outcome FROM results")
        owed = {name for (name,) in rows(ledger, "SELECT submission_hash FROM results WHERE owed != '0'")}
        for body, signed in rows(ledger, query):
            submission, receipt = Submission.decode(body), signed and Receipt.decode(signed)
            lease, name = submission.assignment, submission.hash(domain)
            assert receipt is None or receipt.signer(domain) == pool.orchestrator
            made[name] = Made(
                owner=nodes[lease.node].owner,
                honest=lease.node in honest,
                lease=lease.hash(),
                version=lease.policy_version,
                lengths=tuple(len(it.tokens) for it in decode_payload(submission.payload, lease.sampling, rules.model)),
                deadline=lease.deadline,
                received_at=receipt and receipt.received_at,
                was_accepted=name in owed,
            )
    return made, told


def _read_logged_replays(net, report, made, harm):
    replays, until = Counter(), max((restore.restored_at for restore in harm.restores), default=0)
    for validator in report["validators"] if until else ():
        for line in logged(net, validator["name"], "verdict"):
            if datetime.fromisoformat(line["timestamp"]).timestamp() < until:
                lengths = made[line["submission"]].lengths
                tokens = sum(lengths[place] for place in line["sample"] or range(len(lengths)))
                replays[line["submission"], validator["address"]] += tokens
    return replays


def read_records(net, report, harm=None):
    """Needs --stay. Every worker's state folder must lie in the devnet's."""
    run, harm = load_section(net.folder / "run.toml", "run", RunSettings), harm or Harm()
    rules = run.read_rules()
    with net.chain() as chain:
        pool, domain = chain.pool(run.pool), chain.domain
        nodes = {node.address: node for node in chain.nodes(pool.id)}
        validators = {each.address: each.bond for each in chain.validators(pool.id)}
        events, cases, escrow = chain.events()[0], chain.cases(), chain.escrow(pool.id)
    honest = nodes.keys() - {node["address"] for node in report["nodes"] if node["cheat"]}
    made, told = _read_ledgers(net, rules, domain, pool, nodes, honest)

    votes = [SignedVerdict.decode(document) for (document,) in store_rows(net, "SELECT document FROM votes")]
    replays = store_rows(net, "SELECT submission, validator, tokens FROM replays WHERE NOT forfeited")
    barred = {address for (address,) in store_rows(net, "SELECT address FROM validators WHERE forfeited_tokens > 0")}
    results = (Result.decode(document) for (document,) in store_rows(net, "SELECT document FROM results"))
    advances = store_rows(net, "SELECT CAST(value AS TEXT) FROM facts WHERE name = 'advances'")

    def accepted_by(signed):
        return {
            vote.verdict.submission_hash
            for vote in signed
            if vote.verdict.outcome is Outcome.ACCEPT and vote.signer(domain) in validators
        }

    claimed, batches = Counter(), {}
    for event in (event for event in events if event.kind == "Claimed"):
        claimed[event.args["owner"]] += event.args["amount"]
    for known in (*(restore.batches for restore in harm.restores), trained_groups(net)):
        batches |= known
    reported = {step["step"]: set(step["groups"]) for step in report["steps"]}
    for step, name in store_rows(net, "SELECT step, hash FROM submissions WHERE use = 'trained' AND partial"):
        reported.get(step, set()).add(name)  # a report names a group of episodes by its last turn
    checkpoint = run.dir / "trainer" / "checkpoints" / f"step-{report['steps'][-1]['step']}"
    skips = logged(net, "trainer", "going on from the published weights")
    return Records(
        harm=harm,
        price=rules.price_per_token,
        validator_price=rules.validator_price_per_token or 0,
        made=made,
        told=told,
        outcomes=dict(store_rows(net, "SELECT hash, outcome FROM submissions")),
        reasons=dict(store_rows(net, "SELECT hash, reason FROM submissions")),
        advances=Counter(json.loads(advances[0][0]) if advances else {}),
        signed_accepts=accepted_by(votes),
        once_accepted=accepted_by(vote for result in results for vote in result.verdicts),
        replays={(submission, validator): tokens for submission, validator, tokens in replays},
        signed_replays={
            (vote.verdict.submission_hash, vote.signer(domain)): vote.verdict.statistics.tokens
            for vote in votes
            if vote.verdict.statistics and vote.signer(domain) not in barred and rules.validator_price_per_token
        },
        logged_replays=_read_logged_replays(net, report, made, harm),
        batches=batches,
        reported={step: sorted(names) for step, names in reported.items()},
        learned=[json.loads(line) for line in (run.dir / "metrics.jsonl").read_text().splitlines()],
        attempts=logged(net, "trainer", "step"),
        skips=[range(line["from_step"] + 1, line["to_step"] + 1) for line in skips],
        updates=json.loads((checkpoint / "position.json").read_text())["updates"],
        claimed=claimed,
        settled=escrow.settled,
        honest_stakes=[*(nodes[address].stake for address in honest), *validators.values()],
        accused_honest=[case.node for case in cases if case.node in honest],
    )


def _came_after_a_backup(records, group):
    return any(int(it.backed_up_at) <= group.received_at <= it.restored_at for it in records.harm.restores)


def _cannot_be_replayed(records, name):
    """The test damaged a file of it, or its weights were gone at a restore. That undoes no accept."""
    group = records.made[name]
    pruned = any(group.version < max(it.versions) and group.version not in it.versions for it in records.harm.restores)
    return not group.was_accepted and (pruned or name in records.harm.groups)


def assert_nothing_acknowledged_is_lost(records):
    """A restore forgets only a cheater's work that came after the backup, and that was never accepted."""
    acknowledged = {name: group for name, group in records.made.items() if group.received_at}
    assert acknowledged
    forgotten = {
        name
        for name, group in acknowledged.items()
        if not (name in records.outcomes or group.honest or group.was_accepted) and _came_after_a_backup(records, group)
    }
    assert [name for name in acknowledged.keys() - forgotten if records.outcomes.get(name) is None] == []
    assert records.outcomes.keys() <= records.made.keys()
    assert {name for name, told in records.told.items() if told != records.outcomes.get(name)} - forgotten == set()


def assert_honest_work_is_accepted(records):
    """Not among INVARIANTS, since a worker whose rounding differs from its validators' is now and then refused."""
    excuses = {
        Reason.LATE: lambda name: records.made[name].received_at > records.made[name].deadline,
        Reason.UNCHECKED: lambda name: _cannot_be_replayed(records, name),
    }
    refused = {
        name: records.reasons[name]
        for name, outcome in records.outcomes.items()
        if outcome != Outcome.ACCEPT and records.made[name].honest
    }
    assert {name: why for name, why in refused.items() if not (why in excuses and excuses[why](name))} == {}


def _sizes(records, step):
    """The tokens that the step can have been served: all of its groups, or all but some that are damaged.

    If a restore lost its batch and the trainer died before it published, the step was also tried on that batch.
    """
    tried = (restore.batches.get(step) for restore in records.harm.restores if step in restore.steps)
    sizes = set()
    for batch in filter(None, (records.batches.get(step), *tried)):
        tokens = {name: records.made[name].tokens for name in batch}
        damaged = [tokens[name] for name in records.harm.groups & tokens.keys()]
        left_out = (out for count in range(len(damaged) + 1) for out in combinations(damaged, count))
        sizes |= {sum(tokens.values()) - sum(out) for out in left_out}
    return sizes


def assert_each_group_is_trained_on_once(records):
    trained = [name for batch in records.batches.values() for name in batch]
    assert len({records.made[name].lease for name in trained}) == len(trained)
    lost = {step for restore in records.harm.restores for step in restore.steps}
    unproven = {step for step, batch in records.batches.items() if not records.once_accepted.issuperset(batch)}
    assert unproven <= lost
    steps = range(1, max(records.reported) + 1)
    assert sorted(records.batches) == list(steps)
    assert records.reported.items() <= records.batches.items()
    assert set(steps) - records.reported.keys() <= lost
    # A step has no line if the trainer died as it published it, and could not repeat it.
    lines = [line["step"] for line in records.learned]
    assert sorted(set(lines)) == lines
    assert set(steps) - set(lines) <= {skip[-1] for skip in records.skips}
    assert [line for line in records.learned if line["tokens"] not in _sizes(records, line["step"])] == []
    skipped = set()
    for skip in records.skips:
        skipped = {step for step in skipped if step < skip.start} | set(skip)
    assert records.updates == sum(line["updates"] for line in records.learned if line["step"] not in skipped)


def assert_a_repeated_step_gives_the_same_result(records):
    """From the same state and the same batch. Once a batch has changed, the steps already made differ too."""
    results, restores = {}, records.harm.restores
    remade = {
        step for it in restores for step in it.steps if it.batches.get(step) not in (None, records.batches.get(step))
    }
    for line in records.attempts:
        step, result = line["step"], (line["tokens"], line.get("loss"), line.get("gradient_norm"))
        assert line["tokens"] in {float(f"{size:.4g}") for size in _sizes(records, step)}, line
        if step in remade or (step in results and results[step][0] != line["tokens"]):
            results = {earlier: results[earlier] for earlier in results if earlier < step}
        assert results.setdefault(step, result) == result, line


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
    # Lost epochs may have paid for work that the books cannot show again, but only for work that was really done.
    unbooked = Counter()
    for (_, validator), tokens in (records.logged_replays - Counter(records.replays)).items():
        unbooked[validator] += tokens * records.validator_price
    for name in (name for name, why in records.reasons.items() if why == Reason.UNCHECKED and records.harm.restores):
        if _cannot_be_replayed(records, name):
            unbooked[records.made[name].owner] += records.made[name].tokens * records.price
    assert records.advances <= unbooked
    paid = owed + wages + records.advances
    assert records.claimed in (Counter({owner: paid[owner] for owner in owed}), paid)  # before the validators claim
    assert paid.total() == records.settled > 0


def assert_no_honest_party_is_slashed(records):
    assert records.accused_honest == []
    assert set(records.honest_stakes) == {STAKE}


INVARIANTS = (
    assert_nothing_acknowledged_is_lost,
    assert_each_group_is_trained_on_once,
    assert_a_repeated_step_gives_the_same_result,
    assert_each_group_is_paid_once,
    assert_no_honest_party_is_slashed,
)


def describe(records):
    receipts = sum(bool(group.received_at) for group in records.made.values())
    repeats = len(records.attempts) - len({line["step"] for line in records.attempts})
    outcomes = dict(Counter(records.reasons[name] or outcome for name, outcome in records.outcomes.items()))
    steps = f"{len(records.batches)} steps, {len(records.batches) - len(records.reported)} of them lost to a restore"
    surplus = f"{records.advances.total() / records.settled:.2%} of the pay is for work that a restore lost"
    return f"{receipts} receipts, {outcomes}, {steps}, {repeats} repeated, {len(records.skips)} skips; {surplus}"


def assert_invariants(net, report):
    records = read_records(net, report)
    print(describe(records))
    for invariant in INVARIANTS:
        invariant(records)
