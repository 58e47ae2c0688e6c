"""Groups of episodes whose turns are dropped, refused, disputed or stale."""

import numpy
import pytest

from prime_common.protocol import messages
from prime_common.protocol.payload import pack_logprobs
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.signing import hash_bytes
from prime_common.protocol.verdict import sign_verdict
from prime_orchestrator.cases import breaker
from prime_orchestrator.store.database import count_rows
from prime_orchestrator.store.tables import NodeRow, SubmissionRow, WithheldRow
from prime_orchestrator.verdicts import queue, results, states
from prime_orchestrator.verdicts.doubt import ACCEPTS_TO_CLEAR, begin_doubt
from prime_orchestrator.verdicts.results import reopen
from tests.orchestrator.conftest import one_database
from tests.support.episode_checks import assert_is_the_script, same_turn, take_batch, window_of
from tests.support.episode_pool import SCRIPT
from tests.support.restoring import settle

ACCEPT, REJECT, FRAUD = Outcome


@pytest.mark.parametrize("how", ["drops", "spoils"])
def test_a_turn_that_a_node_leaves_goes_to_another_as_it_was(pool, how):
    quitter, newcomer, heir = pool.proven_node(), pool.add_node(), pool.proven_node()
    played = pool.play(quitter, turns=1)
    left = pool.next_turn(quitter)
    if how == "drops":
        pool.ahead_seconds += pool.settings.lease_seconds + 2
        pool.duties.keep_time()
    else:
        pool.call(quitter, messages.Submit(submission=pool.sign(quitter, left, [(1, 2), (3, 4)])))
    assert window_of(pool, quitter) == 2 and pool.next_turn(quitter) is None
    pool.judge_all()
    assert not same_turn(pool.lease(newcomer), left)
    taken = pool.lease(heir)
    assert same_turn(taken, left)
    rest = pool.play(heir, taken)
    pool.judge_all()
    assert_is_the_script(pool, take_batch(pool).groups[0], [*played.values(), *rest.values()])
    assert pool.earned_tokens(quitter) == pool.sampled_tokens(played.values())
    assert pool.earned_tokens(heir) == pool.sampled_tokens(rest.values())


@pytest.mark.parametrize(("verdict", "last_first"), [(FRAUD, False), (REJECT, False), (REJECT, True)])
def test_an_edit_in_a_middle_turn_earns_nothing_from_there_on_and_is_played_again(pool, verdict, last_first):
    cheat, heir = pool.proven_node(), pool.proven_node()
    pool.script = (SCRIPT[0], ("calc(N + 0)", "N"), SCRIPT[2])
    played = pool.play(cheat)
    (first, edited, last), pool.script = played, SCRIPT
    if last_first:
        validator, _ = pool.next_check()
        pool.call(validator, pool.report(validator, pool.job(validator).checks[-1]))
        assert pool.outcomes(cheat) == {last: ACCEPT}
    pool.judge_all(lambda _, name: verdict if name == edited else ACCEPT)
    assert pool.outcomes(cheat) == {first: ACCEPT, edited: verdict, last: REJECT}
    told = pool.results(cheat)[-1]
    assert (told.submission_hash, told.follows) == (last, edited)
    with pool.database.transaction() as db:  # the node is told of both again, once it may have the fraud votes
        assert count_rows(db, WithheldRow.submission == edited) == 2 * (verdict is FRAUD)
    assert pool.earned_tokens(cheat) == pool.sampled_tokens([played[first]])
    assert not take_batch(pool).groups

    again = pool.lease(heir)
    assert same_turn(again, played[edited])
    rest = pool.play(heir, again)
    pool.judge_all()
    assert_is_the_script(pool, take_batch(pool).groups[0], [played[first], *rest.values()])
    shown = pool.call(pool.trainer, messages.RequestRollouts(step=1)).groups
    assert [(it.node, it.outcome) for it in shown] == [(cheat.address, verdict), (heir.address, ACCEPT)]


@one_database
def test_no_other_node_builds_on_a_turn_before_it_is_accepted(pool):
    quitter, early, heir = pool.proven_node(), pool.proven_node(), pool.proven_node()
    pool.play(quitter, turns=1)
    left = pool.next_turn(quitter)
    pool.ahead_seconds += pool.settings.lease_seconds + 2
    pool.duties.keep_time()
    assert not same_turn(pool.lease(early), left)
    pool.judge_all()
    assert same_turn(pool.lease(heir), left)


@one_database
def test_another_node_is_paid_for_turns_that_it_built_on_what_a_recheck_calls_fraud(pool):
    owner = pool.dev.funded_key()
    cheat, heir = pool.proven_node(owner), pool.proven_node(owner)
    ((forged, opening),) = pool.play(cheat, turns=1).items()
    pool.ahead_seconds += pool.settings.lease_seconds + 2
    pool.duties.keep_time()
    pool.judge_all()
    built = pool.play(heir, turns=1)
    pending = pool.next_turn(heir)
    with pool.database.transaction() as db:  # as when its validator is barred
        (row := db.get_one(SubmissionRow, forged)).votes = []
        reopen(db, row)
    pool.judge_all(lambda _, name: FRAUD if name == forged else ACCEPT)
    built[pool.submit(heir, pending)] = pending
    pool.judge_all()
    assert pool.outcomes(cheat) == {forged: FRAUD} and pool.outcomes(heir) == dict.fromkeys(built, ACCEPT)
    assert not take_batch(pool).groups
    assert_waits_for_newer_weights(pool, heir, opening)


def assert_waits_for_newer_weights(pool, node, opening):
    sampling, leases = opening.assignment.sampling, []
    for step in (1, 2):
        leases += pool.play(node).values()
        pool.judge_all()
        assert take_batch(pool, step).groups
        pool.announce(step)
    assert sampling.episode not in {lease.assignment.sampling.episode for lease in leases}
    again = pool.lease(node).assignment
    assert (again.sampling, again.policy_version) == (sampling, 2)


@one_database
def test_turns_that_are_paid_after_a_disputed_one_are_not_leased_again(make_pool):
    pool = make_pool(audit_share=1)
    node, sibling = pool.proven_node(), pool.proven_node()
    played = pool.play(node)
    first, *later = played
    pool.judge_all(lambda validator, name: REJECT if (validator, name) == (pool.validators[0], first) else ACCEPT)
    assert pool.outcomes(node) == {first: REJECT} | dict.fromkeys(later, ACCEPT)
    assert_waits_for_newer_weights(pool, sibling, played[first])


@one_database
def test_a_node_in_doubt_is_cleared_by_groups_and_not_by_turns(pool):
    node = pool.add_node()
    with pool.database.transaction() as db:
        begin_doubt(db.get_one(NodeRow, node.address), 0)
    assert len(pool.play(node)) == 3
    pool.judge_all()
    with pool.database.transaction() as db:
        assert db.get_one(NodeRow, node.address).accepts_to_clear == ACCEPTS_TO_CLEAR - 1


def test_nodes_with_many_turns_and_few_groups_do_not_dilute_the_breaker(make_pool, monkeypatch):
    pool = make_pool(run={"groups_per_step": 9})
    monkeypatch.setattr(results, "CLEAN_HISTORY_GROUPS", 2)
    monkeypatch.setattr(breaker, "_BREAKER_MIN_OWNERS", 1)
    monkeypatch.setattr(breaker, "_BREAKER_SHARE", 1)
    old = pool.proven_node()
    for node in (old, old, pool.proven_node(), pool.proven_node()):
        pool.play(node)
        pool.judge_all()
    played = pool.play(old)
    pool.judge_all(lambda _, name: FRAUD if name in played else ACCEPT)
    with pool.database.transaction() as db:
        assert breaker.breaker_tripped(db, pool.context.clock())


@one_database
def test_a_check_says_how_long_it_has_waited_in_its_validators_hand(pool):
    pool.play(pool.add_node())
    validator, _ = pool.next_check()
    pool.ahead_seconds += 20
    assert 20 <= pool.job(validator).checks[-1].waited_seconds < pool.settings.check_seconds


@one_database
@pytest.mark.parametrize("settled", [False, True])
def test_a_group_is_not_trained_on_once_the_only_validator_that_graded_it_is_barred(make_pool, settled):
    pool = make_pool(audit_share=1)
    pool.play(pool.add_node())
    sound, failing = pool.validators
    while found := pool.next_check():
        changes = {"environment_error": "It differs."} if found[0] == failing else {}
        pool.call(found[0], pool.report(*found, **changes))
    if settled:
        assert settle(pool)
    with pool.database.transaction() as db:
        assert count_rows(db, states.IS_UNUSED & SubmissionRow.has_signal) == 1
        queue._bar(db, queue.validator_row(db, sound.address))
    assert not take_batch(pool).groups


@one_database
def test_the_trainer_gets_no_log_probabilities_of_a_barred_validator_from_settled_turns(make_pool):
    pool = make_pool(audit_share=1)
    played = pool.play(pool.add_node())
    liar, _ = pool.next_check()
    for check in pool.job(liar).checks:
        report = pool.report(liar, check)
        logprobs = pack_logprobs((numpy.frombuffer(report.logprobs, "<f4") - 2**-12).tolist())  # within honest noise
        verdict = report.verdict.verdict.model_copy(update={"logprobs_hash": hash_bytes(logprobs)})
        signed = sign_verdict(liar, pool.dev.chain.domain, verdict)
        pool.call(liar, messages.ReportVerdict(verdict=signed, logprobs=logprobs))
    pool.judge_all()
    assert settle(pool)
    with pool.database.transaction() as db:
        queue._bar(db, queue.validator_row(db, liar.address))
    assert_is_the_script(pool, take_batch(pool).groups[0], played.values())


@one_database
def test_a_group_is_not_trained_on_while_one_of_its_turns_is_checked_again(pool):
    first, second = pool.proven_node(), pool.proven_node()
    pool.play(first, turns=1)
    pool.ahead_seconds += pool.settings.lease_seconds + 2
    pool.duties.keep_time()
    pool.judge_all()
    pool.play(second)
    pool.judge_all()
    pool.play(first, turns=1)
    pool.order("ban", first.address)
    pool.submit(first, pool.next_turn(first))
    pool.conduct()
    pool.judge(FRAUD)
    assert not take_batch(pool).groups
    pool.judge_all()
    assert take_batch(pool).groups


def test_the_weights_never_change_within_an_episode(pool):
    slow, quick = pool.proven_node(), pool.proven_node()
    opening = pool.lease(slow)

    def take_step(step):
        pool.play(quick)
        pool.judge_all()
        assert take_batch(pool, step).groups
        pool.announce(step)

    take_step(1)
    first = pool.submit(slow, opening)
    pool.conduct()
    work = pool.work(slow, capacity=4)
    (turn,) = work.leases
    assert (work.policy.version, turn.assignment.policy_version, work.older[0].version) == (1, 0, 0)
    assert "once its groups of episodes have ended" in pool.work(slow, held=[turn]).idle_reason

    take_step(2)
    again = pool.lease(quick)
    assert again.assignment.sampling == opening.assignment.sampling and again.assignment.policy_version == 2
    late = pool.submit(slow, turn)
    assert pool.next_turn(slow) is None
    played = pool.play(quick, again)
    pool.judge_all()
    assert pool.outcomes(slow) == {first: ACCEPT, late: ACCEPT}
    (group,) = take_batch(pool, 3).groups
    assert_is_the_script(pool, group, played.values())
    assert group.policy_version == 2 and [*played.values()][1].assignment.sampling == turn.assignment.sampling


@one_database
def test_a_group_whose_verdicts_come_too_late_is_paid_and_starts_again(pool):
    slow, quick = pool.proven_node(), pool.proven_node()
    played = pool.play(slow)
    with pool.database.transaction() as db:
        for name in played:
            db.get_one(SubmissionRow, name).not_before = pool.context.clock() + 10
    for step in (1, 2, 3):
        pool.play(quick)
        pool.ahead_seconds += 11 * (step == 3)
        pool.judge_all()
        assert take_batch(pool, step).groups[0].submission_hash not in played
        pool.announce(step)
    assert pool.earned_tokens(slow) == pool.sampled_tokens(played.values())
    again = pool.lease(quick).assignment
    assert (again.sampling, again.policy_version) == (next(iter(played.values())).assignment.sampling, 3)


@one_database
@pytest.mark.parametrize(("before", "audited"), [(1, [False, True, False]), (2, [False, False, True])])
def test_a_verdict_on_one_turn_does_not_tell_whether_a_later_one_is_audited(make_pool, monkeypatch, before, audited):
    pool, draws = make_pool(audit_share=0.5), iter([0.9, 0.1, 0.9])
    monkeypatch.setattr("prime_orchestrator.verdicts.intake._random.random", lambda: next(draws))
    node = pool.add_node()
    played = pool.play(node, turns=before)
    with pool.database.transaction() as db:
        states.release(db.get_one(SubmissionRow, next(iter(played))))
    played |= pool.play(node, pool.next_turn(node))
    with pool.database.transaction() as db:
        assert [db.get_one(SubmissionRow, name).audited for name in played] == audited
