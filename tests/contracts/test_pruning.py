"""The client on a node that, like Base's public one, keeps only its newest blocks."""

from contextlib import closing

import httpx
import pytest
from structlog.testing import capture_logs

from prime_common.errors import PrimeError
from prime_contracts.build.artifacts import load_artifact
from prime_contracts.build.verification import verify_deployment
from prime_contracts.client import Chain
from prime_contracts.deploy import SUPPLY, Deployer, deploy
from prime_contracts.errors import ChainUnavailable
from prime_contracts.records import Hardware
from prime_contracts.rpc.failover import Rpc
from prime_contracts.transactions.sender import Call
from prime_contracts.units import TOKEN
from prime_devnet.chain import give_gas
from tests.support.chain import new_key
from tests.support.fault_proxy import HISTORY, Reply


@pytest.fixture(autouse=True)
def short_lag(monkeypatch):
    monkeypatch.setattr("prime_contracts.rpc.state._LAG_SECONDS", 0)


def stop_after_sending(base, proxy, send):
    """The transaction is mined, and its sender never hears of it. Gives its hash."""
    sent = []
    proxy.on_transaction = lambda tx_hash: (sent.append(tx_hash), setattr(proxy, "down", True))
    with Chain(base.deployment, patience_seconds=0, pace=base.pace) as chain, pytest.raises(ChainUnavailable):
        send(chain)
    proxy.calm()
    return sent[0]


@pytest.mark.parametrize("as_error", [False, True])
def test_a_new_owner_verifies_and_stakes_after_the_deployment_is_pruned(base, proxy, payer, as_error):
    pool, owner, node = base.create_pool(payer, escrow=0), base.funded_key(), new_key()
    proxy.prune()
    proxy.names_pruned_transactions = as_error
    with Chain(base.deployment, pace=base.pace) as chain:
        assert chain.receipt(base.deployment.creation_txs[0]) is None
        assert chain.state.old_block(base.deployment.block) is None
        proxy.injected.clear()
        verify_deployment(chain)
        chain.join(owner, node, pool.id, pool.min_stake, Hardware())
        assert chain.node(node.address).may_work
    assert not proxy.injected["pruned"]


def test_a_contract_made_as_0_1_0_did_is_never_trusted_without_its_transaction(base, proxy, payer):
    code = load_artifact("Rewards", "0.1.0").bytecode + base.chain.state.contracts.encode(
        "Rewards", "deploy", base.deployment.token, base.deployment.registry, 72 * 3600
    )
    receipt = base.chain._sender.send(payer, "test", Call(None, code)).receipt
    old = base.deployment.model_validate(
        base.deployment.model_dump()
        | {"rewards": receipt["contractAddress"], "creations": (*base.deployment.creations[:3], None)}
        | {"creation_txs": (*base.deployment.creation_txs[:3], receipt["transactionHash"]), "steward": None}
    )
    proxy.prune()
    with Chain(old) as chain, pytest.raises(PrimeError, match="archive node's --rpc-url") as refusal:
        verify_deployment(chain)
    assert not isinstance(refusal.value, ChainUnavailable)  # a worker would wait for good
    with Chain(old, [proxy.url, proxy.upstream]) as with_an_archive_as_fallback:
        assert verify_deployment(with_an_archive_as_fallback)[-1].creation_tx == receipt["transactionHash"]


def test_a_deployment_resumes_after_its_first_contracts_are_pruned(proxy, quick, tmp_path):
    key, path = new_key(), tmp_path / "deployment.json"
    give_gas(proxy.url, key.address)
    proxy.on_transaction = lambda _: setattr(proxy, "down", proxy.injected["l1-fee"] == 3)
    with pytest.raises(ChainUnavailable):
        Deployer(key, Rpc([proxy.url], patience_seconds=0), path, pace=quick).run([proxy.url])
    proxy.calm()
    proxy.prune()
    steps = Deployer(key, Rpc([proxy.url]), path).estimate()
    with Chain(deploy(key, [proxy.url], path, pace=quick)) as chain:
        verify_deployment(chain)
        assert [step.deployed for step in steps] == [chain.deployment.token, chain.deployment.registry, *[None] * 3]
        assert chain.token_balance(key.address) == SUPPLY
        assert chain.state.nonce(key.address) == 6  # only the one that was in flight is sent again


def test_a_label_pays_once_after_its_receipt_is_pruned(base, proxy, payer, payee):
    first = base.chain.transfer(payer, payee, 5, once=payee)
    proxy.prune()
    second = base.chain.transfer(payer, payee, 5, once=payee)
    assert (second.recovered, second.events, base.chain.token_balance(payee)) == (True, first.events, 5)


def test_a_label_in_a_journal_of_0_1_0_is_not_paid_again(base, proxy, payee):
    key, journal = base.funded_key(), base.chain.state.journal
    tx_hash = base.chain.transfer(key, payee, 5, once="wages").tx_hash
    history = journal.read(key.address)
    journal.write(key.address, history.model_copy(update={"done": dict.fromkeys(history.done, tx_hash)}))
    assert base.chain.transfer(key, payee, 5, once="wages").recovered
    proxy.prune()
    with pytest.raises(PrimeError, match=f"already done, as transaction {tx_hash}"):
        base.chain.transfer(key, payee, 5, once="wages")
    assert base.chain.token_balance(payee) == 5


def test_a_kept_receipt_is_not_believed_once_its_block_is_replaced(base, proxy, payee, monkeypatch, tmp_path):
    key = base.funded_key()
    proxy.reorg(since_block=base.chain.transfer(key, payee, 5, once="wages").block)
    monkeypatch.setenv("PRIME_TRANSACTIONS_DIR", str(tmp_path))
    with Chain(base.deployment, pace=base.pace) as other_machine:
        other_machine.transfer(key, payee, 1)
    with pytest.raises(ChainUnavailable, match="no longer has it"):
        base.chain.transfer(key, payee, 5, once="wages")


@pytest.mark.parametrize("prunes", [HISTORY, {"blocks", "transactions"}, {"transactions"}], ids=sorted)
def test_a_pruned_payment_is_named_and_does_not_block_its_key(base, proxy, payer, payee, prunes):
    tx_hash = stop_after_sending(base, proxy, lambda chain: chain.transfer(payer, payee, 7))
    proxy.prune()
    proxy.prunes, proxy.names_pruned_transactions = prunes, prunes is HISTORY
    base.chain.transfer(payer, payee, 100)
    with pytest.raises(PrimeError, match=f"may already have been made, as transaction {tx_hash}"):
        base.chain.transfer(payer, payee, 7)
    assert base.chain.token_balance(payee) == 107


def test_a_receipt_counts_after_its_block_is_pruned(base, proxy, payer, payee):
    stop_after_sending(base, proxy, lambda chain: chain.transfer(payer, payee, 7))
    proxy.prune()
    proxy.prunes = {"blocks"}
    assert base.chain.transfer(payer, payee, 7).recovered
    assert base.chain.token_balance(payee) == 7


def test_events_skip_what_is_pruned_and_say_so(base, proxy, payer, payee):
    lost = base.chain.transfer(payer, payee, 1)
    proxy.prune(kept_blocks=80)
    kept = base.chain.transfer(payer, payee, 2 * TOKEN)
    proxy.mine(40)
    with capture_logs() as logs:
        events, since = base.chain.events()
    assert (events, base.chain.events(since)[0]) == (list(kept.events), [])
    assert [(one["first"], lost.block <= one["last"] < kept.block) for one in logs] == [(base.deployment.block, True)]

    proxy.mine(200)
    events, since = base.chain.events()
    assert (events, since > kept.block) == ([], True)


def test_a_refusal_of_new_blocks_is_a_failure_and_not_pruning(base, proxy, payer, payee):
    block = base.chain.transfer(payer, payee, 1).block
    proxy.mine(20)
    proxy.replies["eth_getLogs"] = Reply(200, error={"code": -32000, "message": "archive access needs a paid plan"})
    with Chain(base.deployment, patience_seconds=0, pace=base.pace) as chain, pytest.raises(ChainUnavailable):
        chain.events(block)


def test_an_archive_node_that_is_throttled_is_waited_for(base, proxy, payer, payee, monkeypatch):
    receipt = base.chain.transfer(payer, payee, 1)
    proxy.prune()
    proxy.names_pruned_transactions = True
    post, throttles = httpx.Client.post, [httpx.Response(429)] * 5

    def throttled(client, url, **options):
        asks_archive = url == proxy.upstream and options["json"]["method"] == "eth_getTransactionByHash"
        return (
            throttles.pop()
            if asks_archive and client is not proxy._http and throttles
            else post(client, url, **options)
        )

    monkeypatch.setattr(httpx.Client, "post", throttled)
    with closing(Rpc([proxy.url, proxy.upstream])) as rpc:
        assert rpc.request("eth_getTransactionByHash", receipt.tx_hash, prunable=True)["hash"] == receipt.tx_hash
    assert not throttles
