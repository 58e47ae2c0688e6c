from prime_common.protocol.messages import Evaluation, ReportEvaluation
from tests.orchestrator.conftest import one_database


@one_database
def test_a_closed_pool_gives_the_trainer_its_last_work_and_then_a_reason_to_stop(make_pool):
    pool = make_pool(validators=1, run={"groups_per_step": 1}, lease_seconds=1000)
    node = pool.add_node()
    first, second = pool.work(node, 2).leases
    pool.dev.chain.close_pool(pool.operator, pool.on_chain.id)
    pool.duties.read_chain()
    for step in (lambda: None, lambda: pool.submit(node, first), lambda: pool.submit(node, second)):
        step()
        assert pool.batch(1).retry_seconds and not pool.status().stop_reason
    pool.judge_all()
    for step in (1, 2):
        assert len(pool.batch(step).groups) == 1
        pool.announce(step)
    assert pool.batch(3).stop_reason == "The pool was closed after 2 of 10 steps."

    pool.restart()
    assert pool.batch(2).groups and pool.batch(3).stop_reason and pool.status().state == "training"
    evaluation = Evaluation(problems=1, accuracy=1, lenient_accuracy=1)
    pool.call(pool.trainer, ReportEvaluation(stage="after", version=2, evaluation=evaluation))
    assert pool.status().state == "finished"
