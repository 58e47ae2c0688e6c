"""Groups of episodes in a pool, from the first lease to the batch."""

import threading

from prime_common.protocol import messages
from prime_common.protocol.experts import ExpertFacts
from prime_common.protocol.leases import Terms, check_assignment
from prime_common.protocol.payload import max_payload_bytes
from prime_common.protocol.reasons import Outcome
from prime_orchestrator.api.reports.base import Page
from prime_orchestrator.api.reports.run import step_reports
from prime_orchestrator.store.database import count_rows
from prime_orchestrator.store.tables import GameRow, GameState
from prime_orchestrator.verdicts import queue
from prime_trainer.learning.shares import read_samples
from tests.orchestrator.conftest import one_database
from tests.support.episode_checks import assert_is_the_script, sampled_by_episode, take_batch, window_of
from tests.support.episode_pool import turn_routes
from tests.support.restoring import settle

ACCEPT, REJECT, FRAUD = Outcome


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
    assert 0 < checks[-1].grade_seconds < pool.settings.check_seconds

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
    woken.clear()
    pool.conduct()
    assert woken.wait(30) and pool.context.news.tag(node.address) != tag
