"""The share of leases that a node returns, as the API publishes it."""

from prime_common.protocol.messages import Submit
from prime_orchestrator.api.reports.base import Filter, Page
from prime_orchestrator.api.reports.nodes import node_summaries
from prime_orchestrator.leasing.issue import expire_leases
from tests.orchestrator.conftest import one_database


def pass_deadlines(pool, sweep=True):
    pool.ahead_seconds += pool.settings.lease_seconds + 2
    if sweep:
        with pool.database.transaction() as db:
            expire_leases(db, pool.context.run, pool.context.clock())


def test_each_lease_counts_once_whether_it_is_returned_dropped_or_late(make_pool):
    pool = make_pool(run={"groups_per_step": 8}, silence_seconds=3600)
    pool.ahead_seconds = 2  # a lease's date is whole seconds
    steady, dropper, swept, unswept, new = nodes = [pool.add_node() for _ in range(5)]
    for node in nodes[:4]:
        pool.accepted(node)
    pool.accepted(steady)
    (_, first, second) = (pool.work(node).leases[0] for node in (dropper, swept, unswept))
    assert pool.summary(dropper).leases_returned == 1  # an open lease has not ended
    pass_deadlines(pool, sweep=False)
    pool.call(unswept, Submit(submission=pool.sign(unswept, second)))
    pass_deadlines(pool)
    for _ in range(2):
        pool.call(swept, Submit(submission=pool.sign(swept, first)))
    pool.results(new)
    assert [pool.summary(node).leases_returned for node in nodes] == [1, 0.5, 0.5, 0.5, None]
    with pool.database.snapshot() as db:
        ranked = node_summaries(db, pool.feed.view(), Filter(), "leases_returned", Page(0, 9))
    assert [it.leases_returned for it in ranked] == [None, 0.5, 0.5, 0.5, 1]


@one_database
def test_a_lease_that_ends_while_the_orchestrator_is_down_is_not_held_against_its_node(pool):
    pool.ahead_seconds = 2
    node = pool.add_node()
    pool.accepted(node)
    pool.work(node)
    pass_deadlines(pool, sweep=False)
    pool.restart()
    pass_deadlines(pool)
    summary = pool.summary(node)
    assert (summary.expired, summary.leases_returned) == (1, 1)
