"""Files that go bad in a store that is in use."""

import os
import shutil

import httpx
import pytest

from prime_common.shardcast import Store, fetch_document, relay
from prime_common.shardcast.serving import mirror
from tests.support.shardcast import PUBLISHER, flip
from tests.support.waiting import eventually

SPOILERS = {"damaged": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\0"), "deleted": os.unlink}


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
@pytest.mark.parametrize("name", ["versions/1/manifest.json", "index.json"])
def test_a_publisher_goes_on_past_a_bad_manifest_or_index(run, client, spoil, name):
    run.step(2)
    spoil(run.store.path / name)
    assert run.step().full_version == 0
    spoil(run.store.path / "index.json")
    assert run.store.prune(1) == []
    run.store.mend()
    run.cost(client, 2)
    assert client.fetch_newest(1)[0].version == 2


@pytest.fixture
def mirrored(run, origin, tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "_MEND_SECONDS", 0)
    monkeypatch.setattr(mirror, "_LONG_POLL_SECONDS", 0)
    monkeypatch.setattr(mirror, "_POLL_SECONDS", 0.02)
    run.step(2)
    document, store = run.store.put_document(b"leaves"), Store(tmp_path / "relay")
    with relay(store.path, [origin.url], PUBLISHER.address) as server:
        shard = store.path / "versions/1" / run.manifests[1].shards()[0].digest
        eventually(lambda: store.documents() and shard.exists())
        yield server, shard, document


def served(server, path):
    return httpx.get(f"{server.url}/{path.relative_to(server.root)}", trust_env=False, verify=False).content


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_a_running_relay_serves_none_of_its_bad_files_for_long(mirrored, spoil):
    server, shard, document = mirrored
    for path in (shard, shard.with_name("manifest.json"), server.root / "index.json"):
        whole = path.read_bytes()
        spoil(path)
        eventually(lambda path=path, whole=whole: served(server, path) == whole)
    spoil(server.root / "documents" / document)
    assert fetch_document([server.url], document, 5) == b"leaves"


def test_a_relay_copies_a_lost_folder_again(mirrored):
    server, shard, _ = mirrored
    whole = shard.read_bytes()
    shutil.rmtree(shard.parent.rename(server.root / "gone"))
    eventually(lambda: served(server, shard) == whole)


def test_a_relay_finds_damage_that_changed_no_date(mirrored, monkeypatch):
    server, shard, _ = mirrored
    whole, stat = served(server, shard), shard.stat()
    shard.write_bytes(flip(whole))
    os.utime(shard, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    monkeypatch.setattr(mirror, "_TRUST_SECONDS", 1e-3)
    assert served(server, shard) == whole
