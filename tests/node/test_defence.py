# ruff: noqa: F811
import errno
import threading

import pytest

from prime_common.protocol import messages
from prime_common.protocol.judging import Judgement
from prime_common.protocol.messages import RefusalCode
from prime_common.protocol.payload import encode_payload
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.work import sign_submission
from prime_common.runtime.files import write_atomically
from prime_contracts.records import CaseStatus
from prime_contracts.transactions.journal import Journal
from prime_devnet.chain import give_gas
from prime_node.defence import guard
from prime_node.defence.findings import Finding, read_finding
from prime_node.state.activity import read_snapshot
from prime_node.work.asking import Asker
from tests.support.scripted_pool import make_pool, pool, worker  # noqa: F401
from tests.support.waiting import eventually


def first_submission(pool):
    pool.wanted = 1
    return next(iter(eventually(lambda: pool.submissions).values()))


def finding(worker, case_id):
    def concluded():
        found = read_finding(worker.state, worker.pool.chain.case(case_id))
        return found if found and found.replay not in (None, "running") else None

    return eventually(concluded)


def is_appealed(pool, case_id):
    return lambda: pool.chain.case(case_id).status is CaseStatus.APPEALED


def test_a_false_accusation_is_appealed_through_the_orchestrator_and_work_resumes_after_the_ruling(pool, worker):
    with worker.running():
        case_id = pool.accuse(first_submission(pool))
        eventually(is_appealed(pool, case_id))
        assert finding(worker, case_id).replay == "disagrees"
        worker.reaches("accused")
        pool.wanted = 1
        assert len(pool.submissions) == 1
        pool.chain.rule(pool.dev.admin, case_id, upheld=False)
        eventually(lambda: len(pool.submissions) == 2)
    assert pool.chain.node(worker.address).stake == pool.pool.min_stake


def reorder(_, group, experts):
    return encode_payload([*group[1:], group[0]], experts)


def test_a_node_appeals_its_own_work_even_if_its_replay_finds_fraud(pool, worker):
    with worker.running(packer=reorder):
        case_id = pool.accuse(first_submission(pool))
        eventually(is_appealed(pool, case_id))
        assert finding(worker, case_id).replay == "agrees" and finding(worker, case_id).signature


def test_without_automatic_appeals_the_owner_gets_the_replay_and_risks_no_bond(pool, worker):
    with worker.running({"auto_appeal": False}, packer=reorder):
        case_id = pool.accuse(first_submission(pool))
        assert finding(worker, case_id).replay == "agrees"
        pool.dev.advance(121)
        pool.chain.execute(pool.operator, case_id)
        worker.reaches("slashed")
    assert finding(worker, case_id).signature is None
    assert pool.count(messages.RelayAppeal) == 0


def test_with_the_pool_gone_the_node_key_spends_its_own_gas_to_appeal_work_that_it_cannot_replay(pool, worker):
    with worker.running():
        submission = first_submission(pool)
    pool.orchestrator.close()
    pool.origin.close()
    case_id = pool.accuse(sign_submission(worker.state.node_key(), pool.chain.domain, submission.lease, b"other"))
    give_gas(pool.dev.url, worker.address)

    def broken_engine(*_, **__):
        raise AssertionError("an accused node needs no engine to appeal")

    with worker.running(engine_factory=broken_engine):
        eventually(is_appealed(pool, case_id))
        assert "no record of the submission" in finding(worker, case_id).detail


def test_an_appeal_that_the_operator_will_not_relay_waits_on_disk_for_anyone(pool, worker):
    pool.refusals = {messages.RelayAppeal: RefusalCode.INVALID}
    with worker.running():
        case_id = pool.accuse(first_submission(pool))
        eventually(lambda: pool.count(messages.RelayAppeal) >= 2)
    assert pool.chain.case(case_id).status is CaseStatus.OPEN
    signature = read_finding(worker.state, pool.chain.case(case_id)).signature
    pool.chain.relay_appeal(pool.dev.funded_key(0), case_id, signature)
    assert is_appealed(pool, case_id)()


def test_a_staked_node_whose_engine_crashes_stays_up_and_appeals(pool, worker):
    def crashing_engine(*_, **__):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with worker.running():
        submission = first_submission(pool)
    with worker.running(engine_factory=crashing_engine):
        assert "illegal memory access" in worker.reaches("engine-fault")
        eventually(is_appealed(pool, pool.accuse(submission)))


def test_a_finding_that_cannot_be_written_is_still_appealed(pool, worker):
    worker.state.appeal_path(1).parent.touch()
    with worker.running():
        eventually(is_appealed(pool, pool.accuse(first_submission(pool))))


def test_a_node_with_gas_starts_and_appeals_on_a_full_disk(pool, worker, monkeypatch):
    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with worker.running():
        submission = first_submission(pool)
    case_id = pool.accuse(submission)
    give_gas(pool.dev.url, worker.address)
    write = Journal.write
    monkeypatch.setattr(Journal, "write", lambda *call: (no_space if worker.address in call else write)(*call))
    for module in ("state.folder", "pool.rules", "defence.appeal"):
        monkeypatch.setattr(f"prime_node.{module}.write_atomically", no_space)
    with worker.running():
        eventually(is_appealed(pool, case_id))
    assert pool.count(messages.RelayAppeal)


def test_a_replay_that_hangs_does_not_cost_the_deadline(pool, worker, monkeypatch):
    release, seen = threading.Event(), []

    def hang(*_):
        seen.append(pool.chain.case(1).status)
        return release.wait() and Judgement(Outcome.FRAUD)

    monkeypatch.setattr(guard, "replay_submission", hang)
    with worker.running():
        try:
            pool.accuse(first_submission(pool))
            assert eventually(lambda: seen) == [CaseStatus.APPEALED]
        finally:
            release.set()


def test_a_case_that_an_earlier_release_chose_not_to_appeal_is_appealed(pool, worker):
    with worker.running():
        submission = first_submission(pool)
    case = pool.chain.case(pool.accuse(submission))
    earlier = Finding(case_id=case.id, submission_hash=case.submission_hash, replay="agrees")
    write_atomically(worker.state.appeal_path(case.id), earlier.encode())
    with worker.running():
        eventually(is_appealed(pool, case.id))
    assert finding(worker, case.id).replay == "agrees"


@pytest.mark.parametrize("auto_appeal", [True, False])
def test_a_replay_that_killed_the_process_is_not_tried_again(pool, worker, auto_appeal):
    with worker.running():
        submission = first_submission(pool)
    case = pool.chain.case(pool.accuse(submission))
    path = worker.state.appeal_path(case.id)
    path.parent.mkdir()
    path.write_bytes(Finding(case_id=case.id, submission_hash=case.submission_hash, replay="running").encode())
    with worker.running({"auto_appeal": auto_appeal}):
        assert finding(worker, case.id).detail == "An earlier replay ended with its process."
        beats = pool.count(messages.Heartbeat)
        eventually(is_appealed(pool, case.id) if auto_appeal else lambda: pool.count(messages.Heartbeat) > beats + 5)
    assert is_appealed(pool, case.id)() == auto_appeal


def test_a_node_that_was_told_to_wait_ten_minutes_stays_alive_answers_a_case_and_stops_at_once(
    pool, worker, monkeypatch
):
    monkeypatch.setattr("prime_node.state.activity.KEEP_ALIVE_SECONDS", 0)
    asked, pause = [], Asker._pause
    monkeypatch.setattr(
        Asker, "_pause", lambda asker, why, seconds: asked.append(seconds) or pause(asker, why, seconds)
    )

    def requests():
        return pool.count(messages.RequestWork), pool.count(messages.Heartbeat)

    def reported_at():
        return worker.read(read_snapshot).updated_at

    pool.wanted, pool.next_seconds, pool.retry_seconds = 1, 10**6, 10**6
    with worker.running():  # leaving it fails if the daemon takes a minute to stop
        submission = next(iter(eventually(lambda: pool.submissions).values()))
        eventually(lambda: 600 in asked)
        before, moment = requests(), reported_at()
        eventually(lambda: reported_at() > moment + 0.3)
        assert worker.read(read_snapshot).is_live() and requests() == before == (2, 1)

        case_id = pool.accuse(submission)
        eventually(is_appealed(pool, case_id))
        assert finding(worker, case_id).replay == "disagrees"
        pool.retry_seconds = 90
        pool.chain.rule(pool.dev.admin, case_id, upheld=False)
        eventually(lambda: 90 in asked)
