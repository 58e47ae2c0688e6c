"""Backups of the orchestrator tests' pool, and nodes that keep what a worker keeps."""

import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from sqlalchemy import make_url

from prime_common.protocol import messages
from prime_common.protocol.group import PolicyVersion
from prime_common.protocol.merkle import Leaves
from prime_common.shardcast import Store
from prime_orchestrator.recovery.backup import back_up
from prime_orchestrator.store.tables import SubmissionRow

PRICE, WAGE = 10**15, 10**14
GROUP_PAY, REPLAY_PAY = 6 * PRICE, 6 * WAGE
RULES = {"validator_price_per_token": WAGE}


@pytest.fixture
def pool(make_pool):
    return make_pool(rules=RULES, run={"groups_per_step": 100})


class Holder:
    """A node, with what a worker keeps."""

    def __init__(self, pool):
        self.pool, self.owner = pool, pool.dev.funded_key()
        self.key, self.sent, self.results, self.sequence = pool.add_node(self.owner), {}, {}, 0

    def submit(self, lease=None):
        submission = self.pool.sign(self.key, lease or self.pool.work(self.key).leases[0])
        receipt = self.pool.call(self.key, messages.Submit(submission=submission)).receipt
        self.sent[receipt.submission_hash] = submission, receipt
        return receipt.submission_hash

    def earn(self, lease=None, **changes):
        name = self.submit(lease)
        self.pool.judge(**changes)
        self.beat()
        return name

    def beat(self):
        report = self.pool.call(self.key, messages.Heartbeat(results_after=self.sequence, filled_until=0))
        for result in report.results:
            self.results[result.submission_hash], self.sequence = result, result.sequence
        return report

    def reclaim(self, name, **changes):
        (submission, receipt), result = self.sent[name], self.results.get(name)
        fields = {"submission": submission, "receipt": receipt, "verdicts": result.verdicts if result else ()}
        self.pool.call(self.key, messages.Reclaim(**fields | changes))

    def reclaim_all(self):
        gaps = self.beat().gaps
        for name, (_, receipt) in self.sent.items():
            if any(gap.since <= receipt.received_at <= gap.until for gap in gaps):
                self.reclaim(name)


def backup_of(pool, name="backup"):
    back_up(pool.url, path := pool.plan.dir / name)
    return path


def restore(pool, backup):
    pool.database.close()
    url = make_url(pool.url)
    if url.get_backend_name() == "sqlite":
        shutil.copyfile(backup, url.database)
    else:
        name = url.set(drivername="postgresql").render_as_string()
        subprocess.run(["pg_restore", "--clean", "--single-transaction", "--dbname", name, backup], check=True)
    pool.ahead_seconds += 2
    pool.restart()
    pool.ahead_seconds += 2


def settle(pool):
    """Until the replays' hold is over too. Gives the newest pay roll."""
    for _ in range(2):
        pool.ahead_seconds += 2 * pool.settings.epoch_seconds + 1
        pool.duties.settle()
    epoch = pool.dev.chain.latest_epoch(pool.on_chain.id)
    return Counter({it.owner: it.cumulative for it in Leaves.decode(pool.origin.document(epoch.leaves_hash)).leaves})


def outcome_of(pool, name):
    with pool.database.transaction() as db:
        return (row := db.get(SubmissionRow, name)) and (row.outcome or "queued")


def publish(pool, version):
    (folder := pool.plan.dir / "weights").mkdir(exist_ok=True)
    shutil.copyfile(Path(pool.model) / "model.safetensors", folder / "model.safetensors")
    store = Store(pool.plan.store_path)
    while len(store.versions()) <= version:
        (folder / "config.json").write_text(f'{{"version": {len(store.versions())}}}')
        manifest = store.publish(folder, pool.trainer, full_every=1)
    return messages.AnnouncePolicy(policy=PolicyVersion(version=version, hash=manifest.content_hash))


def take_step(pool, node, step):
    names = [node.earn(), node.earn()]
    assert len(pool.batch(step).groups) == 2
    pool.call(pool.trainer, announcement := publish(pool, step))
    return names, announcement
