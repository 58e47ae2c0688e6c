"""Heartbeats that are held until there is news, and nodes that are called when their turn comes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import trio
from sqlalchemy import event

from prime_common.p2p.client import Link, Server
from prime_common.p2p.hold import Hold
from prime_common.protocol import messages
from prime_common.protocol.reasons import Outcome
from prime_orchestrator.leasing import policy
from prime_orchestrator.leasing.turns import ANSWER_SECONDS
from prime_orchestrator.store.tables import ResultRow
from tests.orchestrator.conftest import one_database
from tests.orchestrator.test_crowds import crowd, open_leases
from tests.orchestrator.test_pace import add_callers
from tests.support.waiting import eventually

pytestmark = one_database


def listen(pool, node):
    """Its second heartbeat, which has nothing to report."""
    hold = pool.call(node, messages.Heartbeat(news=pool.call(node, messages.Heartbeat(news="")).news))
    assert isinstance(hold, Hold) and not hold.released
    return hold


def line_up(pool, nodes):
    """While the pool has no work for them."""
    for node in nodes:
        listen(pool, node)
        assert not pool.work(node).leases
    pool.router.policy.call_nodes()
    return [listen(pool, node) for node in nodes]


def fill_demand(pool, node):
    while leases := pool.work(node, 64).leases:
        for lease in leases:
            pool.submit(node, lease)
        pool.judge_all()


@pytest.fixture
def idle_pool(make_pool, monkeypatch):
    """The trainer has all the work that it can use: two groups for each of three steps."""
    monkeypatch.setattr(policy, "_TOLD_AT_ONCE", 0)
    pool = make_pool(validators=1)
    fill_demand(pool, pool.add_node())
    pool.ahead_seconds += 10  # that node has left the line
    return pool


def test_only_the_nodes_whose_turn_it_is_are_called(idle_pool):
    pool = idle_pool
    holds = line_up(pool, nodes := crowd(pool, 10))
    assert pool.batch(1).groups
    assert not any(hold.released for hold in holds)
    pool.announce(1)
    assert [hold.released for hold in holds] == [True] * 2 + [False] * 8
    assert holds[0].answer().policy.version == 1
    assert open_leases(pool) == 0
    assert [len(pool.work(node).leases) for node in (nodes[5], nodes[1], nodes[0])] == [0, 1, 1]


def test_a_node_that_does_not_answer_loses_its_turn_and_nothing_else(idle_pool):
    pool = idle_pool
    holds = line_up(pool, nodes := crowd(pool, 10))
    pool.batch(1), pool.announce(1)
    pool.ahead_seconds += ANSWER_SECONDS + 1
    pool.router.policy.call_nodes()
    assert [hold.released for hold in holds] == [True] * 6 + [False] * 4
    assert [len(pool.work(node).leases) for node in nodes[:5]] == [0, 0, 1, 1, 0]
    assert pool.summary(nodes[0]).expired == 0


def test_a_node_of_the_first_release_keeps_its_place_among_those_that_wait(idle_pool):
    pool = idle_pool
    old, *others = crowd(pool, 4)
    assert pool.call(old, messages.Heartbeat()).news is None
    assert pool.work(old).retry_seconds == pool.settings.poll_seconds
    line_up(pool, others)
    pool.batch(1), pool.announce(1)
    assert [len(pool.work(node).leases) for node in (*others, old)] == [1, 0, 0, 1]


def test_a_dead_node_of_the_first_release_soon_loses_its_place_in_a_large_pool(idle_pool):
    pool = idle_pool
    add_callers(pool, 10_000)
    *dead, waiting = crowd(pool, 3)
    assert [pool.work(node).retry_seconds > 100 for node in dead] == [True, True]
    line_up(pool, [waiting])
    pool.batch(1), pool.announce(1)
    assert not pool.work(waiting).leases
    pool.ahead_seconds += 22
    assert pool.work(waiting).leases


def test_news_between_two_heartbeats_is_not_missed(make_pool):
    pool = make_pool(validators=1)
    node = pool.add_node()

    def beat(news):
        return pool.call(node, messages.Heartbeat(news=news))

    for happen in (lambda: pool.accepted(node), lambda: pool.order("pause"), pool.restart):
        pool.router.policy.call_nodes()
        news = beat("").news
        assert isinstance(beat(news), Hold)
        happen()
        pool.router.policy.call_nodes()
        assert beat(news).news != news


def test_a_full_page_of_results_is_followed_by_the_next_at_once(pool):
    node = pool.add_node()
    pool.accepted(node)
    with pool.database.transaction() as db:
        document = db.query(ResultRow).one().document
        db.add_all(ResultRow(node=node.address, document=document) for _ in range(100))
    first = pool.call(node, messages.Heartbeat(news=""))
    second = pool.call(node, messages.Heartbeat(news=first.news, results_after=first.results[-1].sequence))
    assert (len(first.results), len(second.results)) == (100, 1)


def test_a_waiting_node_is_told_to_poll_only_for_what_is_no_news(idle_pool):
    pool = idle_pool
    listen(pool, node := pool.add_node())
    assert pool.work(node).retry_seconds > messages.MAX_HOLD_SECONDS
    pool.order("ban", node.address)
    assert pool.work(node).retry_seconds == pool.settings.poll_seconds


def test_a_node_that_is_given_leases_is_in_no_line_and_so_asks_again_if_it_refuses_them(make_pool):
    pool = make_pool(validators=1)
    listen(pool, node := pool.add_node())
    for _ in ("new", "repeated"):
        work = pool.work(node, 2)
        assert (len(work.leases), work.retry_seconds) == (2, pool.settings.poll_seconds)


def test_a_waiting_node_is_called_once_the_pace_has_come_down_to_its_own(make_pool, silence):
    pool = make_pool(validators=1, escrow=3 * 128 * 10**15, run={"groups_per_step": 8})
    slow, quick, sitter = crowd(pool, 3)
    (lease,) = pool.work(slow).leases
    pool.ahead_seconds += 50
    pool.submit(slow, lease), pool.judge()
    pool.accepted(quick)
    assert pool.work(sitter).leases  # all of the escrow that unproven nodes may reserve
    (hold,) = line_up(pool, [slow])
    pool.router.policy.call_nodes()
    assert not hold.released
    silence(pool.settings.silence_seconds + 1)
    hold = listen(pool, slow)
    pool.ahead_seconds += 1
    pool.router.policy.call_nodes()
    assert hold.released
    assert pool.work(slow).leases


def test_a_held_node_is_present_until_its_hold_is_over_and_runs_no_query(idle_pool, silence):
    pool, statements = idle_pool, []
    *_, hung_up, frozen = nodes = crowd(pool, 500)
    holds = [listen(pool, node) for node in nodes]
    assert holds[0].seconds <= pool.settings.silence_seconds / 3 < 49 < holds[-1].seconds < 63
    event.listen(pool.database.engine, "before_cursor_execute", lambda *arguments: statements.append(arguments[2]))
    holds[-1].answer()
    statements.clear()
    holds[-1].answer()
    assert statements == []

    async def hang_up():
        with trio.move_on_after(0):
            await holds[-2].wait()

    trio.run(hang_up)
    silence(pool.settings.silence_seconds)
    assert (hung_up.address in pool.context.nodes, frozen.address in pool.context.nodes) == (False, True)
    silence(holds[-1].seconds)
    assert frozen.address not in pool.context.nodes


def test_a_result_and_the_end_of_a_hold_reach_a_node_over_its_connection(make_pool):
    pool = make_pool(validators=1, silence_seconds=3)
    node = pool.add_node()
    with (
        Server(pool.orchestrator, "/ip4/127.0.0.1/tcp/0", pool.router.handle) as server,
        ThreadPoolExecutor() as threads,
        Link(node, pool.orchestrator.address, lambda: server.endpoints) as link,
    ):
        news = link.call(messages.Heartbeat(news="")).news
        assert link.call(messages.Heartbeat(news=news)).news == news

        pool.context.news._least_seconds = 100
        reply = threads.submit(link.call, messages.Heartbeat(news=news))
        eventually(lambda: pool.context.news._holds)
        (lease,) = link.call(messages.RequestWork(capacity=1)).leases
        link.call(messages.Submit(submission=pool.sign(node, lease)))
        assert not reply.done()
        pool.judge()
        assert [result.outcome for result in reply.result(30).results] == [Outcome.ACCEPT]

        threads.submit(link.call, messages.Heartbeat(news=reply.result().news))
        eventually(lambda: pool.context.news._holds)
        link.__exit__()
        eventually(lambda: not pool.context.news._holds)
