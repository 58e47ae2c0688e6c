# ruff: noqa: F811
"""What becomes of the work that a restore lost or left undecided."""

import pytest

from prime_common.p2p.frames import Refused
from prime_common.protocol import messages
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.verdict import sign_verdict
from prime_common.protocol.work import sign_assignment, sign_receipt
from prime_orchestrator.store.tables import NodeRow
from tests.orchestrator.conftest import one_database
from tests.support.chain import new_key
from tests.support.restoring import (
    Holder,
    backup_of,
    outcome_of,
    pool,  # noqa: F401
    publish,
    restore,
)


def test_results_go_on_from_a_higher_number_for_a_worker_that_reclaims_nothing(pool):
    node, backup = Holder(pool), backup_of(pool)
    for _ in range(3):
        node.earn()
    restore(pool, backup)
    assert node.earn() in node.results
    assert pool.call(node.key, messages.Heartbeat()).gaps is None


@one_database
def test_an_answer_to_a_lease_that_the_backup_lacks_is_taken_and_graded_on_its_own_problem(pool):
    node = Holder(pool)
    backup = backup_of(pool)
    pool.submit(pool.add_node())
    lease = pool.work(node.key).leases[0]
    restore(pool, backup)
    name = node.submit(lease)
    _, check = pool.next_check()
    assert (check.receipt.submission_hash, check.problem) == (name, pool.dataset.draw(1).problem)


@one_database
def test_a_plain_restart_lets_no_verdict_in_by_the_back_door(pool):
    node = Holder(pool)
    refused, queued = node.earn(outcome=Outcome.REJECT), node.submit()
    pool.restart()
    for name in (refused, queued):
        submission, receipt = node.sent[name]
        check = messages.Check(submission=submission, receipt=receipt, problem=pool.dataset.draw(0).problem)
        node.reclaim(name, verdicts=[pool.report(each, check).verdict for each in pool.validators])
    assert (outcome_of(pool, refused), outcome_of(pool, queued)) == (Outcome.REJECT, "queued")


@one_database
@pytest.mark.parametrize("fault", ["a stranger", "banned", "tokens", "statistics", "another group", "in doubt"])
def test_an_unsound_accept_only_gets_the_group_a_replay(pool, fault):
    node = Holder(pool)
    other = node.earn()
    if fault == "in doubt":
        with pool.database.transaction() as db:
            db.get_one(NodeRow, node.key.address).accepts_to_clear = 5
    backup, name = backup_of(pool), node.submit()
    validator, check = pool.next_check()
    verdict = pool.report(validator, check).verdict.verdict
    restore(pool, backup)
    changes = {
        "tokens": {"tokens": 600},
        "statistics": {"statistics": pool.report(validator, check, Outcome.FRAUD).verdict.verdict.statistics},
        "another group": {"submission_hash": other},
    }
    if fault == "banned":
        pool.order("ban", validator.address)
    signer = new_key() if fault == "a stranger" else validator
    signed = sign_verdict(signer, pool.dev.chain.domain, verdict.model_copy(update=changes.get(fault, {})))
    node.reclaim(name, verdicts=[signed, signed])
    assert outcome_of(pool, name) == "queued"


@one_database
def test_what_the_orchestrator_did_not_sign_for_this_pool_is_refused(pool):
    node, backup, domain = Holder(pool), backup_of(pool), pool.dev.chain.domain
    name = node.earn()
    submission, receipt = node.sent[name]
    restore(pool, backup)

    def signed_for(submission, at=receipt.received_at):
        return {
            "submission": submission,
            "receipt": sign_receipt(pool.orchestrator, domain, submission.hash(domain), at),
        }

    elsewhere = sign_assignment(pool.orchestrator, domain, submission.assignment.model_copy(update={"pool_id": 99}))
    with pytest.raises(Refused, match="did not sign that receipt"):
        node.reclaim(name, receipt=sign_receipt(node.key, domain, name, receipt.received_at))
    with pytest.raises(Refused, match="did not sign that receipt"):
        node.reclaim(name, submission=pool.sign(node.key, submission.lease, tokens=(5, 6, 7, 0)))
    with pytest.raises(Refused, match="another pool's"):
        node.reclaim(name, **signed_for(pool.sign(node.key, elsewhere)))
    with pytest.raises(Refused, match="no such lease"):
        pool.call(pool.add_node(), messages.Reclaim(submission=submission, receipt=receipt))
    node.reclaim(name, **signed_for(submission, submission.assignment.deadline + 1))
    assert node.beat().results[-1].reason == Reason.LATE
    with pytest.raises(Refused, match="already has another submission"):
        node.reclaim(name, **signed_for(pool.sign(node.key, submission.lease, tokens=(5, 0))))


@one_database
def test_queued_work_whose_weights_are_gone_is_paid_on_its_verdict_or_else_given_up(make_pool):
    pool = make_pool(audit_share=1)
    node, absent = Holder(pool), Holder(pool)
    shown, unshown = node.submit(), absent.submit()
    pool.judge()
    backup = backup_of(pool)
    pool.judge_all()
    node.beat()
    publish(pool, 3)
    pool.weights.prune(1)
    restore(pool, backup)
    assert pool.next_check() is None
    node.reclaim_all()
    pool.duties.keep_time()
    assert (outcome_of(pool, shown), outcome_of(pool, unshown)) == (Outcome.ACCEPT, "queued")
    pool.ahead_seconds += pool.settings.lease_seconds
    pool.duties.keep_time()
    assert absent.beat().results[-1].reason == Reason.UNCHECKED


@one_database
def test_no_weights_are_pruned_while_work_with_no_verdict_may_still_come_back(make_pool):
    pool = make_pool(keep_versions=1)
    backup = backup_of(pool)
    publish(pool, 6)
    restore(pool, backup)
    pool.duties.watcher.read_cases()
    pool.duties.prune()
    assert 0 in pool.weights.versions()
    pool.ahead_seconds += pool.settings.lease_seconds
    pool.duties.prune()
    assert 0 not in pool.weights.versions()


@one_database
def test_an_accusation_that_was_pending_in_the_backup_waits_for_the_operator(pool):
    node = Holder(pool)
    node.submit()
    pool.judge_all(lambda *_: Outcome.FRAUD)
    backup = backup_of(pool)
    pool.restart()
    assert pool.admin_state().held == ()
    publish(pool, 1)
    restore(pool, backup)
    assert [held.node for held in pool.admin_state().held] == [node.key.address]
    assert not any(pool.job(validator).accusation for validator in pool.validators)


def prove(pool, *nodes):
    for node in nodes:
        pool.call(node, messages.Heartbeat())
        with pool.database.transaction() as db:
            db.get_one(NodeRow, node.address).window = 4


@one_database
def test_a_problem_that_waited_in_the_backup_is_not_leased_again_once_its_lost_work_is_back(pool):
    quitter, node, sibling = pool.add_node(), Holder(pool), pool.add_node()
    prove(pool, node.key, sibling)
    left = pool.work(quitter).leases[0].assignment.sampling
    pool.ahead_seconds += pool.settings.lease_seconds + 2
    pool.duties.keep_time()
    backup = backup_of(pool)
    name = node.earn()
    assert node.sent[name][0].assignment.sampling == left
    restore(pool, backup)
    node.reclaim(name)
    assert pool.work(sibling).leases[0].assignment.sampling != left


@one_database
def test_a_problem_whose_lease_expired_in_a_restore_is_not_leased_again_once_its_lost_work_is_back(pool):
    node, sibling = Holder(pool), pool.add_node()
    prove(pool, sibling)
    lost = pool.work(node.key).leases[0]
    backup, name = backup_of(pool), node.earn(lost)
    pool.ahead_seconds += pool.settings.lease_seconds + 2
    restore(pool, backup)
    pool.duties.keep_time()
    node.reclaim(name)
    assert outcome_of(pool, name) == Outcome.ACCEPT
    assert pool.work(sibling).leases[0].assignment.sampling != lost.assignment.sampling


@one_database
def test_a_problem_still_goes_to_another_node_if_its_lost_work_was_late(pool):
    node, sibling = Holder(pool), pool.add_node()
    prove(pool, sibling)
    left = pool.work(node.key).leases[0]
    pool.ahead_seconds += pool.settings.lease_seconds + 2
    pool.duties.keep_time()
    backup, name = backup_of(pool), node.submit(left)
    restore(pool, backup)
    node.reclaim(name)
    assert outcome_of(pool, name) == Outcome.REJECT
    assert pool.work(sibling).leases[0].assignment.sampling == left.assignment.sampling
