"""Groups of episodes through kills, restores, a failing environment and the end of a run."""

import threading

import pytest

from prime_common.environments import GraderFault
from prime_common.environments.tools.calling import ToolResult, call_tool
from prime_common.protocol import messages
from prime_common.protocol.reasons import Outcome
from prime_orchestrator.episodes.stage import Stage
from prime_orchestrator.pay.outstanding import read_outstanding
from prime_orchestrator.store.database import get_fact
from prime_orchestrator.store.tables import NodeRow
from prime_orchestrator.verdicts import games
from tests.orchestrator.conftest import one_database
from tests.support.episode_checks import assert_is_the_script, same_turn, take_batch, window_of
from tests.support.episode_pool import SCRIPT
from tests.support.restoring import Holder, backup_of, restore, settle
from tests.support.waiting import eventually

ACCEPT, REJECT, FRAUD = Outcome


def test_a_group_survives_a_kill_of_the_orchestrator_or_the_worker_at_every_stage(pool):
    node, leases = pool.add_node(), []
    pool.conduct()
    for _ in SCRIPT:
        pool.restart()
        leases.append(pool.work(node).leases[0])
        pool.restart()
        assert pool.work(node).leases == (leases[-1],)
        pool.submit(node, leases[-1])
        pool.restart()
        pool.conduct()
    pool.restart()
    pool.judge_all()
    pool.restart()
    assert_is_the_script(pool, take_batch(pool).groups[0], leases)


@pytest.mark.parametrize("turns_in_backup", [0, 1])
def test_after_a_restore_every_turn_is_paid_once_and_the_run_goes_on(pool, turns_in_backup):
    node, leases = Holder(pool), []
    for number in range(3):
        if number == turns_in_backup:
            pool.conduct()
            backup = backup_of(pool)
        leases.append(pool.lease(node.key))
        node.submit(leases[-1])
    pool.conduct()
    pool.judge_all()
    node.beat()
    restore(pool, backup)
    node.reclaim_all()
    pool.conduct()
    pool.judge_all()
    assert pool.earned_tokens(node.key) == pool.sampled_tokens(leases)
    assert not take_batch(pool).groups
    fresh = pool.play(node.key)
    assert not {it.assignment.sampling.seed for it in leases} & {it.assignment.sampling.seed for it in fresh.values()}
    pool.judge_all()
    assert_is_the_script(pool, take_batch(pool).groups[0], fresh.values())


@one_database
def test_a_turn_that_is_leased_again_after_a_restore_cannot_be_answered_with_the_lost_one(pool):
    node = pool.add_node()
    pool.submit(node, pool.lease(node))
    backup = backup_of(pool)
    lost = pool.next_turn(node).assignment.sampling
    restore(pool, backup)
    again = pool.next_turn(node).assignment.sampling
    assert again.prefixes == lost.prefixes and again.seed != lost.seed


@one_database
def test_a_turn_that_waited_in_the_backup_is_not_leased_again_once_its_lost_work_is_back(pool):
    quitter, node, sibling = pool.proven_node(), Holder(pool), pool.proven_node()
    with pool.database.transaction() as db:
        db.get_one(NodeRow, node.key.address).window = 4
    left = pool.lease(quitter)
    pool.ahead_seconds += pool.settings.lease_seconds + 2
    pool.duties.keep_time()
    backup = backup_of(pool)
    name = node.submit(lost := pool.lease(node.key))
    assert same_turn(lost, left)
    restore(pool, backup)
    node.reclaim(name)
    assert not same_turn(pool.lease(sibling), left)


@one_database
def test_a_turn_whose_lease_expired_in_a_restore_is_not_leased_again_once_its_lost_work_is_back(pool):
    node, sibling = Holder(pool), pool.proven_node()
    lost = pool.lease(node.key)
    backup, name = backup_of(pool), node.submit(lost)
    pool.ahead_seconds += pool.settings.lease_seconds + 2
    restore(pool, backup)
    pool.duties.keep_time()
    node.reclaim(name)
    assert not same_turn(pool.lease(sibling), lost)


@one_database
def test_a_late_turn_that_a_restore_lost_does_not_end_the_group_that_another_node_took_over(pool):
    node, heir = Holder(pool), pool.proven_node()
    left = pool.lease(node.key)
    pool.ahead_seconds += pool.settings.lease_seconds + 2
    pool.duties.keep_time()
    played = pool.play(heir)
    assert same_turn(next(iter(played.values())), left)
    backup, name = backup_of(pool), node.submit(left)
    restore(pool, backup)
    node.reclaim(name)
    pool.judge_all()
    assert pool.outcomes(node.key) == {name: REJECT}
    (group,) = take_batch(pool).groups
    assert_is_the_script(pool, group, played.values())


@one_database
def test_turns_that_wait_behind_a_slow_one_are_no_faults_and_its_calls_end_with_its_group(make_pool, monkeypatch):
    pool, calls, called, over = make_pool(episode_threads=1), [], threading.Event(), threading.Event()

    def answer_late(*arguments):
        calls.append(arguments)
        called.set()
        assert over.wait(60)
        return ToolResult("7")

    monkeypatch.setattr("prime_common.environments.tools.environment.call_tool", answer_late)
    for node, lease in [(node, pool.lease(node)) for node in (pool.add_node(), pool.add_node())]:
        pool.submit(node, lease)
    pool.conductor.conduct_episodes()
    assert called.wait(30)
    pool.ahead_seconds += pool.settings.lease_seconds + 1
    pool.conductor.conduct_episodes()
    over.set()
    pool.conduct()
    pool.judge_all()
    with pool.database.transaction() as db:
        assert (get_fact(db, "environment_faults"), len(calls)) == (1, 1)


@one_database
def test_a_tool_that_hangs_or_raises_holds_up_only_its_own_group(make_pool, monkeypatch):
    pool, called, other_is_done = make_pool(tools=("calculator", "python")), threading.Event(), threading.Event()

    def outlast_the_other(*arguments):
        called.set()
        assert other_is_done.wait(60)
        return call_tool(*arguments)

    monkeypatch.setattr("prime_common.environments.tools.environment.call_tool", outlast_the_other)
    stuck, other = pool.add_node(), pool.add_node()
    hanging, quick = pool.lease(stuck), pool.lease(other)
    calls = [tuple(pool.scripted.say(f"python({code!r})")) for code in ("while True: pass", "raise OSError")]
    pool.call(stuck, messages.Submit(submission=pool.sign(stuck, hanging, calls)))
    pool.conductor.conduct_episodes()
    assert called.wait(30)
    pool.call(other, messages.Submit(submission=pool.sign(other, quick, [tuple(pool.scripted.say("7"))] * 2)))
    pool.conductor.conduct_episodes()
    assert eventually(pool.next_check)[1].submission.lease == quick
    other_is_done.set()
    hung, raised = map(pool.scripted.spell, pool.next_turn(stuck).assignment.sampling.prefixes)
    assert "ran for over 1 s" in hung and "Error: OSError" in raised


@one_database
def test_an_environment_that_never_answers_is_named_and_costs_the_node_nothing(make_pool, monkeypatch):
    pool, over = make_pool(stall_seconds=10), threading.Event()
    node = pool.add_node()
    name = pool.submit(node, pool.lease(node))
    monkeypatch.setattr(Stage, "answer", lambda *_: over.wait(60) and None)
    pool.ahead_seconds += 20
    pool.conductor.conduct_episodes()
    pool.duties.monitor.observe()
    assert [cause.code for cause in pool.duties.monitor.answer().causes] == ["waiting-for-environment"]
    pool.ahead_seconds += pool.settings.lease_seconds
    pool.conductor.conduct_episodes()
    pool.judge_all()
    over.set()
    pool.conduct()
    assert (pool.outcomes(node), window_of(pool, node), pool.next_turn(node)) == ({name: ACCEPT}, 2, None)


def break_sessions(monkeypatch):
    def step(*_):
        raise GraderFault("It quotes /a/secret.")

    monkeypatch.setattr("prime_common.environments.tools.environment._ToolSession.step", step)


@one_database
@pytest.mark.parametrize("where", ["orchestrator", "validator"])
def test_a_failing_environment_pays_its_turns_and_halts_the_run_only_if_it_keeps_failing(pool, monkeypatch, where):
    monkeypatch.setattr(games, "FAULTS_TO_HALT", 2)
    node, leases = pool.add_node(), []
    if where == "orchestrator":
        break_sessions(monkeypatch)
    for _ in range(2):
        assert not pool.status().stop_reason
        leases += pool.play(node).values()
        while pool.next_check():
            pool.judge(environment_error="It gave two different responses.")
    batch = take_batch(pool)
    assert "environment keeps failing" in batch.stop_reason and "secret" not in batch.stop_reason
    assert bool(batch.ungraded.episodes) == (where == "validator") and not batch.groups
    assert pool.earned_tokens(node) == pool.sampled_tokens(leases)
    assert "its environment failed" in pool.work(node).idle_reason
    monkeypatch.undo()
    pool.order("resume")
    pool.play(node)
    pool.judge_all()
    assert take_batch(pool).task_reward == 0.5


@one_database
def test_a_forged_turn_that_breaks_the_environment_neither_halts_the_run_nor_removes_its_group(pool, monkeypatch):
    monkeypatch.setattr(games, "FAULTS_TO_HALT", 1)
    cheat, heir = pool.proven_node(), pool.proven_node()
    break_sessions(monkeypatch)
    (forged,) = pool.play(cheat).values()
    pool.judge_all(lambda *_: FRAUD)
    assert not pool.status().stop_reason and same_turn(pool.lease(heir), forged)


@one_database
def test_an_environment_that_can_begin_nothing_is_a_failing_duty_until_it_recovers(pool, monkeypatch):
    def start(*_):
        raise GraderFault("It is down.")

    node = pool.add_node()
    monkeypatch.setattr("prime_common.runtime.retrying.Backoff.delay", lambda _: 0)
    with monkeypatch.context() as patch:
        patch.setattr(pool.environment, "start", start)
        with pytest.raises(GraderFault, match="is down"):
            pool.conduct()
        pool.conductor.wait(30)
    with pytest.raises(GraderFault):
        pool.conductor.conduct_episodes()
    pool.conductor.wait(30)
    assert pool.lease(node)


@one_database
def test_where_the_environment_is_not_replayed_the_check_has_the_operators_rewards(make_pool):
    pool = make_pool(replayed=False)
    played = pool.play(pool.add_node())
    assert pool.job(pool.next_check()[0]).checks[-1].turn.scores.rewards == (1, 0)
    pool.judge_all()
    assert_is_the_script(pool, take_batch(pool).groups[0], played.values())


@one_database
def test_the_turns_of_a_silent_node_get_their_verdicts_and_its_group_can_still_end(pool, silence):
    node = pool.add_node()
    played = pool.play(node, turns=1)
    silence(100)
    pool.conduct()
    pool.judge_all()
    assert pool.outcomes(node) == dict.fromkeys(played, ACCEPT)
    played |= pool.play(node)
    pool.judge_all()
    assert_is_the_script(pool, take_batch(pool).groups[0], played.values())


@one_database
def test_at_the_end_of_the_run_unfinished_groups_are_paid_and_nothing_stays_owed(make_pool):
    pool = make_pool(run={"groups_per_step": 1, "steps": 2})
    slow, quick = pool.add_node(), pool.add_node()
    played = pool.play(slow, turns=1)
    pending = pool.next_turn(slow)
    pool.ahead_seconds += 50  # so that its place in the demand goes to another
    for step in (1, 2):
        pool.play(quick)
        pool.judge_all()
        assert take_batch(pool, step).groups
    played |= pool.play(slow, pending)
    pool.judge_all()
    assert len(played) == 2 and pool.earned_tokens(slow) == pool.sampled_tokens(played.values())
    settle(pool)
    pool.ahead_seconds += pool.settings.keep_payload_seconds
    pool.announce(1)
    pool.announce(2, checkpoint_step=2)
    pool.follow_cases()
    pool.duties.prune()
    with pool.database.transaction() as db:
        assert read_outstanding(db, pool.context).nothing_owed
    assert not list(pool.context.run.groups.folder.iterdir())


@one_database
def test_a_next_turn_waits_for_escrow_and_then_goes_on(make_pool):
    pool = make_pool(terms={"escrow": (2 * 32 + 10) * 10**15})
    node = pool.add_node()
    played = pool.play(node)
    assert len(played) == 1 and "escrow" in pool.work(node).idle_reason
    pool.judge_all()
    assert pool.outcomes(node) == dict.fromkeys(played, ACCEPT)
    pool.dev.chain.fund_pool(pool.operator, pool.on_chain.id, 10**18)
    pool.duties.read_chain()
    played |= pool.play(node)
    pool.judge_all()
    assert_is_the_script(pool, take_batch(pool).groups[0], played.values())
