"""Finding what an accusation cost, and sending ETH, on a node like Base's public one."""

import pytest

from prime_common.errors import PrimeError
from prime_common.protocol.signing import checksum_address
from prime_contracts.transactions.fees import fair_fee
from prime_contracts.transactions.sender import Call
from tests.contracts.test_pruning import stop_after_sending


def test_an_accusations_whole_fee_is_found_in_one_page_of_logs_until_it_is_pruned(base, proxy, payer):
    chain, pool = base.chain, base.create_pool(payer, escrow=0)
    validators = [base.add_validator(payer, pool) for _ in range(2)]
    before = chain.gas_balance(validators[0].address)
    sent = chain.accuse(validators[0], base.accusation(pool, base.add_node(payer, pool), validators))
    (case,) = chain.cases()
    proxy.asked.clear()
    found = chain.accusation_receipt(case)
    assert (found, proxy.asked["eth_getLogs"]) == (sent, 1)
    assert before - chain.gas_balance(found.sender) == found.fee
    assert found.fee < fair_fee(chain.state, found.block, found.gas_used, 4096) < 5 * found.fee
    proxy.prune()
    assert chain.accusation_receipt(case) is None


def test_eth_is_sent_once_though_the_reply_is_lost(base, proxy, payer, payee):
    stop_after_sending(base, proxy, lambda chain: chain.send_eth(payer, payee, 7, once="gas"))
    assert all(base.chain.send_eth(payer, payee, 7, once="gas").recovered for _ in range(2))
    assert base.chain.gas_balance(payee) == 7


def test_an_address_with_code_cannot_burn_the_senders_gas(base, proxy, payer):
    burner = bytes.fromhex("6001621000005200")  # writes 1 MiB into memory, for about 2 million gas
    creation = b"\x67" + burner + bytes.fromhex("60005260086018f3")
    address = base.chain._sender.send(payer, "test", Call(None, creation)).receipt["contractAddress"]
    sent = []
    proxy.on_transaction = sent.append
    with pytest.raises(PrimeError, match="failed on chain"):
        base.chain.send_eth(payer, checksum_address(address), 7, once="burner")
    assert [base.chain.receipt(tx_hash).gas_used for tx_hash in sent] == [60_000]
