"""Old backups are put back in mid-run: once with the trainer running on, and once with it killed too."""

import json
import time
from collections import Counter

import pytest

from prime_trainer.records.rollouts import kept_steps, read_rollouts
from tests.support.chaos import Chaos
from tests.support.devnet import Devnet
from tests.support.invariants import assert_no_honest_party_is_slashed, read_records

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
        for name, others in (("first", ()), ("second", ("trainer",))):
            chaos.wait_for_steps(3)
            backup = chaos.back_up(name)
            time.sleep(BACKUP_AGE_SECONDS)
            chaos.restore(backup, *others)
            net.wait_for(lambda: net.api("status"))
            published = max(int(path.name) for path in (folder / "run/origin/versions").iterdir())
            net.wait_for(lambda goal=published + 3: ((net.api("status") or {}).get("policy_version") or 0) >= goal)
            chaos.note(f"the run has gone on from step {published}")
    with Devnet(folder, "--steps", published + 30, "--stay") as net:
        report = net.report()
        yield net, report, read_records(net, report)


def logged(net, role, event):
    lines = (net.folder / "logs" / f"{role}.log").read_text().splitlines()
    return [json.loads(line) for line in lines if f'"{event}"' in line]


def test_the_run_goes_on_past_lost_steps_and_epochs(run):
    net, _, _ = run
    restores = logged(net, "orchestrator", "the database is older than the run")
    print(restores, len(logged(net, "orchestrator", "lost work is back")), "groups came back")
    assert [line["epochs"] > 0 and line["steps"] > 0 for line in restores] == [True, True]
    assert len(logged(net, "trainer", "going on from the published weights")) == 1
    assert (net.folder / "run" / "final-model").is_dir()


def test_every_honest_group_with_a_receipt_is_paid_exactly_once(run):
    _, report, records = run
    assert [name for name, group in records.made.items() if group.acknowledged and not records.outcomes.get(name)] == []
    owed = Counter()
    for name in (name for name, outcome in records.outcomes.items() if outcome == "accept"):
        owed[records.made[name].owner] += records.made[name].tokens * records.price
    honest = {node["owner"] for node in report["nodes"] if not node["cheat"]}
    assert {owner: records.claimed[owner] for owner in honest} == {owner: owed[owner] for owner in honest}
    refused = [name for name, outcome in records.outcomes.items() if outcome != "accept"]
    assert [name for name in refused if records.made[name].owner in honest] == []
    assert_no_honest_party_is_slashed(records)


def test_no_group_is_trained_on_twice(run):
    net, _, _ = run
    folder, trained = net.folder / "run", []
    for step in kept_steps(folder):  # the trainer's own record, which no restore touches
        trained += {row["submission"] for row in read_rollouts(folder, step) if row["use"] == "trained"}
    assert len(trained) == len(set(trained)) > 0
