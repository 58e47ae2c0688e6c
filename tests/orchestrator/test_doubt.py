"""One validator that accepts everything, or refuses everything, among honest ones."""

from dataclasses import replace

import pytest
from sqlalchemy import event

from prime_common.protocol.reasons import Outcome, Reason
from prime_orchestrator.store.tables import FIRST_WINDOW, NodeRow, ValidatorRow
from prime_orchestrator.verdicts import doubt
from prime_orchestrator.verdicts.queue import DOUBT_PATIENCE_SECONDS
from tests.orchestrator.conftest import one_database
from tests.support.calibration import make_statistics

ROOMY = {"groups_per_step": 100}


def read(pool, table, key):
    with pool.database.transaction() as db:
        return db.get_one(table, key.address)


def last_results(pool, node):
    return {result.submission_hash: result for result in pool.results(node)}


def wait(pool, seconds):
    pool.ahead_seconds += seconds
    pool.duties.keep_time()


def audit(pool, share):
    pool.settings = pool.settings.model_copy(update={"audit_share": share})
    pool.context.run = replace(pool.context.run, settings=pool.settings)


def put_in_doubt(pool, node):
    """One submission is called fraud, and then only rejected."""
    pool.submit(node)
    pool.judge(Outcome.FRAUD), pool.judge(Outcome.REJECT)


@pytest.mark.parametrize("refusal", [Outcome.FRAUD, Outcome.REJECT])
def test_a_lazy_validator_of_two_gets_no_junk_paid_and_honest_work_goes_on(make_pool, refusal):
    pool = make_pool(run=ROOMY)
    lazy, diligent = pool.validators
    cheater, honest = pool.add_node(), pool.add_node()
    pool.only(lazy)
    junk = {pool.accepted(cheater) for _ in range(3)}
    assert (pool.summary(cheater).accepted, read(pool, NodeRow, cheater).window) == (3, FIRST_WINDOW + 3)

    pool.only(diligent)
    audit(pool, float(refusal is Outcome.REJECT))
    junk.add(pool.submit(cheater))
    audit(pool, 0)
    pool.judge(refusal)
    pool.only(lazy, diligent)
    for _ in range(4):
        pool.judge_all(lambda who, name: refusal if who is diligent and name in junk else Outcome.ACCEPT)
        assert (pool.summary(cheater).earned, read(pool, NodeRow, cheater).window) == (0, 1)
        wait(pool, pool.settings.lease_seconds / 10 + 1)
        junk.add(pool.submit(cheater))
        pool.submit(honest)
    pool.judge_all(lambda who, name: refusal if who is diligent and name in junk else Outcome.ACCEPT)

    assert {result.reason for result in last_results(pool, cheater).values()} == {Reason.DISPUTED}
    assert [len(result.verdicts) for result in pool.results(honest) if result.pay] == [1] * 4
    (dispute,) = pool.admin_state().disputes
    assert set(dispute.validators) == {lazy.address, diligent.address}
    assert (dispute.groups, dispute.frauds) == (8, 8 * (refusal is Outcome.FRAUD))
    assert not pool.order("ban", lazy.address).disputes


@one_database
def test_accepts_that_differ_in_their_figures_count_against_the_validators_and_not_the_node(make_pool):
    pool = make_pool(audit_share=1, run=ROOMY)
    node = pool.add_node()
    for _ in range(3):
        assert not pool.admin_state().disputes
        pool.accepted(node)
        pool.judge(rewards=(1.0, 0.0))
    record = read(pool, NodeRow, node)
    assert (record.accepts_to_clear, record.window) == (0, FIRST_WINDOW)
    assert pool.admin_state().disputes[0].groups == 3
    wait(pool, 86401)
    assert not pool.admin_state().disputes


@one_database
def test_only_new_work_with_two_accepts_clears_a_node(make_pool, monkeypatch):
    monkeypatch.setattr(doubt, "ACCEPTS_TO_CLEAR", 2)
    pool = make_pool(run=ROOMY)
    node = pool.add_node()
    for _ in range(2):
        pool.accepted(node)
    bad = pool.submit(node)
    pool.judge(Outcome.FRAUD)
    pool.judge_all(lambda _, name: Outcome.REJECT if name == bad else Outcome.ACCEPT)
    assert pool.summary(node).accepted == 2
    pool.restart()
    for needed in (2, 2, 1):
        name = pool.submit(node)
        pool.judge_all()
        assert len(last_results(pool, node)[name].verdicts) == needed


@one_database
def test_settled_work_is_not_checked_again(pool):
    node = pool.add_node()
    pool.accepted(node)
    pool.ahead_seconds = pool.settings.epoch_seconds + 1
    pool.duties.settle()
    put_in_doubt(pool, node)
    assert (pool.summary(node).accepted, pool.status().queue) == (1, 0)


@one_database
@pytest.mark.parametrize("ending", ["it returns", "it is banned", "nothing"])
def test_one_accept_does_not_pay_a_node_in_doubt_while_the_other_validator_is_away(make_pool, ending):
    pool = make_pool(run={"groups_per_step": 1, "steps": 1})
    here, away = pool.validators
    node, other = pool.add_node(), pool.add_node()
    put_in_doubt(pool, node)
    pool.only(here)
    name = pool.accepted(node)
    wait(pool, 2 * pool.settings.check_seconds + 1)
    assert name not in last_results(pool, node)
    assert pool.admin_state().stranded == 1
    assert pool.work(other).leases  # the step does not wait for it

    if ending == "it returns":
        pool.only(away)
        pool.judge()
    elif ending == "it is banned":
        pool.order("ban", away.address)
    wait(pool, DOUBT_PATIENCE_SECONDS if ending == "nothing" else 0)
    result = last_results(pool, node)[name]
    assert (bool(result.pay), result.reason) == ((False, Reason.UNCHECKED) if ending == "nothing" else (True, None))
    assert pool.admin_state().stranded == 0


@one_database
def test_a_pool_with_one_validator_still_pays_a_node_in_doubt(make_pool):
    pool = make_pool(validators=1)
    node = pool.add_node()
    pool.accepted(node)
    pool.submit(node)
    pool.judge(Outcome.FRAUD)
    pool.accepted(node)
    assert [result.outcome for result in pool.results(node)] == [Outcome.ACCEPT, Outcome.REJECT, Outcome.ACCEPT]


@one_database
@pytest.mark.parametrize("refusal", [Outcome.FRAUD, Outcome.REJECT])
def test_a_validator_that_refuses_everything_takes_no_pay_when_there_is_a_third(make_pool, refusal):
    pool = make_pool(validators=3, run=ROOMY)
    rogue, first, slow = pool.validators
    node = pool.add_node()
    pool.only(first)
    for _ in range(3):
        pool.accepted(node)
    pool.only(rogue)
    audit(pool, 1)
    pool.submit(node)
    pool.judge(refusal)

    def outcome_of(validator, _):
        return refusal if validator is rogue else Outcome.ACCEPT

    pool.only(rogue, first)
    pool.judge_all(outcome_of)
    wait(pool, 2 * pool.settings.check_seconds + 1)
    pool.only(rogue, first, slow)
    pool.judge_all(outcome_of)
    assert {result.outcome for result in pool.results(node)} == {Outcome.ACCEPT}
    assert (pool.summary(node).accepted, read(pool, NodeRow, node).window) == (4, FIRST_WINDOW + 4)
    assert pool.admin_state().barred_validators == (rogue.address,)
    assert pool.work(node).leases


@one_database
def test_a_reject_is_audited_and_one_that_is_outvoted_has_its_validator_audited_every_time(make_pool):
    pool = make_pool(validators=3, audit_share=1, run=ROOMY)
    rogue, *others = pool.validators
    for strikes in (1, 2, 3):
        pool.submit(node := pool.add_node())
        audit(pool, 0)
        pool.only(rogue)
        pool.judge(Outcome.REJECT)
        assert not pool.results(node)
        pool.only(*others)
        pool.judge_all()
        assert [result.outcome for result in pool.results(node)] == [Outcome.ACCEPT]
        assert read(pool, ValidatorRow, rogue).strikes == strikes
    assert pool.admin_state().barred_validators == (rogue.address,)


@one_database
def test_a_fraud_vote_is_replayed_before_the_rechecks_that_it_causes(make_pool):
    pool = make_pool(run=ROOMY)
    first, second = pool.validators
    node = pool.add_node()
    pool.only(first)
    old = pool.accepted(node)
    junk = pool.submit(node)
    pool.judge(Outcome.FRAUD)
    assert [check.receipt.submission_hash for check in pool.job(second).checks] == [junk, old]


def test_rechecks_that_wait_for_an_absent_validator_cost_no_statement_each(make_pool):
    pool = make_pool(run=ROOMY)
    here, _ = pool.validators
    node, statements = pool.add_node(), []
    put_in_doubt(pool, node)
    pool.only(here)
    event.listen(pool.database.engine, "before_cursor_execute", lambda *arguments: statements.append(arguments[2]))
    with pool.database.transaction() as db:
        db.get_one(NodeRow, node.address).window = 10

    def cost_with(more):
        for _ in range(more):
            pool.accepted(node)
        for _ in range(2):
            statements.clear()
            pool.duties.keep_time()
            assert not pool.job(here).checks
        return [statement.split()[0] for statement in statements]

    assert cost_with(1) == cost_with(3)
    assert "UPDATE" not in cost_with(0)
    assert pool.admin_state().stranded == 4


@one_database
def test_a_recheck_does_not_count_a_group_towards_the_bias_limit_again(make_pool):
    pool = make_pool(run=ROOMY)
    node = pool.add_node()
    pool.accepted(node, statistics=make_statistics(tokens=6, gap_sum=0.1, gap_trimmed_sum=0.1))
    before = read(pool, NodeRow, node).bias
    pool.submit(node)
    pool.judge(Outcome.FRAUD), pool.judge(Outcome.FRAUD)
    pool.judge_all()
    assert (pool.summary(node).accepted, read(pool, NodeRow, node).bias) == (1, before)
