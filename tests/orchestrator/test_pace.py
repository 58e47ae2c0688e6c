"""A large pool slows its nodes, and holds that against none of them."""

from types import SimpleNamespace

import pytest

from prime_common.protocol import messages
from prime_orchestrator.members import presence
from prime_orchestrator.members.presence import Presence
from tests.orchestrator.conftest import one_database


@pytest.fixture
def wait(silence):
    """Moves the pool's clock too."""

    def wait(pool, seconds):
        silence(seconds)
        pool.ahead_seconds += seconds

    return wait


def add_callers(pool, count):
    for number in range(count):
        pool.context.nodes.hear(f"node {number}")


@one_database
@pytest.mark.parametrize(("nodes", "beat_seconds", "poll_seconds"), [(10_000, 100, 200), (70_000, 600, 600)])
def test_a_node_that_keeps_a_slow_pace_is_never_silent(make_pool, wait, nodes, beat_seconds, poll_seconds):
    pool = make_pool(lease_seconds=10**6)
    node = pool.add_node()
    add_callers(pool, nodes - 1)
    assert pool.call(node, messages.Heartbeat()).next_seconds == beat_seconds
    assert pool.work(node).retry_seconds == poll_seconds
    wait(pool, 2 * beat_seconds)  # the others fall silent, so the pace that it was given is no longer the pool's
    assert (pool.summary(node).present, pool.status().leases_coming) == (True, 1)

    assert pool.call(node, messages.Heartbeat()).next_seconds < 1
    pool.duties.keep_time()
    wait(pool, pool.settings.silence_seconds + 1)
    assert (pool.summary(node).present, pool.status().leases_coming) == (False, 0)
    assert pool.summary(node).uptime == pytest.approx(2 * beat_seconds / pool.ahead_seconds, abs=0.1)


@one_database
def test_a_restart_waits_for_the_slowest_pace_that_could_have_been_given(make_pool, wait, monkeypatch):
    monkeypatch.setattr(presence, "HEARTBEATS_PER_SECOND", 0.01)  # one node stands for 10,000
    pool = make_pool(validators=0, lease_seconds=10**6)
    node = pool.add_node()
    (lease,) = pool.work(node).leases
    pool.restart()
    wait(pool, 100)
    assert pool.status().leases_coming == 1
    pool.work(node, held=[lease])
    wait(pool, 100)
    assert pool.summary(node).present
    wait(pool, 101)
    assert (pool.summary(node).present, pool.status().leases_coming) == (False, 0)


def test_a_node_on_a_slow_pace_keeps_no_silent_one_present(wait):
    clock = SimpleNamespace(ahead_seconds=0)
    nodes = Presence(30, lambda: clock.ahead_seconds)
    nodes.hear("slow", 300)
    nodes.hear("quick", 1)
    wait(clock, 31)
    assert (nodes.present(), "quick" in nodes) == ({"slow"}, False)
    wait(clock, 270)
    assert len(nodes) == 0
