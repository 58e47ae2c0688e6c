# ruff: noqa: F811
"""A GPU owner's whole way, by the commands of docs/worker.md."""

import shutil

import httpx
import pytest

from prime_devnet.chain import advance_time, give_gas
from tests.support.owner import shell  # noqa: F401

WALLET = ("--wallet", "wallet.json", "--password-file", "password.txt")


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_new_owner_earns_with_two_nodes_loses_both_state_folders_and_gets_every_token_back(shell):
    def status(folder):
        return shell.run("prime-worker", "status", "--state-dir", folder, "--json")

    def pay_by_the_pool():
        nodes = httpx.get(f"{shell.network['api_url']}/v1/nodes", params={"owner": owner}).json()
        return [int(node["earned"]) for node in nodes]

    def is_all_decided():
        nodes = httpx.get(f"{shell.network['api_url']}/v1/nodes", params={"owner": owner}).json()
        return all(node["submitted"] == node["accepted"] for node in nodes)

    (shell.folder / "password.txt").write_text("correct horse\n")
    owner = shell.run("prime-worker", "wallet", "new", *WALLET)
    assert "gas, stake" in shell.run("prime-worker", "check", *WALLET, fails=True)
    give_gas(shell.network["rpc_url"], owner)
    granted = int(shell.run("prime-contracts", "faucet", *WALLET, "--json")["amount"])
    assert shell.run("prime-worker", "check", *WALLET, "--json")["ok"]

    stake = shell.chain.pool(shell.network["pool_id"]).min_stake
    with (
        shell.running("one", "prime-worker", "start", *WALLET, "--state-dir", "one", answer="y\n") as first,
        shell.running(
            "two", "prime-worker", "start", *WALLET, "--state-dir", "two", "--yes", "--no-auto-claim"
        ) as second,
    ):
        shell.wait_for(lambda: len(paid := pay_by_the_pool()) == 2 and all(paid))
        for folder in ("one", "two"):
            report = shell.wait_for(lambda folder=folder: (found := status(folder))["accepted"] and found)
            assert report["running"] and (report["owner"], report["stake"]) == (owner, str(stake))
            assert int(report["earned"]) > 0 and report["rejected"] == report["fraud"] == 0
        assert shell.chain.token_balance(owner) == granted - 2 * stake
    assert (first.returncode, second.returncode) == (0, 0)

    shell.wait_for(is_all_decided)
    earned = sum(pay_by_the_pool())
    shell.wait_for(lambda: status("one")["claimable"] == str(earned))
    for folder in ("one", "two", "home"):
        shutil.rmtree(shell.folder / folder)

    assert shell.run("prime-worker", "claim", *WALLET, "--json")["claimed"] == str(earned)
    assert len(shell.run("prime-worker", "leave", *WALLET, "--all", "--json")["nodes"]) == 2
    assert "unbonding until" in shell.run("prime-worker", "withdraw", *WALLET, fails=True)
    advance_time(shell.network["rpc_url"], shell.chain.parameters().unbonding_period + 1)
    assert shell.run("prime-worker", "withdraw", *WALLET, "--json")["withdrawn"] == str(2 * stake)
    assert shell.chain.token_balance(owner) == granted + earned
