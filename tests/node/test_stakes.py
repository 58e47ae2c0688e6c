# ruff: noqa: F811
"""One state folder and one daemon, with stakes in several pools."""

import threading

import pytest

from prime_common.errors import PrimeError
from prime_contracts.records import CaseStatus
from prime_node.state.folder import StateFolder
from tests.support.scripted_pool import Worker, eventually, make_pool, pool, worker  # noqa: F401


def pools_of(worker):
    return [node.pool_id for node in worker.pool.chain.nodes_of(worker.owner.address)]


def test_a_second_stake_loses_nothing_and_both_are_guarded(make_pool, pool, worker):
    other = make_pool(price_per_token=3 * pool.rules.price_per_token)
    pool.wanted = 1
    with worker.running():
        (first,) = eventually(lambda: list(pool.submissions.values()))
    other.wanted = 10**6
    with worker.running({"pool": other.pool.id}):
        eventually(lambda: other.submissions)
        case = pool.accuse(first)
        eventually(lambda: pool.chain.case(case).status is CaseStatus.APPEALED)
        eventually(lambda: "disagrees" in worker.state.appeal_path(case).read_text())
        made = len(other.submissions)
        eventually(lambda: len(other.submissions) > made)
    assert pools_of(worker) == [pool.pool.id, other.pool.id]
    assert [one.profile().pool_id for one in StateFolder(worker.state.path).stakes()] == pools_of(worker)
    assert worker.read(lambda ledger: ledger.totals().owed) == pool.earned(worker.address) > 0


def test_a_staked_node_starts_although_the_pool_to_add_is_refused(pool, worker):
    with worker.running():
        worker.reaches("idle")
    pool.wanted = 1
    with worker.running({"pool": 99}):
        eventually(lambda: pool.submissions)
    assert pools_of(worker) == [pool.pool.id]


def test_yes_does_not_stake_again_after_a_withdrawal(pool, worker):
    with worker.running():
        worker.reaches("idle")
    pool.chain.leave(worker.owner, worker.address)
    pool.dev.advance(pool.chain.parameters().unbonding_period + 1)
    pool.chain.withdraw(worker.owner, worker.address)
    with pytest.raises(PrimeError, match="without --yes"):
        worker.start().run(threading.Event())
    assert pools_of(worker) == [pool.pool.id]
