"""A trainer with a folder of its own. No version is leased before the origin has all of it."""

import errno
import shutil
import threading
from ipaddress import IPv4Network
from types import SimpleNamespace

import pytest

from prime_common.errors import PrimeError
from prime_common.p2p.frames import Refused
from prime_common.protocol import messages
from prime_common.protocol.group import PolicyVersion
from prime_common.protocol.signing import hash_bytes
from prime_common.shardcast import Client, Store, serve
from prime_orchestrator.settings import OrchestratorSettings
from prime_orchestrator.store import origin
from tests.orchestrator.conftest import one_database
from tests.orchestrator.test_health import gist, health
from tests.support.restoring import Holder, backup_of, restore
from tests.support.shardcast import Run, files_of, flip, is_shard, nudge, scripted_relay

pytestmark = one_database
CODE = b"the run's own reward functions"


class Apart:
    """The trainer's side. `alter` stands between its store and the orchestrator."""

    def __init__(self, pool, folder):
        self.pool, self.run, self.node = pool, Run(folder), Holder(pool)
        self.store, self.alter = self.run.store, lambda request, body: body
        self.store.publish(self.run.model, pool.trainer)
        shutil.copytree(self.run.model, pool.plan.base_model_path, ignore=shutil.ignore_patterns("*.safetensors"))

    def point_at(self, url):
        self.pool.settings = self.pool.settings.model_copy(update={"trainer_url": url})
        self.pool.restart()

    def step(self):
        self.node.earn()
        assert self.pool.batch(self.store.versions()[-1] + 1).groups
        nudge(self.run.weights, self.run.random)
        self.run.save()
        return self.store.publish(self.run.model, self.pool.trainer, full_every=3)

    def announce(self, manifest, **changes):
        policy = PolicyVersion(version=manifest.version, hash=manifest.content_hash)
        fields = {"policy": policy, "store_id": manifest.store_id, "data_digest": self.pool.dataset.digest}
        return self.pool.call(self.pool.trainer, messages.AnnouncePolicy(**fields | changes))

    def must_wait(self, manifest, words):
        with pytest.raises(Refused, match=words) as refused:
            self.announce(manifest)
        assert refused.value.may_pass_later
        assert manifest.version not in self.pool.origin.versions()
        assert self.node.beat().policy.version < manifest.version

    def assert_served(self, version):
        with (
            serve(self.pool.origin.path) as server,
            Client(self.pool.plan.dir / f"cache-{version}", [server.url], self.pool.trainer.address) as client,
        ):
            assert self.node.beat().policy.version == version
            assert files_of(client.fetch(version, self.node.beat().policy.hash)) == files_of(self.run.model)


@pytest.fixture
def apart(make_pool, tmp_path_factory):
    apart = Apart(make_pool(run={"groups_per_step": 1}), tmp_path_factory.mktemp("trainer"))
    with scripted_relay(apart.store.path, lambda *reply: apart.alter(*reply)) as apart.server:
        apart.point_at(apart.server.url)
        yield apart


def test_each_version_is_copied_once_and_a_pruned_store_still_fills_an_empty_origin(apart):
    for _ in range(4):
        manifest = apart.step()
        assert apart.announce(manifest).copied
        apart.store.prune(1)
    apart.assert_served(4)
    assert len(apart.server.paths) == len(set(apart.server.paths))
    assert (apart.store.versions(), apart.pool.context.weights.versions()) == ([3, 4], [0, 1, 2, 3, 4])
    shutil.rmtree(apart.pool.origin.path)
    apart.announce(manifest)
    assert apart.pool.context.weights.versions() == [3, 4]
    shutil.rmtree(apart.pool.origin.path / "versions/3")
    apart.announce(apart.step())
    apart.assert_served(5)


def test_a_copy_that_was_cut_short_resumes_after_a_restart_and_checks_what_it_had(apart):
    for _ in range(2):
        apart.announce(apart.step())
    manifest, draft = apart.step(), apart.pool.origin.path / ".incoming"
    _, second, *_, last = (shard.digest for shard in manifest.shards())
    apart.alter = lambda request, body: flip(body) if request.path.endswith(last) else body
    apart.must_wait(manifest, "does not match its hash")
    assert gist(apart.pool).startswith("blocked weights-missing")
    assert "127.0.0.1" not in health(apart.pool).model_dump_json()
    (draft / second).write_bytes(flip((draft / second).read_bytes()))
    (draft / ("0" * 64)).write_text("of another version")
    apart.alter, apart.server.paths = lambda request, body: body, []
    apart.pool.restart()
    apart.announce(manifest)
    assert {path.rpartition("/")[2] for path in apart.server.paths if is_shard(path)} == {second, last}
    assert files_of(apart.pool.origin.path / "versions/3") == files_of(apart.store.path / "versions/3")
    apart.assert_served(3)


def test_a_slow_copy_goes_on_between_announcements(apart, monkeypatch):
    monkeypatch.setattr(origin, "PATIENCE_SECONDS", 0.05)
    manifest, arrived = apart.step(), threading.Event()
    apart.alter = lambda request, body: arrived.wait(10) and body
    apart.must_wait(manifest, "copying version 1")
    assert gist(apart.pool) == "training (weights-missing)"
    arrived.set()
    monkeypatch.setattr(origin, "PATIENCE_SECONDS", 30)
    apart.announce(manifest)
    assert gist(apart.pool) == "training"


def test_the_run_says_what_keeps_the_weights_away(apart, tmp_path, monkeypatch):
    manifest = apart.step()
    with serve(tmp_path / "another store") as other:
        apart.point_at(other.url)
        apart.must_wait(manifest, "does not have it. Check .orchestrator. trainer_url")
    apart.must_wait(manifest, "Connection refused")
    assert "cannot be fetched" in health(apart.pool).causes[0].text
    apart.point_at(None)
    apart.must_wait(manifest, "trainer_url is not set")
    assert "trainer_url is not set" in health(apart.pool).causes[0].text
    apart.point_at(apart.server.url)

    def fill_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("prime_common.shardcast.publishing.copying.os", SimpleNamespace(fsync=fill_disk))
        apart.must_wait(manifest, "No space left")
    apart.announce(manifest)
    apart.assert_served(1)


def test_other_problems_or_another_tokenizer_are_refused(apart):
    manifest, config = apart.step(), apart.pool.plan.base_model_path / "config.json"
    with pytest.raises(Refused, match=r"invalid.*problems, \[data\] or \[run\] seed"):
        apart.announce(manifest, data_digest="other")
    config.rename(config.with_name("tokenizer.json"))
    apart.pool.restart()
    apart.must_wait(manifest, "in config.json, tokenizer.json")
    config.with_name("tokenizer.json").rename(config)
    apart.pool.restart()
    apart.announce(manifest)
    config.write_text("{}")
    with pytest.raises(PrimeError, match=r"differs from the trainer's base-model/ in config\.json"):
        apart.pool.restart()


def test_a_trainer_from_an_older_backup_or_of_another_store_is_refused(apart):
    apart.announce(older := apart.step())
    apart.announce(newest := apart.step())
    with pytest.raises(Refused, match="trainer is at version 1, and the run at version 2"):
        apart.announce(older)
    with pytest.raises(Refused, match="not the one that this run began with"):
        apart.announce(newest, store_id="0" * 64)
    with pytest.raises(Refused, match="other weights"):
        apart.announce(newest, policy=PolicyVersion(version=2, hash=older.content_hash))


def test_the_run_goes_on_when_the_orchestrators_whole_folder_is_restored(apart, tmp_path_factory):
    pool = apart.pool
    apart.announce(apart.step())
    backup, saved = backup_of(pool), shutil.copytree(pool.origin.path, tmp_path_factory.mktemp("saved") / "origin")
    for _ in range(3):
        apart.announce(manifest := apart.step())
        apart.store.prune(1)
    shutil.rmtree(pool.origin.path)
    saved.rename(pool.origin.path)
    restore(pool, backup)
    assert pool.call(pool.trainer, messages.RequestBatch(step=5, offset=0)).announce
    apart.announce(manifest)
    assert pool.call(pool.trainer, messages.RequestBatch(step=4, offset=0)).lost
    apart.announce(apart.step())
    apart.assert_served(5)


def test_a_shared_folder_is_not_copied_and_its_trainer_must_not_prune(apart):
    shutil.copytree(apart.store.path, apart.pool.origin.path, dirs_exist_ok=True)
    apart.store = apart.pool.origin
    for url in (None, apart.server.url):
        apart.point_at(url)
        assert not apart.announce(apart.step()).copied
    assert not apart.server.paths


def test_the_reward_code_comes_with_the_weights(make_pool, tmp_path_factory):
    pool = make_pool(rules={"grading": {"rewards": hash_bytes(CODE), "plug_ins": {}}}, run={"groups_per_step": 1})
    apart = Apart(pool, tmp_path_factory.mktemp("trainer"))
    apart.store.put_document(CODE)
    with serve(apart.store.path) as server:
        apart.point_at(server.url)
        apart.announce(apart.step())
    assert pool.origin.document(hash_bytes(CODE)) == CODE


def test_versions_are_listed_again_only_after_a_change(apart, monkeypatch):
    apart.announce(apart.step())
    apart.pool.duties.keep_time()
    with monkeypatch.context() as patch:
        patch.delattr(Store, "versions")
        apart.pool.duties.keep_time()
    apart.announce(apart.step())
    assert apart.pool.context.weights.versions() == [0, 1, 2]


def test_a_url_with_no_scheme_is_refused(database_url):
    with pytest.raises(ValueError, match="http://HOST:PORT"):
        OrchestratorSettings(trainer_url="10.0.0.5:8003")


def test_a_version_is_copied_from_whichever_island_announces_it_but_only_from_their_network(apart):
    apart.pool.settings = apart.pool.settings.model_copy(update={"island_network": IPv4Network("127.0.0.1/32")})
    apart.point_at(None)
    with serve(apart.store.path) as other:
        for url in (apart.server.url, other.url):
            assert apart.announce(manifest := apart.step(), store_url=url).copied
        assert apart.announce(manifest, store_url=apart.server.url).copied
    apart.assert_served(2)
    assert other.bytes_sent and not any("versions/2" in path for path in apart.server.paths)
    manifest = apart.step()
    with serve(apart.store.path, "127.0.0.2") as outside, pytest.raises(Refused, match=r"includes 127\.0\.0\.2"):
        apart.announce(manifest, store_url=outside.url)
    assert not outside.bytes_sent


def test_a_version_that_follows_another_line_is_not_put_on_top_of_the_pools(apart, tmp_path):
    fork = Run(tmp_path / "fork", seed=1)
    shutil.copytree(apart.store.path, fork.store.path)
    apart.announce(apart.step())
    for _ in range(2):
        fork.weights = apart.run.weights.copy()
        nudge(fork.weights, fork.random)
        fork.save()
        manifest = fork.store.publish(fork.model, apart.pool.trainer)
    with serve(fork.store.path) as server, pytest.raises(Refused, match="follows other weights"):
        apart.point_at(server.url)
        apart.announce(manifest)
    assert apart.pool.origin.versions() == [0, 1]
