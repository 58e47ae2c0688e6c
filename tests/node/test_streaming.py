# ruff: noqa: F811
"""The work loop as a stream, with the real engine."""

import threading
import time
from itertools import pairwise

import pytest
import torch
from structlog.testing import capture_logs

from prime_common.errors import PrimeError
from prime_common.protocol import messages
from prime_common.protocol.messages import RefusalCode
from prime_common.protocol.reasons import Outcome
from prime_node.work.leases import Leases
from prime_node.work.speed import Timing, groups_in_time, least_seconds_left
from tests.support.engines import Recording
from tests.support.scripted_pool import Worker, make_pool, pool, worker  # noqa: F401
from tests.support.waiting import eventually

LONG = 4096  # tokens, which take longer than any wait here


def of_length(pool, tokens, seed=0):
    """A sampling that a pool of `endless` takes, with replies of exactly this length."""
    return pool.sampling.model_copy(update={"max_tokens": tokens, "seed": f"0x{seed:064x}"})


@pytest.fixture
def endless(make_pool, monkeypatch):
    """Its model never stops by itself, and its nodes count as quick."""
    monkeypatch.setattr("prime_common.policy.generation.roster.StreamRow.ends_with", lambda row, _: is_last(row))
    monkeypatch.setattr("prime_node.work.hand.groups_in_time", lambda *_: 100)
    pool = make_pool(max_tokens=LONG)
    pool.on_submission = lambda _: None
    return pool


def is_last(row):
    return len(row.tokens) + 1 == row.sampling.max_tokens


def answered(pool):
    return [one.lease for one in pool.submissions.values()]


def test_short_groups_come_and_go_while_a_long_one_runs_and_a_stop_does_not_wait_for_it(endless, monkeypatch):
    monkeypatch.setattr("prime_node.work.loop.STOP_SECONDS", 0.2)
    pool, worker, engine = endless, Worker(endless), Recording(0.02)
    long = pool.deal(worker.address, sampling=of_length(pool, LONG))
    with worker.running(engine_factory=engine):
        eventually(lambda: engine.steps)
        for count in range(1, 7):
            pool.deal(worker.address, sampling=of_length(pool, 3, count))
            eventually(lambda count=count: len(pool.submissions) == count)
    assert len(engine.started) == 7 and [lease for _, lease in pool.leases.values()] == [long]


def test_an_orchestrator_that_hangs_or_refuses_does_not_stall_the_engine(endless, monkeypatch):
    pool, worker, engine = endless, Worker(endless), Recording(0.02)
    hanging, request, go_on = threading.Event(), Leases.request, threading.Event()

    def hang(leases, capacity, in_hand):
        if in_hand:
            hanging.set()
            go_on.wait(60)
        return request(leases, capacity, in_hand)

    def assert_generates():
        steps = engine.steps
        eventually(lambda: engine.steps > steps + 20)
        assert worker.reaches("working") == ""

    monkeypatch.setattr(Leases, "request", hang)
    monkeypatch.setattr("prime_node.work.loop.STOP_SECONDS", 0)
    pool.deal(worker.address, sampling=of_length(pool, LONG))
    with worker.running(engine_factory=engine):
        assert hanging.wait(45)
        assert_generates()
        pool.refusals = {messages.RequestWork: RefusalCode.UNAVAILABLE}
        go_on.set()
        eventually(lambda: pool.count(messages.RequestWork) > 3)
        assert_generates()
    assert len(engine.started) == 1


def test_an_update_waits_only_for_the_groups_in_hand_however_many_old_leases_follow(endless):
    pool, worker, engine = endless, Worker(endless), Recording(0.02)
    old, answer, seeds = pool.policy, pool._answer, iter(range(1, 10**6))

    def with_another_old_lease(peer, request):
        if isinstance(request, messages.RequestWork):
            sampling = of_length(pool, 5 + (seed := next(seeds)) % 7, seed)
            pool.deal(peer, policy_version=old.version, policy_hash=old.hash, sampling=sampling)
        return answer(peer, request)

    pool._answer = with_another_old_lease
    with worker.running(engine_factory=engine):
        eventually(lambda: engine.most_groups > 1)
        with pool._lock:
            pool.publish()
            new = pool.deal(worker.address, sampling=of_length(pool, 3))
            earlier = len(pool.leases) + len(pool.submissions)
        eventually(lambda: new in answered(pool))
    assert answered(pool).index(new) <= earlier + 1


def test_a_case_interrupts_a_long_group(endless):
    pool, worker, engine = endless, Worker(endless), Recording(0.02)
    for tokens in (LONG, 3):
        pool.deal(worker.address, sampling=of_length(pool, tokens))
    with worker.running(engine_factory=engine):
        (submission,) = eventually(lambda: list(pool.submissions.values()))
        assert engine.running
        pool.accuse(submission)
        worker.reaches("accused")
        assert not engine.running


def test_a_group_that_cannot_make_its_deadline_is_dropped_and_the_others_go_on(endless):
    pool, worker, engine = endless, Worker(endless), Recording(0.02)
    with capture_logs() as logs, worker.running(engine_factory=engine):
        worker.reaches("idle")
        pool.deal(worker.address, sampling=of_length(pool, LONG), deadline=int(time.time()) + 2)
        eventually(lambda: engine.running)
        eventually(lambda: not engine.running)
        later = pool.deal(worker.address, sampling=of_length(pool, 3))
        eventually(lambda: pool.submissions)
    assert answered(pool) == [later] and len(engine.started) == 2
    assert [line["event"] for line in logs].count("a group cannot make its deadline") == 1


@pytest.mark.parametrize("call", ["add", "step"])
def test_an_engine_that_has_lost_its_model_gets_it_anew_and_the_lease_is_answered(pool, worker, call):
    def refuse(*_):
        raise PrimeError("Its folder has changed or gone.")

    class Lost(Recording):
        def close(self):
            vars(self).pop(call, None)
            super().close()

    with worker.running(engine_factory=(engine := Lost())):
        worker.reaches("idle")
        setattr(engine, call, refuse)
        pool.wanted = 1
        eventually(lambda: pool.submissions)


def test_running_out_of_memory_loses_no_lease_and_repeats_no_group(pool, worker):
    class Small(Recording):
        def load(self, folder):
            super().load(folder)
            logits = self.policy.logits
            self.policy.logits = lambda hidden: torch.empty(2**60) if len(hidden) > 5 else logits(hidden)

    engine, pool.wanted = Small(), 3
    with capture_logs() as logs, worker.running(engine_factory=engine):
        eventually(lambda: len(pool.submissions) == 3)
    assert len(engine.started) == 3
    assert any(line["event"].startswith("out of memory") for line in logs)


@pytest.mark.slow
def test_a_node_too_slow_for_its_window_loses_no_group_to_a_deadline_even_after_a_restart(pool, worker, monkeypatch):
    """A group takes 1.8 s alone, so the 16 that the engine has room for would take twice the lease."""
    deal, engine, late = pool.deal, Recording(0.15), []

    def accept(submission):
        late.append(int(time.time()) > submission.assignment.deadline)
        pool.decide(submission, Outcome.ACCEPT)

    monkeypatch.setattr(pool, "deal", lambda to: deal(to, deadline=int(time.time()) + 14))
    pool.wanted, pool.on_submission = 12, accept
    with worker.running({"batch_groups": 16}, engine_factory=engine):
        eventually(lambda: len(pool.submissions) == 12, 90)
    assert 2 <= engine.most_groups <= 7
    first, engine, pool.wanted = len(engine.started), Recording(0.15), 6
    with worker.running({"batch_groups": 16}, engine_factory=engine):
        eventually(lambda: engine.started)
        eventually(lambda: len(engine.started) > 1)
        assert len(pool.submissions) == first == 12  # it remembers its speed, and so starts several at once
        eventually(lambda: len(pool.submissions) == 18, 90)
    assert not any(late) and not pool.leases


def timings(count, **fields):
    return [Timing(**{"seconds": 100, "tokens": 1000, "groups": 2, "lease_seconds": 600} | fields)] * count


def test_the_groups_at_once_follow_the_measured_speed_and_the_longest_reply_to_expect():
    assert groups_in_time([], 1000) == 1
    assert groups_in_time(timings(1), 1000) == 8
    assert groups_in_time(timings(1), 1000, lost_seconds=300) == 4
    assert groups_in_time(timings(1, seconds=5000), 1000) == 1
    assert groups_in_time(timings(50) + timings(8, seconds=200), 1000) == 4
    assert [groups_in_time(timings(count), 8000) for count in (15, 16)] == [1, 4]


def test_where_more_groups_cost_no_time_their_number_grows_until_the_engine_is_full():
    known, counts = [], []
    for _ in range(6):
        counts.append(groups_in_time(known, 1000))
        known += timings(counts[-1], seconds=150, groups=counts[-1])
    assert all(later > earlier for earlier, later in pairwise(counts)) and counts[-1] > 32


def test_a_group_is_hopeless_only_if_no_recent_one_would_have_made_it():
    known = timings(8) + timings(8, tokens=200, seconds=10)
    assert [least_seconds_left(known, made) for made in (0, 200, 400, 2000)] == [10, 0, 30, 0]
    assert least_seconds_left(known[1:], 0) == 0
