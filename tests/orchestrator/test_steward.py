"""Pay through a steward: its cap, a stolen key, and a finished run's outcome."""

from collections import Counter

import pytest

from prime_common import shardcast
from prime_common.errors import PrimeError
from prime_common.p2p.frames import Refused
from prime_common.protocol import messages
from prime_common.protocol.merkle import Leaves, Shares
from prime_common.protocol.work import sign_assignment, sign_receipt
from prime_contracts.claims import read_pay
from prime_contracts.records import Cap
from prime_contracts.units import TOKEN
from prime_orchestrator.health.rounds import name_fault
from prime_orchestrator.leasing.demand import can_cover_a_lease
from prime_orchestrator.pay.settlement import restore_pay_rolls
from tests.orchestrator.conftest import one_database
from tests.support.chain import new_key
from tests.support.restoring import GROUP_PAY, REPLAY_PAY, RULES, Holder, backup_of, restore, settle

THIEF = new_key().address
ESCROW = 1000 * TOKEN


@pytest.fixture
def pool(make_pool):
    return make_pool(stewarded=True, run={"groups_per_step": 100})


def steal(pool, roll, epochs=1):
    chain, pool_id = pool.dev.chain, pool.on_chain.id
    for _ in range(epochs):
        leaves = Leaves.of(pool_id, len(chain.epochs(pool_id)) + 1, roll)
        chain.settle(pool.orchestrator, leaves)
    return leaves


def replace_key(pool):
    old, pool.orchestrator = pool.orchestrator, pool.dev.funded_key(0)
    pool.dev.chain.replace_orchestrator(pool.operator, pool.on_chain.id, pool.orchestrator.address)
    return old


def set_cap(pool, amount):
    pool.dev.chain.set_cap(pool.operator, pool.on_chain.id, Cap(amount, 86_400))


def claim_all(pool, leaves):
    """Gives what each has had in all."""
    chain, tree = pool.dev.chain, leaves.tree()
    for leaf in leaves.leaves:
        if leaf.cumulative > chain.claimed(leaves.pool_id, leaf.owner):
            chain.claim(
                pool.operator, leaves.pool_id, leaves.epoch, leaf.owner, leaf.cumulative, tree.proof(leaf.owner)
            )
    return Counter({leaf.owner: chain.claimed(leaves.pool_id, leaf.owner) for leaf in leaves.leaves})


def newest_roll(pool):
    return Leaves.decode(pool.origin.document(pool.dev.chain.latest_epoch(pool.on_chain.id).leaves_hash))


def can_lease(pool):
    with pool.database.transaction() as db:
        return can_cover_a_lease(db, pool.context)


@one_database
def test_pay_past_the_cap_waits_and_is_then_paid_in_full(pool):
    node = Holder(pool)
    set_cap(pool, GROUP_PAY)
    for _ in range(3):
        node.earn()
    for _ in range(2):
        with pytest.raises(PrimeError, match="waits for the pool's cap") as wait:
            settle(pool)
        assert name_fault(wait.value) == "pay waits for the pool's cap"
        assert pool.status().unsettled == 3
        pool.dev.advance(86_400)
    assert settle(pool) == {node.owner.address: 3 * GROUP_PAY}
    assert pool.dev.chain.escrow(pool.on_chain.id).settled == 3 * GROUP_PAY


def test_after_a_theft_the_new_key_pays_all_that_was_owed_and_all_that_was_leased(make_pool):
    pool = make_pool(stewarded=True, rules=RULES, run={"groups_per_step": 100})
    chain, node = pool.dev.chain, Holder(pool)
    node.earn()
    settle(pool)
    node.earn()
    false = steal(pool, {THIEF: 5 * TOKEN}, epochs=2)
    with pytest.raises(PrimeError, match="replace-key"):
        settle(pool)
    node.earn()
    with pytest.raises(PrimeError, match="replace-key"):
        settle(pool)
    queued, (lease,) = node.submit(), pool.work(node.key).leases
    with pytest.raises(PrimeError, match="replace-key"):
        pool.restart()

    replace_key(pool)
    pool.restart()
    pool.restart()
    pool.judge()
    node.earn(lease)
    settle(pool)
    assert claim_all(pool, false) == {THIEF: 5 * TOKEN}
    paid = claim_all(pool, newest_roll(pool))
    assert (paid[node.owner.address], node.results[queued].pay) == (5 * GROUP_PAY, GROUP_PAY)
    escrow = chain.escrow(pool.on_chain.id)
    assert escrow.paid == escrow.settled == 5 * TOKEN + 5 * (GROUP_PAY + REPLAY_PAY)
    pool.duties.settle()
    assert pool.status().unsettled == 0


@one_database
@pytest.mark.parametrize("earned", [0, 1])
def test_a_thief_cannot_bury_the_last_true_pay_roll(pool, earned):
    chain, node = pool.dev.chain, Holder(pool)
    for _ in range(earned):
        node.earn()
        settle(pool)
    steal(pool, {THIEF: 1}, epochs=7)
    with shardcast.serve(pool.origin.path, host="127.0.0.1", port=0) as relay:
        chain.set_endpoints(pool.operator, pool.on_chain.id, (), [relay.url])
        pay = read_pay(chain, chain.choose_pool(pool.on_chain.id), node.owner.address)
    assert (pay.claimable, pay.doubt) == (earned * GROUP_PAY, None)

    replace_key(pool)
    pool.restart()
    assert settle(pool)[node.owner.address] == earned * GROUP_PAY
    assert newest_roll(pool).epoch == earned + 8


@one_database
def test_a_thiefs_root_under_the_true_rolls_hash_is_not_taken_for_it(pool, monkeypatch):
    chain, node = pool.dev.chain, Holder(pool)
    node.earn()

    def overtaken(key, leaves):
        chain._ask_steward(key, "settle", leaves.pool_id, leaves.epoch, [], [(THIEF, leaves.total())], leaves.hash())
        raise PrimeError("the thief was first")

    with monkeypatch.context() as patch, pytest.raises(PrimeError, match="was first"):
        patch.setattr(chain, "settle", overtaken)
        settle(pool)
    with pytest.raises(PrimeError, match="replace-key"):
        settle(pool)
    replace_key(pool)
    pool.restart()
    settle(pool)
    assert claim_all(pool, newest_roll(pool)) == {node.owner.address: GROUP_PAY}


@one_database
@pytest.mark.parametrize("ending", ["funded", "closed"])
def test_work_whose_escrow_a_thief_took_waits_for_funds_or_shares_what_is_left(pool, ending):
    chain, nodes = pool.dev.chain, [Holder(pool), Holder(pool)]
    for node in nodes:
        node.earn()
    chain.vouch(pool.orchestrator, pool.on_chain.id, Leaves.of(1, 1, {THIEF: ESCROW - GROUP_PAY}).leaves)
    replace_key(pool)
    pool.restart()
    assert can_lease(pool)
    with pytest.raises(PrimeError, match=r"0\.006 SWARM more in the escrow"):
        settle(pool)
    assert not can_lease(pool)

    if ending == "funded":
        chain.fund_pool(pool.operator, pool.on_chain.id, 10 * TOKEN)
    else:
        chain.close_pool(pool.operator, pool.on_chain.id)
    pool.duties.read_chain()
    each = GROUP_PAY if ending == "funded" else GROUP_PAY // 2
    assert settle(pool) == {node.owner.address: each for node in nodes}
    pool.duties.settle()
    assert (can_lease(pool), chain.allowance(pool.on_chain.id).signed_off) == (ending == "funded", ending == "closed")


@one_database
def test_an_epoch_that_was_lost_with_its_roll_and_its_key_swallows_nobodys_next_pay(pool):
    node = Holder(pool)
    backup = backup_of(pool)
    steal(pool, {node.owner.address: 7 * GROUP_PAY})  # as the pool itself might have posted it
    replace_key(pool)
    restore(pool, backup)
    node.earn()
    assert settle(pool) == {node.owner.address: 8 * GROUP_PAY}


@one_database
def test_a_backup_from_before_a_theft_takes_over_the_epochs_after_it(pool):
    node = Holder(pool)
    node.earn()
    settle(pool)
    backup = backup_of(pool)
    steal(pool, {THIEF: TOKEN})
    replace_key(pool)
    pool.restart()
    node.earn()
    settle(pool)
    restore(pool, backup)
    node.reclaim_all()
    node.earn()
    assert settle(pool) == {node.owner.address: 3 * GROUP_PAY}


@one_database
def test_old_pay_rolls_that_a_thief_posts_again_do_not_hide_the_newest(pool):
    chain, node = pool.dev.chain, Holder(pool)
    node.earn()
    settle(pool)
    old = newest_roll(pool)
    node.earn()
    settle(pool)
    for index in range(3, 9):
        lines = [(leaf.owner, leaf.cumulative) for leaf in old.leaves]
        chain._ask_steward(pool.orchestrator, "settle", old.pool_id, index, [], lines, old.hash())
    with shardcast.serve(pool.origin.path, host="127.0.0.1", port=0) as relay:
        chain.set_endpoints(pool.operator, pool.on_chain.id, (), [relay.url])
        pay = read_pay(chain, chain.choose_pool(pool.on_chain.id), node.owner.address)
    assert (pay.claimable, pay.doubt) == (2 * GROUP_PAY, None)


@one_database
def test_work_that_a_lost_epoch_of_a_replaced_key_paid_for_is_not_paid_again(pool):
    node = Holder(pool)
    node.earn()
    backup = backup_of(pool)
    steal(pool, {node.owner.address: GROUP_PAY})  # as the pool itself would have posted it
    replace_key(pool)
    restore(pool, backup)
    assert settle(pool) == {node.owner.address: GROUP_PAY}


def test_a_backup_from_the_middle_of_a_theft_takes_over_the_epochs_after_it(pool):
    node = Holder(pool)
    node.earn()
    steal(pool, {THIEF: TOKEN})
    with pytest.raises(PrimeError, match="replace-key"):
        settle(pool)
    backup = backup_of(pool)
    replace_key(pool)
    pool.restart()
    node.earn()
    assert settle(pool) == {node.owner.address: 2 * GROUP_PAY}
    restore(pool, backup)
    node.reclaim_all()
    node.earn()
    assert settle(pool) == {node.owner.address: 3 * GROUP_PAY}


@one_database
def test_a_thief_cannot_run_up_pay_with_leases_of_its_own(pool):
    """The next key would settle that pay, whatever the cap. A lease that a restore lost still counts."""
    node, domain = Holder(pool), pool.dev.chain.domain
    backup = backup_of(pool)
    (lease,) = pool.work(node.key).leases
    restore(pool, backup)
    copy = lease.assignment.model_copy(update={"deadline": lease.assignment.deadline + 1})
    submission = pool.sign(node.key, sign_assignment(pool.orchestrator, domain, copy))
    receipt = sign_receipt(pool.orchestrator, domain, submission.hash(domain), copy.issued_at)
    for request in (messages.Submit(submission=submission), messages.Reclaim(submission=submission, receipt=receipt)):
        with pytest.raises(Refused, match="never issued"):
            pool.call(node.key, request)
    node.earn(lease)
    assert settle(pool) == {node.owner.address: GROUP_PAY}


@one_database
def test_a_thiefs_epoch_that_names_another_document_does_not_stop_the_next_key(pool):
    node, rules_hash = Holder(pool), pool.origin.put_document(pool.rules.encode())
    pool.dev.chain._ask_steward(pool.orchestrator, "settle", pool.on_chain.id, 1, [], [(THIEF, 0)], rules_hash)
    replace_key(pool)
    pool.restart()
    node.earn()
    assert settle(pool)[node.owner.address] == GROUP_PAY


@one_database
def test_a_replaced_key_cannot_lease_work_by_backdating(pool):
    node, domain = Holder(pool), pool.dev.chain.domain
    (lease,) = pool.work(node.key).leases
    old = replace_key(pool)
    pool.restart()
    forged = sign_assignment(old, domain, lease.assignment.model_copy(update={"deadline": 2**40}))
    submission = pool.sign(node.key, forged)
    receipt = sign_receipt(old, domain, submission.hash(domain), lease.assignment.issued_at)
    for request in (messages.Submit(submission=submission), messages.Reclaim(submission=submission, receipt=receipt)):
        with pytest.raises(Refused, match="was replaced"):
            pool.call(node.key, request)


def test_a_finished_run_records_its_model_and_shares_once_a_false_record_is_struck(make_pool, tmp_path):
    pool = make_pool(stewarded=True, run={"steps": 1, "groups_per_step": 3})
    chain, pool_id, (first, second) = pool.dev.chain, pool.on_chain.id, (Holder(pool), Holder(pool))
    chain.finish_run(
        pool.orchestrator,
        Shares(pool_id=pool_id, run=1, model_hash=pool.rules.hash(), policy_version=0, tokens={THIEF: 1}),
    )
    replace_key(pool)
    pool.restart()
    with pytest.raises(PrimeError, match="strike-outcome 1"):
        pool.duties.record_outcome()
    chain.strike_outcome(pool.operator, pool_id, 1)
    pool.duties.read_chain()

    for node in (first, second, first):
        node.earn()
    assert pool.batch(1).groups
    pool.announce(1)
    evaluation = messages.Evaluation(problems=1, accuracy=1, lenient_accuracy=1)
    pool.call(pool.trainer, messages.ReportEvaluation(stage="after", version=1, evaluation=evaluation))
    pool.duties.record_outcome()
    assert not chain.runs(pool_id)[0].finished, "its work is not settled"
    pool.open_next_run(max_lag=3)
    settle(pool)
    pool.restart()
    assert pool.context.run.number == 1, "its outcome is not recorded"
    pool.duties.record_outcome()
    pool.restart()
    assert pool.context.run.number == 2

    restore_pay_rolls(pool.database, emptied := shardcast.Store(tmp_path / "emptied"))
    run = chain.runs(pool_id)[0]
    shares = Shares.decode(emptied.document(run.shares_hash))
    assert run.records(shares) and pool.origin.document(run.shares_hash)
    assert (shares.policy_version, shares.tokens) == (1, {first.owner.address: 12, second.owner.address: 6})
