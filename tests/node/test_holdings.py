# ruff: noqa: F811
"""An owner with nodes in several pools: what `status` shows, and what the wallet's commands do."""

import pytest

from prime_common.protocol.merkle import Leaves
from prime_common.shardcast import Store, serve
from prime_contracts.records import Hardware, NodeStatus
from prime_contracts.units import TOKEN
from prime_node.pay.gas import DEFAULT_GAS_WEI
from tests.node.test_cli import as_owner, cli  # noqa: F401
from tests.support.chain import new_key
from tests.support.scripted_pool import make_pool, pool, worker  # noqa: F401


@pytest.fixture
def forget_proofs(monkeypatch, tmp_path_factory):
    """As on another machine."""
    return lambda: monkeypatch.setenv("PRIME_TRANSACTIONS_DIR", str(tmp_path_factory.mktemp("journal")))


def stake(worker, folder, pool):
    key = folder.node_key()
    worker.pool.chain.join(worker.owner, key, pool.id, pool.min_stake, Hardware())
    return key


def test_after_a_move_the_old_pools_pay_shows_and_is_claimed_from_wherever_a_proof_is(cli, pool, worker, forget_proofs):
    chain, owner = pool.chain, worker.owner
    new = pool.dev.create_pool(pool.operator, pool.rules)
    chain.leave(owner, pool.dev.add_node(owner, pool.pool).address)
    stake(worker, worker.state, new)
    pool.settle({owner.address: 25 * TOKEN, new_key().address: TOKEN})
    flags = ("--deployment", pool.dev.deployment_path)
    in_folder, by_address = (*flags, "--state-dir", worker.state.path), (*flags, "--owner", owner.address.lower())
    total = {"stake": str(200 * TOKEN), "claimable": str(25 * TOKEN), "claimed": "0", "complete": True}

    report = cli("status", *in_folder, "--json")
    assert (report["pool_id"], report["claimable"], report["total"]) == (new.id, "0", total)
    assert [row["claimable"] for row in report["pools"]] == [str(25 * TOKEN), "0"]
    assert "Claimable  25 SWARM for all" in cli("status", *in_folder)

    pool.origin.close()
    forget_proofs()
    assert cli("status", *by_address, "--json")["total"] == total  # from the orchestrator
    pool.orchestrator.close()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRIME_TRANSACTIONS_DIR", str(pool.folder / "elsewhere"))
        report = cli("status", *by_address, "--json")
        assert report["total"] == total | {"claimable": None, "complete": False} and report["claimable"] is None
        assert "Claimable  unknown" in (text := cli("status", *in_folder)) and "Cannot read the pay roll" in text
        assert "Cannot read the pay roll" in cli("claim", *as_owner(worker), fails=True)
    assert cli("claim", *as_owner(worker), "--json")["claimed"] == str(25 * TOKEN)  # with the proof that was saved

    pool.settle({owner.address: 26 * TOKEN, new_key().address: TOKEN})
    assert cli("status", *by_address, "--json")["total"]["claimable"] is None


def test_a_false_proof_counts_for_nothing_and_an_old_one_is_a_lower_bound(cli, pool, worker, forget_proofs):
    owner = worker.owner.address
    pool.dev.add_node(worker.owner, pool.pool)
    pool.settle({owner: 2 * TOKEN})
    assert "Claimable  2 SWARM" in cli("status", *as_owner(worker))
    pool.settle({owner: 3 * TOKEN})
    pool.origin.close()
    pool.leaves = Leaves.of(pool.pool.id, 2, {owner: 900 * TOKEN})
    assert "Claimable  at least 2 SWARM" in cli("status", *as_owner(worker))


def test_in_a_stewarded_pool_the_chain_shows_that_an_unreadable_root_adds_nothing(cli, pool, worker, tmp_path):
    owner, hot_key = worker.owner.address, pool.dev.funded_key()
    with serve(tmp_path / "relay") as relay:
        stewarded = pool.dev.create_stewarded_pool(pool.operator, hot_key, relays=[relay.url])
        pool.dev.add_node(worker.owner, stewarded)
        Store(tmp_path / "relay").put_document((honest := Leaves.of(stewarded.id, 1, {owner: 2 * TOKEN})).encode())
        pool.chain.settle(hot_key, honest)
        pool.chain.settle(hot_key, Leaves.of(stewarded.id, 2, {new_key().address: 5 * TOKEN}))
        total = cli("status", *as_owner(worker), "--json")["total"]
    assert (total["claimable"], total["complete"]) == (str(2 * TOKEN), True)


def test_a_folder_with_two_stakes_leaves_only_what_is_named_and_gets_its_gas_back(cli, pool, worker):
    chain, owner = pool.chain, worker.owner
    other = pool.dev.create_pool(pool.operator, pool.rules)
    first, second = stake(worker, worker.state, pool.pool), stake(worker, worker.state.next_stake(), other)
    for key in (first, second):
        chain.send_eth(owner, key.address, DEFAULT_GAS_WEI, once=key.address)
    here = (*as_owner(worker), "--state-dir", worker.state.path)

    assert f"{second.address} in pool {other.id}" in cli("leave", *here, fails=True)
    assert "no node in pool 9" in cli("leave", *here, "--pool", 9, fails=True)
    assert f"{first.address} has left pool {pool.pool.id}" in cli("leave", *here, "--pool", pool.pool.id)
    assert "several nodes" in cli("leave", *here, fails=True)
    assert chain.node(second.address).status is NodeStatus.ACTIVE
    report = cli("status", *here, "--json")
    assert report["node"] == second.address and [one["state"] for one in report["stakes"]] == ["unbonding", "stopped"]
    assert f"Also here  {first.address} in pool {pool.pool.id}" in cli("status", *here)

    pool.dev.advance(chain.parameters().unbonding_period + 1)
    elsewhere = cli("withdraw", *as_owner(worker))
    assert f"The key of {first.address} has 0.00099" in elsewhere and f"leave --node {second.address}" in elsewhere
    before = chain.gas_balance(owner.address)
    cli("withdraw", *here[2:], "--unsigned", "--from", owner.address)
    assert 0.99 * DEFAULT_GAS_WEI < chain.gas_balance(owner.address) - before < DEFAULT_GAS_WEI
    assert chain.gas_balance(second.address) == DEFAULT_GAS_WEI
    assert "No stake can be withdrawn" in cli("withdraw", *here, fails=True)


@pytest.mark.slow
def test_gas_is_sent_only_on_a_yes_and_a_restart_sends_none_unless_asked(cli, pool, worker, monkeypatch):
    monkeypatch.setattr("prime_node.daemon.Daemon.serve", lambda *_: None)
    start = ("start", *as_owner(worker), "--state-dir", worker.state.path)

    def gas_after(*flags, stdin=""):
        cli(*start, *flags, stdin=stdin)
        return pool.chain.gas_balance(worker.address)

    assert "0.001 ETH from the owner" in cli(*start, "--dry-run")
    assert gas_after(stdin="y\nn\n") == 0 and pool.chain.node(worker.address)
    assert "cannot claim your pay" in cli("status", *start[1:])
    assert gas_after("--yes") == gas_after("--gas", "0.002") == gas_after("--gas", "0.002", "--yes", "--dry-run") == 0
    assert gas_after("--gas", "0.002", stdin="y\n") == gas_after("--gas", "0.002", "--yes") == 2 * DEFAULT_GAS_WEI
    assert gas_after("--gas", "0.004", "--yes") == 4 * DEFAULT_GAS_WEI
    assert "Warning" not in cli("status", *start[1:])
    assert "gas_eth" in cli(*start, "--gas", "5", fails=True) and "gas_eth" in cli(*start, "--gas", "1,5", fails=True)
