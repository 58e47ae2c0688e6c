# ruff: noqa: F811
"""After a restore, each group is paid once, within the escrow, and on no false epoch."""

from contextlib import closing
from unittest.mock import Mock, patch

import pytest

from prime_common.errors import PrimeError
from prime_common.p2p.frames import Refused
from prime_common.protocol.merkle import Leaves
from prime_common.protocol.reasons import Outcome
from prime_orchestrator.recovery.catching_up import catch_up
from prime_orchestrator.store.database import Database
from tests.orchestrator.conftest import one_database
from tests.support.chain import make_rules, new_key
from tests.support.restoring import (
    GROUP_PAY,
    PRICE,
    REPLAY_PAY,
    RULES,
    Holder,
    backup_of,
    outcome_of,
    pool,  # noqa: F401
    restore,
    settle,
)


def restore_a_closed_pool(pool):
    """Gives a node with two lost groups, one of them settled."""
    node, backup = Holder(pool), backup_of(pool)
    node.earn()
    settle(pool)
    node.earn()
    pool.dev.chain.close_pool(pool.operator, pool.on_chain.id)
    restore(pool, backup)
    return node


def test_every_group_is_paid_exactly_once_whatever_the_backup_knew_of_it(pool):
    first, second = Holder(pool), Holder(pool)
    first.earn()
    settle(pool)
    first.earn()  # accepted in the backup, and settled after it
    lease = pool.work(second.key).leases[0]  # open in the backup
    first.submit()  # queued in the backup
    backup = backup_of(pool)
    pool.judge()
    second.earn(lease)
    second.earn()
    before = settle(pool)
    first.earn()  # never settled
    undecided = second.submit()

    restore(pool, backup)
    pool.duties.keep_time()  # the open lease expires
    second.earn()
    pool.judge_all()
    early = settle(pool)
    assert early[second.owner.address] == before[second.owner.address] + GROUP_PAY  # new work is not held against it
    assert early[first.owner.address] == before[first.owner.address]
    for _ in range(2):
        first.reclaim_all()
        second.reclaim_all()
    assert outcome_of(pool, undecided) == "queued"
    pool.judge_all()
    paid = settle(pool)
    assert (paid[first.owner.address], paid[second.owner.address]) == (4 * GROUP_PAY, 4 * GROUP_PAY)
    # The queued group was replayed twice. Nobody shows the first replay, so its advance may use up another's pay.
    assert sum(paid[each.address] for each in pool.validators) in (8 * REPLAY_PAY, 9 * REPLAY_PAY)
    assert [node.beat().earned for node in (first, second)] == [4 * GROUP_PAY] * 2
    assert second.results[undecided].outcome is Outcome.ACCEPT
    assert pool.summary(second.key).expired == 0


@one_database
def test_the_same_backup_twice_and_one_made_before_the_nodes_came_back(make_pool):
    pool = make_pool(rules=RULES, run={"groups_per_step": 100}, epoch_seconds=1)
    node, old = Holder(pool), backup_of(pool)
    node.earn()
    settle(pool)
    node.earn()
    restore(pool, old)
    node.earn()
    newer = backup_of(pool, "newer")
    node.reclaim_all()
    assert settle(pool)[node.owner.address] == 3 * GROUP_PAY
    for backup, groups in ((newer, 4), (old, 5)):
        node.earn()
        restore(pool, backup)
        assert len(node.beat().gaps) == 1
        node.reclaim_all()
        assert settle(pool)[node.owner.address] == groups * GROUP_PAY


@one_database
def test_lost_work_never_takes_more_than_the_escrow_holds(make_pool):
    rules = make_rules()
    pool = make_pool(escrow=rules.group_size * rules.max_tokens * PRICE + GROUP_PAY, run={"groups_per_step": 100})
    node, backup = Holder(pool), backup_of(pool)
    names = [node.earn(), node.earn()]
    settle(pool)
    restore(pool, backup)
    assert "escrow" in pool.work(node.key).idle_reason
    with pytest.raises(Refused, match="escrow cannot cover") as caught:
        node.reclaim(names[0])
    assert caught.value.code.may_pass_later


@one_database
def test_a_closed_pool_is_not_finalized_before_nodes_can_reclaim(pool):
    node = restore_a_closed_pool(pool)
    pool.duties.settle()
    node.reclaim_all()
    assert settle(pool)[node.owner.address] == 2 * GROUP_PAY
    pool.duties.settle()
    assert pool.dev.chain.escrow(pool.on_chain.id).finalized


@one_database
def test_neither_a_stolen_keys_root_nor_an_empty_database_is_taken_over(pool, tmp_path):
    node = Holder(pool)
    node.earn()
    paid = settle(pool)
    with (
        closing(Database(f"sqlite:///{tmp_path}/empty.sqlite")) as empty,
        pytest.raises(PrimeError, match="not in this"),
    ):
        catch_up(empty, pool.context.run, pool.dev.chain, pool.origin)
    index = pool.dev.chain.latest_epoch(pool.on_chain.id).index + 1
    pool.dev.chain.settle(pool.orchestrator, Leaves.of(pool.on_chain.id, index, {**paid, new_key().address: PRICE}))
    with pytest.raises(PrimeError, match=f"epoch {index} is on chain but not in this database"):
        pool.restart()


@one_database
def test_an_epoch_that_names_an_older_pay_roll_is_not_taken_over(pool):
    node = Holder(pool)
    node.earn()
    settle(pool)
    chain = pool.dev.chain
    last = chain.latest_epoch(pool.on_chain.id)
    forged = Mock(pool_id=pool.on_chain.id, epoch=last.index + 1)
    forged.tree().root, forged.total.return_value, forged.hash.return_value = last.root, last.total, last.leaves_hash
    chain.settle(pool.orchestrator, forged)
    with pytest.raises(PrimeError, match="its key is stolen"):
        pool.restart()


@one_database
@pytest.mark.parametrize("left", [0, GROUP_PAY // 2])
def test_a_closed_pool_settles_though_a_lost_epoch_spent_what_the_backup_had_reserved(make_pool, left):
    pool = make_pool(escrow=2 * GROUP_PAY + left, rules={"max_tokens": 3}, run={"groups_per_step": 100})
    first, second = Holder(pool), Holder(pool)
    first.submit()
    backup = backup_of(pool)
    pool.judge(Outcome.REJECT)
    second.earn()
    second.earn()
    settle(pool)
    pool.dev.chain.close_pool(pool.operator, pool.on_chain.id)
    restore(pool, backup)
    pool.judge()
    paid = settle(pool)
    assert (paid[first.owner.address], paid[second.owner.address]) == (left, 2 * GROUP_PAY)
    pool.duties.settle()
    assert pool.dev.chain.escrow(pool.on_chain.id).finalized


@one_database
def test_time_in_which_the_orchestrator_is_down_again_is_not_taken_from_the_nodes(pool):
    node = restore_a_closed_pool(pool)
    pool.ahead_seconds += pool.settings.lease_seconds
    pool.restart()
    pool.duties.settle()
    assert not pool.dev.chain.escrow(pool.on_chain.id).finalized
    node.reclaim_all()
    assert settle(pool)[node.owner.address] == 2 * GROUP_PAY
    pool.restart()  # they have had their time
    pool.duties.settle()
    assert pool.dev.chain.escrow(pool.on_chain.id).finalized


@one_database
def test_a_pool_that_was_finalized_after_the_backup_is_sent_no_more_roots(pool):
    Holder(pool).earn()
    backup = backup_of(pool)
    pool.dev.chain.close_pool(pool.operator, pool.on_chain.id)
    pool.duties.read_chain()
    paid = settle(pool)
    pool.duties.settle()
    assert pool.dev.chain.escrow(pool.on_chain.id).finalized
    restore(pool, backup)
    assert settle(pool) == paid


@one_database
def test_a_lost_epoch_that_was_still_on_its_way_is_finished_and_taken_over(pool):
    node, backup, rpc = Holder(pool), backup_of(pool), pool.dev.chain.state.rpc
    node.earn()

    def die_before_sending(method, *arguments, request=rpc.request, **options):
        if method == "eth_sendRawTransaction":
            raise KeyboardInterrupt
        return request(method, *arguments, **options)

    with patch.object(rpc, "request", die_before_sending), pytest.raises(KeyboardInterrupt):
        settle(pool)
    restore(pool, backup)
    node.earn()
    node.earn()
    settle(pool)
    node.reclaim_all()
    assert settle(pool)[node.owner.address] == 3 * GROUP_PAY


@one_database
def test_a_group_that_was_queued_in_the_backup_is_paid_though_its_file_is_damaged(pool):
    node = Holder(pool)
    name = node.submit()
    pool.ahead_seconds += 5
    node.submit()
    backup = backup_of(pool)
    pool.judge_all()
    node.beat()
    for path in (pool.context.run.groups.folder / name).iterdir():
        path.write_bytes(b"")
    restore(pool, backup)
    pool.judge_all()
    assert outcome_of(pool, name) == "queued"
    node.reclaim_all()
    assert settle(pool)[node.owner.address] == 2 * GROUP_PAY
