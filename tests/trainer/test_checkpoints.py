"""A damaged checkpoint is never loaded, and the one before it carries the run on."""

import shutil
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from structlog.testing import capture_logs

from prime_common.errors import PrimeError, TooNew
from prime_common.p2p.frames import Refused
from prime_common.policy import generate, read_weights
from prime_common.policy.verifying.reference import check_reference
from prime_common.protocol.messages import AnnouncePolicy, RefusalCode, RequestBatch, RequestRollouts
from prime_common.shardcast import Store
from prime_trainer.learning.checkpoints import Checkpoints
from prime_trainer.origin import Origin
from tests.support.training import ALONE, Swarm, prepare_job, train, zero_some

FIRST_RELEASE = Path(__file__).parents[1] / "formats/releases/0.1.0/run/trainer/checkpoints"
FILES = (".metadata", "__0_0.distcp", "checksums.json", "position.json")


def change_one_bit(path):
    content = bytearray(path.read_bytes())
    content[-2 if path.name == "position.json" else len(content) // 2] ^= 1  # position.json stays valid JSON
    path.write_bytes(content)


FAULTS = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "zeroed": zero_some,
    "one bit": change_one_bit,
    "unreadable": lambda path: path.unlink() or path.mkdir(),
}


@pytest.fixture
def copied(recorded, tmp_path):
    return shutil.copytree(recorded.job.run.dir / "trainer/checkpoints", tmp_path / "checkpoints")


def open_checkpoints(folder):
    return Checkpoints(folder, "0x" + "00" * 32, ALONE)


def stopped_after(step, recorded, config):
    job, stop = prepare_job(config), threading.Event()
    swarm = Swarm(job, batches=recorded.batches)
    swarm.hook = lambda request: stop.set() if request == RequestRollouts(step=step) else None
    assert not train(job, swarm, stop)
    swarm.hook, swarm.asked = lambda _: None, []
    return job, swarm, job.run.dir / "trainer/checkpoints"


def test_two_are_kept_and_only_the_batches_before_the_older_are_given_up(recorded, copied):
    found = open_checkpoints(copied)
    assert (found.step, found.fallback_step, found.damage, recorded.checkpoint_step) == (5, 4, {}, 4)
    assert {path.name for path in copied.iterdir()} == {"step-4", "step-5"}
    assert {path.name for path in (copied / "step-5").iterdir()} == set(FILES)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", FILES)
def test_any_fault_of_any_file_is_found(copied, name, fault):
    FAULTS[fault](copied / "step-5" / name)
    found = open_checkpoints(copied)
    assert (found.step, list(found.damage)) == (4, [5])
    assert name in found.damage[5] or (name, fault) == ("checksums.json", "one bit")  # which blames the file it lists


def test_a_checkpoint_under_another_steps_name_is_passed_over(copied):
    shutil.copytree(copied / "step-4", copied / "step-6")
    found = open_checkpoints(copied)
    assert (found.step, found.damage) == (5, {6: "position.json is that of step 4"})


def test_later_checksums_are_not_taken_for_damage(copied):
    (copied / "step-5/checksums.json").write_text('{"format": 2}')
    with pytest.raises(TooNew, match="Upgrade prime-swarm"):
        open_checkpoints(copied)


@pytest.mark.parametrize("fault", ["missing", "truncated", "zeroed"])
@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp", "position.json"])
def test_a_checkpoint_of_the_first_release_opens_unless_it_is_damaged(tmp_path, name, fault):
    folder = shutil.copytree(FIRST_RELEASE, tmp_path / "checkpoints")
    assert open_checkpoints(folder).step == 2
    FAULTS[fault](folder / "step-2" / name)
    found = open_checkpoints(folder)
    assert found.step == 0 and name in found.damage[2]


@pytest.mark.parametrize(("step", "asked_again"), [(1, [1, 2, 3, 4, 5]), (3, [3, 4, 5]), (4, [3, 4, 5])])
def test_the_run_falls_back_and_ends_with_the_same_bytes(recorded, short_config, tmp_path, step, asked_again):
    job, swarm, folder = stopped_after(step, recorded, short_config(tmp_path))
    zero_some(folder / f"step-{step}/__0_0.distcp")
    assert train(job, swarm)
    assert (swarm.asked, swarm.policies) == (asked_again, recorded.policies)
    assert {path.name for path in folder.iterdir()} == {"step-4", "step-5"}
    shutil.rmtree(folder / "step-5")
    assert open_checkpoints(folder).step == 4


def test_a_repeated_step_that_gives_other_weights_is_not_published(recorded, short_config, tmp_path):
    _, swarm, folder = stopped_after(4, recorded, short_config(tmp_path))
    zero_some(folder / "step-4/__0_0.distcp")
    job = prepare_job(short_config(tmp_path, trainer={"learning_rate": 1e-5}))
    assert train(job, swarm)
    hashes = [Store(job.run.store_path).manifest(version).content_hash for version in range(6)]
    assert [hashes[version] == recorded.policies[version].hash for version in range(6)] == [True] * 5 + [False]


def test_a_store_that_lacks_the_version_of_a_damaged_checkpoint_is_refused(recorded, short_config, tmp_path):
    job, swarm, folder = stopped_after(3, recorded, short_config(tmp_path))
    zero_some(shutil.copytree(recorded.job.run.dir / "trainer/checkpoints/step-4", folder / "step-4") / "__0_0.distcp")
    with pytest.raises(PrimeError, match="older than the checkpoint"):
        train(job, swarm)


@pytest.mark.parametrize("loss", ["both damaged", "the trainer's whole folder"])
def test_with_no_checkpoint_the_run_goes_on_from_the_published_weights(recorded, short_config, tmp_path, loss):
    def refuse(request):
        if isinstance(request, RequestBatch) and request.step <= swarm.checkpoint_step:
            raise Refused(RefusalCode.INVALID, "That batch was dropped.")
        if isinstance(request, AnnouncePolicy) and request.policy.version == 4:
            assert request.policy.hash == recorded.policies[4].hash
            check_reference(request.policy.reference, partial(generate, swarm.policy(4)))
            swarm.policies[4] = request.policy  # a reference that is made again may differ in its last bit

    job, swarm, folder = stopped_after(4, recorded, short_config(tmp_path))
    swarm.hook, swarm.checkpoint_step = refuse, 2
    if loss == "both damaged":
        zero_some(folder / "step-4/__0_0.distcp")
        (folder / "step-2/.metadata").unlink()
    else:
        shutil.rmtree(folder.parent)
    with capture_logs() as logs:
        assert train(job, swarm).steps == 5
    (told,) = (line for line in logs if line["event"] == "going on from the published weights")
    assert (told["log_level"], told["to_step"], swarm.asked) == ("error", 4, [5])
    found = open_checkpoints(folder)
    assert (found.step, found.fallback_step, found.damage) == (5, 4, {})
    Origin(job.run).export(4, tmp_path / "4")
    folders = (job.run.base_model_path, tmp_path / "4", job.run.dir / "final-model")
    base, before, after = (dict(read_weights(each))["model.layers.0.mlp.up_proj.weight"].float() for each in folders)
    assert 0 < torch.dist(after, before) < torch.dist(after, base) / 2


def test_a_run_with_no_step_left_needs_no_checkpoint(recorded, short_config, tmp_path):
    shutil.copytree(recorded.job.run.dir, tmp_path / "run")
    for shard in tmp_path.glob("run/trainer/checkpoints/*/*.distcp"):
        zero_some(shard)
    job = prepare_job(short_config(tmp_path))
    assert train(job, Swarm(job)).steps == 5
