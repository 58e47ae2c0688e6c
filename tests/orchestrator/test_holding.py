"""Nodes that sit on leases, answer with junk, or hold back the groups that they dislike."""

from itertools import pairwise

import pytest
from sqlalchemy import select

from prime_common.protocol import messages
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.work import SignedAssignment, sign_submission
from prime_orchestrator.store.tables import LeaseRow, NodeRow, SubmissionRow, Use
from prime_orchestrator.verdicts.pace import read_pace
from prime_orchestrator.verdicts.redo import MAX_ATTEMPTS
from tests.orchestrator.conftest import one_database
from tests.orchestrator.test_crowds import crowd, train

LEASE_SECONDS = 1800


@pytest.fixture
def pool(make_pool):
    """Nobody falls silent or loses their place in line, however far the clock moves."""
    patience = {"poll_seconds": 10**5, "silence_seconds": 10**6, "check_seconds": 10**6}
    return make_pool(validators=1, lease_seconds=LEASE_SECONDS, run={"steps": 1000, "groups_per_step": 1}, **patience)


def standing(pool, node):
    with pool.database.transaction() as db:
        row = db.get_one(NodeRow, node.address)
        return row.window, max(row.paused_until - pool.context.clock(), 0)


def patience_seconds(pool):
    with pool.database.transaction() as db:
        return read_pace(db, pool.context.run, pool.context.nodes).patience_seconds


def uses(pool, lease):
    """What became of each answer to this lease's prompt and seed."""
    query = select(LeaseRow.document, SubmissionRow.node, SubmissionRow.use).join(SubmissionRow.lease)
    with pool.database.transaction() as db:
        rows = db.execute(query.where(LeaseRow.document.is_not(None), SubmissionRow.use.is_not(None))).all()
    wanted = lease.assignment.sampling
    return {
        node: use for document, node, use in rows if SignedAssignment.decode(document).assignment.sampling == wanted
    }


def one_byte(pool, node, lease):
    pool.call(node, messages.Submit(submission=sign_submission(node, pool.dev.chain.domain, lease, b"x")))


def rejected(pool, node, lease):
    pool.submit(node, lease)
    pool.judge(Outcome.REJECT)


def accepted(pool, node, lease):
    pool.submit(node, lease)
    pool.judge()


def steps(pool, node, count, seconds=0):
    """The node answers one lease for each step, in that many seconds."""
    for _ in range(count):
        (lease,) = pool.work(node).leases
        pool.ahead_seconds += seconds
        pool.submit(node, lease)
        version = train(pool)
    return version


@one_database
@pytest.mark.parametrize(
    ("answer", "after_seconds"),
    [(one_byte, LEASE_SECONDS + 2), (one_byte, 1700), (rejected, 1700), (accepted, 1700)],
    ids=["junk after the deadline", "junk before it", "junk that validators reject", "slow honest work"],
)
def test_no_answers_from_a_crowd_slacken_the_pace_or_starve_the_run(pool, answer, after_seconds):
    honest, *others = crowd(pool, 13)
    steps(pool, honest, 4, seconds=10)
    before, held = patience_seconds(pool), []
    for node in others:
        held += [(node, lease, pool.ahead_seconds) for lease in pool.work(node, 64).leases]
        pool.ahead_seconds += 60
    for node, lease, since in held:
        pool.ahead_seconds = max(pool.ahead_seconds, since + after_seconds)
        answer(pool, node, lease)
    assert len(held) > 12
    assert patience_seconds(pool) == before < 60
    versions = [train(pool)]
    for _ in range(3):
        for node in others:
            pool.work(node, 1)
        pool.ahead_seconds += 60
        for node in others:  # whoever is next in line takes all that any node may have
            pool.work(node, 1)
        for lease in pool.work(honest, 64).leases:
            pool.submit(honest, lease)
        versions.append(train(pool))
    assert all(later > earlier for earlier, later in pairwise(versions)), versions


def test_a_node_that_has_left_or_long_been_idle_sets_no_pace(pool, silence):
    quick, slow = crowd(pool, 2)
    steps(pool, quick, 3, seconds=10)
    steps(pool, slow, 3, seconds=100)
    assert patience_seconds(pool) < 100
    pool.restart()
    assert patience_seconds(pool) < 100  # they have had no time to come back
    silence(pool.settings.silence_seconds + 1)
    assert patience_seconds(pool) == LEASE_SECONDS / 10
    pool.context.nodes.hear(slow.address)
    assert patience_seconds(pool) == pytest.approx(600, rel=0.1)
    pool.context.nodes.hear(quick.address)
    assert patience_seconds(pool) < 100
    pool.ahead_seconds += 2 * LEASE_SECONDS
    steps(pool, other := pool.add_node(), 1, seconds=100)
    assert (patience_seconds(pool), standing(pool, other)[0]) == (pytest.approx(1200, rel=0.1), 3)


@one_database
def test_one_quick_node_does_not_make_slow_ones_repeat_each_others_work(pool):
    quick, slow, other = crowd(pool, 3)
    for node, seconds in ((quick, 10), (slow, 100), (other, 100)):
        steps(pool, node, 3, seconds)
    assert len(pool.work(slow, 64).leases) == 3
    pool.ahead_seconds += 90
    assert not pool.work(other, 64).leases
    assert len(pool.work(quick, 64).leases) == 3


@one_database
@pytest.mark.parametrize(("answer", "after_seconds"), [(None, 1802), (one_byte, 1802), (one_byte, 1790)])
def test_a_useless_answer_around_the_deadline_costs_what_an_expiry_costs(pool, answer, after_seconds):
    node = pool.add_node()
    leases = pool.work(node, 2).leases
    pool.ahead_seconds = after_seconds
    for lease in leases if answer else ():
        answer(pool, node, lease)
    pool.duties.keep_time()
    assert standing(pool, node) == (1, pytest.approx(LEASE_SECONDS, abs=30))
    assert pool.summary(node).expired == (2 if after_seconds > LEASE_SECONDS else 0)


def test_a_group_held_until_it_is_stale_is_paid_costs_work_and_is_trained_on_all_the_same(pool):
    honest, holder = crowd(pool, 2)
    leases = pool.work(holder, 2).leases
    steps(pool, honest, 3, seconds=10)
    pool.ahead_seconds += 500
    for lease in leases:
        accepted(pool, holder, lease)
        steps(pool, honest, 1)
        assert standing(pool, holder)[0] == 1
    assert standing(pool, holder)[1] == pytest.approx(530, abs=30)
    assert "too late to be trained on" in pool.work(holder).idle_reason
    assert [result.pay > 0 for result in pool.results(holder)] == [True, True]
    steps(pool, honest, 2)
    for lease in leases:
        assert uses(pool, lease) == {holder.address: Use.STALE, honest.address: Use.TRAINED}


@one_database
def test_a_group_held_just_long_enough_to_be_passed_over_fares_the_same(pool):
    honest, holder = crowd(pool, 2)
    (held,), (rival,) = pool.work(holder).leases, pool.work(honest).leases
    for _ in range(2):
        (lease,) = pool.work(honest, held=[rival]).leases
        accepted(pool, honest, lease)
        train(pool)
    accepted(pool, honest, rival)
    pool.ahead_seconds += 500
    accepted(pool, holder, held)  # fresh, but the last step that may use it is full
    assert train(pool) == 3
    steps(pool, honest, 2)
    assert uses(pool, held) == {holder.address: Use.STALE, honest.address: Use.TRAINED}
    assert standing(pool, holder)[0] == 1


@one_database
@pytest.mark.parametrize(("tokens", "blamed"), [(3, True), (12, False)])
def test_a_long_group_gets_time_for_its_length_since_a_node_sends_its_short_ones_first(pool, tokens, blamed):
    other, node = crowd(pool, 2)
    for one in (other, node):
        steps(pool, one, 4, seconds=10)
    (lease,), window, started = pool.work(node).leases, standing(pool, node)[0], pool.ahead_seconds
    steps(pool, other, 3, seconds=10)
    pool.ahead_seconds = started + 2 * patience_seconds(pool)
    pool.call(node, messages.Submit(submission=pool.sign(node, lease, (5,) * (tokens - 1) + (0,))))
    pool.judge()
    steps(pool, other, 1)
    assert uses(pool, lease)[node.address] == Use.STALE
    assert (standing(pool, node)[0] < window) == blamed


@one_database
def test_late_work_that_is_still_trained_on_costs_nothing_and_is_not_repeated(pool):
    honest, slow = crowd(pool, 2)
    (lease,) = pool.work(slow).leases
    pool.ahead_seconds += 500
    steps(pool, honest, 2)
    accepted(pool, slow, lease)
    steps(pool, honest, 3)
    assert (uses(pool, lease), standing(pool, slow)) == ({slow.address: Use.TRAINED}, (3, 0))


@one_database
@pytest.mark.parametrize("fault", ["a burst of steps", "a slow validator", "a restart"])
def test_a_group_that_the_pool_lets_go_stale_costs_the_node_nothing(pool, fault):
    other, node = pool.add_node(), pool.add_node()
    (lease,) = pool.work(node).leases
    if fault == "a slow validator":
        pool.ahead_seconds += 500
        stuck, (validator,) = pool.submit(node, lease), pool.validators
        for step in (1, 2, 3):
            pool.submit(other)
            checks = pool.call(validator, messages.RequestJob(capacity=64, loaded_version=step - 1)).checks
            (check,) = (check for check in checks if check.submission.hash(pool.dev.chain.domain) != stuck)
            pool.call(validator, pool.report(validator, check))
            assert pool.batch(step).groups
            pool.announce(step)
        pool.judge()
    else:
        if fault == "a restart":
            pool.ahead_seconds += 500
            pool.restart()
        steps(pool, other, 3, seconds=20)
        accepted(pool, node, lease)
    steps(pool, other, 2)
    assert uses(pool, lease) == {node.address: Use.STALE, other.address: Use.TRAINED}
    assert standing(pool, node) == (3, 0)


@one_database
@pytest.mark.parametrize("drop", [None, one_byte, rejected])
def test_a_dropped_problem_goes_to_other_proven_nodes_but_not_for_ever(pool, drop):
    *proven, newcomer = crowd(pool, 3)
    for node in proven:
        steps(pool, node, 9)
    samplings = []
    for node in (proven * MAX_ATTEMPTS)[: MAX_ATTEMPTS + 1]:
        (lease,) = pool.work(node).leases
        samplings.append(lease.assignment.sampling)
        if drop:
            drop(pool, node, lease)
        else:
            pool.ahead_seconds += LEASE_SECONDS + 10
            pool.duties.keep_time()
        if len(samplings) == 1:
            for unfit in (newcomer, node):
                (other,) = pool.work(unfit).leases
                assert other.assignment.sampling.seed != samplings[0].seed
                accepted(pool, unfit, other)
                train(pool)
    assert [sampling == samplings[0] for sampling in samplings] == [True] * MAX_ATTEMPTS + [False]
