# ruff: noqa: F811
"""The daemon claims its owner's pay, and minds the node key's gas."""

from contextlib import ExitStack
from decimal import Decimal

import pytest
from prometheus_client import REGISTRY
from structlog.testing import capture_logs

from prime_common.protocol import messages
from prime_common.protocol.merkle import Leaves
from prime_contracts.records import CaseStatus
from prime_contracts.units import TOKEN
from prime_node.pay.gas import DEFAULT_GAS_WEI, read_purse
from tests.support.scripted_pool import Worker, make_pool, pool, worker  # noqa: F401
from tests.support.waiting import eventually

GAS = {"gas_eth": None}  # the default offer


@pytest.fixture(autouse=True)
def logs(monkeypatch):
    monkeypatch.setattr("prime_node.pay.collecting.LEAST_TURN_SECONDS", 2)
    with capture_logs() as entries:
        yield entries


def waits_because(logs, cause):
    eventually(lambda: any(cause in entry.get("cause", "") for entry in logs if entry["event"] == "a claim waits"))


def test_pay_arrives_with_no_command_short_epochs_wait_and_the_last_does_not(pool, worker, logs):
    chain, owner = pool.chain, worker.owner.address

    def is_paid(amount):
        return eventually(lambda: chain.token_balance(owner) == 900 * TOKEN + amount)

    with worker.running(GAS):
        eventually(lambda: chain.gas_balance(worker.address) == DEFAULT_GAS_WEI)
        pool.settle({owner: 1})
        is_paid(1)
        pool.settle({owner: 5 * TOKEN})
        waits_because(logs, "the last claim is recent")
        pool.finished = True
        is_paid(5 * TOKEN)
        pool.finished = False
        pool.orchestrator.close()
        chain.close_pool(pool.operator, pool.pool.id)
        pool.settle({owner: 5 * TOKEN + 1})
        is_paid(5 * TOKEN + 1)
    assert chain.state.nonce(worker.address) == 3


def test_an_owners_nodes_send_one_claim_between_them_and_collect_in_a_pool_that_it_has_left(make_pool, logs):
    pool = make_pool()
    chain, first = pool.chain, Worker(pool)
    second, owner = Worker(pool, "second", owner_of=first), first.owner
    old = pool.dev.create_pool(pool.operator, pool.rules, relays=pool.pool.relays)
    chain.leave(owner, pool.dev.add_node(owner, old).address)
    pool.store.put_document((leaves := Leaves.of(old.id, 1, {owner.address: 25 * TOKEN})).encode())
    with ExitStack() as stack:
        for one in (first, second):
            stack.enter_context(one.running(GAS))
            one.reaches("idle")
        pool.settle({owner.address: 3 * TOKEN})
        chain.settle(pool.operator, leaves)
        eventually(lambda: chain.token_balance(owner.address) == (700 + 28) * TOKEN)
    assert sum(chain.state.nonce(one.address) for one in (first, second)) == 2


def test_the_last_gas_is_kept_for_an_appeal_and_the_owner_is_warned(pool, worker, logs):
    chain, pool.wanted = pool.chain, 1
    reserve = read_purse(chain, worker.address).reserve
    with worker.running({"gas_eth": Decimal(reserve + 1000) / TOKEN}):
        (submission,) = eventually(lambda: list(pool.submissions.values()))
        pool.settle({worker.owner.address: 5 * TOKEN})
        waits_because(logs, "kept for an appeal")
        pool.orchestrator.close()
        case_id = pool.accuse(submission)
        eventually(lambda: chain.case(case_id).status is CaseStatus.APPEALED)
    assert chain.claimed(pool.pool.id, worker.owner.address) == pool.count(messages.RelayAppeal) == 0
    (warning,) = (entry["detail"] for entry in logs if entry["event"] == "low on gas")
    assert "cannot claim your pay" in warning and "operator" not in warning
    assert REGISTRY.get_sample_value("prime_worker_gas_low") == 1


def test_the_default_gas_never_takes_what_the_wallet_needs_to_claim_and_leave(pool, worker, capsys):
    chain, owner = pool.chain, worker.owner
    join_wei = 400_000 * read_purse(chain, owner.address).max_fee
    spare = chain.gas_balance(owner.address) - DEFAULT_GAS_WEI - join_wei - 21_000 * join_wei // 400_000
    chain.send_eth(owner, pool.operator.address, spare, once="all but a little")
    with worker.running(GAS):
        worker.reaches("idle")
    assert chain.gas_balance(worker.address) == 0 and "--gas 0.001" in capsys.readouterr().out
    assert chain.gas_balance(owner.address) >= DEFAULT_GAS_WEI


@pytest.mark.slow
def test_with_claims_off_the_gas_is_untouched_and_comes_back_once_the_stake_is_withdrawn(pool, worker):
    chain, owner = pool.chain, worker.owner
    with worker.running(GAS | {"auto_claim": False}):
        worker.reaches("idle")
        pool.settle({owner.address: 5 * TOKEN})
        chain.leave(owner, worker.address)
        pool.dev.advance(chain.parameters().unbonding_period + 1)
        worker.reaches("unbonding")
        assert chain.gas_balance(worker.address) == DEFAULT_GAS_WEI
        before = chain.gas_balance(owner.address) - chain.withdraw(owner, worker.address).fee
        eventually(lambda: chain.gas_balance(owner.address) - before > 0.99 * DEFAULT_GAS_WEI)
    assert chain.claimed(pool.pool.id, owner.address) == 0
