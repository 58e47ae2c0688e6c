import pytest
from prometheus_client import REGISTRY

from prime_contracts.units import TOKEN
from prime_orchestrator.monitoring.vitals import Vitals

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def gauge(pool, name, **labels):
    vitals = Vitals(pool.context)
    vitals.measure()
    vitals.read_gas()
    pool.duties.reporter.report_health()
    return REGISTRY.get_sample_value(f"prime_orchestrator_{name}", labels)


def test_the_gauges_follow_the_money(make_pool):
    pool = make_pool(escrow=1000 * TOKEN, epoch_seconds=600)
    node = pool.add_node()
    pool.accepted(node)
    earned = pool.summary(node).earned / TOKEN
    assert gauge(pool, "earned_swarm") == earned > 0
    assert gauge(pool, "escrow_swarm") == pytest.approx(1000 - earned, abs=1e-9)
    assert gauge(pool, "gas_eth") == pool.dev.chain.gas_balance(pool.operator.address) / 10**18

    assert (gauge(pool, "unsettled"), gauge(pool, "settlement_overdue_seconds")) == (1, 0)
    pool.ahead_seconds = 1000
    assert 400 <= gauge(pool, "settlement_overdue_seconds") < 500
    for _ in range(2):  # the second round sees the root on chain
        pool.duties.settle()
    assert (gauge(pool, "unsettled"), gauge(pool, "settlement_overdue_seconds")) == (0, 0)


def test_a_pool_that_is_paused_by_order_or_on_chain_is_not_training(pool):
    pool.work(pool.add_node())
    pool.order("pause")
    assert [gauge(pool, "state", state=state) for state in ("training", "paused")] == [0, 1]
    pool.order("resume")
    assert [gauge(pool, "state", state=state) for state in ("training", "paused")] == [1, 0]
    pool.dev.chain.pause_pool(pool.operator, pool.on_chain.id)
    pool.duties.read_chain()
    assert [gauge(pool, "state", state=state) for state in ("training", "paused")] == [0, 1]
