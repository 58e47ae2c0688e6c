"""What one validator's signed figures can do to a node, and what a node's work can do to a validator."""

import pytest

from prime_common.errors import PrimeError
from prime_common.protocol.limits import Staleness
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.relative import Rounding
from prime_orchestrator.store.tables import ValidatorRow
from tests.orchestrator.conftest import one_database
from tests.support.calibration import make_rounding, make_statistics, relative_terms

BIASED = {"statistics": make_statistics(tokens=6, gap_sum=0.5), "rounding": make_rounding(score_error_mean=0)}
STALE = {"staleness": Staleness(slope=1, scatter=0)}


@pytest.fixture
def pool(make_pool):
    return make_pool(rules=relative_terms(), validators=3, run={"groups_per_step": 100})


@pytest.mark.parametrize("confirmed", [False, True])
@pytest.mark.parametrize("figures", [BIASED, STALE], ids=["bias", "staleness"])
@one_database
def test_it_takes_two_validators_figures_to_cut_a_node_off(pool, figures, confirmed):
    node = pool.add_node()
    for _ in range(4):
        pool.submit(node)
        pool.judge(**figures)
        if found := pool.next_check():
            assert found[1].closely
            pool.call(found[0], pool.report(*found, **figures if confirmed else {}))
    assert [result.outcome for result in pool.results(node)] == [Outcome.ACCEPT] * 4
    assert ("steadily" in pool.work(node).idle_reason) == confirmed


def test_figures_that_would_make_a_nodes_sums_nan_cannot_be_sent():
    rounding = make_rounding().model_copy(update={"gap_expected": 1e305, "score_error_mean": 0.0})
    for kind, data in ((Rounding, rounding.encode()), (Staleness, '{"slope":-1.79e308,"scatter":1e308}')):
        with pytest.raises(PrimeError, match="less than or equal"):
            kind.decode(data)


@pytest.mark.parametrize(
    ("dissent", "gap_sum", "strikes"),
    [(Outcome.ACCEPT, 0.9, 0), (Outcome.ACCEPT, 2.5, 1), (Outcome.REJECT, 0.7, 0), (Outcome.REJECT, 0.3, 1)],
)
@one_database
def test_work_at_the_edge_of_a_limit_gets_no_validator_struck(make_pool, dissent, gap_sum, strikes):
    """The majority's control puts the limit at 0.76."""
    pool = make_pool(rules=relative_terms(), validators=3, audit_share=1)
    node, statistics = pool.add_node(), make_statistics(tokens=6, gap_sum=gap_sum)
    majority, noise = (Outcome.REJECT, 0.4) if dissent is Outcome.ACCEPT else (Outcome.ACCEPT, 0.01)
    pool.submit(node)
    dissenter = pool.judge(dissent, statistics=statistics, rounding=make_rounding(score_error_max=noise))
    for _ in range(2):
        pool.judge(majority, statistics=statistics)
    assert [result.outcome for result in pool.results(node)] == [majority]
    with pool.database.transaction() as db:
        assert db.get_one(ValidatorRow, dissenter.address).strikes == strikes
