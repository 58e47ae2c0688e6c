"""Publishing and rollouts overlap the next step, and no kill or stop parts a checkpoint from its version."""

import threading

import pytest

from prime_common.protocol.messages import AnnouncePolicy, RequestRollouts
from prime_common.shardcast import Store
from prime_trainer.learning import checkpoints
from prime_trainer.learning.learner import Learner
from prime_trainer.origin import Origin
from tests.support.training import Swarm, prepare_job, train

PATIENCE_SECONDS = 120


@pytest.fixture
def swarm(recorded, short_config, tmp_path):
    swarm = Swarm(prepare_job(short_config(tmp_path)), batches=recorded.batches)
    swarm.runs_ahead = True
    return swarm


def saved_steps(swarm):
    return sorted(path.name for path in swarm.job.run.dir.glob("trainer/checkpoints/step-*"))


def on_gradients(monkeypatch, step, act):
    """Once that step has computed gradients."""
    accumulate = Learner._accumulate

    def watched(learner, *arguments):
        sums = accumulate(learner, *arguments)
        if learner.step + 1 == step:
            act()
        return sums

    monkeypatch.setattr(Learner, "_accumulate", watched)


def before_publishing(monkeypatch, version, act):
    publish = Origin.publish

    def watched(origin, number, *arguments):
        if number == version:
            act()
        return publish(origin, number, *arguments)

    monkeypatch.setattr(Origin, "publish", watched)


def test_a_step_computes_while_the_last_version_and_its_own_rollouts_are_on_their_way(swarm, recorded, monkeypatch):
    computed, overlaps = threading.Event(), []

    def hold():
        overlaps.append(computed.wait(PATIENCE_SECONDS))

    on_gradients(monkeypatch, 3, computed.set)
    before_publishing(monkeypatch, 2, hold)
    swarm.hook = lambda request: hold() if request == RequestRollouts(step=3) else None
    assert train(swarm.job, swarm)
    assert overlaps == [True, True]
    assert list(swarm.policies.items()) == list(recorded.policies.items())


def test_a_checkpoint_that_is_whole_does_not_count_until_its_version_is_stored(swarm, recorded, monkeypatch):
    written, write_checksums = threading.Event(), checkpoints.write_checksums

    def fail():
        assert written.wait(PATIENCE_SECONDS)
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "write_checksums", lambda *given: write_checksums(*given) or written.set())
        before_publishing(patch, 2, fail)
        with pytest.raises(OSError, match="No space"):
            train(swarm.job, swarm)
    assert (saved_steps(swarm), Store(swarm.job.run.store_path).versions()) == ([], [0, 1])
    assert train(swarm.job, swarm)
    assert swarm.policies == recorded.policies


def test_a_stop_while_the_orchestrator_is_away_saves_the_last_step_and_skips_no_version(swarm, recorded, monkeypatch):
    stop, call_until = threading.Event(), swarm.call_until

    def away_for_version_3(request, _):
        if isinstance(request, AnnouncePolicy) and request.policy.version == 3:
            assert stop.wait(PATIENCE_SECONDS)
        return call_until(request, stop)

    with monkeypatch.context() as patch:
        patch.setattr(swarm, "call_until", away_for_version_3)
        on_gradients(patch, 4, stop.set)
        assert not train(swarm.job, swarm, stop)
    assert (saved_steps(swarm), max(swarm.policies)) == (["step-2", "step-3"], 2)
    assert train(swarm.job, swarm)
    assert (swarm.asked, swarm.policies) == ([1, 2, 3, 4, 4, 5], recorded.policies)
