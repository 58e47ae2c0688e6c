"""Validators take work as they have room, and one that falls silent is passed over."""

import pytest

from prime_common.protocol import messages
from prime_common.protocol.reasons import Outcome
from prime_orchestrator.context import VALIDATOR_SILENCE_SECONDS
from prime_orchestrator.store.tables import NodeRow
from prime_orchestrator.verdicts.queue import ROOM
from tests.orchestrator.conftest import one_database


@pytest.fixture
def pool(make_pool):
    return make_pool(run={"groups_per_step": 100})


def ask(pool, validator, pulses=True):
    return pool.call(validator, messages.RequestJob(capacity=64, pulses=pulses)).checks


def flood(pool, groups):
    node = pool.add_node()
    pool.work(node)
    with pool.database.transaction() as db:
        db.get_one(NodeRow, node.address).window = groups
    return [pool.submit(node, lease) for lease in pool.work(node, capacity=groups).leases]


def work_off(pool, validator):
    while checks := ask(pool, validator):
        for check in checks:
            pool.call(validator, pool.report(validator, check))


def test_a_frozen_validator_holds_a_few_checks_for_a_few_seconds(pool, silence):
    frozen, other = pool.validators
    submitted = flood(pool, ROOM + 5)
    assert [check.receipt.submission_hash for check in ask(pool, frozen)] == submitted[:ROOM]
    work_off(pool, other)
    assert pool.status().queue == ROOM
    silence(VALIDATOR_SILENCE_SECONDS + 1)
    work_off(pool, other)
    assert pool.status().queue == 0
    pool.submit(pool.add_node())
    pool.context.validators._heard.pop(other.address)
    assert ask(pool, frozen), "it gets work again as soon as it is back"


@one_database
@pytest.mark.parametrize("pulses", [True, False], ids=["with pulses", "of the first release"])
def test_a_slow_validator_keeps_its_checks(pool, silence, pulses):
    slow, other = pool.validators
    flood(pool, 2)
    checks = ask(pool, slow, pulses)
    for _ in range(20):
        silence(VALIDATOR_SILENCE_SECONDS - 1)
        if pulses:
            pool.call(slow, messages.Pulse())
        assert not ask(pool, other)
    for check in checks:
        pool.call(slow, pool.report(slow, check))
    assert (len(checks), pool.status().queue) == (2, 0)


@one_database
def test_two_validators_that_always_have_room_cannot_take_all_of_each_others_audits(make_pool):
    pool = make_pool(validators=3, audit_share=1, run={"groups_per_step": 100})
    busy, *quick = pool.validators
    flood(pool, ROOM + 24)
    assert len(ask(pool, busy, pulses=False)) == ROOM
    for validator in quick * 24:  # asking again gets no new draw
        work_off(pool, validator)
    assert pool.status().queue > ROOM
    assert len(ask(pool, busy)) == ROOM
    pool.judge_all()
    assert pool.status().queue == 0


def test_a_fraud_vote_does_not_wait_for_room(pool):
    busy, other = pool.validators
    *_, last = flood(pool, ROOM + 1)
    ask(pool, busy)
    (check,) = ask(pool, other)
    pool.call(other, pool.report(other, check, Outcome.FRAUD))
    assert ask(pool, busy)[0].receipt.submission_hash == last
