"""Many more nodes than the trainer has work for."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
from sqlalchemy import delete, event, func, insert, select, update

from prime_common.protocol import messages
from prime_common.protocol.reasons import Outcome
from prime_contracts.errors import ChainUnavailable
from prime_contracts.records import NodeStatus
from prime_orchestrator.leasing.demand import Demand
from prime_orchestrator.leasing.turns import ANSWER_SECONDS, Turns
from prime_orchestrator.members import roster
from prime_orchestrator.members.reputation import read_record
from prime_orchestrator.store.database import Database, get_fact, set_fact
from prime_orchestrator.store.memory import remembered, remembered_rows
from prime_orchestrator.store.tables import LeaseRow, LeaseState, NodeRow, SubmissionRow
from tests.orchestrator.conftest import one_database
from tests.support.chain import new_key


def crowd(pool, count):
    """Copies of one staked node. tests/bench/scale.py stakes each of its thousand."""
    model = pool.add_node()
    keys, view = [new_key() for _ in range(count)], pool.context.members.view
    copies = {key.address: replace(view.nodes[model.address], address=key.address) for key in keys}
    pool.context.members.view = replace(view, nodes=view.nodes | copies)
    return keys


def train(pool):
    """Checks the queue, and takes every step that it can. Gives the policy version."""
    while pool.next_check():
        pool.judge()
    version = pool.status().policy_version
    while pool.batch(version + 1).groups:
        pool.announce(version := version + 1)
    return version


def open_leases(pool):
    with pool.database.transaction() as db:
        return db.scalar(select(func.count()).where(LeaseRow.state == LeaseState.OPEN))


def test_a_line_is_dealt_like_cards_and_keeps_no_place_for_the_silent():
    turns = Turns()

    def share(node, appetite, supply, now=0):
        return turns.share(node, False, appetite, Demand(for_anyone=supply), now, now + 5)

    assert [share(node, 9, 0) for node in "abc"] == [0, 0, 0]
    assert [share("c", 9, 2), share("b", 9, 2), share("b", 9, 1), share("a", 9, 1)] == [0, 1, 0, 1]
    assert [share("a", 9, 0), share("c", 9, 10), share("b", 9, 6), share("a", 9, 3)] == [0, 4, 3, 3]
    assert [share("c", 1, 0), share("b", 1, 0), share("a", 9, 10)] == [0, 0, 8]
    assert [share("a", 9, 1, now) for now in (4, 6)] == [0, 1]


def test_a_thousand_deaf_nodes_are_passed_in_a_few_rounds_and_absent_ones_at_once():
    def rounds_until_called(is_present):
        turns = Turns()
        for node in [*map(str, range(1000)), "honest"]:
            turns.share(node, False, 1, Demand(), 0)
        rounds = (turns.call(Demand(for_anyone=2), number * (ANSWER_SECONDS + 1), is_present) for number in range(500))
        return next(number for number, called in enumerate(rounds, 1) if "honest" in called)

    assert rounds_until_called(lambda node: True) == 13
    assert rounds_until_called(lambda node: node == "honest") == 1


@pytest.mark.parametrize("trick", ["answer only out of turn", "answer with no room"])
def test_nodes_that_take_no_lease_cannot_hold_up_the_line_one_at_a_time(trick):
    turns, demand, now = Turns(), Demand(for_anyone=1), 0
    for node in [*map(str, range(100)), "honest"]:
        turns.share(node, False, 1, Demand(), now)

    def is_leased(node):
        if node != "honest" and trick == "answer with no room":
            return turns.leave(node)
        answers = node == "honest" or (trick == "answer only out of turn" and [node] != turns.first(1))
        return answers and turns.share(node, False, 1, demand, now)

    while not any(map(is_leased, called := turns.call(demand, now, lambda _: True))):
        now += ANSWER_SECONDS + 1
        assert now < 60, called


@one_database
def test_nodes_share_scarce_work_equally_however_often_one_asks(make_pool):
    pool = make_pool(validators=1, poll_seconds=600, run={"steps": 100, "groups_per_step": 2})
    greedy, *others = nodes = crowd(pool, 12)
    pool.order("pause")
    for node in nodes:
        pool.work(node)
    pool.order("resume")
    done = Counter()
    while done.total() < 24:
        for node in [greedy] * 5 + others:
            for lease in pool.work(node, 64).leases:
                pool.submit(node, lease)
                done[node] += 1
        train(pool)
    assert max(done.values()) - min(done[node] for node in nodes) <= 1


@one_database
def test_leases_stop_at_what_the_trainer_can_use_while_no_validator_answers(make_pool):
    pool = make_pool(validators=1, poll_seconds=600)
    nodes = crowd(pool, 20)
    for _ in range(3):
        for node in nodes:
            for lease in pool.work(node, 64).leases:
                pool.submit(node, lease)
        pool.ahead_seconds += 50
        assert (pool.status().queue, open_leases(pool)) == ((pool.rules.max_lag + 1) * 2, 0)
    assert train(pool) == 3
    assert any(pool.work(node).leases for node in nodes)


@one_database
@pytest.mark.parametrize(("escrow_leases", "sat_on"), [(10_000, 20), (20, 10)])
def test_hundreds_of_nodes_that_sit_on_leases_cannot_starve_the_run(make_pool, escrow_leases, sat_on):
    escrow, patience = escrow_leases * 128 * 10**15, {"lease_seconds": 10**5, "poll_seconds": 10**5}
    pool = make_pool(validators=1, escrow=escrow, silence_seconds=10**5, run={"steps": 100}, **patience)
    honest, *sitters = crowd(pool, 201)
    for _ in range(4):
        pool.accepted(honest)
    sitters = [node for node in sitters if not pool.work(node, 64).leases]
    assert pool.call(honest, messages.Heartbeat()).next_seconds == 201 / 100
    versions = [train(pool)]
    for _ in range(4):
        pool.ahead_seconds += 1000  # their leases fall late, and those next in line take the whole demand
        sitters[:8] = [node for node in sitters[:8] if not pool.work(node, 64).leases]
        for lease in pool.work(honest, 64).leases:
            pool.submit(honest, lease)
        versions.append(train(pool))
        assert pool.summary(honest).earned + open_leases(pool) * 128 * 10**15 <= escrow
    assert open_leases(pool) >= sat_on
    assert [later - earlier for earlier, later in pairwise(versions[1:])] == [pool.rules.max_lag + 1] * 3


def test_a_remembered_answer_never_outlives_a_write_or_a_rollback(database_url):
    store, reads = Database(database_url), []

    def read(db):
        reads.append(1)
        return get_fact(db, "x")

    def answer():
        with store.transaction() as db:
            return remembered(db, read)

    assert (answer(), answer(), len(reads)) == (None, None, 1)
    with store.transaction() as db:
        set_fact(db, "x", 1)
        assert remembered(db, read) == 1
    with pytest.raises(ZeroDivisionError), store.transaction() as db:
        set_fact(db, "x", 2)
        assert remembered(db, read) == 2
        raise ZeroDivisionError
    assert answer() == 1
    store.close()


def test_remembered_rows_outlive_only_writes_that_cannot_change_them(database_url):
    store, statements = Database(database_url), []
    query = select(NodeRow.window).where(NodeRow.fraud == 0)
    writes = [
        (insert(NodeRow).values(address="a", owner="", first_seen=0), True),
        (update(NodeRow).values(expired=1).where(NodeRow.window == 2), False),
        (update(NodeRow).values(expired=2, window=NodeRow.window + 1), True),
        (delete(LeaseRow), False),
        (
            update(NodeRow).values(expired=select(func.count()).where(LeaseRow.attempt > 1).scalar_subquery(), fraud=1),
            True,
        ),
        (update(NodeRow).values(fraud=0), True),
        (delete(NodeRow), True),
    ]
    event.listen(store.engine, "before_cursor_execute", lambda *arguments: statements.append(arguments[2]))
    with store.transaction() as db:
        remembered_rows(db, query)
        for write, changes in writes:
            db.execute(write)
            statements.clear()
            rows = remembered_rows(db, query)
            assert bool(statements) == changes, write
            assert rows == db.execute(query).all()
    store.close()


@one_database
def test_after_a_restart_idle_nodes_cost_no_query_and_a_holder_gets_its_lease_again(make_pool):
    pool = make_pool(validators=1)
    holder, paid, first, statements = pool.add_node(), pool.add_node(), pool.add_node(), []
    pool.accepted(paid)
    leases = pool.work(holder).leases
    pool.work(first, held=pool.work(first).leases)
    pool.order("pause")
    pool.restart()
    sequence = pool.results(paid)[-1].sequence
    pool.work(first)
    event.listen(pool.database.engine, "before_cursor_execute", lambda *arguments: statements.append(arguments[2]))
    assert pool.call(holder, messages.Heartbeat()).earned == 0
    assert pool.call(paid, messages.Heartbeat(results_after=sequence)).earned > 0
    assert not pool.work(paid).leases
    assert statements == []
    assert pool.work(holder).leases == leases


@one_database
def test_an_idle_nodes_requests_run_no_query_and_a_rollback_leaves_no_trace(make_pool):
    pool = make_pool(validators=1)
    node, statements = pool.add_node(), []
    held = pool.work(node, 2).leases
    with pytest.raises(ZeroDivisionError), pool.database.transaction() as db:
        db.get_one(NodeRow, node.address).accepted_tokens = 7
        assert read_record(db, node.address).accepted_tokens == 7
        raise ZeroDivisionError
    event.listen(pool.database.engine, "before_cursor_execute", lambda *arguments: statements.append(arguments[2]))
    for _ in range(2):
        statements.clear()
        assert pool.call(node, messages.Heartbeat()).earned == 0
        assert not pool.work(node, held=held).leases
    assert statements == []


@one_database
def test_no_request_or_duty_costs_more_as_the_history_grows(make_pool):
    pool = make_pool(validators=1, run={"groups_per_step": 1})
    node, steps = pool.add_node(), Counter()

    @event.listens_for(pool.database.engine, "before_cursor_execute")
    def count(_, cursor, statement, *__):
        cursor.connection.set_progress_handler(lambda: steps.update({statement: 10}), 10)

    def cost():
        steps.clear()
        pool.accepted(node)
        pool.call(node, messages.Heartbeat())
        train(pool)
        for duty in (pool.duties.keep_time, pool.duties.settle, pool.follow_cases, pool.duties.prune):
            duty()
        return steps.total()

    def add_history(start, stop):
        old = [{"hash": f"{n}", "node": node.address, "policy_version": 0} for n in range(start, stop)]
        lease = {"state": LeaseState.SUBMITTED, "issued_at": pool.context.clock() - 1001, "deadline": 0}
        paid = {"owner": "", "received_at": pool.context.clock() - 1000, "tokens": 0, "audited": False}
        paid |= {"outcome": Outcome.ACCEPT, "has_signal": True, "step": 0, "epoch": 0}
        with pool.database.transaction() as db:
            db.execute(insert(LeaseRow), [row | lease for row in old])
            db.execute(insert(SubmissionRow), [row | paid | {"lease_hash": row["hash"]} for row in old])

    pool.results(node)
    add_history(0, 100)
    cost()
    before = cost()
    add_history(100, 5100)
    # SQLite's own steps. Reading each old row even once would take more.
    assert cost() < before + 5000, steps.most_common(3)


@one_database
def test_a_large_pool_is_not_read_in_full_and_still_misses_no_change(make_pool, monkeypatch):
    monkeypatch.setattr(roster, "SWEEP", 2)
    pool = make_pool(validators=0)
    chain, owner = pool.dev.chain, pool.dev.funded_key()
    nodes = [pool.add_node(owner) for _ in range(6)]
    read, sizes = chain.nodes, []

    def status_of(node):
        sizes.clear()
        pool.duties.read_chain()
        return pool.context.members.node(node.address).status

    def fail(_):
        raise ChainUnavailable("no logs")

    monkeypatch.setattr(chain, "nodes", lambda *arguments: sizes.append(len(found := read(*arguments))) or found)
    for node in nodes[:2]:
        chain.leave(owner, node.address)
        assert status_of(node) is NodeStatus.UNBONDING
        assert sum(sizes) <= 3
    chain.leave(owner, nodes[2].address)
    monkeypatch.setattr(chain, "events", lambda block: ([], block))
    assert [status_of(nodes[2]) for _ in range(3)][-1] is NodeStatus.UNBONDING
    chain.leave(owner, nodes[3].address)
    with monkeypatch.context() as patch:
        patch.setattr(chain, "events", fail)
        assert status_of(nodes[3]) is NodeStatus.UNBONDING
    monkeypatch.setattr(chain, "nodes", lambda _, start=0, limit=9: read(pool.on_chain.id)[:5][start : start + limit])
    pool.duties.read_chain()
    assert list(pool.context.members.view.nodes) == [node.address for node in nodes[:5]]
