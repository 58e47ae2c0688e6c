import pytest

from prime_common import shardcast
from prime_common.errors import PrimeError
from prime_common.p2p.frames import Refused
from prime_common.protocol.merkle import Leaves
from prime_common.protocol.messages import GetPayProof
from prime_common.protocol.reasons import Outcome
from prime_contracts.errors import ChainUnavailable
from prime_orchestrator.pay.settlement import check_ledger, restore_pay_rolls
from prime_orchestrator.store.database import Database
from prime_orchestrator.verdicts.pruning import needed_versions, prune_payloads
from tests.support.chain import new_key

GROUP_PAY = 6 * 10**15


def settle(pool):
    pool.ahead_seconds += pool.settings.epoch_seconds + 1
    pool.duties.settle()


def claim(pool, owner):
    chain = pool.dev.chain
    epoch = chain.latest_epoch(pool.on_chain.id)
    leaves = Leaves.decode(pool.origin.document(epoch.leaves_hash))
    proof = leaves.tree().proof(owner.address)
    receipt = chain.claim(owner, pool.on_chain.id, epoch.index, owner.address, leaves.cumulative(owner.address), proof)
    return receipt.event("Claimed").args["amount"]


def test_owners_claim_exactly_their_accepted_tokens_over_epochs(pool):
    twice, once = pool.dev.funded_key(), pool.dev.funded_key()
    first, second, third = pool.add_node(twice), pool.add_node(twice), pool.add_node(once)
    for node in (first, second, third):
        pool.accepted(node)
    pool.submit(third)
    pool.judge(Outcome.REJECT)
    pool.duties.settle()
    assert pool.dev.chain.latest_epoch(pool.on_chain.id) is None
    settle(pool)
    assert claim(pool, twice) == 2 * GROUP_PAY
    pool.accepted(first)
    settle(pool)
    settle(pool)
    assert (claim(pool, twice), claim(pool, once)) == (GROUP_PAY, GROUP_PAY)
    assert len(pool.dev.chain.epochs(pool.on_chain.id)) == 2


def test_any_peer_gets_a_proof_of_the_newest_epoch_on_chain(pool):
    chain, owner, stranger = pool.dev.chain, pool.dev.funded_key(), new_key()
    request, node = GetPayProof(owner=owner.address), pool.add_node(owner)
    with pytest.raises(Refused, match="Nothing has been settled"):
        pool.call(stranger, request)
    for _ in range(2):
        pool.accepted(node), pool.accepted(pool.add_node())
        settle(pool)
        reply = pool.call(stranger, request)
        receipt = chain.claim(owner, pool.on_chain.id, reply.epoch, owner.address, reply.cumulative, reply.proof)
        assert receipt.event("Claimed").args["amount"] == GROUP_PAY
    with pytest.raises(Refused, match="does not name"):
        pool.call(stranger, GetPayProof(owner=stranger.address))


def test_the_backlog_of_a_long_stop_does_not_get_an_epoch_for_each_accept(make_pool):
    pool = make_pool(run={"groups_per_step": 100})
    for node in (pool.add_node(), pool.add_node()):
        pool.submit(node), pool.submit(node)
    pool.ahead_seconds += 10 * pool.settings.epoch_seconds
    pool.restart()
    for _ in range(4):
        pool.judge()
        pool.duties.settle()
    settle(pool)
    assert [epoch.total for epoch in pool.dev.chain.epochs(pool.on_chain.id)] == [GROUP_PAY, 4 * GROUP_PAY]


def test_an_epoch_that_a_wrong_clock_dated_in_the_future_does_not_hold_up_the_next(pool):
    node = pool.add_node()
    pool.accepted(node)
    pool.ahead_seconds = 1000 * pool.settings.epoch_seconds
    pool.duties.settle()
    pool.ahead_seconds = 0
    pool.accepted(node)
    settle(pool)
    assert [epoch.total for epoch in pool.dev.chain.epochs(pool.on_chain.id)] == [GROUP_PAY, 2 * GROUP_PAY]


@pytest.mark.parametrize("sent", [False, True])
def test_a_crash_around_the_transaction_pays_once(pool, monkeypatch, sent):
    chain = pool.dev.chain
    pool.accepted(pool.add_node())
    send = chain.settle

    def crash(*arguments):
        if sent:
            send(*arguments)
        raise ChainUnavailable("cut")

    with monkeypatch.context() as patch, pytest.raises(ChainUnavailable):
        patch.setattr(chain, "settle", crash)
        settle(pool)
    assert pool.status().unsettled == 1
    pool.restart()
    settle(pool)
    settle(pool)
    assert [epoch.total for epoch in chain.epochs(pool.on_chain.id)] == [GROUP_PAY]
    assert pool.status().unsettled == 0


def test_a_lost_database_is_not_paid_from(pool, tmp_path):
    pool.accepted(pool.add_node())
    settle(pool)
    with pytest.raises(PrimeError, match="not in this database"):
        check_ledger(Database(f"sqlite:///{tmp_path}/empty.sqlite"), pool.context.run, pool.dev.chain)


def test_pay_rolls_that_the_origin_lost_come_back_from_the_database(pool, tmp_path):
    node = pool.add_node()
    for _ in range(2):
        pool.accepted(node)
        settle(pool)
    restore_pay_rolls(pool.database, emptied := shardcast.Store(tmp_path / "emptied"))
    assert emptied.documents() == sorted(epoch.leaves_hash for epoch in pool.dev.chain.epochs(pool.on_chain.id))


def test_a_closed_pool_is_finalized_only_after_its_last_lease_is_paid(pool):
    chain, node = pool.dev.chain, pool.add_node()
    (lease,) = pool.work(node).leases
    chain.close_pool(pool.operator, pool.on_chain.id)
    pool.duties.read_chain()
    pool.duties.settle()
    pool.submit(node, lease)
    pool.duties.settle()
    assert not chain.escrow(pool.on_chain.id).finalized
    pool.judge()
    for _ in range(3):
        pool.duties.settle()
    escrow = chain.escrow(pool.on_chain.id)
    assert (escrow.finalized, escrow.settled) == (True, GROUP_PAY)


def test_weights_and_payloads_stay_while_anything_needs_them(make_pool):
    pool = make_pool(run={"groups_per_step": 1})
    node = pool.add_node()

    def kept(in_cases=()):
        with pool.database.transaction() as db:
            prune_payloads(db, pool.context.run, set(in_cases), pool.context.clock() + 10**7)
            payloads = [folder.name for folder in pool.plan.dir.glob("orchestrator/groups/*")]
            return needed_versions(db, set(in_cases)), payloads

    (lease,) = pool.work(node).leases
    assert kept() == ({0}, [])
    submission = pool.submit(node, lease)
    assert kept() == ({0}, [submission])
    pool.judge()
    assert kept() == ({0}, [submission])
    pool.batch(1)
    settle(pool)
    assert kept() == (set(), [submission]), "the trainer may ask for its batch again"
    pool.announce(1, checkpoint_step=1)
    assert kept([submission]) == ({0}, [submission])
    assert kept() == (set(), [])
