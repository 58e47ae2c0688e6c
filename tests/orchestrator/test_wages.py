import json

import pytest

from prime_common import shardcast
from prime_common.protocol.merkle import Leaves
from prime_common.protocol.reasons import Outcome
from prime_contracts.errors import ChainUnavailable
from prime_orchestrator.api.reports.addresses import address_report
from prime_orchestrator.api.reports.base import Page
from prime_orchestrator.api.reports.pay import epoch_reports
from prime_orchestrator.api.reports.pool import pool_report
from prime_orchestrator.store.tables import SubmissionRow
from prime_orchestrator.verdicts.results import reopen
from prime_orchestrator.verdicts.wages import credit_replay
from prime_validator.cli import main
from tests.orchestrator.conftest import one_database
from tests.support.calibration import make_statistics
from tests.support.chain import new_key

PRICE, WAGE = 10**15, 10**14
GROUP_PAY, REPLAY_PAY = 6 * PRICE, 6 * WAGE
PAID = {"validator_price_per_token": WAGE}


@pytest.fixture
def pool(make_pool):
    return make_pool(validators=3, rules=PAID, run={"groups_per_step": 100})


def vote(pool, validator, outcome=Outcome.ACCEPT):
    pool.context.validators._heard.clear()
    pool.call(validator, pool.report(validator, pool.job(validator).checks[0], outcome))


def settle_after(pool, epochs):
    pool.ahead_seconds += epochs * pool.settings.epoch_seconds + 1
    for _ in range(2):  # the second sees that the root is on chain
        pool.duties.settle()


def pay_roll(pool):
    epoch = pool.dev.chain.latest_epoch(pool.on_chain.id)
    return {leaf.owner: leaf.cumulative for leaf in Leaves.decode(pool.origin.document(epoch.leaves_hash)).leaves}


def read(pool, report, *arguments):
    with pool.database.transaction() as db:
        return report(db, *arguments) if report is epoch_reports else report(db, pool.feed.view(), *arguments)


def earned(pool):
    return {each.address: each.earned for each in read(pool, pool_report).validators_pay if each.earned}


def test_a_validator_is_paid_by_the_time_that_a_drained_pool_may_stop(pool, monkeypatch):
    chain, node = pool.dev.chain, pool.add_node()
    pool.submit(node)
    validator = pool.judge()
    pool.submit(node)
    vote(pool, validator, Outcome.REJECT)
    state = pool.order("drain")
    assert (state.safe_to_stop, state.unsettled, state.unsettled_replays) == (False, 1, 2)

    def cut(*_):
        raise ChainUnavailable("cut")

    with monkeypatch.context() as patch, pytest.raises(ChainUnavailable):
        patch.setattr(chain, "settle", cut)
        pool.duties.settle()
    assert (pool.status().unsettled_replays, read(pool, pool_report).validators_settled) == (2, 0)
    pool.restart()
    settle_after(pool, 0)
    assert pool.admin_state().safe_to_stop
    assert pay_roll(pool) == {chain.node(node.address).owner: GROUP_PAY, validator.address: 2 * REPLAY_PAY}
    totals, (epoch,) = read(pool, pool_report), read(pool, epoch_reports, Page(0, 9))
    assert (totals.earned, totals.settled, epoch.amount, epoch.owners) == (GROUP_PAY, GROUP_PAY, GROUP_PAY, 1)
    assert {totals.validators_earned, totals.validators_settled, epoch.validators_amount} == {2 * REPLAY_PAY}
    assert totals.settled + totals.validators_settled == chain.escrow(pool.on_chain.id).settled


@one_database
def test_every_outcome_pays_the_same_and_a_vote_that_loses_too(pool):
    pool.submit(pool.add_node())
    for validator, outcome in zip(pool.validators, (Outcome.FRAUD, Outcome.REJECT, Outcome.ACCEPT), strict=True):
        vote(pool, validator, outcome)
    assert pool.status().queue == 0
    assert earned(pool) == {validator.address: REPLAY_PAY for validator in pool.validators}


@one_database
def test_rules_without_a_price_pay_no_validator(make_pool):
    pool = make_pool()
    pool.accepted(pool.add_node())
    assert (earned(pool), pool.status().unsettled_replays) == ({}, 0)


@one_database
def test_no_validator_can_raise_its_own_count(pool):
    submission = pool.submit(pool.add_node())
    validator, check = pool.next_check()
    verdict = pool.report(validator, check).verdict.verdict
    first, second, third = (each.address for each in pool.validators)

    def credit(address, tokens):
        claimed = verdict.model_copy(update={"statistics": tokens and make_statistics(tokens=tokens)})
        with pool.database.transaction() as db:
            credit_replay(db, pool.context.run, db.get_one(SubmissionRow, submission), address, claimed, 0)

    for each in pool.validators:
        pool.job(each)
    for address, tokens in [(first, 10**9), (first, 6), (second, 3), (third, None)]:
        credit(address, tokens)
    assert earned(pool) == {first: REPLAY_PAY, second: 3 * WAGE}


def test_pay_is_held_for_an_epoch_and_makes_no_more_than_one_root_an_epoch(pool):
    chain, node, validator = pool.dev.chain, pool.add_node(), pool.validators[0]
    pool.submit(node)
    pool.ahead_seconds += 60
    vote(pool, validator)
    pool.ahead_seconds -= 30
    settle_after(pool, 1)
    assert list(pay_roll(pool).values()) == [GROUP_PAY]
    settle_after(pool, 0.9)
    assert len(chain.epochs(pool.on_chain.id)) == 1
    settle_after(pool, 0.2)
    assert pay_roll(pool)[validator.address] == REPLAY_PAY
    settle_after(pool, 5)
    assert (len(chain.epochs(pool.on_chain.id)), pool.status().unsettled_replays) == (2, 0)


@one_database
def test_pay_for_an_undecided_submission_stays_held(pool):
    pool.submit(pool.add_node())
    vote(pool, pool.validators[0], Outcome.FRAUD)
    pool.order("drain")
    settle_after(pool, 5)
    assert pool.dev.chain.latest_epoch(pool.on_chain.id) is None
    pool.duties.keep_time()
    settle_after(pool, 0)
    assert pay_roll(pool) == {pool.validators[0].address: REPLAY_PAY}


def test_a_barred_validator_loses_what_is_held_and_keeps_what_is_settled(pool):
    blind, first, second = pool.validators
    honest, cheater = pool.add_node(), pool.add_node()
    for epochs in (2, 0):
        pool.submit(honest)
        vote(pool, blind)
        settle_after(pool, epochs)
    pool.submit(cheater)
    for validator, outcome in [(first, Outcome.FRAUD), (blind, Outcome.ACCEPT), (second, Outcome.FRAUD)]:
        vote(pool, validator, outcome)
    (barred,) = (each for each in read(pool, pool_report).validators_pay if each.barred)
    assert (barred.address, barred.earned, barred.settled) == (blind.address, REPLAY_PAY, REPLAY_PAY)
    assert barred.forfeited == 2 * REPLAY_PAY
    vote(pool, first)  # what the barred one alone had accepted
    pool.order("unban", blind.address)
    settle_after(pool, 2)
    expected = {blind.address: REPLAY_PAY, first.address: 2 * REPLAY_PAY, second.address: REPLAY_PAY}
    assert earned(pool) == expected and expected.items() < pay_roll(pool).items()
    assert pool.status().unsettled_replays == 0


@one_database
def test_a_closed_pool_is_finalized_only_once_its_replays_are_paid(pool):
    chain = pool.dev.chain
    pool.submit(pool.add_node())
    pool.judge(Outcome.REJECT)
    chain.close_pool(pool.operator, pool.on_chain.id)
    pool.duties.read_chain()
    pool.duties.settle()
    assert not chain.escrow(pool.on_chain.id).finalized
    settle_after(pool, 0)
    escrow = chain.escrow(pool.on_chain.id)
    assert (escrow.finalized, escrow.settled) == (True, REPLAY_PAY)


def test_the_escrow_covers_the_most_replays_that_a_lease_can_get(make_pool):
    """Validators cost as much as the worker here, so a full group can cost five times its pay."""
    most = 5 * GROUP_PAY
    pool = make_pool(validators=5, escrow=2 * most - 1, rules={"validator_price_per_token": PRICE, "max_tokens": 3})
    node = pool.add_node()
    (lease,) = pool.work(node, capacity=2).leases
    submission = pool.submit(node, lease)
    for validator in pool.validators:
        assert "escrow" in pool.work(node).idle_reason
        with pool.database.transaction() as db:
            if (row := db.get_one(SubmissionRow, submission)).outcome:
                reopen(db, row)
        vote(pool, validator)
    assert len(earned(pool)) == 4
    settle_after(pool, 2)
    assert pool.dev.chain.escrow(pool.on_chain.id).settled == most
    assert "escrow" in pool.work(node).idle_reason
    pool.dev.chain.fund_pool(pool.operator, pool.on_chain.id, 1)
    pool.duties.read_chain()
    assert pool.work(node).leases


@one_database
def test_a_validator_that_owns_a_node_has_one_leaf(pool):
    both, other, _ = pool.validators
    own, stranger = pool.add_node(both), pool.add_node()
    for node, validator in ((own, other), (stranger, both)):
        pool.submit(node)
        vote(pool, validator)
    settle_after(pool, 2)
    report = read(pool, address_report, both.address)
    assert (report.settled, report.validator.settled) == (GROUP_PAY, REPLAY_PAY)
    assert pay_roll(pool)[both.address] == GROUP_PAY + REPLAY_PAY


@one_database
def test_a_validator_claims_with_one_command(pool, tmp_path, monkeypatch, capsys):
    chain, validator = pool.dev.chain, pool.validators[0]

    def claim(key, *options):
        (tmp_path / "key").write_text(key.secret.hex())
        files = ["--wallet", f"{tmp_path}/key", "--deployment", str(pool.dev.deployment_path)]
        monkeypatch.setattr("sys.argv", ["prime-validator", "claim", *files, "--rpc-url", pool.dev.url, *options])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        output, errors = capsys.readouterr()
        return f"{ended.value.code} {errors}" if ended.value.code else output

    assert "has never been a validator" in claim(new_key())
    pool.submit(pool.add_node())
    vote(pool, validator)
    assert "held for an epoch" in claim(validator)
    settle_after(pool, 2)
    assert "Cannot read the pay roll" in claim(validator)
    chain.remove_validator(pool.operator, pool.on_chain.id, validator.address)
    before = chain.token_balance(validator.address)
    with shardcast.serve(pool.plan.store_path) as relay:
        chain.set_endpoints(pool.operator, pool.on_chain.id, (), [relay.url])
        results = [json.loads(claim(validator, "--json")) for _ in range(2)]
    assert [(int(one["claimed"]), int(one["earned"])) for one in results] == [(REPLAY_PAY, REPLAY_PAY), (0, REPLAY_PAY)]
    assert chain.token_balance(validator.address) == before + REPLAY_PAY
