"""A long tiny run on each database, under a hundred faults. Run it with -s to watch.

PRIME_CHAOS_SEED chooses another order, PRIME_CHAOS_FAULTS stops sooner, and PRIME_CHAOS_DIR keeps the runs' folders.
"""

import os
import pickle
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import accumulate, cycle
from pathlib import Path

import psutil
import pytest

from prime_common.runtime.wallets import load_wallet
from tests.support import damage, invariants
from tests.support.chaos import Chaos, Fault, deal, freeze, kill
from tests.support.devnet import Devnet, assert_books_balance
from tests.support.invariants import Harm, logged, read_records, store_rows
from tests.support.namespaces import NotPermitted, SmallDisk
from tests.support.postgres import Postgres
from tests.support.visitor import Visitor

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

FAULTS = 100
PLAYED = int(os.environ.get("PRIME_CHAOS_FAULTS", FAULTS))
SEED = int(os.environ.get("PRIME_CHAOS_SEED", 1))
MEMBERS = ("worker-1", "worker-2", "validator-1", "validator-2")
KILLS = {"orchestrator": 5, "api": 3, "chain": 4, "relay": 4, "trainer": 1, "cheater-1": 1} | dict.fromkeys(MEMBERS, 1)
# The model learns slowly, so its groups keep their signal. Faults meet checkpoints and settlements often.
SETTINGS = """
[trainer]
learning_rate = 1e-5
checkpoint_every = 3

[orchestrator]
epoch_seconds = 5
lease_seconds = 120
"""


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def run(request, tmp_path_factory):
    parent = os.environ.get("PRIME_CHAOS_DIR") or tmp_path_factory.getbasetemp()
    folder, seen = Path(tempfile.mkdtemp(prefix=f"{request.param}-", dir=parent)) / "net", {}
    print(f"\nThe run is in {folder}")
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres()) if request.param == "postgresql" else None
        config = folder.with_name("run.toml")
        config.write_text(SETTINGS + (f'database_url = "{postgres.new_url()}"' if postgres else ""))
        try:
            disk = stack.enter_context(SmallDisk(folder))
        except NotPermitted as refusal:
            disk, seen["no_disk"] = None, str(refusal)
        with Devnet(folder, "--model", "tiny", "--config", config, "--steps", 5000) as net:
            seen["chaos"] = chaos = Chaos(net, SEED + bool(postgres) * 1000, disk, postgres)
            play_the_middle(chaos, seen)
            seen["output"], seen["done"] = net.output, chaos.done
            seen["early_steps"] = net.wait_for(lambda: net.api("steps"))
            pull_the_plug(chaos)
        seen["steps"] = chaos.published + 12
        config.write_text(config.read_text().replace("lease_seconds = 120", "lease_seconds = 400"))  # for a sleeper
        with Devnet(folder, "--steps", seen["steps"], "--stay") as chaos.net:
            play_the_end(chaos, seen)
            report = chaos.net.report()
            seen["records"] = read_records(chaos.net, report, chaos.harm)
            folder.with_name("records.pickle").write_bytes(pickle.dumps(seen["records"]))  # to look into a failure
            chaos.note(invariants.describe(seen["records"]))
            yield chaos.net, report, seen


def plan_rounds(chaos):
    """Each long freeze outlasts a timeout of a role that is awake in its round."""
    chance, writer = chaos.random, "postgres" if chaos.postgres else "orchestrator"
    pool = {"orchestrator", "postgres"}
    long_freezes = [
        [freeze(writer, 65, {*pool, "validator-2"}, "before a reply came")],  # a peer waits for 60 s
        # An RPC has 20 s. A validator counts as silent after 10 s, and a worker after 30 s.
        [freeze("chain", 40, pool, "did not answer"), freeze("validator-1", 15), freeze("worker-2", 35)],
        [freeze("relay", 20, {*pool, *MEMBERS}, "it stalled"), freeze("cheater-1", 20)],  # a download has 15 s
    ]
    rounds = []
    for special in [*chance.sample(long_freezes, 3), []]:
        # Its round damages no group: faults.md names that limit.
        restore = Fault.of(Chaos.restore, holds={*pool, "disk", "groups"})
        rounds += [[Fault.of(Chaos.back_up, holds={"disk"}, count=0)], [], [restore], special]

    ways = cycle(chance.sample(damage.WAYS, 3))
    faults = [damage.checkpoints(next(ways), count) for count in (1, 1, 2)] + [damage.batch(next(ways))]
    faults += [damage.group(next(ways), has_verdict) for has_verdict in (False, True) * 5]
    faults += [damage.store(next(ways), it, manifest) for it in ("origin", "relay") for manifest in (0, 0, 0, 1, 1)]
    faults += [damage.weights(next(ways), name, then_kill) for name in MEMBERS for then_kill in (False, False, True)]
    faults += [kill(name) for name in Counter(KILLS).elements()]
    faults += [kill(name) for name in (("postgres",) * 4 if chaos.postgres else ("orchestrator", "chain") * 2)]
    faults += [Fault.of(Chaos.terminate, "trainer", holds={"trainer"})]
    faults += [Fault.of(Chaos.fill_disk, seconds, holds={"disk", *pool}) for seconds in (3, 15) if chaos.disk]
    sleepers = cycle([writer, *MEMBERS, "chain", "relay", "trainer", "api", "orchestrator"])
    left = FAULTS - sum(fault.count for each in (faults, *rounds) for fault in each)
    faults += [freeze(next(sleepers), chance.randint(1, 6)) for _ in range(left)]
    rounds = [each for each in deal(faults, rounds, 7, chance) if each]
    before = accumulate((sum(fault.count for fault in each) for each in rounds), initial=0)
    return [each for each, played in zip(rounds, before, strict=False) if played < PLAYED]


def play_the_middle(chaos, seen):
    net, rounds = chaos.net, plan_rounds(chaos)
    seen["planned"] = sum(fault.count for each in rounds for fault in each)
    chaos.wait_for_steps(1)
    seen["visitor"] = visitor = Visitor(net)
    with visitor.working():
        # An accusation that a restore finds pending waits for the operator, so the first backup comes after the case.
        net.wait_for(lambda: net.api("cases") and visitor.summary()["accepted"])
        chaos.note("the cheater has a case, and a new worker has earned")
        chaos.play(rounds[:3], steps_between=2)
        wait_until_each_works(chaos, ["visitor"])
        net.wait_for(lambda: has_shown_its_receipts(net, "visitor") and holds_a_lease(net, visitor.owner))
    chaos.note("the new worker is gone for good")
    chaos.wait_for_steps(2)
    visitor.run("leave")
    visitor.collect()
    chaos.play(rounds[3:], steps_between=2)
    wait_until_each_works(chaos, MEMBERS)


def wait_until_each_works(chaos, names):
    """The run would also go on if one of each pair had stopped for good."""

    def work(name):
        if name.startswith("validator"):
            return len(logged(chaos.net, name, "verdict"))
        return ledger_rows(chaos.net, name, "SELECT count(*) FROM submissions")[0][0]

    before = {name: work(name) for name in names}
    chaos.net.wait_for(lambda: all(work(name) > before[name] for name in names))
    chaos.note(f"at work: {', '.join(names)}")


def ledger_rows(net, name, query):
    return invariants.rows(net.folder / name / "ledger.sqlite", query)


def has_shown_its_receipts(net, name):
    receipts = ledger_rows(net, name, "SELECT hash FROM submissions WHERE receipt IS NOT NULL")
    return set(receipts) <= set(store_rows(net, "SELECT hash FROM submissions"))


def holds_a_lease(net, owner):
    query = "SELECT 1 FROM leases JOIN nodes ON node = address WHERE owner = ? AND state = 'open'"
    return bool(store_rows(net, query, owner))


def pull_the_plug(chaos):
    chaos.note("SIGKILL to the supervisor, which takes every role with it")
    roles = psutil.Process(chaos.net.process.pid).children()
    chaos.net.process.kill()
    assert psutil.wait_procs(roles, timeout=30)[1] == []


def play_the_end(chaos, seen):
    """A worker sleeps through the last steps, and hands in its work while the owners claim and the relay is down."""
    net, sleeper = chaos.net, chaos.process("worker-1")
    owner = load_wallet(net.folder / "wallets" / "worker-1.key").address

    def submitted():
        return store_rows(net, "SELECT count(*) FROM submissions WHERE owner = ?", owner)[0][0]

    def claimer():
        for child in psutil.Process(net.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                if "claim" in child.cmdline():
                    return child
        return None

    def sleeps_on_a_group():
        if not holds_a_lease(net, owner):
            return False
        with chaos.frozen(chaos.process("orchestrator")):
            time.sleep(2)  # its finished groups wait
            unsent = ledger_rows(net, "worker-1", "SELECT hash FROM submissions WHERE unsent ORDER BY issued_at, rowid")
            asleep.enter_context(chaos.frozen(sleeper))
        time.sleep(2)  # the first is on its way, and arrives
        return set(unsent[1:]) - set(store_rows(net, "SELECT hash FROM submissions")) or asleep.close()

    at_start = submitted()
    net.wait_for(lambda: submitted() > at_start)
    with ExitStack() as asleep:
        net.wait_for(sleeps_on_a_group)
        with chaos.frozen(net.wait_for(claimer)):
            seen["submitted_before_claims"] = before = submitted()
            chaos.note("worker-1 wakes while the owners claim")
            asleep.close()
            net.wait_for(lambda: submitted() > before)
            for name in ("relay", "chain", "orchestrator"):
                chaos.kill(name)


def test_every_fault_struck(run):
    _, _, seen = run
    done, clues = seen["done"], seen["chaos"].clues
    print(f"\n{done.total()} faults:", ", ".join(f"{' '.join(fault)} {count}" for fault, count in sorted(done.items())))
    noticed, places = Counter(clue.place for clue in clues if clue.is_found()), Counter(clue.place for clue in clues)
    print("Damage that a role met and named:", ", ".join(f"{it} {noticed[it]} of {places[it]}" for it in places))
    assert done.total() == seen["planned"] >= PLAYED
    if PLAYED == FAULTS:
        roles = KILLS.keys() | ({"postgres"} if seen["chaos"].postgres else set())
        assert {(kind, role) for kind in ("kill", "freeze") for role in roles} <= done.keys()
        assert noticed.keys() == {"checkpoint", "group", "batch", "origin", "relay", "worker", "validator"}


def test_each_restore_lost_something(run):
    net, _, seen = run
    found = logged(net, "orchestrator", "the database is older than the run")
    print(f"\n{len(logged(net, 'orchestrator', 'lost work is back'))} groups came back after", found)
    assert len(found) == seen["done"]["restore", "database"]


@pytest.mark.parametrize("invariant", [*invariants.INVARIANTS, invariants.assert_honest_work_is_accepted])
def test_invariant(run, invariant):
    invariant(run[2]["records"])


def test_the_books_equal_the_chain_and_the_run_is_finished(run):
    net, report, seen = run
    assert_books_balance(net, report, seen["records"])
    assert report["steps"][: len(seen["early_steps"])] == seen["early_steps"]
    assert report["steps"][-1]["step"] == seen["steps"]
    assert [validator["barred"] for validator in report["validators"]] == [False] * 2


def test_the_exceptions_excuse_only_the_harm_that_was_done(run):
    records = run[2]["records"]
    if not (restores := records.harm.restores):
        pytest.skip("no backup was restored")
    lost = min(records.batches.keys() - records.reported.keys() & set(restores[0].steps[1:]))
    name = next(name for name in records.batches[lost] if records.made[name].was_accepted)
    owner, last = records.made[name].owner, records.learned[-1]
    twice = Counter({owner: records.made[name].tokens * records.price})
    paid_twice = {"claimed": records.claimed + twice, "settled": records.settled + twice.total()}
    refused = {"outcomes": records.outcomes | {name: "reject"}, "reasons": records.reasons | {name: "unchecked"}}
    others = {other: outcome for other, outcome in records.outcomes.items() if other != name}
    shorter = last | {"tokens": last["tokens"] - records.made[records.batches[last["step"]][0]].tokens}
    faults = [
        (invariants.assert_nothing_acknowledged_is_lost, {"outcomes": others}),
        (invariants.assert_honest_work_is_accepted, refused | {"harm": Harm(restores, {name})}),
        (invariants.assert_each_group_is_trained_on_once, {"harm": Harm([], records.harm.groups)}),
        (invariants.assert_each_group_is_trained_on_once, {"batches": records.batches | {lost: records.batches[1]}}),
        (invariants.assert_each_group_is_trained_on_once, {"learned": [*records.learned[:-1], shorter]}),
        (
            invariants.assert_a_repeated_step_gives_the_same_result,
            {"attempts": [*records.attempts, last | {"loss": 7}]},
        ),
        (invariants.assert_each_group_is_paid_once, paid_twice),
        (invariants.assert_each_group_is_paid_once, {"advances": records.advances + records.claimed}),
    ]
    for invariant, fault in faults:
        with pytest.raises(AssertionError):
            invariant(replace(records, **fault))


def test_the_cheater_is_slashed_once(run):
    _, report, _ = run
    cheater = report["nodes"][-1]
    assert int(cheater["stake_after"]) == int(cheater["stake_before"]) // 2
    assert [each["kind"] for each in report["transactions"]].count("slash") == 1


def test_a_worker_that_came_and_went_is_paid(run):
    _, report, seen = run
    (node,) = (node for node in report["nodes"] if node["owner"] == seen["visitor"].owner)
    assert int(node["claimed"]) == int(node["earned"]) > 0


def test_work_that_arrives_while_the_owners_claim_is_paid(run):
    _, report, seen = run
    (node,) = (node for node in report["nodes"] if node["name"] == "worker-1")
    assert node["submitted"] > seen["submitted_before_claims"]
    assert node["claimed"] == node["earned"]


def test_the_devnet_names_a_full_disk_and_no_thread_dies_of_it(run):
    net, _, seen = run
    if not seen["done"]["full disk", "every role"]:
        pytest.skip(f"no disk was filled: {seen.get('no_disk', 'too few faults were played')}")
    assert "is full. Free some space" in seen["output"]
    assert [log.name for log in (net.folder / "logs").iterdir() if b"Exception in thread" in log.read_bytes()] == []
