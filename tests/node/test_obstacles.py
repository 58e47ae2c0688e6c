# ruff: noqa: F811
"""A node that cannot work says why, takes no leases meanwhile, and resumes by itself."""

import threading
import time
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from prime_common.engines import choose_engine
from prime_common.protocol import messages
from prime_common.protocol.messages import RefusalCode
from prime_contracts.client import Chain
from prime_contracts.errors import ChainUnavailable
from prime_node.commands.status import read_status
from prime_node.commands.status_text import describe_status
from prime_node.pool.clock import ClockReading
from prime_node.settings import WorkerSettings
from prime_node.state.activity import Snapshot, State
from tests.support.scripted_pool import make_pool, pool, worker  # noqa: F401
from tests.support.waiting import eventually

DAY = 86_400


@pytest.fixture
def machine(monkeypatch):
    """Its `offset` moves the wall clock of the node alone."""
    clock = SimpleNamespace(offset=0, monotonic=time.monotonic, sleep=time.sleep)
    clock.time = lambda: time.time() + clock.offset
    for module in ("pool.clock", "pool.heartbeat", "work.leases", "work.outbox", "pay.check", "pay.watch"):
        monkeypatch.setattr(f"prime_node.{module}.time", clock)
    for module in ("defence.guard", "state.ledger", "state.activity", "state.startup"):
        monkeypatch.setattr(f"prime_node.{module}.time", clock)
    return clock


def status(worker):
    return read_status(worker.start().settings, None, None)


def shows(worker, state, words=""):
    return eventually(lambda: (now := status(worker))["state"] == state and words in now["detail"] and now)


def assert_asks_for_nothing(pool):
    requests, beats = pool.count(messages.RequestWork), pool.count(messages.Heartbeat)
    eventually(lambda: pool.count(messages.Heartbeat) > beats + 4)
    assert pool.count(messages.RequestWork) == requests


@pytest.mark.parametrize(("offset", "words"), [(-600, "10 minutes behind"), (3 * DAY, "3 days ahead of")])
def test_a_wrong_clock_takes_no_lease_until_it_is_put_right(pool, worker, machine, offset, words):
    machine.offset, pool.wanted = offset, 1
    with capture_logs() as logs, worker.running():
        assert shows(worker, "wrong-clock", words)["running"]
        assert_asks_for_nothing(pool)
        assert (pool.count(messages.RequestWork), pool.count(messages.GetRules)) == (0, 3)  # two are for the stake
        machine.offset = 0
        eventually(lambda: pool.submissions)
    assert any(line.get("state") == "wrong-clock" and words in line["detail"] for line in logs)


def test_a_clock_that_jumps_ahead_drops_no_evidence_and_blames_no_pay(pool, worker, machine, monkeypatch):
    monkeypatch.setattr("prime_node.pay.watch.PayWatch._pause_seconds", lambda *_: 0.05)
    pool.wanted, pool.on_submission = 1, lambda _: None
    with worker.running():
        (name,) = eventually(lambda: pool.submissions)
        worker.reaches("idle")
        machine.offset = 400 * DAY
        worker.reaches("wrong-clock")
        assert_asks_for_nothing(pool)
        assert status(worker)["stopped"] is None
        monkeypatch.setattr("prime_node.pool.standing.Standing.is_fresh", lambda _: True)  # so that a start prunes
    with worker.running():
        worker.reaches("wrong-clock")
        assert worker.read(lambda ledger: ledger.submission(name))
        machine.offset, pool.wanted = 0, 1
        eventually(lambda: len(pool.submissions) == 2)


def test_a_lease_shows_that_the_orchestrators_clock_moved_and_is_not_lost_to_it(pool, worker, machine, monkeypatch):
    monkeypatch.setattr("prime_node.pool.clock._WRONG_SECONDS", 0.1)
    with worker.running():
        worker.reaches("idle")
        pool.clock_offset, pool.wanted = 200, 100
        assert "3.33 minutes behind" in worker.reaches("wrong-clock")
        assert_asks_for_nothing(pool)
        offered, pool.wanted = len(pool.leases), 0
        assert offered == 1  # a node that has timed no group asks for one
        pool.clock_offset = 100  # close enough for those leases too
        machine.offset = 100
        eventually(lambda: len(pool.submissions) == offered)


def test_a_slow_reply_is_not_taken_for_a_wrong_clock():
    assert ClockReading(140, 50, 0, 0).is_within(120) and not ClockReading(-140, 30, 0, 0).is_within(120)


def test_a_dead_daemon_does_not_look_alive_once_the_clock_is_put_back():
    assert not Snapshot(state=State.WRONG_CLOCK, updated_at=time.time() + DAY).is_live()


def test_refusals_that_repeat_pause_the_asking_for_longer_each_time(pool, worker, monkeypatch):
    monkeypatch.setattr("prime_node.work.leases.FIRST_PAUSE_SECONDS", 2)
    monkeypatch.setattr("prime_node.work.hand.groups_in_time", lambda *_: 4)
    sound = pool.sampling
    pool.sampling, pool.wanted = sound.model_copy(update={"temperature": 0.01}), 100
    with worker.running():
        detail = worker.reaches("refusing")
        assert "its temperature is not the run's" in detail and "none for 2 seconds" in detail
        assert len(pool.leases) == 2 * 4
        eventually(lambda: "none for 4 seconds" in worker.reaches("refusing"))
        assert len(pool.leases) == 2 * 4 + 1
        pool.sampling, pool.wanted = sound, 5
        eventually(lambda: len(pool.submissions) == 5)


def test_a_clock_that_is_only_too_far_ahead_for_short_leases_is_named(pool, worker, machine, monkeypatch):
    deal, machine.offset, pool.wanted = pool.deal, 60, 100
    monkeypatch.setattr(pool, "deal", lambda to: deal(to, deadline=int(time.time()) + 30))
    with worker.running():
        detail = worker.reaches("refusing")
    assert "deadline has passed" in detail and "seconds ahead of the orchestrator's" in detail


def test_a_lost_ledger_is_named_and_needs_no_wallet(pool, worker):
    with worker.running():
        worker.reaches("idle")
    for path in (worker.wallet, *worker.state.path.glob("ledger.sqlite*")):
        path.unlink()
    for _ in range(3):
        pool.deal(worker.address)
    pool.publish()
    with capture_logs() as logs, worker.running():
        detail = eventually(lambda: "refused" in (said := worker.reaches("idle")) and said)
        assert "ledger.sqlite is lost" in detail and "policy version" not in detail
        pool.wanted = 1
        eventually(lambda: pool.submissions)
    assert any(line["event"] == "this staked node has no ledger" for line in logs)


def test_status_follows_each_wait_of_a_first_start_and_of_a_later_one(pool, worker, monkeypatch):
    node, down, engine_opens = Chain.node, threading.Event(), threading.Event()

    def read_node(chain, address):
        if down.is_set():
            raise ChainUnavailable("No RPC URL answers.")
        return node(chain, address)

    def open_slowly(*given, **named):
        assert engine_opens.wait(60)
        return choose_engine(*given, **named)

    monkeypatch.setattr(Chain, "node", read_node)
    down.set()
    with worker.running(engine_factory=open_slowly):
        line = describe_status(shows(worker, "waiting", "No RPC URL answers."))[0]
        assert "Reading the node's stake" in line and "no daemon" not in line.lower()
        assert read_status(WorkerSettings(state_dir=worker.state.path), None, None)["running"]  # with no flags
        down.clear()
        assert shows(worker, "starting", "Opening the engine")["running"]
        assert not worker.state.ledger_path.exists()
        engine_opens.set()
        shows(worker, "idle")
    assert not status(worker)["running"]

    worker.state.rules_path.unlink()
    pool.origin.close()
    pool.refusals = {messages.GetRules: RefusalCode.UNAVAILABLE}
    with worker.running():
        assert shows(worker, "waiting", "Neither a relay nor the orchestrator")["running"]
    assert status(worker)["state"] == "stopped"
