# ruff: noqa: F811
"""A worker in the pool of a later release."""

from prime_common.protocol.reasons import Outcome, Reason
from prime_node import metrics
from tests.support.scripted_pool import make_pool, pool, worker  # noqa: F401
from tests.support.waiting import eventually


def test_a_result_with_an_unknown_reason_is_kept_and_the_work_goes_on(pool, worker):
    def outcomes():
        results = worker.read(lambda ledger: ledger.recent_results(9)) or ()
        return {(result.outcome, result.reason) for _, result in results}

    pool.wanted = 1
    with worker.running():
        eventually(outcomes)
        pool.decide(next(iter(pool.submissions.values())), Outcome.REJECT, reason=Reason("bad-route"))
        pool.wanted += 1
        eventually(lambda: outcomes() == {("reject", "bad-route"), ("accept", None)})
    reasons = {sample.labels["reason"] for sample in metrics.RESULTS.collect()[0].samples}
    assert "other" in reasons and "bad-route" not in reasons
