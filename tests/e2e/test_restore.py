"""Old backups are put back in mid-run: once with the trainer running on, and once with it killed too."""

import time

import pytest

from prime_trainer.records.rollouts import kept_steps, read_rollouts
from tests.support.chaos import Chaos
from tests.support.devnet import Devnet
from tests.support.invariants import INVARIANTS, logged, read_records

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

BACKUP_AGE_SECONDS = 35
SETTINGS = """
[trainer]
learning_rate = 1e-5
checkpoint_every = 1000

[orchestrator]
epoch_seconds = 5
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("restore") / "net"
    (config := folder.with_name("run.toml")).write_text(SETTINGS)
    with Devnet(folder, "--model", "tiny", "--config", config, "--steps", 5000) as net:
        chaos = Chaos(net, 1)
        for others in ((), ("trainer",)):
            chaos.wait_for_steps(3)
            chaos.back_up()
            time.sleep(BACKUP_AGE_SECONDS)
            chaos.restore(*others)
            chaos.wait_for_steps(3)
    with Devnet(folder, "--steps", chaos.published + 20, "--stay") as net:
        report = net.report()
        yield net, report, read_records(net, report, chaos.harm)


def test_the_run_goes_on_past_lost_steps_and_epochs(run):
    net, _, _ = run
    restores = logged(net, "orchestrator", "the database is older than the run")
    print(restores, len(logged(net, "orchestrator", "lost work is back")), "groups came back")
    assert [line["epochs"] > 0 and line["steps"] > 0 for line in restores] == [True, True]
    assert len(logged(net, "trainer", "going on from the published weights")) == 1
    assert (net.folder / "run" / "final-model").is_dir()


def test_every_honest_group_with_a_receipt_is_paid_exactly_once(run):
    _, _, records = run
    assert {records.outcomes.get(name) for name, it in records.made.items() if it.honest and it.received_at} == {
        "accept"
    }
    for invariant in INVARIANTS:
        invariant(records)


def test_no_group_is_trained_on_twice(run):
    net, _, _ = run
    folder, trained = net.folder / "run", []
    for step in kept_steps(folder):  # the trainer's own record, which no restore touches
        trained += {row["submission"] for row in read_rollouts(folder, step) if row["use"] == "trained"}
    assert len(trained) == len(set(trained)) > 0
