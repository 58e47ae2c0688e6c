# ruff: noqa: F811
import time

from prime_common.protocol import messages
from prime_common.protocol.reasons import Outcome, Reason
from tests.support.scripted_pool import make_pool, pool, worker  # noqa: F401
from tests.support.waiting import eventually


def test_a_node_shows_its_accepted_and_undecided_work_of_a_gap_once_and_outlasts_a_refusal(pool, worker):
    outcomes = [Outcome.ACCEPT, Outcome.ACCEPT, Outcome.REJECT, None]
    pool.on_submission = lambda submission: (outcome := outcomes.pop(0)) and pool.decide(submission, outcome)
    pool.wanted, pool.receipt_delay = 1, -100
    with worker.running():
        eventually(lambda: worker.read(lambda ledger: ledger.receipt_times()) if pool.submissions else None)
        pool.wanted, pool.receipt_delay = 3, 0
        eventually(lambda: worker.read(lambda it: it.totals().reject and len(it.receipt_times()) == 4))
        pool.refusals[messages.Reclaim] = messages.RefusalCode.UNAVAILABLE
        pool.gaps = [gap := messages.Gap(since=time.time() - 60, until=time.time())]
        eventually(lambda: pool.count(messages.Reclaim))
        assert worker.read(lambda ledger: ledger.filled_until()) == 0
        pool.refusals.clear()
        eventually(lambda: worker.read(lambda ledger: ledger.filled_until()) == gap.until)
    _, accepted, _, undecided = pool.submissions.values()
    shown = {request.submission: len(request.verdicts) for request in pool.reclaimed}
    assert (shown, len(pool.reclaimed)) == ({accepted: 1, undecided: 0}, 2)


def test_work_that_was_rejected_unchecked_is_shown_too(pool, worker):
    pool.on_submission = lambda submission: pool.decide(submission, Outcome.REJECT, reason=Reason.UNCHECKED)
    pool.wanted = 1
    with worker.running():
        eventually(lambda: pool.submissions and worker.read(lambda it: it.totals().reject and it.receipt_times()))
        pool.gaps = [messages.Gap(since=time.time() - 60, until=time.time() + 1)]
        eventually(lambda: pool.reclaimed)
    assert [request.submission for request in pool.reclaimed] == list(pool.submissions.values())
