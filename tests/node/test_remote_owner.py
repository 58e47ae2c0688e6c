# ruff: noqa: F811
import json

import pytest

from prime_common.errors import PrimeError
from prime_contracts.records import CaseStatus, NodeStatus
from prime_contracts.units import TOKEN
from prime_contracts.unsigned import Unsigned
from prime_devnet.chain import give_gas
from tests.node.test_cli import cli  # noqa: F401
from tests.support.scripted_pool import make_pool, pool, worker  # noqa: F401
from tests.support.waiting import eventually
from tests.support.wallets import ContractWallet


@pytest.fixture
def safe(pool, monkeypatch):
    monkeypatch.setattr("prime_node.commands.remote_owner._POLL_SECONDS", 0.05)
    wallet = ContractWallet(pool.dev.url)
    pool.chain.transfer(pool.dev.admin, wallet.address, 100 * TOKEN)
    give_gas(pool.dev.url, wallet.address)
    return wallet


def printed_join(worker):
    path = worker.state.path / "join.json"
    eventually(path.exists)
    return json.loads(path.read_text())


def test_a_contract_wallet_owns_a_node_on_a_host_that_has_no_key_of_its_own(cli, pool, worker, safe):
    chain, pool.wanted = pool.chain, 1

    def send(command):
        flags = ("--deployment", pool.dev.deployment_path, "--unsigned", "--from", safe.address)
        safe.send_batch(cli(command, *flags, "--json"))

    with worker.running(
        {"gas_eth": None, "auto_claim": False}, wallet=None, yes=False, remote_owner=Unsigned(safe.address)
    ):
        safe.send_batch(printed_join(worker))
        eventually(lambda: pool.submissions)
    assert chain.node(worker.address).owner == safe.address and not (worker.state.path / "join.json").exists()
    assert chain.gas_balance(worker.address) == 10**15

    pool.settle({safe.address: 7 * TOKEN})
    send("claim")
    case_id = pool.accuse(next(iter(pool.submissions.values())))
    send("appeal")
    assert chain.case(case_id).status is CaseStatus.APPEALED
    send("leave")
    pool.dev.advance(chain.parameters().unbonding_period + 1)
    send("withdraw")  # which first dismisses the case that got no ruling
    assert (chain.node(worker.address).status, chain.token_balance(safe.address)) == (NodeStatus.WITHDRAWN, 107 * TOKEN)


def test_a_printed_join_is_good_a_year_later_and_only_for_its_owner(pool, worker, safe):
    with worker.running(wallet=None, remote_owner=Unsigned(safe.address)):
        join = printed_join(worker)
    (worker.state.path / "join.json").unlink()
    with (
        pytest.raises(PrimeError, match=f"{safe.address} staked this node"),
        worker.running(remote_owner=Unsigned(worker.owner.address)),  # which must not use the wallet that it is given
    ):
        other = printed_join(worker)
        pool.dev.advance(365 * 86_400)
        with pytest.raises(AssertionError):
            safe.send_batch(other | {"meta": join["meta"]})
        safe.send_batch(join)
        eventually(lambda: not (worker.state.path / "join.json").exists())
