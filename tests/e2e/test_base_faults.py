"""The tiny devnet on anvil with Base Sepolia's chain id, behind a proxy with the faults of Base's public RPC."""

import os
from collections import Counter

import pytest

from prime_common.runtime.wallets import load_wallet
from prime_contracts.deploy import SUPPLY
from prime_contracts.records import CaseStatus
from prime_contracts.units import TOKEN
from prime_devnet.chain import give_gas
from tests.support.chain import anvil
from tests.support.devnet import Devnet, assert_books_balance
from tests.support.fault_proxy import LOG_CAP_BLOCKS, RATES, FaultProxy
from tests.support.invariants import assert_invariants, store_rows
from tests.support.owner import Shell

STAKE = 100 * TOKEN
GAS = 100 * 10**18
KEPT_BLOCKS = 150  # half a minute
REPAID = "SELECT validator, wei FROM repayments WHERE tx_hash IS NOT NULL"
WALLET = ("--wallet", "wallet.json", "--password-file", "password.txt")


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_run_ends_with_exact_balances_under_every_fault(tmp_path):
    with anvil() as upstream, FaultProxy(upstream, seed=1) as proxy:
        proxy.kept_blocks = KEPT_BLOCKS
        for fault in RATES:
            proxy.force(fault)
        flags = ("--model", "tiny", "--steps", 5, "--workers", 1, "--rpc-url", proxy.url, "--stay")
        with Devnet(tmp_path / "net", *flags) as net:
            net.wait_for(lambda: net.api("steps"))
            proxy.force("wrong-chain", times=3)
            report = net.report(seconds=900)
            injected = dict(proxy.injected)
            print(injected)
            proxy.rates, proxy.kept_blocks = {}, None  # the checks below read the whole history

            assert set(injected) >= {*RATES, "replacement", "l1-fee", "wrong-chain", "pruned"}
            assert len(report["steps"]) == 5
            assert_books_balance(net, report)
            assert_invariants(net, report)
            net.wait_for(lambda: store_rows(net, REPAID))
            with net.chain() as chain:
                assert chain.deployment.chain_id == 84532
                assert chain.block_number() > 2 * LOG_CAP_BLOCKS
                assert "over-log-cap" not in injected
                wallets = {path.stem: load_wallet(path).address for path in (net.folder / "wallets").iterdir()}
                assert_tokens_are_exact(chain, wallets, report)
                assert_gas_is_exact(chain, wallets, proxy, store_rows(net, REPAID))


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_new_worker_stakes_and_earns_after_the_deployment_is_pruned(tmp_path):
    shell = Shell(tmp_path)
    (tmp_path / "password.txt").write_text("correct horse\n")
    (tmp_path / "run.toml").write_text("[trainer]\nlearning_rate = 1e-7\n")  # so that the run keeps wanting work
    with anvil() as upstream, FaultProxy(upstream, seed=2) as proxy:
        proxy.kept_blocks = KEPT_BLOCKS
        flags = ("--config", tmp_path / "run.toml", "--steps", 5000, "--workers", 1, "--cheater", "none")
        with Devnet(tmp_path / "net", "--model", "tiny", "--rpc-url", proxy.url, *flags) as net, net.chain() as chain:
            net.wait_for(lambda: chain.block_number() > chain.deployment.block + 2 * KEPT_BLOCKS)
            assert [chain.receipt(tx_hash) for tx_hash in chain.deployment.creation_txs] == [None] * 4
            shell.environment |= {
                "PRIME_DEPLOYMENT": net.directory()["deployment"],
                "PRIME_RPC_URL": proxy.url,
                "PRIME_TRANSACTIONS_DIR": os.environ["PRIME_TRANSACTIONS_DIR"],
            }
            owner = shell.run("prime-worker", "wallet", "new", *WALLET)
            give_gas(proxy.url, owner)
            shell.run("prime-contracts", "faucet", *WALLET)
            assert "The contracts match this release" in shell.run("prime-contracts", "verify")
            with shell.running("worker", "prime-worker", "start", *WALLET, "--state-dir", "worker", "--yes"):
                shell.wait_for(lambda: any(int(node["earned"]) for node in net.api(f"nodes?owner={owner}") or ()), 600)
            assert [node.stake for node in chain.nodes_of(owner)] == [STAKE]


def assert_tokens_are_exact(chain, wallets, report):
    """Had any payment been made twice or lost, one of these would be off."""
    honest, cheater = report["nodes"]
    (pool,), (case,) = chain.pools(), chain.cases()
    escrow = chain.escrow(pool.id)
    assert (case.node, case.status) == (cheater["address"], CaseStatus.EXECUTED)
    assert (int(honest["stake_after"]), int(cheater["stake_after"])) == (STAKE, STAKE // 2)
    assert int(honest["claimed"]) > 0
    assert [validator.bond for validator in chain.validators(pool.id)] == [STAKE, STAKE]
    wages = [chain.token_balance(wallets[name]) for name in ("validator-1", "validator-2")]
    assert min(wages) > 0 and sum(wages) == escrow.paid - int(honest["claimed"])
    assert chain.token_balance(chain.deployment.staking) == 3 * STAKE + STAKE // 2
    assert chain.token_balance(wallets["operator"]) == SUPPLY - escrow.funded - 4 * STAKE
    assert Counter(event.kind for event in chain.events()[0])["Funded"] == 1


def assert_gas_is_exact(chain, wallets, proxy, repayments):
    ((accuser, repaid),), accusation = repayments, chain.accusation_receipt(*chain.cases())
    assert accuser == accusation.sender and 0 < repaid <= accusation.fee
    fees = Counter({accuser: -repaid, wallets["orchestrator"]: repaid})
    for receipt in filter(None, map(chain.receipt, proxy.mined())):
        fees[receipt.sender] += receipt.fee
    for name, address in wallets.items():
        assert chain.gas_balance(address) + fees[address] == (0 if name == "trainer" else GAS), name
