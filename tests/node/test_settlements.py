# ruff: noqa: F811
"""The check of settlements in a pool with a steward."""

from contextlib import closing

from prime_common.protocol.merkle import Leaves
from prime_common.protocol.messages import Result
from prime_common.protocol.reasons import Outcome
from prime_common.shardcast import Store, serve
from prime_contracts.records import Cap
from prime_contracts.units import TOKEN
from prime_node.pay.check import PayCheck
from prime_node.state.ledger import Ledger
from tests.support.chain import dev_chain, new_key  # noqa: F401


def test_a_cap_is_named_but_excuses_nothing_and_neither_a_thief_nor_a_lost_roll_undoes_pay(dev_chain, tmp_path):
    chain, (operator, hot_key, owner) = dev_chain.chain, (dev_chain.funded_key() for _ in range(3))
    with serve(tmp_path / "relay") as relay, closing(Ledger(tmp_path / "ledger")) as ledger:
        pool = dev_chain.create_stewarded_pool(operator, hot_key, relays=[relay.url], cap=Cap(2 * TOKEN))
        check = PayCheck(chain, ledger, chain.node(dev_chain.add_node(owner, pool).address))

        def earn(number, amount):
            result = Result(sequence=number, submission_hash=f"0x{number:064x}", outcome=Outcome.ACCEPT)
            ledger.record(result, amount, now=0)

        def complaint():
            check.run(chain.choose_pool(pool.id), grace_seconds=0)
            return check.complaint

        earn(1, 3 * TOKEN)
        assert "cap on settlements" in complaint()
        chain.set_cap(operator, pool.id, Cap(100 * TOKEN))
        assert "settled 0 SWARM" in complaint() and "cap" not in complaint()
        Store(tmp_path / "relay").put_document((leaves := Leaves.of(pool.id, 1, {owner.address: 3 * TOKEN})).encode())
        chain.settle(hot_key, leaves)
        assert complaint() is None
        chain.settle(hot_key, Leaves.of(pool.id, 2, {new_key().address: 50 * TOKEN}))
        assert complaint() is None

        earn(2, TOKEN)
        chain.settle(hot_key, unpublished := Leaves.of(pool.id, 3, {owner.address: 4 * TOKEN}))
        assert "settled 3 SWARM" in complaint()
        chain.claim(owner, pool.id, 3, owner.address, 4 * TOKEN, unpublished.tree().proof(owner.address))
        assert complaint() is None
