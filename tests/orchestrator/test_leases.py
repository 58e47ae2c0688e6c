from collections import Counter

import pytest

from prime_common.p2p.frames import Refused
from prime_common.protocol import messages
from prime_common.protocol.group import Problem
from prime_common.protocol.messages import RefusalCode
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.work import sign_submission
from prime_contracts.errors import ChainUnavailable
from prime_orchestrator.members import membership
from prime_orchestrator.store.tables import LeaseRow
from tests.support.chain import new_key


def refusal(pool, key, request):
    with pytest.raises(Refused) as caught:
        pool.call(key, request)
    return caught.value


def test_only_the_chain_admits_a_peer_and_only_to_its_own_role(pool):
    stranger, node = new_key(), pool.add_node()
    assert pool.call(stranger, messages.GetRules()).rules == pool.rules
    assert refusal(pool, stranger, messages.RequestWork(capacity=1)).code is RefusalCode.NOT_ADMITTED
    assert refusal(pool, node, messages.RequestJob()).code is RefusalCode.NOT_ADMITTED
    assert refusal(pool, node, messages.RequestBatch(step=1)).code is RefusalCode.INVALID
    assert pool.router.max_bytes(stranger.address) < pool.router.max_bytes(node.address)
    (lease,) = pool.work(node).leases
    assert lease.signer(pool.dev.chain.domain) == pool.operator.address
    assert (lease.assignment.node, lease.assignment.run_hash) == (node.address, pool.on_chain.run_hash)


def test_an_unreadable_chain_is_never_taken_for_no_stake(pool, monkeypatch):
    node = pool.add_node()
    (lease,) = pool.work(node).leases

    def fail(*_):
        raise ChainUnavailable("down")

    monkeypatch.setattr(pool.dev.chain, "nodes", fail)
    with pytest.raises(ChainUnavailable):
        pool.duties.read_chain()
    monkeypatch.setattr(membership.Members, "stale", True)
    assert refusal(pool, new_key(), messages.Heartbeat()).code is RefusalCode.UNAVAILABLE
    assert "cannot read the chain" in pool.work(node, held=[lease]).idle_reason
    assert pool.submit(node, lease)


def test_a_node_that_left_or_a_paused_pool_gets_no_lease(pool):
    owner = pool.dev.funded_key()
    leaver, stayer = pool.add_node(owner), pool.add_node(owner)
    pool.dev.chain.leave(owner, leaver.address)
    pool.duties.read_chain()
    assert pool.work(leaver).idle_reason == "This node is unbonding."
    pool.dev.chain.pause_pool(pool.operator, pool.on_chain.id)
    pool.duties.read_chain()
    assert pool.work(stayer).idle_reason == "The pool is paused."


def test_a_lost_lease_is_given_again_even_after_a_restart(pool):
    node = pool.add_node()
    first, second = pool.work(node, 8).leases
    assert first.assignment.sampling.seed != second.assignment.sampling.seed
    pool.restart()
    assert pool.work(node, 8, held=[first]).leases == (second,)
    assert "all the leases" in pool.work(node, 8, held=[first, second]).idle_reason


def test_leases_follow_the_trainers_demand_and_a_sitter_cannot_stall_it(make_pool):
    pool = make_pool(run={"steps": 1})
    sitter, honest = pool.add_node(), pool.add_node()
    pool.submit(honest)
    assert len(pool.work(sitter, 8).leases) == 1
    assert "trainer has all" in pool.work(honest).idle_reason
    pool.ahead_seconds = 10
    assert len(pool.work(honest, 8).leases) == 1


@pytest.mark.parametrize(("batches", "leases"), [(1, 3), (2, 2)])
def test_spare_leases_for_groups_without_a_signal_end_once_a_newer_version_is_on_its_way(pool, batches, leases):
    node = pool.add_node()
    # The last step that version 0 serves lacks both its groups, which at this yield is 3.7 leases' worth.
    for rewards in [(1.0, 1.0)] * 5 + [(0.0, 1.0)] * 4:
        pool.accepted(node, rewards=rewards)
    for step in range(1, batches + 1):
        assert pool.batch(step).groups
    assert len(pool.work(node, 8).leases) == leases


def test_leases_reserve_escrow_and_short_work_frees_it(make_pool):
    pool = make_pool(escrow=(128 + 6) * 10**15)
    node = pool.add_node()
    (lease,) = pool.work(node, 8).leases
    assert "escrow" in pool.work(node, held=[lease]).idle_reason
    pool.submit(node, lease)
    pool.judge()
    pool.accepted(node)
    assert "escrow" in pool.work(node).idle_reason


def test_late_work_is_rejected_and_dropped_leases_cost_the_node_work(pool):
    node = pool.add_node()
    leases = pool.work(node, 8).leases
    pool.ahead_seconds = 102
    pool.duties.keep_time()
    assert "let its leases expire" in pool.work(node).idle_reason
    pool.submit(node, leases[0])
    assert [(result.outcome, result.reason, result.pay) for result in pool.results(node)] == [
        (Outcome.REJECT, Reason.LATE, 0)
    ]
    pool.ahead_seconds = 204
    assert len(pool.work(node, 8).leases) == 1


def test_a_submission_counts_once_and_only_from_its_own_node(pool):
    node, other = pool.add_node(), pool.add_node()
    (lease,) = pool.work(node).leases
    submit = messages.Submit(submission=pool.sign(node, lease))
    assert Reason.ASSIGNMENT_MISMATCH in refusal(pool, other, submit).detail
    assert Reason.BAD_SIGNATURE in refusal(pool, node, messages.Submit(submission=pool.sign(other, lease))).detail
    receipt = pool.call(node, submit).receipt
    pool.restart()
    pool.ahead_seconds = 500
    assert pool.call(node, submit).receipt == receipt
    assert receipt.signer(pool.dev.chain.domain) == pool.operator.address
    assert Reason.DUPLICATE in refusal(pool, node, messages.Submit(submission=pool.sign(node, lease, (7, 0)))).detail
    assert (pool.summary(node).submitted, pool.status().queue) == (1, 1)


def test_a_malformed_payload_is_rejected_by_name_without_a_validator(pool):
    node = pool.add_node()
    submission = sign_submission(node, pool.dev.chain.domain, pool.work(node).leases[0], b"not parquet")
    pool.call(node, messages.Submit(submission=submission))
    assert pool.results(node)[0].reason is Reason.BAD_PARQUET
    assert pool.next_check() is None


def test_held_out_problems_are_never_leased(pool):
    node = pool.add_node()
    with pool.database.transaction() as db:
        leased = {pool.prompts.take(db, 0).problem.id for _ in range(pool.dataset.training_count + 5)}
    with_lease = pool.work(node).leases[0]
    with pool.database.transaction() as db:
        leased.add(Problem.decode(db.get_one(LeaseRow, with_lease.assignment.hash()).problem).id)
    assert len(leased) == pool.dataset.training_count
    assert len(pool.dataset.held_out) == 64
    assert leased.isdisjoint(problem.id for problem in pool.dataset.held_out)


def test_long_budgets_go_to_fast_nodes_and_the_mix_stays(make_pool):
    pool = make_pool(data={"budgets": (2, 10)})
    given = {0.0: [], 1.0: []}
    with pool.database.transaction() as db:
        for rank in [0.0, 1.0] * 100:
            given[rank].append(pool.prompts.take(db, rank).target_tokens)
    assert given[1.0].count(10) > 75 > 25 > given[0.0].count(10)
    drawn = Counter(pool.dataset.draw(n)[1] for n in range(200))
    assert abs((given[0.0] + given[1.0]).count(10) - drawn[10]) <= 8


def test_junk_cannot_take_the_trainers_whole_demand(pool):
    node = pool.add_node()
    for _ in range(2):
        pool.submit(node)
    assert "all the leases" in pool.work(node).idle_reason
    for _ in range(2):
        pool.judge(Outcome.REJECT)
    assert "keeps being rejected" in pool.work(node).idle_reason


def test_the_orchestrators_downtime_costs_a_node_no_standing(pool):
    node = pool.add_node()
    pool.work(node, 8)
    pool.ahead_seconds = 500
    pool.restart()
    pool.duties.keep_time()
    assert len(pool.work(node, 8).leases) == 2
