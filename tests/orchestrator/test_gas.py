import pytest
from sqlalchemy import select

from prime_common.protocol.reasons import Outcome
from prime_contracts.errors import ChainUnavailable, OutOfGasFunds
from prime_contracts.transactions.fees import Fees
from prime_orchestrator.store.tables import RepaymentRow
from tests.orchestrator.conftest import one_database


def offer(pool):
    """A validator, and the accusation that it is asked to send."""
    pool.submit(pool.add_node())
    pool.judge(Outcome.FRAUD), pool.judge(Outcome.FRAUD)
    return next((each, job.accusation) for each in pool.validators if (job := pool.job(each)).accusation)


def repaid(pool, key):
    """What one round of the duty sends to the key."""
    before = pool.dev.chain.gas_balance(key.address)
    pool.duties.watcher.read_cases()
    pool.duties.repayer.repay_gas()
    return pool.dev.chain.gas_balance(key.address) - before


def repayments(pool):
    with pool.database.transaction() as db:
        return [(row.due, bool(row.tx_hash)) for row in db.scalars(select(RepaymentRow))]


def cut(*_, **__):
    raise ChainUnavailable("cut")


def test_an_accusations_gas_is_repaid_to_the_wei_and_once_through_crashes(pool, monkeypatch):
    chain, (validator, accusation) = pool.dev.chain, offer(pool)
    assert repaid(pool, validator) == 0
    before = chain.gas_balance(validator.address)
    chain.accuse(validator, accusation)
    send = chain.send_eth
    for crash in (cut, lambda *arguments, **named: cut(send(*arguments, **named))):
        with monkeypatch.context() as patch, pytest.raises(ChainUnavailable):
            patch.setattr(chain, "send_eth", crash)
            repaid(pool, validator)
        pool.restart()
    assert (repaid(pool, validator), repaid(pool, validator)) == (0, 0)
    assert (chain.gas_balance(validator.address), repayments(pool)) == (before, [(False, True)])


@one_database
def test_an_inflated_gas_price_is_not_repaid(pool, monkeypatch):
    chain, (validator, accusation) = pool.dev.chain, offer(pool)
    with monkeypatch.context() as patch:
        patch.setattr("prime_contracts.transactions.sender.quote_fees", lambda _: Fees(10**12, 10**12))
        fee = chain.accuse(validator, accusation).fee
    assert 0 < repaid(pool, validator) < fee / 10_000


@one_database
def test_neither_a_stranger_nor_a_case_that_was_not_offered_is_repaid(pool):
    chain, stranger, (validator, accusation) = pool.dev.chain, pool.dev.funded_key(0), offer(pool)
    chain.accuse(stranger, accusation)
    chain.accuse(validator, pool.dev.accusation(pool.on_chain, pool.add_node(), pool.validators))
    assert (repaid(pool, pool.orchestrator), repayments(pool)) == (0, [(False, False)])


@one_database
def test_it_waits_for_eth_and_for_logs_and_gives_up_on_logs_after_a_day(pool, monkeypatch):
    chain, (validator, accusation) = pool.dev.chain, offer(pool)
    fee = chain.accuse(validator, accusation).fee
    with monkeypatch.context() as patch:
        patch.setattr(chain, "events", cut)
        assert (repaid(pool, validator), repayments(pool)) == (0, [])
    pool.ahead_seconds += 61
    rich = hex(chain.gas_balance(pool.orchestrator.address))
    chain.state.rpc.request("hardhat_setBalance", pool.orchestrator.address, "0x1")
    with pytest.raises(OutOfGasFunds):
        repaid(pool, validator)
    chain.state.rpc.request("hardhat_setBalance", pool.orchestrator.address, rich)
    assert repaid(pool, validator) == fee

    pool.follow_cases()
    pool.ahead_seconds = 0
    chain.accuse(*offer(pool))
    pool.dev.advance(24 * 3600)
    monkeypatch.setattr(chain, "events", cut)
    assert (repaid(pool, pool.orchestrator), sorted(repayments(pool))) == (0, [(False, False), (False, True)])
