"""Groups of episodes in a pool, from the first lease to the batch."""

import struct
import threading
from itertools import compress

import pytest

from prime_common.environments import GraderFault
from prime_common.environments.tools.calling import ToolResult
from prime_common.protocol import messages
from prime_common.protocol.experts import ExpertFacts
from prime_common.protocol.leases import Terms, check_assignment
from prime_common.protocol.payload import max_payload_bytes, unpack_tokens
from prime_common.protocol.reasons import Outcome
from prime_orchestrator.api.reports.base import Page
from prime_orchestrator.api.reports.run import step_reports
from prime_orchestrator.episodes.stage import Stage
from prime_orchestrator.pay.outstanding import read_outstanding
from prime_orchestrator.store.database import count_rows, get_fact
from prime_orchestrator.store.tables import GameRow, GameState, NodeRow, SubmissionRow, WithheldRow
from prime_orchestrator.verdicts import games, queue, states
from prime_orchestrator.verdicts.results import reopen
from prime_trainer.learning.shares import read_samples
from prime_trainer.supply.pool import read_pages
from tests.orchestrator.conftest import one_database
from tests.support.episode_pool import SCRIPT, EpisodePool, episode_rules, logprob_of, turn_routes
from tests.support.restoring import Holder, backup_of, restore, settle

ACCEPT, REJECT, FRAUD = Outcome


@pytest.fixture
def make_pool(clean_stage, tmp_path, database_url):
    pools = []

    def make(replayed=True, terms=None, experts=None, **options):
        stage = clean_stage(rules=episode_rules(replayed, experts), **terms or {})
        pools.append(EpisodePool(stage, tmp_path, database_url, **options))
        return pools[-1]

    yield make
    for pool in pools:
        pool.database.close()


def take_batch(pool, step=1):
    class Line:
        def call_until(self, request, stop):
            return pool.call(pool.trainer, request)

    return read_pages(Line(), step, threading.Event())


def sampled_by_episode(group):
    mask = iter(group.mask)
    return [tuple(compress(tokens, [next(mask) for _ in tokens])) for tokens in map(unpack_tokens, group.packed)]


def assert_is_the_script(pool, group, leases):
    first, second, third = map(pool.says, leases)
    assert sampled_by_episode(group) == [first[0] + second[0] + third[0], first[1] + second[1]]
    tokens = [token for packed in group.packed for token in unpack_tokens(packed)]
    expected = tuple(logprob_of(token) if own else 0 for token, own in zip(tokens, group.mask, strict=True))
    assert struct.unpack(f"<{len(tokens)}f", group.logprobs) == expected
    assert group.task_rewards == (1, 0)


def same_turn(*leases):
    return len({(lease.assignment.sampling, lease.assignment.policy_hash) for lease in leases}) == 1


def window_of(pool, node):
    with pool.database.transaction() as db:
        return db.get_one(NodeRow, node.address).window


def test_each_position_of_a_mixtures_episode_is_trained_with_the_routes_of_the_turn_that_read_it_first(make_pool):
    pool = make_pool(experts=ExpertFacts(layers=1, count=256, chosen=1))
    leases = pool.play(pool.add_node()).values()
    pool.judge_all()
    (group,) = take_batch(pool).groups
    expected = [b"", b""]
    for lease in leases:
        for place, row in enumerate(pool.says(lease)):
            expected[place] += turn_routes(lease.assignment.sampling, place, row, 1)[len(expected[place]) :]
    assert [len(set(each)) for each in expected] == [3, 2]
    assert [sample.routes for sample in read_samples(group, "grpo", 261)] == expected


def test_a_member_may_send_a_mixtures_longest_routes_and_a_job_stops_at_its_size(make_pool, monkeypatch):
    pool = make_pool(experts=(experts := ExpertFacts(layers=1000, count=256, chosen=1)))
    played = pool.play(node := pool.add_node())
    longest = {"prompt_tokens": (5,) * pool.rules.max_context_tokens}
    sampling = next(iter(played.values())).assignment.sampling.model_copy(update=longest)
    assert pool.router.max_bytes(node.address) > 4 / 3 * max_payload_bytes(sampling, experts) > 2**21
    monkeypatch.setattr(queue, "JOB_BYTES", 1)
    assert sum(len(pool.job(validator).checks) for validator in pool.validators) == 1
    pool.judge_all()
    assert pool.outcomes(node) == dict.fromkeys(played, ACCEPT)


def test_a_group_is_checked_at_its_end_paid_for_its_own_tokens_and_trained_on_as_sampled(pool):
    node = pool.add_node()
    played = pool.play(node, turns=2)
    assert pool.next_check() is None
    played |= pool.play(node, pool.next_turn(node))
    leases = list(played.values())
    terms = Terms.of(pool.dev.chain.domain, pool.on_chain.id, pool.orchestrator.address, pool.rules)
    assert [check_assignment(lease, terms) for lease in leases] == [None] * 3
    assert len({lease.assignment.sampling.seed for lease in leases}) == 3
    jobs = [pool.call(each, messages.RequestJob(capacity=1)).checks for each in pool.validators]
    (checks,) = filter(None, jobs)
    assert [(it.receipt.submission_hash, it.turn.grades) for it in checks] == [
        (name, place == 2) for place, name in enumerate(played)
    ]

    validator = pool.validators[jobs.index(checks)]
    for check in reversed(checks):
        assert not take_batch(pool).groups
        pool.call(validator, pool.report(validator, check))
    batch = take_batch(pool)
    (group,) = batch.groups
    assert_is_the_script(pool, group, leases)
    # The tokenizer would join the first two letters of `calc`.
    spelt = pool.says(leases[0])[0]
    assert pool.scripted.tokenizer.encode(pool.scripted.spell(spelt)).ids != list(spelt)
    assert leases[2].assignment.sampling.prefixes[0][: len(spelt)] == spelt
    assert pool.earned_tokens(node) == pool.sampled_tokens(leases) == sum(group.mask) < len(group.mask) / 2
    assert settle(pool).total() == pool.rules.pay(sum(group.mask))
    assert window_of(pool, node) == 3

    means = {"mean_turns": 2.5, "mean_tool_calls": 1.5, "mean_tool_errors": 0.5}
    pool.announce(1)
    with pool.database.transaction() as db:
        (step,) = step_reports(db, Page(0, 9))
        assert not count_rows(db, GameRow.state == GameState.ENDED)
    assert batch.episode_means == step.model_dump(include=set(means)) == means
    assert (step.groups, step.mean_tokens) == ((group.submission_hash,), sum(group.mask) / 2)
    (shown,) = pool.call(pool.trainer, messages.RequestRollouts(step=1)).groups
    assert [episode.sampled for episode in shown.episodes] == sampled_by_episode(group)


@one_database
def test_a_group_takes_one_place_in_demand_and_in_the_window_whatever_its_stage(make_pool):
    pool = make_pool()
    node, other = pool.add_node(), pool.add_node()
    first = pool.lease(node)
    pool.conduct()
    second = pool.work(node, held=[first], capacity=8).leases[0]
    pool.submit(node, first)
    for stage in (lambda: None, pool.conduct):
        stage()
        assert not pool.work(other).leases
    assert set(pool.work(node).episodes) == {lease.assignment.sampling.episode for lease in (first, second)}
    turn = pool.work(node, held=[second], capacity=8).leases
    assert [lease.assignment.sampling.episode for lease in turn] == [first.assignment.sampling.episode]
    pool.submit(node, turn[0])
    pool.conduct()
    pool.submit(node, pool.work(node, held=[second]).leases[0])
    pool.conduct()
    assert not pool.work(other).leases
    assert "holds all the leases" in pool.work(node, held=[second]).idle_reason


@one_database
def test_the_answer_to_a_turn_wakes_the_duty_and_then_the_node(pool):
    node, woken = pool.add_node(), threading.Event()
    lease, tag = pool.lease(node), pool.context.news.tag(node.address)
    pool.conductor.wake = woken.set
    pool.submit(node, lease)
    assert woken.is_set()
    pool.conduct()
    assert pool.context.news.tag(node.address) != tag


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
    assert same_turn(pool.lease(heir), opening)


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
def test_a_verdict_on_one_turn_does_not_tell_whether_the_next_is_audited(make_pool, monkeypatch):
    pool, draws = make_pool(audit_share=0.5), iter([0.9, 0.1])
    monkeypatch.setattr("prime_orchestrator.verdicts.intake._random.random", lambda: next(draws))
    node = pool.add_node()
    played = pool.play(node, turns=1)
    with pool.database.transaction() as db:
        states.release(db.get_one(SubmissionRow, *played))
    played |= pool.play(node, pool.next_turn(node))
    with pool.database.transaction() as db:
        assert [db.get_one(SubmissionRow, name).audited for name in played] == [False, True, True]


@one_database
def test_turns_that_wait_behind_a_slow_one_are_no_faults_and_its_calls_end_with_its_group(make_pool, monkeypatch):
    pool, calls, called, over = make_pool(episode_threads=1), [], threading.Event(), threading.Event()

    def call_tool(*arguments):
        calls.append(arguments)
        called.set()
        assert over.wait(60)
        return ToolResult("7")

    monkeypatch.setattr("prime_common.environments.tools.environment.call_tool", call_tool)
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
def test_a_tool_that_hangs_or_raises_holds_up_only_its_own_group(make_pool):
    pool = make_pool(tools=("calculator", "python"))
    stuck, other = pool.add_node(), pool.add_node()
    hanging, quick, answered = pool.lease(stuck), pool.lease(other), threading.Event()
    calls = [tuple(pool.scripted.say(f"python({code!r})")) for code in ("while True: pass", "raise OSError")]
    pool.call(stuck, messages.Submit(submission=pool.sign(stuck, hanging, calls)))
    pool.conductor.conduct_episodes()
    pool.conductor.wake = answered.set
    pool.call(other, messages.Submit(submission=pool.sign(other, quick, [tuple(pool.scripted.say("7"))] * 2)))
    answered.clear()
    pool.conductor.conduct_episodes()
    assert answered.wait(30) and pool.next_check()[1].submission.lease == quick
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
