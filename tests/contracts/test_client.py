import string
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from prime_common.errors import PrimeError
from prime_common.protocol.merkle import Leaves
from prime_contracts import reader
from prime_contracts.build.artifacts import COMPILED
from prime_contracts.client import Chain
from prime_contracts.deploy import DEV_PARAMETERS
from prime_contracts.errors import OutOfGasFunds, Reverted, WrongChain
from prime_contracts.records import CaseStatus, Hardware, NodeStatus, PoolStatus, Requirements
from prime_contracts.rpc.contracts import entries
from prime_contracts.rpc.reverts import SENTENCES
from prime_contracts.units import TOKEN
from tests.support.chain import make_rules, new_key


@pytest.fixture(scope="module")
def operator(dev):
    return dev.funded_key(10**6 * TOKEN)


def test_what_does_not_exist_is_none(dev):
    chain, stranger = dev.chain, new_key().address
    missing = [chain.pool(99), chain.node(stranger), chain.validator(1, stranger), chain.case(99), chain.epoch(1, 99)]
    assert missing == [None] * 5
    assert (chain.open_case(stranger), chain.latest_epoch(99), chain.receipt("0x" + "ab" * 32)) == (None, None, None)
    assert (chain.parameters(), chain.arbiter()) == (DEV_PARAMETERS, dev.admin.address)


def test_the_only_open_pool_needs_no_id(dev, operator):
    for pool in [pool for pool in dev.chain.pools() if pool.status == "open"]:
        dev.chain.close_pool(operator, pool.id)
    with pytest.raises(PrimeError, match="No pool is open"):
        dev.chain.choose_pool(None)
    first, second = (dev.create_pool(operator, escrow=0) for _ in range(2))
    with pytest.raises(PrimeError, match="Several pools"):
        dev.chain.choose_pool(None)
    dev.chain.pause_pool(operator, first.id)
    assert dev.chain.choose_pool(None) == second
    assert dev.chain.choose_pool(first.id).status is PoolStatus.PAUSED


def test_a_node_joins_in_one_transaction_and_gets_its_stake_back(dev, operator):
    chain, owner, node = dev.chain, dev.funded_key(100 * TOKEN), new_key()
    pool = dev.create_pool(operator, requirements=Requirements(gpu_count=1))
    with pytest.raises(Reverted, match="below the pool's hardware requirements"):
        chain.join(owner, node, pool.id, 100 * TOKEN, Hardware())
    hardware, gas = Hardware(1, 24_000, 8, 64_000, 500, "Grafikkarte ü"), chain.gas_balance(owner.address)
    receipt = chain.join(owner, node, pool.id, 100 * TOKEN, hardware)

    assert chain.state.nonce(owner.address) == 1
    assert chain.gas_balance(owner.address) == gas - receipt.fee
    assert chain.receipt(receipt.tx_hash) == receipt
    assert chain.nodes_of(owner.address) == chain.nodes(pool.id) == [record := chain.node(node.address)]
    assert (record.may_work, record.owner, record.self_reported_hardware) == (True, owner.address, hardware)

    chain.leave(owner, node.address)
    with pytest.raises(Reverted, match=r"Withdraw it after 2\d\d\d-.* UTC"):
        chain.withdraw(owner, node.address)
    dev.advance(DEV_PARAMETERS.unbonding_period)
    chain.withdraw(owner, node.address)
    assert (chain.token_balance(owner.address), chain.node(node.address).status) == (100 * TOKEN, NodeStatus.WITHDRAWN)


def test_cases_end_in_each_way(dev, operator, monkeypatch):
    monkeypatch.setattr(reader, "_PAGE", 2)
    chain, pool = dev.chain, dev.create_pool(operator)
    validators = [dev.add_validator(operator, pool) for _ in range(3)]
    chain.remove_validator(operator, pool.id, validators[0].address)  # its vote must not spoil the other two
    nodes = [dev.add_node(operator, pool) for _ in range(4)]
    ids = [chain.accuse(operator, dev.accusation(pool, n, validators)).event("Accused").args["case_id"] for n in nodes]
    assert [case.id for case in chain.open_cases(pool.id)] == ids
    assert chain.open_case(nodes[0].address).accusers == (validators[1].address, validators[2].address)
    assert [node.address for node in chain.nodes(pool.id, start=1, limit=3)] == [key.address for key in nodes[1:]]

    chain.appeal(operator, ids[1])
    chain.appeal(operator, ids[2])
    chain.relay_appeal(validators[0], ids[3], chain.sign_appeal(nodes[3], ids[3]))
    dev.advance(DEV_PARAMETERS.appeal_window)
    chain.execute(operator, ids[0])
    chain.rule(dev.admin, ids[1], upheld=True)
    assert [case.id for case in chain.open_cases(pool.id)] == ids[2:]
    chain.rule(dev.admin, ids[2], upheld=False)
    dev.advance(DEV_PARAMETERS.ruling_window)
    assert chain.dismiss(operator, ids[3]).event("CaseClosed").args["status"] is CaseStatus.DISMISSED

    assert chain.open_cases(pool.id) == []
    assert [chain.cases_of(n.address)[0].status for n in nodes] == ["executed", "upheld", "overturned", "dismissed"]
    assert [node.stake // TOKEN for node in chain.nodes(pool.id)] == [50, 40, 100, 100]
    assert [validator.bond // TOKEN for validator in chain.validators(pool.id)] == [100, 75, 75]


def test_a_pool_pays_its_leaves_and_refunds_the_rest(dev, operator):
    chain, pool, owner = dev.chain, dev.create_pool(operator, escrow=10 * TOKEN), new_key().address
    since = chain.block_number() + 1
    for epoch in (1, 2):
        leaves = Leaves.of(pool.id, epoch, {owner: epoch * TOKEN, operator.address: 1})
        chain.settle(operator, leaves)
    with pytest.raises(Reverted, match="expects epoch 3") as refusal:
        chain.settle(operator, leaves)
    chain.claim(operator, pool.id, 2, owner, 2 * TOKEN, leaves.tree().proof(owner))
    chain.close_pool(operator, pool.id)
    chain.finalize(operator, pool.id, 2)
    chain.refund(operator, pool.id)

    assert refusal.value.name == "WrongEpoch"
    assert chain.token_balance(owner) == chain.claimed(pool.id, owner) == 2 * TOKEN
    assert chain.epochs(pool.id, start=1) == [chain.latest_epoch(pool.id)] == [chain.epoch(pool.id, 2)]
    assert (chain.epoch(pool.id, 2).leaves_hash, chain.escrow(pool.id).refunded) == (leaves.hash(), 8 * TOKEN - 1)
    events, since = chain.events(since)
    kinds = [event.kind for event in events if event.kind != "Transfer"]
    assert kinds == ["Settled", "Settled", "Claimed", "PoolStatusSet", "Finalized", "Refunded"]
    assert chain.events(since) == ([], since)


def test_a_failed_first_funding_resumes_with_the_same_pool(dev, operator):
    count = len(dev.chain.pools())
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Chain, "fund_pool", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
        dev.create_pool(operator, escrow=TOKEN)
    pool = dev.create_pool(operator, escrow=TOKEN)
    assert (pool.id, dev.chain.escrow(pool.id).funded) == (count + 1, TOKEN)
    assert dev.create_pool(operator, escrow=TOKEN).id == count + 2


def test_threads_share_a_key_and_its_permits(dev, operator):
    pool = dev.create_pool(operator, escrow=0)
    with ThreadPoolExecutor(6) as threads:
        receipts = list(threads.map(lambda _: dev.chain.fund_pool(operator, pool.id, TOKEN), range(6)))
    assert len({receipt.tx_hash for receipt in receipts}) == 6
    assert dev.chain.escrow(pool.id).funded == 6 * TOKEN


def test_a_label_pays_once_for_good(dev, operator):
    payee = new_key().address
    first = dev.chain.transfer(operator, payee, 5, once="wages")
    dev.chain.transfer(operator, payee, 1)
    with Chain(dev.deployment) as restarted:
        second = restarted.transfer(operator, payee, 5, once="wages")
    assert (second.tx_hash, second.recovered, dev.chain.token_balance(payee)) == (first.tx_hash, True, 6)


def test_missing_funds_are_named_before_anything_is_sent(dev, operator):
    with pytest.raises(OutOfGasFunds, match=r"holds 0 ETH.*Send it ETH on chain 1337"):
        dev.chain.faucet(new_key())
    poor = dev.funded_key(TOKEN)
    with pytest.raises(PrimeError, match=r"holds 1 SWARM, and this takes 2\.5"):
        dev.create_pool(poor, escrow=5 * TOKEN // 2)
    assert dev.chain.state.nonce(poor.address) == 0


def test_a_pool_with_invalid_text_hides_no_other(dev, operator):
    dev.create_pool(operator, escrow=0)
    pool = dev.chain.create_pool(operator, make_rules(), orchestrator=operator.address)
    call = dev.chain.encode("Registry", "setEndpoints", pool.id, ["????"], [])
    receipt = dev.chain._send(operator, "test", type(call)(call.to, call.data.replace(b"????", b"\xff\xfeok")))
    assert dev.chain.pools()[-1].endpoints == receipt.event("EndpointsSet").args["endpoints"] == ("\ufffd\ufffdok",)


def test_a_deployment_of_another_chain_is_never_read_as_empty(dev):
    with Chain(dev.deployment.model_copy(update={"staking": new_key().address})) as chain, pytest.raises(WrongChain):
        chain.node(new_key().address)


def test_every_solidity_error_has_a_sentence():
    unreachable = ("ECDSA", "ERC2612", "SafeERC20", "Invalid", "StringTooLong", "ERC20InvalidA", "ERC20InvalidS")
    errors = [entry for name in COMPILED for entry in entries(name, "error").values()]
    assert set(SENTENCES) == {error["name"] for error in errors if not error["name"].startswith(unreachable)}
    for error in errors:
        fields = {field for _, field, _, _ in string.Formatter().parse(SENTENCES.get(error["name"], "")) if field}
        assert fields <= {parameter["name"] for parameter in error["inputs"]}, error["name"]


def test_nothing_heavy_is_imported_before_the_chain_is_read():
    modules = "prime_contracts.cli, prime_contracts.client, prime_contracts.deploy, prime_contracts.build.verification"
    code = f"import sys, {modules}; print({{'torch', 'web3', 'eth_account', 'eth'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
