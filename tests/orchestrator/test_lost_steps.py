"""After a restore, training goes on from the newest published version."""

import pytest

from prime_common.p2p.frames import Refused
from prime_common.protocol import messages
from prime_orchestrator.api.reports.base import Page
from prime_orchestrator.api.reports.run import step_reports
from tests.orchestrator.conftest import one_database
from tests.support.restoring import (
    Holder,
    backup_of,
    publish,
    restore,
    take_step,
)


def test_the_trainer_goes_on_after_its_last_step_and_gets_no_group_twice(make_pool):
    pool = make_pool()
    node = Holder(pool)
    trained, _ = take_step(pool, node, 1)
    trained += [node.earn(), node.earn()]
    backup = backup_of(pool)
    assert len(pool.batch(2).groups) == 2
    pool.call(pool.trainer, publish(pool, 2))
    names, announcement = take_step(pool, node, 3)
    restore(pool, backup)

    node.reclaim_all()
    assert not pool.work(node.key).leases
    assert pool.call(pool.trainer, messages.RequestBatch(step=2, offset=0)).lost
    with pytest.raises(Refused, match="restore lost the batch of step 2"):
        pool.batch(2)
    assert pool.batch(4).announce
    pool.call(pool.trainer, announcement)
    assert pool.batch(4) == messages.Batch(retry_seconds=pool.settings.poll_seconds)
    fresh, _ = take_step(pool, node, 4)
    assert not {*fresh} & {*trained, *names}
    with pool.database.transaction() as db:
        steps = step_reports(db, Page(0, 10))
    assert [(step.step, {*step.groups}) for step in steps] == [(1, {*trained[:2]}), (4, {*fresh})]


@one_database
def test_a_step_that_was_under_way_at_the_restore_is_taken_once_it_is_published(make_pool):
    pool = make_pool()
    node = Holder(pool)
    publish(pool, 0)
    node.earn()
    node.earn()
    backup = backup_of(pool)
    assert pool.batch(1).groups
    restore(pool, backup)
    with pytest.raises(Refused, match="has had no batch"):
        pool.announce(1)
    pool.call(pool.trainer, publish(pool, 1))
    assert not pool.batch(2).groups


@one_database
def test_restored_groups_with_no_signal_do_not_end_the_run(make_pool):
    pool = make_pool(give_up_factor=2)
    node, backup = Holder(pool), backup_of(pool)
    for step in (1, 2):
        node.earn(rewards=(1.0, 1.0))
        node.earn(rewards=(1.0, 1.0))
        take_step(pool, node, step)
    restore(pool, backup)
    node.reclaim_all()
    assert not pool.batch(3).stop_reason
