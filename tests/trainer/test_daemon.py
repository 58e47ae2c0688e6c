import json
import math
import shutil
import struct
import threading
from functools import partial, partialmethod
from xml.etree import ElementTree

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prime_common.errors import PrimeError
from prime_common.policy import Policy, generate, make_reference
from prime_common.policy.verifying.reference import MAX_MEAN_GAP, measure_mean_gap
from prime_common.protocol.messages import Announced, AnnouncePolicy, Batch, RequestBatch, RequestRollouts
from prime_common.shardcast import Store, content_hash
from prime_trainer.evaluating.held_out import HeldOut
from prime_trainer.origin import Origin
from tests.support.training import Swarm, prepare_job, train, write_config


class Killed(BaseException):
    pass


def read_metrics(job):
    return [json.loads(line) for line in (job.run.dir / "metrics.jsonl").read_text().splitlines()]


def poisoned(batch):
    def poison(group):
        return group.model_copy(update={"logprobs": struct.pack("<f", math.nan) + group.logprobs[4:]})

    return batch.model_copy(update={"groups": tuple(map(poison, batch.groups))})


def test_the_devnets_tiny_settings_learn_at_the_lag_limit(tiny_model, tmp_path):
    job = prepare_job(write_config(tmp_path, tiny_model))
    swarm = Swarm(job, lag=job.rules.max_lag)
    assert train(job, swarm)
    before, after = (swarm.evaluations[stage].evaluation for stage in ("before", "after"))
    assert before.problems == after.problems == 64
    assert after.accuracy - before.accuracy > 0.25
    assert max(line["max_lag"] for line in read_metrics(job)) == job.rules.max_lag
    trained = Policy(job.run.dir / "final-model")
    reference = make_reference(trained, swarm.policies[0].reference.prompt_tokens)
    assert measure_mean_gap(reference, partial(generate, trained.variant(torch.bfloat16))) < MAX_MEAN_GAP / 2


def test_the_final_model_is_the_last_version_and_transformers_loads_it(recorded):
    final = recorded.job.run.dir / "final-model"
    assert content_hash(final) == recorded.policies[5].hash != recorded.policies[4].hash
    assert AutoModelForCausalLM.from_pretrained(final).dtype == torch.bfloat16
    assert AutoTokenizer.from_pretrained(final).chat_template
    assert recorded.evaluations["after"].version == 5


def test_each_reference_is_what_the_published_weights_compute(recorded):
    for version, policy in recorded.policies.items():
        expected = make_reference(recorded.policy(version), policy.reference.prompt_tokens)
        ours, theirs = (
            torch.frombuffer(bytearray(each.hidden_state), dtype=torch.bfloat16)
            for each in (policy.reference, expected)
        )
        assert (ours != theirs).sum() <= 2  # fp32 sums in another order can tip a rounding


def test_logits_are_announced_only_where_no_worker_of_the_first_release_can_be(recorded, short_config, tmp_path):
    assert recorded.job.rules.calibration
    assert not any(b"logits" in policy.encode() for policy in recorded.policies.values())
    config = short_config(tmp_path, run={"steps": 1})
    config.write_text(config.read_text().replace('calibration = "calibration.json"', ""))
    swarm = Swarm(prepare_job(config))
    assert train(swarm.job, swarm)
    for version in (0, 1):
        reference = swarm.policies[version].reference
        assert measure_mean_gap(reference, partial(generate, swarm.policy(version))) < 1e-4


def test_metrics_are_written_for_every_tool(recorded):
    lines = read_metrics(recorded.job)
    assert [line["task_reward"] for line in lines] == [recorded.batches[step].task_reward for step in range(1, 6)]
    assert [line["learning_rate"] for line in lines] == pytest.approx(
        [recorded.job.settings.learning_rate * share for share in (0.5, 1, 1, 1, 1)]
    )
    (curve,) = ElementTree.parse(recorded.job.run.dir / "reward.svg").iterfind("{*}polyline")
    assert len(curve.get("points").split()) == 5
    (events,) = (recorded.job.run.dir / "tensorboard").iterdir()
    assert events.read_bytes().count(b"task_reward") == 5


@pytest.mark.parametrize(
    ("moment", "asked_again"),
    [
        (lambda request: request == RequestBatch(step=2, offset=0), [1, 2, 3, 4, 5]),
        (lambda request: isinstance(request, AnnouncePolicy) and request.policy.version == 3, [3, 4, 5]),
    ],
    ids=["before any checkpoint", "between publishing and announcing"],
)
def test_a_killed_trainer_resumes_to_the_same_bytes(recorded, short_config, tmp_path, moment, asked_again):
    def kill(request):
        if moment(request):
            raise Killed

    job = prepare_job(short_config(tmp_path))
    swarm = Swarm(job, batches=recorded.batches, hook=kill)
    with pytest.raises(Killed):
        train(job, swarm)
    with (job.run.dir / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "task_')
    (job.run.dir / "trainer/checkpoints/draft").mkdir(parents=True)
    swarm.hook, swarm.asked = lambda _: None, []
    assert train(job, swarm)
    assert swarm.asked == asked_again
    assert swarm.policies == recorded.policies
    assert swarm.evaluations == recorded.evaluations
    assert Store(job.run.store_path).versions() == [0, 1, 2, 3, 4, 5]
    assert [line["loss"] for line in read_metrics(job)] == [line["loss"] for line in read_metrics(recorded.job)]


def test_a_stopped_trainer_checkpoints_and_repeats_nothing(recorded, short_config, tmp_path, monkeypatch):
    job, stop = prepare_job(short_config(tmp_path)), threading.Event()
    swarm = Swarm(job, batches=recorded.batches, hook=lambda r: stop.set() if r == RequestRollouts(step=3) else None)
    assert not train(job, swarm, stop)
    assert {path.name for path in (job.run.dir / "trainer/checkpoints").iterdir()} == {"step-2", "step-3"}
    examined, examine = [], HeldOut._examine
    monkeypatch.setattr(HeldOut, "_examine", lambda *arguments: examined.append(1) or examine(*arguments))
    assert train(job, swarm)
    assert swarm.asked == [1, 2, 3, 4, 5]
    assert swarm.policies == recorded.policies
    assert len(examined) == 1


def test_raising_steps_carries_a_finished_run_on(recorded, short_config, tmp_path):
    job = prepare_job(short_config(tmp_path, run={"steps": 3}))
    swarm = Swarm(job, batches=recorded.batches)
    assert train(job, swarm)
    assert train(prepare_job(short_config(tmp_path)), swarm)
    assert swarm.asked == [1, 2, 3, 4, 5]
    assert content_hash(job.run.dir / "final-model") == recorded.policies[5].hash


def test_a_step_that_is_not_finite_republishes_the_same_weights(recorded, short_config, tmp_path):
    job = prepare_job(short_config(tmp_path, run={"steps": 3}))
    swarm = Swarm(job, batches=recorded.batches | {2: poisoned(recorded.batches[2])})
    assert train(job, swarm)
    assert swarm.policies[1].hash == swarm.policies[2].hash != swarm.policies[3].hash
    assert [line["skipped_updates"] for line in read_metrics(job)] == [0, 2, 0]


def test_a_batch_whose_files_are_lost_republishes_the_same_weights(recorded, short_config, tmp_path):
    job = prepare_job(short_config(tmp_path, run={"steps": 3}))
    swarm = Swarm(job, batches=recorded.batches | {2: Batch(task_reward=0.5, files_lost=True)})
    assert train(job, swarm).steps == 3
    assert swarm.policies[1].hash == swarm.policies[2].hash != swarm.policies[3].hash
    assert [line["updates"] for line in read_metrics(job)] == [2, 0, 2]
    shutil.rmtree(job.run.dir / "trainer/checkpoints")
    swarm.batches[1], swarm.asked, swarm.checkpoint_step = swarm.batches[2], [], 0
    assert train(prepare_job(short_config(tmp_path, run={"steps": 4})), swarm).steps == 4
    assert swarm.asked == [1, 4], "a step that must be repeated is skipped, since its version is out"


def test_the_store_is_pruned_only_once_the_orchestrator_has_its_own_copy(recorded, short_config, tmp_path, monkeypatch):
    monkeypatch.setattr(Store, "publish", partialmethod(Store.publish, full_every=2))
    job, kept = prepare_job(short_config(tmp_path)), {}

    def copy_some(request):
        if isinstance(request, AnnouncePolicy):
            kept[request.policy.version] = Store(job.run.store_path).versions()
            return Announced(copied=request.policy.version == 3)
        return None

    swarm = Swarm(job, batches=recorded.batches, hook=copy_some)
    swarm.runs_ahead = True
    assert train(job, swarm)
    assert (kept[3], kept[5]) == ([0, 1, 2, 3], [2, 3, 4, 5])


def test_a_trainer_that_never_learns_stops_taking_batches(recorded, short_config, tmp_path):
    job = prepare_job(short_config(tmp_path))
    swarm = Swarm(job, batches={step: poisoned(batch) for step, batch in recorded.batches.items()})
    with pytest.raises(PrimeError, match="not finite in 5 steps in a row"):
        train(job, swarm)


def test_weights_that_overflow_are_never_published(recorded, short_config, tmp_path):
    job = prepare_job(short_config(tmp_path, trainer={"learning_rate": 1e38, "optimizer_steps": 1}))
    with pytest.raises(PrimeError, match="not published"):
        train(job, Swarm(job, batches=recorded.batches))
    assert Store(job.run.store_path).versions() == [0]


@pytest.mark.parametrize("last_step", [0, 1])
def test_a_stop_reason_ends_the_run_with_the_steps_so_far(recorded, short_config, tmp_path, last_step):
    job = prepare_job(short_config(tmp_path))
    swarm = Swarm(job, batches=recorded.batches | {last_step + 1: Batch(stop_reason="Too hard.")})
    assert train(job, swarm)
    assert swarm.evaluations["after"].version == last_step
    assert content_hash(job.run.dir / "final-model") == recorded.policies[last_step].hash


def test_a_batch_past_the_lag_limit_is_refused(recorded, short_config, tmp_path):
    job = prepare_job(short_config(tmp_path, run={"max_lag": 0}))
    with pytest.raises(PrimeError, match="step 2 has lags from 1 to 1"):
        train(job, Swarm(job, batches=recorded.batches))


def test_a_failed_save_leaves_the_last_checkpoints(recorded, short_config, tmp_path, monkeypatch):
    shutil.copytree(recorded.job.run.dir, tmp_path / "run")
    job = prepare_job(short_config(tmp_path, run={"steps": 6}))

    def fill_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("torch.distributed.checkpoint.filesystem._write_item", fill_disk)
    with pytest.raises(PrimeError, match="No space left"):
        train(job, Swarm(job))
    assert {path.name for path in (job.run.dir / "trainer/checkpoints").iterdir()} == {"step-4", "step-5"}
    assert Origin(job.run).newest().version == 6
