"""A run's evaluations resume, and can be left to a process beside the trainer."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from structlog.testing import capture_logs

from prime_common.engines.torch_engine import TorchEngine
from prime_common.errors import Cancelled, PrimeError
from prime_common.protocol.messages import RequestBatch
from prime_common.shardcast import Store
from prime_trainer.evaluating.evaluation import Examiner
from prime_trainer.evaluating.examining import RunFollower
from prime_trainer.evaluating.held_out import HeldOut
from prime_trainer.starting import start_examiner
from tests.support.training import ALONE, Swarm, prepare_job, train
from tests.support.waiting import eventually

APART = {"eval_apart": True, "eval_every": 2}


def follow(swarm, stop=None):
    RunFollower(swarm.job, swarm.job.run.dir / "trainer/examiner", swarm, stop or threading.Event()).run()


def with_settings(job, **changes):
    return replace(job, settings=job.settings.model_copy(update=changes))


class Counting(Examiner):
    """Stops after `limit` trials."""

    def __init__(self, job, limit=None):
        super().__init__(job.run.base_model_path, ["cpu"], job)
        self.limit, self.tried = limit, []

    def examine(self, *arguments):
        for trial in super().examine(*arguments):
            if len(self.tried) == self.limit:
                raise Cancelled
            self.tried.append(trial.index)
            yield trial


@pytest.mark.parametrize(("changes", "tried_again"), [({}, range(2, 8)), ({"eval_samples": 2}, range(8))])
def test_an_evaluation_goes_on_from_its_finished_problems(recorded, short_config, tmp_path, changes, tried_again):
    job = prepare_job(short_config(tmp_path))
    earlier = with_settings(job, **changes)
    with pytest.raises(Cancelled):
        HeldOut(earlier, ALONE, None).evaluate(0, lambda: Counting(earlier, limit=3))
    (journal,) = (job.run.dir / "trainer/evaluations").iterdir()
    journal.write_bytes(journal.read_bytes()[:-5])
    examiner = Counting(job)
    assert HeldOut(job, ALONE, None).evaluate(0, lambda: examiner) == recorded.evaluations["before"].evaluation
    assert examiner.tried == list(tried_again)
    assert [path.name for path in journal.parent.iterdir()] == ["0.json"]


@pytest.mark.parametrize("greedy", [False, True])
def test_an_engine_that_takes_few_rows_at_once_gives_the_same_trials_in_order(recorded, greedy):
    job, engine = with_settings(recorded.job, eval_greedy=greedy), TorchEngine()
    engine.batch_rows = 9
    engine.load(model := job.run.base_model_path)
    ours, theirs = (
        list(examiner.examine(job.dataset.held_out, [4, 8]))
        for examiner in (Examiner(model, (), job, engine), Examiner(model, ["cpu"], job))
    )
    assert ours == theirs
    assert [(trial.target_tokens, trial.index) for trial in ours] == [(t, i) for t in (4, 8) for i in range(8)]
    assert all(len(set(trial.completions)) == 1 for trial in ours) == greedy


def test_the_trainer_evaluates_nothing_and_the_examiner_catches_up_after_it(recorded, short_config, tmp_path):
    swarm = Swarm(prepare_job(short_config(tmp_path, trainer=APART)), batches=recorded.batches)
    train(swarm.job, swarm)
    assert (swarm.policies, swarm.evaluations) == (recorded.policies, {})
    follow(swarm)
    assert swarm.evaluations == recorded.evaluations
    longer = prepare_job(short_config(tmp_path, trainer=APART, run={"steps": 6}))
    assert HeldOut(longer, ALONE, None).last_version() is None


def test_versions_on_the_way_are_evaluated_while_the_trainer_runs(recorded, short_config, tmp_path):
    job, stop = prepare_job(short_config(tmp_path, trainer=APART)), threading.Event()
    swarm, held_out = Swarm(job, batches=recorded.batches), HeldOut(job, ALONE, None)

    def hold_step_4(request):
        if request == RequestBatch(step=4, offset=0):
            eventually(lambda: 2 in held_out.versions() or following.done(), 240)

    swarm.hook = hold_step_4
    with ThreadPoolExecutor() as threads:
        try:
            following = threads.submit(follow, swarm, stop)
            train(job, swarm)
            following.result(240)
        finally:
            stop.set()
    assert swarm.evaluations == recorded.evaluations
    assert held_out.saved(2).problems == 8 and 3 not in held_out.versions()
    (events,) = (job.run.dir / "tensorboard").iterdir()
    assert events.read_bytes().count(b"eval/accuracy") >= 2
    assert not list(job.run.dir.glob("trainer/examiner/version-*"))


def test_a_version_in_hand_outlives_its_pruning_and_one_that_is_gone_is_passed_over(recorded, short_config, tmp_path):
    run = shutil.copytree(recorded.job.run.dir, tmp_path / "run", ignore=shutil.ignore_patterns("5.json"))
    swarm, stop = Swarm(prepare_job(short_config(tmp_path, trainer=APART))), threading.Event()
    shutil.copytree(run / "final-model", run / "trainer/examiner/version-2")
    shutil.rmtree(run / "origin/versions/2")
    assert 4 in Store(run / "origin").versions()  # but it cannot be rebuilt
    with capture_logs() as logs, ThreadPoolExecutor() as threads:
        following = threads.submit(follow, swarm, stop)
        try:
            eventually(lambda: following.done() or any(line.get("version") == 4 for line in logs), 240)
        finally:
            stop.set()
    assert isinstance(following.exception(), Cancelled)
    assert [line["event"] for line in logs if line.get("version") == 4] == ["a version is not evaluated"]
    assert HeldOut(swarm.job, ALONE, None).saved(2) == recorded.evaluations["after"].evaluation


def test_it_refuses_a_run_whose_trainer_evaluates(recorded, finished):
    with pytest.raises(PrimeError, match="eval_apart = true"):
        start_examiner(recorded.job, finished.with_name("wallet"), None, None, threading.Event())
