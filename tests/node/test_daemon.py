# ruff: noqa: F811
import threading
import time
from contextlib import closing

import pytest

from prime_common.errors import PrimeError
from prime_common.protocol import messages
from prime_common.protocol.messages import RefusalCode
from prime_common.protocol.reasons import Outcome, Reason
from prime_node.commands.status import read_status
from prime_node.defence.appeal import replay_submission
from prime_node.work.weights import Weights
from tests.support.calibration import relative_terms
from tests.support.chain import new_key
from tests.support.engines import Recording
from tests.support.scripted_pool import Worker, make_pool, pool, worker  # noqa: F401
from tests.support.tiny import cached_tiny_model
from tests.support.waiting import eventually


def totals(worker):
    return worker.read(lambda ledger: ledger.totals())


def test_a_node_stakes_and_submits_groups_that_a_replay_accepts_across_a_weight_update(pool, worker, tmp_path):
    engine, pool.wanted = Recording(), 4
    with worker.running(engine_factory=engine):
        eventually(lambda: len(pool.submissions) == 4)
        pool.publish()
        pool.wanted = 1
        eventually(lambda: totals(worker).accept == 5)
        assert worker.reaches("idle") == "Nothing is wanted."
    node = pool.chain.node(worker.address)
    assert (node.owner, node.stake) == (worker.owner.address, pool.pool.min_stake)
    assert len(engine.started) == 5
    assert [one.assignment.policy_version for one in pool.submissions.values()] == [0, 0, 0, 0, 1]
    assert totals(worker).owed == pool.earned(worker.address) > 0
    weights = Weights(tmp_path / "replay", lambda: pool.pool.relays, pool.rules, 2**30, threading.Event())
    for submission in list(pool.submissions.values())[3:]:
        assert submission.signer(pool.chain.domain) == worker.address
        assert replay_submission(submission, pool.rules, weights, ()).outcome is Outcome.ACCEPT
    weights.close()


def test_finished_work_survives_a_restart_which_needs_no_wallet_and_no_flags(pool, worker):
    pool.wanted, pool.refusals = 2, {messages.Submit: RefusalCode.UNAVAILABLE}
    with worker.running():
        eventually(lambda: worker.read(lambda ledger: len(ledger.outbox())) == 2)
    assert not pool.submissions
    worker.wallet.unlink()
    engine, pool.refusals = Recording(), {}
    with worker.running({"deployment": None, "pool": None}, engine_factory=engine):
        eventually(lambda: totals(worker).accept == 2)
    assert engine.started == []
    assert worker.read(lambda ledger: ledger.outbox()) == []


def test_it_starts_while_the_orchestrator_is_down_and_stays_up_when_told_to_upgrade(pool, worker):
    pool.orchestrator.close()
    with worker.running():
        eventually(lambda: "Cannot reach the orchestrator" in worker.reaches("waiting"))
        pool.refusals = dict.fromkeys((messages.Heartbeat, messages.RequestWork), RefusalCode.UPGRADE)
        pool.start_orchestrator()
        assert "upgrade" in worker.reaches("outdated")
        pool.wanted, pool.refusals = 1, {}
        eventually(lambda: pool.submissions)


def test_a_lease_that_breaks_the_terms_is_never_worked_on(pool, worker):
    now, sampling = int(time.time()), pool.sampling
    pool.deal(worker.address, signer=new_key())
    for changes in (
        {"pool_id": 99},
        {"run_hash": "0x" + "ab" * 32},
        {"node": new_key().address},
        {"issued_at": now + 3600, "deadline": now + 4000},
        {"deadline": now - 1},
        {"policy_hash": "0x" + "cd" * 32},
        {"policy_version": 7},
        {"sampling": sampling.model_copy(update={"group_size": 9})},
        {"sampling": sampling.model_copy(update={"temperature": 0.01})},
        {"sampling": sampling.model_copy(update={"max_tokens": 13})},
        {"sampling": sampling.model_copy(update={"prompt_tokens": (1,) * 65})},
        {"sampling": sampling.model_copy(update={"prompt_tokens": (10**6,)})},
        {"sampling": sampling.model_copy(update={"stop_tokens": ()})},
    ):
        pool.deal(worker.address, **changes)
    sound, engine = pool.deal(worker.address), Recording()
    with worker.running(engine_factory=engine):
        eventually(lambda: pool.submissions)
        worker.reaches("idle")
    assert [one.lease for one in pool.submissions.values()] == [sound]
    assert engine.started == [sound.assignment.sampling]


def test_the_reason_for_refusing_a_lease_stays_in_the_status(pool, worker):
    pool.deal(worker.address, issued_at=int(time.time()) + 3600, deadline=int(time.time()) + 4000)
    with worker.running():
        eventually(lambda: pool.count(messages.RequestWork) > 2)
        assert "dated ahead of this machine's clock" in worker.reaches("idle")


def test_where_limits_are_relative_a_reference_without_logits_is_no_pass(make_pool):
    pool = make_pool(**relative_terms())
    worker, whole = Worker(pool), pool.policy
    pool.policy = whole.model_copy(update={"reference": whole.reference.model_copy(update={"logits": None})})
    pool.wanted = 1
    with worker.running():
        assert "has no logits" in worker.reaches("engine-fault")
        assert not pool.submissions
        pool.publish()
        pool.wanted = 1
        eventually(lambda: pool.submissions)


def test_an_engine_with_stale_weights_signs_nothing_until_it_matches_the_reference(pool, worker):
    class Stale(Recording):
        broken = False

        def load(self, folder):
            super().load(cached_tiny_model(1) if self.broken else folder)

        def patch(self, update):
            super().patch(update)
            if self.broken:
                self.load(None)

    engine = Stale()
    with worker.running(engine_factory=engine):
        worker.reaches("idle")
        engine.broken = True
        pool.publish()
        pool.wanted = 1
        assert "does not reproduce the pool's reference" in worker.reaches("engine-fault")
        assert engine.started == []
        assert "reference" in read_status(worker.start().settings, None, None)["stopped"]
        engine.broken = False
        eventually(lambda: pool.submissions)
    assert read_status(worker.start().settings, None, None)["stopped"] is None


def test_a_stop_finishes_and_sends_the_groups_that_have_started(pool, worker):
    engine, pool.wanted = Recording(0.01), 100
    with worker.running(engine_factory=engine):
        eventually(lambda: len(engine.running) > 1)
    assert len(pool.submissions) == len(engine.started) < 100


def test_it_asks_again_when_it_is_called_and_not_before(pool, worker):
    pool.news, pool.retry_seconds = "first", 600
    with worker.running():
        worker.reaches("idle")
        beats = pool.count(messages.Heartbeat)
        eventually(lambda: pool.count(messages.Heartbeat) > beats + 2)
        asked, pool.wanted = pool.count(messages.RequestWork), 1
        eventually(lambda: pool.count(messages.Heartbeat) > beats + 8)
        assert pool.count(messages.RequestWork) == asked
        pool.news = "second"
        eventually(lambda: pool.submissions)


def test_it_asks_for_nothing_while_the_pool_is_paused_or_the_run_is_finished(pool, worker):
    def stays_quiet(state):
        worker.reaches(state)
        requests, beats = pool.count(messages.RequestWork), pool.count(messages.Heartbeat)
        eventually(lambda: pool.count(messages.Heartbeat) > beats + 4)
        assert pool.count(messages.RequestWork) == requests

    with worker.running():
        worker.reaches("idle")
        pool.chain.pause_pool(pool.operator, pool.pool.id)
        stays_quiet("paused")
        pool.chain.pause_pool(pool.operator, pool.pool.id, paused=False)
        pool.wanted = 1
        eventually(lambda: pool.submissions)
        pool.finished = True
        stays_quiet("finished")


def test_work_stops_while_a_settlement_falls_short_of_the_signed_verdicts(pool, worker, monkeypatch):
    monkeypatch.setattr("prime_node.pay.watch.SETTLEMENT_SLACK_SECONDS", 0.3)
    earlier = 5 * 10**18
    pool.settle({worker.owner.address: earlier})  # from a node that the owner had before
    pool.dev.advance(2)
    pool.wanted, pool.epoch_seconds = 2, 0
    with worker.running():
        eventually(lambda: len(pool.submissions) == 2)
        owed = pool.earned(worker.address)
        pool.settle({worker.owner.address: earlier + owed - 1})
        eventually(lambda: "has settled 0 " not in worker.reaches("unpaid"))

        # The operator's word alone leaves the work owed, and a validator's does not.
        first = next(iter(pool.submissions.values()))
        pool.decide(first, Outcome.REJECT, reason=Reason.DISPUTED)
        eventually(lambda: totals(worker).reject == 1)
        assert totals(worker).owed == owed
        worker.reaches("idle")  # one such group does not stop the node for ever
        pool.decide(first, Outcome.REJECT, pool.dev.add_validator(pool.operator, pool.pool), Reason.DISPUTED)
        eventually(lambda: totals(worker).sequence == 4)
        assert totals(worker).owed == pool.earned(worker.address) < owed


def test_a_root_that_an_emptied_escrow_cannot_pay_counts_for_nothing(pool, worker, monkeypatch):
    monkeypatch.setattr("prime_node.pay.watch.SETTLEMENT_SLACK_SECONDS", 0.3)
    pool.wanted, pool.epoch_seconds = 1, 0
    with worker.running():
        eventually(lambda: pool.submissions)
        owed, thief = pool.earned(worker.address), pool.operator
        pool.settle({thief.address: owed})
        pool.chain.claim(thief, pool.pool.id, 1, thief.address, owed, ())
        pool.settle({worker.owner.address: owed})
        eventually(lambda: "paid to others" in (worker.read(lambda ledger: ledger.note("complaint")) or ""))
        eventually(lambda: "Claim your pay now" in worker.reaches("unpaid"))
    status = read_status(worker.start().settings, None, None)
    assert not status["running"] and "Claim your pay now" in status["stopped"]


def test_a_debt_is_not_erased_or_made_younger_by_an_empty_accept_or_by_a_validator_nobody_admitted(pool, worker):
    pool.wanted, outsider = 1, pool.dev.funded_key()
    pool.chain.bond_validator(outsider, pool.pool.id, 1)
    with worker.running():
        ((seen_at, first),) = eventually(lambda: worker.read(lambda ledger: ledger.recent_results(1)))
        pool.results[worker.address].append(first.model_copy(update={"sequence": 2, "pay": 0, "verdicts": ()}))
        pool.decide(next(iter(pool.submissions.values())), Outcome.REJECT, outsider, Reason.DISPUTED)
        eventually(lambda: totals(worker).sequence == 3)
    ((moment, last),) = worker.read(lambda ledger: ledger.recent_results(1))
    assert (totals(worker).owed, moment, last.verdicts) == (first.pay, seen_at, first.verdicts)


def test_results_about_work_that_the_node_never_did_are_not_stored(pool, worker):
    invented = (
        messages.Result(sequence=number, submission_hash=f"0x{number:064x}", outcome=Outcome.REJECT)
        for number in range(1, 151)
    )
    pool.results[worker.address] = list(invented)
    with worker.running():
        eventually(lambda: (found := totals(worker)) and found.sequence == 150)
        pool.wanted = 1
        eventually(lambda: totals(worker).accept)
    assert len(worker.read(lambda ledger: ledger.recent_results(200))) == 1


def test_a_download_shows_a_bar_on_a_terminal_and_stops_at_the_cap(pool, tmp_path, monkeypatch, capsys):
    def fetch(cap_bytes):
        folder = tmp_path / str(cap_bytes)
        with closing(Weights(folder, lambda: pool.pool.relays, pool.rules, cap_bytes, threading.Event())) as weights:
            weights.prefetch(0, pool.policy.hash)
        return capsys.readouterr().err

    monkeypatch.setattr("prime_node.work.weights._BAR_FROM_BYTES", 0)
    assert "weights" not in fetch(2**30)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert "weights" in fetch(2**31)
    with pytest.raises(PrimeError, match="over the cap"):
        fetch(1000)


def test_two_daemons_cannot_share_a_state_folder_but_two_nodes_share_an_owner_and_a_host(pool, worker):
    second = Worker(pool, "second", owner_of=worker)
    with worker.running(), second.running():
        for one in (worker, second):
            pool.deal(one.address)
        eventually(lambda: len(pool.submissions) == 2)
        with pytest.raises(PrimeError, match="Another process is using"):
            worker.start().run(threading.Event())
    assert {node.address for node in pool.chain.nodes_of(worker.owner.address)} == {worker.address, second.address}
