"""`prime-trainer start` as real processes, with a real chain and real sockets."""

import json
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
import torch
from torch.distributed.checkpoint.state_dict_loader import load

from prime_common.p2p.client import Server
from prime_common.policy.loading.folder import read_weights
from prime_common.protocol.messages import Batch, RequestBatch, RequestRollouts
from prime_trainer.learning.checkpoints import Checkpoints
from prime_trainer.learning.learner import Learner
from prime_trainer.learning.packing import TrainingSample, plan_rows
from tests.support.chain import dev_chain  # noqa: F401
from tests.support.training import ALONE, Swarm, prepare_job, train, zero_some

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN += ["--local-addr=127.0.0.1"]


@pytest.fixture
def pool(dev_chain, recorded, short_config, tmp_path, monkeypatch):  # noqa: F811
    """Serves the recorded batches to whichever trainer finds this pool on chain."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PRIME_RUN_DEPLOYMENT", str(dev_chain.deployment_path))
    swarm = Swarm(prepare_job(short_config(tmp_path)), batches=recorded.batches)
    operator = dev_chain.funded_key()
    with Server(operator, "/ip4/127.0.0.1/tcp/0", swarm.handle) as server:
        dev_chain.create_pool(operator, swarm.job.rules, endpoints=server.endpoints)
        yield swarm


@contextmanager
def started(folder, launcher=()):
    options = ["--config", folder / "run.toml", "--wallet", folder / "wallet"]
    with subprocess.Popen([sys.executable, *launcher, "-m", "prime_trainer", "start", *options]) as process:
        try:
            yield process
        finally:
            process.terminate()


def hold_batch(swarm, step):
    """Answers "not yet" for this step. The event is set once it has been asked for."""
    asked = threading.Event()
    swarm.hook = lambda request: (asked.set() or Batch()) if request == RequestBatch(step=step, offset=0) else None
    return asked


def checkpoint_tensors(job, step=5):
    tensors = Learner(job.run.base_model_path, job.settings, 1, 0, ALONE).tensors()
    load(tensors, checkpoint_id=job.run.dir / f"trainer/checkpoints/step-{step}", no_dist=True)
    return tensors


def assert_same_training(job, recorded):
    ours, theirs = checkpoint_tensors(job), checkpoint_tensors(recorded.job)
    start = Learner(job.run.base_model_path, job.settings, 1, job.run.seed, ALONE).tensors()
    for name, tensor in theirs.items():
        assert torch.dist(ours[name], tensor) < 1e-3 * torch.dist(start[name], tensor), name
    logs = [(each.run.dir / "metrics.jsonl").read_text().splitlines() for each in (job, recorded.job)]
    for line, expected in zip(*(map(json.loads, log) for log in logs), strict=True):
        for name in ("loss", "gradient_norm", "entropy", "tokens"):
            assert line[name] == pytest.approx(expected[name], rel=1e-4, abs=1e-6)


@pytest.mark.slow
def test_sigterm_checkpoints_and_the_run_goes_on_to_the_same_bytes(pool, recorded, tmp_path):
    asked = hold_batch(pool, 4)
    with started(tmp_path) as process:
        assert asked.wait(240)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 0
    pool.hook = lambda _: None
    assert train(pool.job, pool)
    assert pool.asked == [1, 2, 3, 4, 5]
    assert pool.policies == recorded.policies


def test_two_fsdp_ranks_equal_one_process_and_each_resumes_the_other(pool, recorded, tmp_path, monkeypatch):
    stop = threading.Event()
    pool.hook = lambda request: stop.set() if request == RequestRollouts(step=1) else None
    assert not train(pool.job, pool, stop)
    samples = [
        TrainingSample(g.prompt_tokens, c, 0, None) for g in recorded.batches[2].groups[::2] for c in g.completions
    ]
    odd_rows = next(size for size in range(30, 300) if len(plan_rows(samples, size)) == 3)  # so one rank gets a filler
    monkeypatch.setenv("PRIME_RUN_STEPS", "4")
    monkeypatch.setenv("PRIME_TRAINER_ROW_TOKENS", str(odd_rows))
    monkeypatch.setenv("PRIME_TRAINER_LOSS_CHUNK_TOKENS", "16")
    monkeypatch.setenv("PRIME_TRAINER_GRADIENT_CHECKPOINTING", "true")
    with started(tmp_path, TORCHRUN) as process:
        assert process.wait(400) == 0
    assert (pool.evaluations["after"].version, pool.evaluations["after"].evaluation.problems) == (4, 8)
    assert train(pool.job, pool)
    assert pool.asked == [1, 2, 3, 4, 5]
    assert_same_training(pool.job, recorded)


def test_two_ranks_fall_back_together_when_only_one_sees_the_damage(pool, recorded, tmp_path):
    stop = threading.Event()
    pool.hook = lambda request: stop.set() if request == RequestRollouts(step=3) else None
    assert not train(pool.job, pool, stop)
    checkpoints = pool.job.run.dir / "trainer/checkpoints"
    shard = checkpoints / "step-3/__0_0.distcp"
    assert sorted(json.loads((shard.parent / "checksums.json").read_text())["files"])[1] == shard.name  # rank 1's
    zero_some(shard)
    with started(tmp_path, TORCHRUN) as process:
        assert process.wait(400) == 0
    assert pool.asked == [1, 2, 3, 3, 4, 5]
    assert pool.policies[3] == recorded.policies[3]
    assert_same_training(pool.job, recorded)
    zero_some(checkpoints / "step-5/__1_0.distcp")
    found = Checkpoints(checkpoints, pool.job.rules.hash(), ALONE)
    assert (found.step, found.damage) == (4, {5: "__1_0.distcp does not match its checksum"})


@pytest.mark.parametrize("launcher", [None, pytest.param(TORCHRUN, marks=pytest.mark.slow)], ids=["alone", "two ranks"])
def test_steps_whose_batches_a_restore_lost_are_skipped_from_the_published_weights(pool, tmp_path, launcher):
    def after_the_restore(request):
        if request == RequestBatch(step=3, offset=0):
            return Batch(lost=True)
        if request == RequestBatch(step=4, offset=0):
            pool.policies.pop(3)
            pool.hook = lambda later: None if 3 in pool.policies or later != request else Batch(announce=True)
            return Batch(announce=True)
        return None

    stop, trainer = threading.Event(), pool.job.run.dir / "trainer"
    pool.hook = lambda request: stop.set() if request == RequestRollouts(step=3) else None
    assert not train(pool.job, pool, stop)
    shutil.rmtree(trainer / "checkpoints/step-3")  # as after a kill
    pool.hook, pool.batches[4] = after_the_restore, Batch(stop_reason="Enough.")
    if launcher:
        with started(tmp_path, launcher) as process:
            assert process.wait(400) == 0
    else:
        assert train(pool.job, pool)
    assert (pool.asked, list(pool.policies)) == ([1, 2, 3, 4], [0, 1, 2, 3])
    ours, earlier = checkpoint_tensors(pool.job, 3), checkpoint_tensors(pool.job, 2)
    weights = dict(read_weights(pool.job.run.dir / "final-model"))
    assert not (trainer / "published").exists()
    for name, tensor in ours.items():
        kind, _, weight = name.partition("/")
        assert torch.equal(*((tensor.bfloat16(), weights[weight]) if kind == "weight" else (tensor, earlier[name])))
    assert any(not torch.equal(ours[name].bfloat16(), earlier[name].bfloat16()) for name in ours)


@pytest.mark.slow
def test_sigkill_loses_nothing(pool, recorded, tmp_path):
    asked = hold_batch(pool, 4)
    with started(tmp_path) as process:
        assert asked.wait(240)
        process.kill()
    pool.hook = lambda _: None
    with started(tmp_path) as process:
        assert process.wait(240) == 0
    assert pool.policies == recorded.policies
    assert pool.evaluations == recorded.evaluations
