"""The client on anvil, behind a proxy with the faults of Base's public RPC."""

import logging
import subprocess
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from structlog.testing import capture_logs

from prime_common.errors import PrimeError
from prime_common.protocol.merkle import Leaves
from prime_contracts.client import Chain
from prime_contracts.deploy import PUBLIC_PARAMETERS, SUPPLY, deploy
from prime_contracts.errors import ChainUnavailable, OutOfGasFunds, Reverted, WrongChain
from prime_contracts.records import Hardware
from prime_contracts.transactions.fees import quote_fees
from prime_contracts.transactions.sender import Call, Sender, SendingPace
from prime_contracts.units import TOKEN
from prime_devnet.chain import advance_time, give_gas
from tests.support.chain import DevChain, anvil, new_key
from tests.support.fault_proxy import RATES, FaultProxy

PAY = """
import sys
from prime_common.protocol.signing import Key
from prime_contracts.client import Chain
from prime_contracts.deployment import load_deployment
from prime_contracts.transactions.sender import SendingPace

chain = Chain(load_deployment(sys.argv[1]), pace=SendingPace(0.02, 0.02, 0.3))
key = Key(bytes.fromhex(input()))
for _ in range(int(sys.argv[3])):
    chain.transfer(key, sys.argv[2], 7)
"""


def start_paying(base, key, payee, times):
    command = [sys.executable, "-c", PAY, base.deployment_path, payee, str(times)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True)
    process.stdin.write(key.secret.hex())
    process.stdin.close()
    return process


@pytest.mark.parametrize("fault", ["http-429", "rpc-throttle", "outage", "lost-reply", "stuck", "reorg"])
def test_a_payment_is_made_exactly_once(base, proxy, payer, payee, fault):
    gas, nonce = base.chain.gas_balance(payer.address), base.chain.state.nonce(payer.address)
    proxy.force(fault, times=2)
    receipt = base.chain.transfer(payer, payee, 7)

    assert proxy.injected[fault] >= 1
    assert proxy.injected["replacement"] == (2 if fault == "stuck" else 0)
    assert (base.chain.token_balance(payee), base.chain.state.nonce(payer.address)) == (7, nonce + 1)
    assert base.chain.gas_balance(payer.address) == gas - receipt.fee
    assert int(proxy.ask("eth_getTransactionReceipt", receipt.tx_hash)["blockNumber"], 16) == receipt.block


def test_lagging_nodes_neither_hide_a_node_nor_repeat_its_stake(base, proxy, payer):
    pool, node = base.create_pool(payer, escrow=0), new_key()
    proxy.on_transaction = lambda _: proxy.rates.update({"stale-read": 0.5})
    base.chain.join(payer, node, pool.id, pool.min_stake, Hardware())
    proxy.calm()
    with Chain(base.deployment) as another_process:
        proxy.force("stale-read", times=4)
        assert another_process.node(node.address).stake == pool.min_stake
    assert proxy.injected["stale-read"] >= 2  # blocks go on, so a late stale answer may be new enough


def test_a_missing_receipt_is_no_reason_to_pay_again(base, proxy, payer, payee):
    proxy.force("late-receipt", times=12)
    base.chain.transfer(payer, payee, 7)
    assert (proxy.injected["late-receipt"], base.chain.token_balance(payee)) == (12, 7)


def test_a_reorg_after_the_receipt_is_mended_by_the_next_write(base, proxy, payer, payee):
    first, _ = base.chain.transfer(payer, payee, 1), base.chain.transfer(payer, payee, 10)
    proxy.reorg(since_block=first.block)
    assert base.chain.token_balance(payee) == 0
    base.chain.transfer(payer, payee, 100)
    assert base.chain.token_balance(payee) == 111


def test_repeating_a_payment_that_a_reorg_dropped_pays_once(base, proxy, payer, payee):
    proxy.reorg(since_block=base.chain.transfer(payer, payee, 7).block)
    assert base.chain.transfer(payer, payee, 7).recovered
    assert base.chain.token_balance(payee) == 7


def test_a_refused_block_near_the_head_is_no_proof_of_replacement(base, proxy, payer, payee):
    def lag(_):
        proxy.mine(8)
        proxy.kept_blocks, proxy.prunes = 4, {"state"}
        proxy.force("late-receipt", times=6)

    proxy.on_transaction = lag
    base.chain.transfer(payer, payee, 7)
    assert proxy.injected["pruned"] > 0
    assert (proxy.injected["l1-fee"], base.chain.token_balance(payee)) == (1, 7)


@pytest.mark.parametrize("receipt_returns", [False, True])
def test_a_payment_too_old_to_trace_is_not_sent_again(base, proxy, payer, payee, quick, receipt_returns):
    sent = []
    proxy.on_transaction = lambda tx_hash: (sent.append(tx_hash), setattr(proxy, "down", True))
    with Chain(base.deployment, patience_seconds=0, pace=quick) as chain, pytest.raises(ChainUnavailable):
        chain.transfer(payer, payee, 7)
    proxy.calm()
    proxy.mine(150)
    proxy.kept_blocks, proxy.prunes = 100, {"state"}
    if receipt_returns:
        proxy.force("late-receipt", times=2)
        assert base.chain.transfer(payer, payee, 7).recovered
    else:
        proxy.rates["late-receipt"] = 1
        with pytest.raises(PrimeError, match=f"may already have been made, as transaction {sent[0]}"):
            base.chain.transfer(payer, payee, 7)
    assert proxy.injected["pruned"] > 0
    proxy.calm()
    base.chain.transfer(payer, payee, 100)
    assert base.chain.token_balance(payee) == 107


def test_one_false_head_does_not_blind_a_reader_for_good(base, proxy, payer, monkeypatch):
    monkeypatch.setattr("prime_contracts.rpc.state._FLOOR_SECONDS", 0.3)
    with Chain(base.deployment, patience_seconds=5) as chain:
        proxy.force("false-head")
        assert chain.block_number() == 10**7
        proxy.force("wrong-chain")  # seen only if the chain id is asked again
        assert chain.token_balance(payer.address) > 0
        assert chain.block_number() < 10**7
    assert proxy.injected["wrong-chain"] == 1


def test_a_reorg_under_a_waiting_transaction_is_mended_at_once(base, proxy, payer, payee):
    first = base.chain.transfer(payer, payee, 1)
    proxy.force("stuck")
    proxy.on_stuck = lambda: proxy.reorg(since_block=first.block)
    assert base.chain.transfer(payer, payee, 10).succeeded
    assert proxy.injected["reorg"] == 1
    assert base.chain.token_balance(payee) == 11


def test_a_kill_between_sending_and_the_receipt_pays_once(base, proxy, payer, payee):
    proxy.on_transaction = lambda _: process.kill()
    process = start_paying(base, payer, payee, times=1)
    assert process.wait() == -9
    proxy.calm()
    base.chain.transfer(payer, new_key().address, 1)  # another write comes first, and finds the transaction
    assert base.chain.transfer(payer, payee, 7).recovered
    assert base.chain.token_balance(payee) == 7
    assert not base.chain.transfer(payer, payee, 7).recovered


def test_an_outage_after_an_accusation_opens_one_case(base, proxy, payer, quick):
    pool = base.create_pool(payer, escrow=0)
    node = base.add_node(payer, pool)
    accusation = base.accusation(pool, node, [base.add_validator(payer, pool) for _ in range(2)])
    proxy.on_transaction = lambda _: setattr(proxy, "down", True)
    with Chain(base.deployment, patience_seconds=0, pace=quick) as chain, pytest.raises(ChainUnavailable):
        chain.accuse(payer, accusation)
    proxy.calm()
    assert base.chain.accuse(payer, accusation).recovered
    assert len(base.chain.cases_of(node.address)) == 1


def test_processes_share_a_key(base, proxy, payer, payee):
    process = start_paying(base, payer, payee, times=4)
    while not proxy.injected["l1-fee"] and process.poll() is None:
        time.sleep(0.01)
    sent = 0
    while process.poll() is None:
        sent += base.chain.transfer(payer, payee, 7).succeeded
    assert (process.returncode, base.chain.token_balance(payee)) == (0, 7 * (4 + sent))


def test_another_machine_may_take_the_nonce(base, proxy, payer, payee, quick, monkeypatch, tmp_path):
    proxy.force("stuck")
    with (
        Chain(base.deployment, pace=replace(quick, give_up_seconds=0)) as chain,
        pytest.raises(ChainUnavailable, match="not mined yet"),
    ):
        chain.transfer(payer, payee, 7)
    with monkeypatch.context() as patch:
        patch.setenv("PRIME_TRANSACTIONS_DIR", str(tmp_path))
        with Chain(base.deployment, pace=quick) as other_machine:
            other_machine.transfer(payer, payee, 100)
    assert not base.chain.transfer(payer, payee, 7).recovered
    assert base.chain.token_balance(payee) == 107


def test_a_transaction_that_loses_a_race_says_why(base, proxy, payer):
    pool = base.create_pool(payer, escrow=0)
    funder = base.funded_key()
    proxy.force("stuck")
    proxy.on_stuck = lambda: base.chain.close_pool(payer, pool.id)
    with pytest.raises(Reverted, match="closed for good"):
        base.chain.fund_pool(funder, pool.id, TOKEN)
    assert base.chain.state.nonce(funder.address) == 1


def test_the_l1_fee_counts_towards_the_cost(base, proxy):
    key = new_key()
    proxy.l1_wei_per_byte = 10**16
    give_gas(proxy.url, key.address, wei=10**17)
    with pytest.raises(OutOfGasFunds, match=r"holds 0\.1 ETH, and this transaction may cost 1\."):
        base.chain.faucet(key)


def test_a_stuck_transaction_is_never_bumped_past_its_own_cap(base, proxy, payee):
    payer = base.funded_key()
    sender = Sender(base.chain.state, SendingPace(0.02, 0.02, 0.05, give_up_seconds=1))
    fee = quote_fees(base.chain.state).max_fee
    with pytest.raises(ChainUnavailable, match="too dear"):
        sender.send(payer, "capped", Call(payee, b"", 1, fee_cap=1))
    proxy.force("stuck", times=1)
    with pytest.raises(ChainUnavailable, match="not mined yet"):
        sender.send(payer, "capped", Call(payee, b"", 1, fee_cap=fee * 21 // 20))
    assert proxy.injected["replacement"] == 0


def test_fees_have_a_ceiling(base, proxy, payer, payee, monkeypatch):
    monkeypatch.setenv("PRIME_MAX_FEE_GWEI", "0.000000001")
    with pytest.raises(ChainUnavailable, match="PRIME_MAX_FEE_GWEI"):
        base.chain.transfer(payer, payee, 7)


def test_events_are_read_within_the_log_cap(base, proxy, payer, payee):
    first = base.chain.transfer(payer, payee, 1)
    proxy.mine(450)
    second = base.chain.transfer(payer, payee, 2)
    events, _ = base.chain.events(first.block)
    assert events == [*first.events, *second.events]
    with pytest.raises(ChainUnavailable, match="limited to a 200 range"), Chain(base.deployment, (), 0) as chain:
        chain.state.rpc.request("eth_getLogs", {"fromBlock": hex(first.block), "toBlock": hex(second.block)})


def test_reads_pass_a_wrong_chain_and_a_dead_server(base, proxy, payer):
    with Chain(base.deployment, proxy.urls) as chain:
        assert chain.token_balance(payer.address) > 0
    assert proxy.injected == {"wrong-chain": 1, "dead-url": 1}
    with (
        Chain(base.deployment, [proxy.wrong_chain_url]) as chain,
        pytest.raises(WrongChain, match="serves chain 1, not 84532"),
    ):
        chain.node(payer.address)


def test_a_node_that_stopped_syncing_is_not_believed(base, proxy, payer, monkeypatch):
    monkeypatch.setattr("prime_contracts.rpc.state._MAX_HEAD_AGE_SECONDS", -60)
    with Chain(base.deployment, (), 0) as chain, pytest.raises(ChainUnavailable, match="seconds old"):
        chain.node(payer.address)


@pytest.mark.parametrize("fault", ["outage", "http-429", "rpc-throttle", "bad-key"])
def test_a_failure_is_never_an_answer_and_shows_no_api_key(base, proxy, payer, fault, caplog):
    caplog.set_level(logging.DEBUG)
    url = proxy.url.replace("//", "//user:SECRET-1@") + "/v2/SECRET-2?key=SECRET-3"
    proxy.rates[fault] = 1
    with Chain(base.deployment, [url], patience_seconds=0.1) as chain, capture_logs() as logs:
        with pytest.raises(ChainUnavailable) as failure:
            chain.node(payer.address)
        assert proxy.url in str(failure.value)
        assert "SECRET" not in f"{traceback.format_exception(failure.value)} {logs} {caplog.text} {chain.state.rpc}"


def test_an_interrupted_deployment_resumes(proxy, quick, tmp_path, monkeypatch):
    key, path = new_key(), tmp_path / "deployment.json"
    give_gas(proxy.url, key.address)
    monkeypatch.setattr("prime_contracts.rpc.failover.Rpc.__init__.__defaults__", (None, 0))
    proxy.on_transaction = lambda _: setattr(proxy, "down", proxy.injected["l1-fee"] == 3)
    with pytest.raises(ChainUnavailable):
        deploy(key, [proxy.url], path, pace=quick)
    assert not path.exists()
    proxy.calm()
    deployment = deploy(key, [proxy.url], path, pace=quick)
    assert deploy(key, [proxy.url], path, pace=quick) == deployment
    assert int(proxy.ask("eth_getTransactionCount", key.address, "latest"), 16) == 5  # the steward is the fifth


def test_dev_controls_refuse_a_real_chain(proxy):
    proxy.allows_controls = False
    with pytest.raises(PrimeError, match="is not a dev chain"):
        give_gas(proxy.url, new_key().address)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3, 4])
def test_a_whole_run_ends_with_exact_balances_under_every_fault(seed, quick, tmp_path):
    with anvil() as upstream, FaultProxy(upstream, seed, rates={}) as proxy:
        dev = DevChain(proxy.url, tmp_path, pace=quick)
        operator, honest, cheat, *validators = keys = [dev.funded_key(1_000 * TOKEN) for _ in range(5)]
        since, chain = dev.chain.block_number() + 1, Chain(dev.deployment, proxy.urls, pace=quick)
        proxy.rates = dict(RATES)
        for fault in RATES:
            proxy.force(fault)

        dev.chain = chain
        pool = dev.create_pool(operator, escrow=500 * TOKEN)
        with ThreadPoolExecutor(6) as threads:
            jobs = [threads.submit(dev.add_node, owner, pool) for owner in (honest, cheat)]
            jobs += [threads.submit(chain.admit_validator, operator, pool.id, key.address) for key in validators]
            jobs += [threads.submit(chain.bond_validator, key, pool.id, pool.min_stake) for key in validators]
            cheating_node = [job.result() for job in jobs][1]
        chain.accuse(validators[0], dev.accusation(pool, cheating_node, validators))
        for epoch in (1, 2):
            leaves = Leaves.of(pool.id, epoch, {honest.address: 30 * epoch * TOKEN})
            chain.settle(operator, leaves)
            chain.claim(honest, pool.id, epoch, honest.address, leaves.total(), ())
        advance_time(proxy.url, PUBLIC_PARAMETERS.appeal_window)
        chain.execute(validators[1], 1)
        chain.withdraw(cheat, cheating_node.address)

        fees, events = Counter(), chain.events(since)[0]
        for receipt in map(chain.receipt, {event.tx_hash for event in events}):
            fees[receipt.sender] += receipt.fee
        assert [chain.token_balance(key.address) for key in keys] == [n * TOKEN for n in (500, 960, 950, 900, 900)]
        assert [chain.token_balance(dev.deployment.address(name)) for name in ("Staking", "Rewards")] == [
            300 * TOKEN,
            440 * TOKEN,
        ]
        assert chain.token_supply() == SUPPLY - 50 * TOKEN
        assert [chain.gas_balance(key.address) + fees[key.address] for key in keys] == [100 * 10**18] * 5
        assert [chain.state.nonce(key.address) for key in keys] == [6, 3, 2, 2, 2]
        assert set(proxy.injected) == {*RATES, "replacement", "l1-fee", "wrong-chain", "dead-url"}
        print(dict(proxy.injected))
