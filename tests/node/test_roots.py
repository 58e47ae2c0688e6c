# ruff: noqa: F811
"""What a false root can take, and that the node sees it."""

import threading
from contextlib import closing
from dataclasses import replace

import pytest

from prime_common.errors import PrimeError
from prime_common.protocol.merkle import Leaves
from prime_common.shardcast import Unavailable
from prime_contracts.units import TOKEN
from prime_node.commands.check import run_checks
from prime_node.pay import roots
from prime_node.pay.roots import FalseRoot, RootAudit, RootCheck
from prime_node.state.ledger import Ledger
from tests.support.chain import new_key
from tests.support.scripted_pool import make_pool, pool, worker  # noqa: F401

ANN, BOB, THIEF = (new_key().address for _ in range(3))


def post(pool, cumulative, total=None, shown=None, publish=True):
    """Posts the root of `cumulative`, under the hash of the pay roll `shown`."""
    index = len(pool.chain.epochs(pool.pool.id)) + 1
    leaves, document = (Leaves.of(pool.pool.id, index, one) for one in (cumulative, shown or cumulative))
    if publish:
        pool.store.put_document(document.encode())
    arguments = (pool.pool.id, index, leaves.tree().root, total or document.total(), document.hash())
    pool.chain.transact(pool.operator, "Rewards", "settle", *arguments)
    return leaves


def claim(pool, leaves, owner):
    pool.chain.claim(
        pool.operator, pool.pool.id, leaves.epoch, owner, leaves.cumulative(owner), leaves.tree().proof(owner)
    )


@pytest.fixture
def audit(pool, worker):
    return RootAudit(pool.chain, worker.state)


def test_an_early_false_root_drains_pay_a_year_later_and_a_new_owner_is_told_before_staking(pool, worker):
    false = post(pool, {THIEF: 5 * TOKEN})
    honest = post(pool, {ANN: 5 * TOKEN})  # sound, taken alone
    (found,) = (one for one in run_checks(worker.start().settings, None, None) if one.name == "roots")
    assert not found.ok and "5 SWARM more than it has settled" in found.detail
    with pytest.raises(PrimeError, match=r"Nothing was staked.*5 SWARM more"):
        worker.start().run(threading.Event())
    assert pool.chain.node(worker.address) is None

    pool.dev.advance(365 * 86_400)
    claim(pool, false, THIEF)
    with pytest.raises(PrimeError):
        claim(pool, honest, ANN)
    assert [pool.chain.token_balance(one) for one in (THIEF, ANN)] == [5 * TOKEN, 0]


def test_a_stolen_key_takes_all_that_is_unclaimed_even_after_the_pool_is_closed(pool):
    chain, pool_id = pool.chain, pool.pool.id
    honest = post(pool, {ANN: 5 * TOKEN, BOB: 7 * TOKEN})
    claim(pool, honest, ANN)
    chain.close_pool(pool.operator, pool_id)
    pool.dev.advance(chain.parameters().settlement_window + 1)  # the window's end alone stops nothing
    funded = chain.escrow(pool_id).funded
    claim(pool, post(pool, {THIEF: funded}), THIEF)
    assert [chain.token_balance(one) for one in (THIEF, ANN)] == [funded - 5 * TOKEN, 5 * TOKEN]
    with pytest.raises(PrimeError):
        claim(pool, honest, BOB)


@pytest.mark.parametrize("end", ["finalize", "refund"])
def test_ending_a_closed_pool_stops_new_roots_but_not_one_that_is_posted(pool, end):
    chain, pool_id = pool.chain, pool.pool.id
    post(pool, {ANN: 5 * TOKEN})
    false = post(pool, {THIEF: 5 * TOKEN})
    chain.close_pool(pool.operator, pool_id)
    if end == "finalize":
        chain.finalize(pool.operator, pool_id, 2)
    else:
        pool.dev.advance(chain.parameters().settlement_window + 1)
        chain.transact(pool.dev.funded_key(0), "Rewards", "refund", pool_id)
    with pytest.raises(PrimeError, match="has had its last settlement"):
        post(pool, {THIEF: 6 * TOKEN})
    claim(pool, false, THIEF)
    assert chain.token_balance(THIEF) == 5 * TOKEN


@pytest.mark.parametrize(
    ("false", "message"),
    [
        ({"cumulative": {THIEF: 9}, "shown": {ANN: 9}}, "epoch 2 does not match its root"),
        ({"cumulative": {ANN: 9, THIEF: 9}, "total": 9}, "epoch 2 promises more than was set aside"),
        ({"cumulative": {ANN: 4, THIEF: 5}}, "more than it has settled"),
    ],
)
def test_a_false_root_between_sound_ones_is_found_each_time(pool, audit, false, message):
    post(pool, {ANN: 5})
    post(pool, **false)
    post(pool, {ANN: 10})
    for _ in range(2):
        with pytest.raises(FalseRoot, match=message):
            audit.finish(pool.pool)


def test_a_pool_that_settles_the_difference_is_sound_again(pool, audit):
    post(pool, {ANN: 5})
    post(pool, {BOB: 5})
    with pytest.raises(FalseRoot):
        audit.finish(pool.pool)
    post(pool, {ANN: 5, BOB: 5})
    assert audit.advance(pool.pool)


def test_each_pay_roll_is_read_once_across_restarts_and_a_damaged_cache_is_rebuilt(pool, worker, monkeypatch):
    monkeypatch.setattr(roots, "EPOCHS_AT_ONCE", 2)
    monkeypatch.setattr(roots, "_MARKS_KEPT", 2)
    read, real = [], roots.read_leaves
    monkeypatch.setattr(roots, "read_leaves", lambda pool, epoch: read.append(epoch.index) or real(pool, epoch))
    for amount in range(1, 6):
        post(pool, {ANN: amount, BOB: 1})
    assert [RootAudit(pool.chain, worker.state).advance(pool.pool) for _ in range(4)] == [False, False, True, True]
    assert read == [1, 2, 3, 4, 5]
    worker.state.roots_path.write_text("{")
    RootAudit(pool.chain, worker.state).finish(pool.pool)
    assert read == [1, 2, 3, 4, 5] * 2


def test_a_reorganisation_neither_hides_a_false_root_nor_keeps_one(pool, audit, monkeypatch):
    for cumulative in ({ANN: 5}, {ANN: 6}, {THIEF: 6}):
        post(pool, cumulative)
    first, sound, false = pool.chain.epochs(pool.pool.id)

    def on_fork(*epochs):
        fork = [replace(epoch, index=index) for index, epoch in enumerate(epochs, 1)]
        monkeypatch.setattr(pool.chain, "epochs", lambda _, start, limit: fork[start : start + limit])
        return audit.advance(pool.pool)

    assert on_fork(first, sound)
    assert on_fork(first) and audit.checked.epochs == 2  # as from an RPC node that lags
    with pytest.raises(FalseRoot):
        on_fork(first, false)
    assert on_fork(first) and audit.checked.epochs == 1


def test_too_many_owners_are_refused(pool, audit, monkeypatch):
    monkeypatch.setattr(roots, "MAX_OWNERS", 1)
    post(pool, {ANN: 1, BOB: 1})
    with pytest.raises(FalseRoot, match="too many"):
        audit.finish(pool.pool)


def test_a_missing_pay_roll_stops_the_node_only_if_it_stays_missing_and_a_restart_does_not_clear_that(
    pool, worker, audit
):
    hidden = post(pool, {ANN: 5}, publish=False)
    with pytest.raises(Unavailable):
        audit.finish(pool.pool)
    with closing(Ledger(worker.state.ledger_path)) as ledger:
        check = RootCheck(audit, ledger)
        for _ in range(2):
            check.run(replace(pool.pool, relays=()), 600)
        assert check.complaint is None
        check.run(pool.pool, 0)
        assert "Claim your pay now" in check.complaint and "epoch 1" in check.complaint
        check = RootCheck(audit, ledger)
        check.run(pool.pool, 600)
        assert check.complaint
        pool.store.put_document(hidden.encode())
        check.run(pool.pool, 600)
        assert check.complaint is None


def test_a_daemon_that_is_owed_nothing_stops_at_a_false_root_that_a_sound_one_follows(pool, worker):
    with worker.running():
        worker.reaches("idle")
    post(pool, {THIEF: 5})
    post(pool, {ANN: 5})
    with worker.running():
        assert worker.reaches("unpaid").startswith("Claim your pay now")
