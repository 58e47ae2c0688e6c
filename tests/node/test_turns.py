# ruff: noqa: F811
"""A worker in a run with episodes, with the real engine."""

import time
from bisect import bisect_left

import pytest

from prime_common.policy import Policy, replay
from prime_common.protocol.episode import EpisodeRules
from prime_common.protocol.reasons import Outcome, Reason
from prime_node.machine.capacity import guess_shape, memory_check
from prime_node.state.activity import State
from tests.node.test_defence import finding, is_appealed
from tests.support.chain import make_rules
from tests.support.engines import Recording
from tests.support.scripted_pool import Worker, make_pool  # noqa: F401
from tests.support.tiny import cached_tiny_model
from tests.support.turn_pool import TurnPool
from tests.support.waiting import eventually


@pytest.fixture
def pool(make_pool):
    return make_pool(kind=TurnPool)


@pytest.fixture
def worker(pool):
    return Worker(pool)


def assert_sampled_from_the_base_model(pool, submissions):
    policy = Policy(cached_tiny_model())
    for submission in submissions:
        rows = replay(policy, submission.assignment.sampling, pool.completions(submission))
        assert max(gap for row in rows for gap in row.gaps) < 1e-3


def test_turns_go_on_from_the_kept_cache_which_is_freed_at_the_end_and_a_turn_can_be_appealed(pool, worker):
    engine, pool.stepping, pool.wanted = Recording(), False, 1
    with worker.running(engine_factory=engine):
        (turns,) = eventually(lambda: pool.played).values()
        kept = engine.decoding.kept
        assert kept.tokens
        take, found = kept.take, []
        kept.take = lambda *key: found.append(take(*key)) or found[-1]
        pool.step_on()
        eventually(lambda: len(turns) == 3 and not kept.tokens)
        assert len(found) >= 2 and all(found)
        case_id = pool.accuse(turns[1])
        eventually(is_appealed(pool, case_id))
        assert finding(worker, case_id).replay == "disagrees"
    assert_sampled_from_the_base_model(pool, turns)


def test_turns_that_were_built_on_the_nodes_own_refused_one_are_no_debt_of_the_pools(pool, worker):
    validator, pool.wanted = pool.dev.add_validator(pool.operator, pool.pool), 2

    def take_back(turn, refused):
        with pool._lock:
            pool.decide(turn, Outcome.REJECT, reason=Reason.UNCHECKED, signed=False)
            results = pool.results[worker.address]
            results[-1] = results[-1].model_copy(update={"follows": refused.hash(pool.chain.domain)})

    with worker.running():
        eventually(lambda: worker.read(lambda ledger: ledger.totals().accept == 6))
        (first, second, third), (*_, unrelated) = pool.played.values()
        pool.decide(second, Outcome.REJECT, validator, Reason.TOPLOC_MISMATCH)
        for turn in (third, first, unrelated):
            take_back(turn, second)
        pool.tell()
        eventually(lambda: worker.read(lambda ledger: ledger.totals().reject == 4))
    names = [turn.hash(pool.chain.domain) for turn in (second, third, first, unrelated)]
    assert worker.read(lambda ledger: [bool(ledger.owed_for(name)) for name in names]) == [False, False, True, True]


def test_a_full_node_still_takes_its_next_turns_and_then_a_new_group(pool, worker, monkeypatch):
    monkeypatch.setattr("prime_node.work.hand.groups_in_time", lambda *_: 1)
    engine, pool.wanted = Recording(), 2
    with worker.running(engine_factory=engine):
        eventually(lambda: len(pool.submissions) == 6)
    assert [bool(sampling.prefixes) for sampling in engine.started] == [False, True, True] * 2
    assert any(request.only_turns for request in pool.asked)


@pytest.mark.parametrize("state", [State.UNPAID, State.FINISHED])
def test_a_node_that_must_stop_finishes_its_episodes_within_the_rules_and_begins_none(pool, worker, monkeypatch, state):
    pool.stepping, pool.wanted, pool.turns = False, 1, 100
    with worker.running():
        (turns,) = eventually(lambda: pool.played).values()
        monkeypatch.setattr("prime_node.stake.Stake.obstacle", lambda _: (state, "It must stop."))
        worker.reaches(state)
        pool.tell()
        eventually(lambda: pool.asked[-1].only_turns)
        pool.deal(worker.address)
        pool.step_on()
        eventually(lambda: len(turns) == pool.rules.episodes.max_turns)
        time.sleep(0.5)
    assert len(pool.submissions) == pool.rules.episodes.max_turns


def test_a_turn_that_another_node_left_runs_on_its_own_version_which_this_node_never_heard_of(pool, worker):
    old = pool.policy
    for _ in range(2):
        pool.publish()
    left = pool.sampling.model_copy(update={"group_size": 2, "prefixes": ((20, 21), (22,))})
    with worker.running():
        worker.reaches("idle")
        lease = pool.deal(worker.address, sampling=left, policy_version=0, policy_hash=old.hash)
        eventually(lambda: len(pool.submissions) == 3)
        pool.deal(worker.address)
        eventually(lambda: len(pool.submissions) == 6)
    assert [one.assignment.policy_version for one in pool.submissions.values()] == [0, 0, 0, 2, 2, 2]
    assert_sampled_from_the_base_model(pool, pool.played[lease.assignment.sampling.episode])


def test_a_restarted_node_goes_on_with_its_episode(pool, worker):
    pool.stepping, pool.wanted = False, 1
    with worker.running():
        (turns,) = eventually(lambda: pool.played).values()
    pool.step_on()
    with worker.running():
        eventually(lambda: len(turns) == 3)
    assert_sampled_from_the_base_model(pool, turns)


def test_the_memory_check_counts_an_episodes_context_and_its_kept_cache():
    single = make_rules(group_size=64, max_prompt_tokens=1000, max_tokens=1000)
    shape = guess_shape(single.model)

    def least_bytes(rules):
        return bisect_left(range(2**40), True, key=lambda size: memory_check(rules, shape, [], size).ok)

    long = single.model_copy(update={"episodes": EpisodeRules(max_turns=4, max_tokens=5000)})
    assert least_bytes(long) - least_bytes(single) == 64 * (4000 + 6000) * shape.cache_bytes_per_token("cpu")
