# ruff: noqa: F811
"""The daemon against an operator who does not pay."""

import time

import pytest

from prime_common.protocol import messages
from prime_common.protocol.leases import Terms
from prime_common.protocol.messages import RefusalCode
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.verdict import Verdict, sign_verdict
from prime_node.commands.status import read_status
from prime_node.commands.status_text import describe_status
from prime_node.pay.earnings import fate_of
from prime_node.pay.losses import TRIAL_GROUPS, saved_pause
from prime_node.state.efforts import Fate
from tests.support.calibration import make_statistics, relative_terms
from tests.support.chain import make_rules, new_key
from tests.support.scripted_pool import make_pool, pool, worker  # noqa: F401
from tests.support.waiting import eventually

HASH = "0x" + "11" * 32
QUICK = {"max_unsettled_hours": 1 / 3600}  # the checks then run every 0.125 seconds


def status(worker):
    return read_status(worker.start().settings, None, None)


def count(worker, fate):
    return worker.read(lambda ledger: ledger.count_efforts(fate))


@pytest.mark.parametrize(
    ("changes", "fate"),
    [
        ({}, Fate.EXCUSED),
        ({"outcome": Outcome.FRAUD}, Fate.EXCUSED),
        ({"outcome": Outcome.ACCEPT}, Fate.WITHHELD),
        ({"submission_hash": "0x" + "22" * 32}, Fate.WITHHELD),
        ({"statistics": None}, Fate.WITHHELD),
        ({"statistics": make_statistics()}, Fate.WITHHELD),
        ({"signer": new_key()}, Fate.WITHHELD),
        ({"rules": make_rules(**relative_terms())}, Fate.WITHHELD),  # these need a control's figures too
    ],
)
def test_only_a_validators_verdict_that_follows_from_its_figures_excuses_the_pool(changes, fate):
    validator = new_key()
    fields = {"submission_hash": HASH, "outcome": Outcome.REJECT, "statistics": make_statistics(gap_max=1000)} | changes
    signer, rules = fields.pop("signer", validator), fields.pop("rules", make_rules())
    terms = Terms(chain_id=1337, staking=validator.address, pool_id=1, orchestrator=validator.address, rules=rules)
    verdicts = (sign_verdict(signer, terms.domain, Verdict(**fields)),)
    result = messages.Result(sequence=1, submission_hash=HASH, outcome=Outcome.REJECT, verdicts=verdicts)
    assert fate_of(result, terms, validator.address.__eq__) is fate


def test_a_silent_operator_gets_only_trials_until_it_accepts_work_again(pool, worker, monkeypatch):
    monkeypatch.setattr("prime_node.pay.watch.PayWatch._pause_seconds", lambda *_: 0.1)
    accept, pool.on_submission = pool.on_submission, lambda _: None
    pool.wanted, pool.epoch_seconds = 2, 0
    with worker.running():
        eventually(lambda: len(pool.submissions) == 2)
        time.sleep(1)  # so that both are overdue at once
        monkeypatch.setattr("prime_node.pay.watch.SETTLEMENT_SLACK_SECONDS", 1)
        eventually(lambda: (pause := worker.read(saved_pause)) and pause.on_trial)
        monkeypatch.setattr("prime_node.pay.watch.SETTLEMENT_SLACK_SECONDS", 3600)
        pool.wanted = 100
        eventually(lambda: len(pool.submissions) == 2 + TRIAL_GROUPS)
        assert "(2 no verdict)" in eventually(lambda: "is trying" in (detail := worker.reaches("unpaid")) and detail)
        assert pool.wanted == 100 - TRIAL_GROUPS
    assert "was not paid for 2 of its last 2 groups" in status(worker)["stopped"]
    pool.on_submission, pool.wanted = accept, 1
    for submission in list(pool.submissions.values())[2:]:
        accept(submission)
    with worker.running():
        eventually(lambda: len(pool.submissions) == 3 + TRIAL_GROUPS)
    assert status(worker)["stopped"] is None


@pytest.mark.parametrize(
    ("trick", "cause", "withheld"),
    [
        ("unsigned", "4 toploc-mismatch", 4),
        ("unbonded", "4 toploc-mismatch", 4),
        ("signed", "4 toploc-mismatch", 0),
        ("fraud", "4 fraud", 4),
        ("refusal", "4 refused", 4),
        ("false date", "4 late", 4),
    ],
)
def test_a_node_pauses_however_its_work_is_refused(pool, worker, monkeypatch, trick, cause, withheld):
    monkeypatch.setattr("prime_node.pay.watch.PayWatch._pause_seconds", lambda *_: 0.1)
    validator = pool.dev.add_validator(pool.operator, pool.pool) if trick == "signed" else new_key()
    if trick == "unbonded":
        pool.chain.admit_validator(pool.operator, pool.pool.id, validator.address)
    outcome, reason = {"fraud": (Outcome.FRAUD, None), "false date": (Outcome.REJECT, Reason.LATE)}.get(
        trick, (Outcome.REJECT, Reason.TOPLOC_MISMATCH)
    )
    pool.on_submission = lambda one: pool.decide(
        one, outcome, validator, reason, signed=trick in ("signed", "unbonded")
    )
    pool.refusals = {messages.Submit: RefusalCode.INVALID} if trick == "refusal" else {}
    pool.wanted, pool.receipt_delay = 4, 3600 * (trick == "false date")
    with worker.running():
        assert f"4 of its last 4 groups ({cause})" in worker.reaches("unpaid")
    report = status(worker)
    assert cause in report["stopped"] and report["withheld"] == withheld
    assert any(line.startswith("Stopped") for line in describe_status(report))


def test_a_receipt_excuses_work_that_was_really_late(pool, worker):
    pool.on_submission = lambda one: pool.decide(one, Outcome.REJECT, reason=Reason.LATE, signed=False)
    pool.receipt_delay = 3600
    with worker.running():
        worker.reaches("idle")
        lease = pool.deal(worker.address, deadline=int(time.time()) + pool.chain.parameters().clock_skew // 2)
        eventually(lambda: count(worker, Fate.EXCUSED) and worker.read(lambda ledger: ledger.totals().reject))
    assert [one.lease for one in pool.submissions.values()] == [lease] and count(worker, Fate.WITHHELD) == 0


def test_a_node_whose_heartbeats_fail_stops_within_its_own_limit_whatever_the_pool_asks(pool, worker):
    pool.epoch_seconds, pool.receipt_signer = 10**9, new_key()
    with worker.running(QUICK):
        worker.reaches("idle")
        pool.refusals, pool.wanted = {messages.Heartbeat: RefusalCode.UNAVAILABLE}, 1
        assert "1 no verdict" in eventually(lambda: status(worker)["stopped"])


def test_an_old_accept_cannot_be_taken_back_to_cover_for_new_debts(pool, worker):
    pool.wanted, validator = 1, pool.dev.add_validator(pool.operator, pool.pool)
    with worker.running(QUICK):
        (submission,) = eventually(lambda: list(pool.submissions.values()))
        owed = pool.earned(worker.address)
        pool.settle({worker.owner.address: owed})
        eventually(lambda: worker.read(lambda ledger: ledger.note("earned_before_joining") is not None))
        name = submission.hash(pool.chain.domain)
        eventually(lambda: worker.read(lambda ledger: ledger.was_accepted_before(name, time.time() - 1)))
        pool.decide(submission, Outcome.REJECT, validator)
        eventually(lambda: worker.read(lambda ledger: ledger.totals().sequence) == 2)
    assert status(worker)["earned"] == str(owed)


def test_a_late_recheck_of_unsettled_work_does_not_pause_the_node_for_ever(pool, worker):
    pool.wanted = 1
    with worker.running(QUICK):
        (submission,) = eventually(lambda: list(pool.submissions.values()))
        eventually(lambda: worker.read(lambda ledger: ledger.note("complaint")))
        name = submission.hash(pool.chain.domain)
        eventually(lambda: worker.read(lambda ledger: ledger.was_accepted_before(name, time.time() - 1)))
        pool.decide(submission, Outcome.REJECT, reason=Reason.UNCHECKED, signed=False)
        eventually(lambda: worker.read(lambda ledger: ledger.totals().sequence) == 2)
        assert count(worker, Fate.WITHHELD) == 1
        eventually(lambda: worker.read(lambda ledger: ledger.note("complaint") is None))
