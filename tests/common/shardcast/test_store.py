import errno
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from prime_common.errors import PrimeError
from prime_common.protocol.signing import Key, hash_bytes
from prime_common.shardcast import Store, content_hash
from tests.support.shardcast import PUBLISHER, flip, nudge, save_tensors


def listed(store):
    return json.loads((store.path / "index.json").read_text())["versions"]


def test_the_content_hash_covers_names_and_bytes_of_published_files_only(run):
    first = content_hash(run.model)
    assert run.publish().content_hash == first
    for name in ("model.py", "pytorch_model.bin", "notes.txt", "._model.safetensors", ".DS_Store"):
        (run.model / name).write_text("anything")
    assert content_hash(run.model) == first
    assert [file.name for file in run.publish().files] == ["config.json", "model.safetensors"]
    (run.model / "config.json").rename(run.model / "other.json")
    renamed = content_hash(run.model)
    run.weights[-1] ^= 1
    run.save()
    assert len({first, renamed, content_hash(run.model)}) == 3


def test_the_content_hash_is_fixed(tmp_path):
    save_tensors(tmp_path / "model.safetensors", {"weight": np.arange(3_000_000).astype(np.uint16)})
    (tmp_path / "config.json").write_text("{}")
    assert content_hash(tmp_path) == "0xcba7c2b42ddbe16e689aa28529b9042ae27bb400982fefb46a1f2c240ee954bc"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", b"", "not safetensors"),
        ("model.safetensors", b"\x80\x04\x95 a pickle", "not safetensors"),
        ("model.safetensors", b"version https://git-lfs", "git lfs pull"),
        ("model.safetensors", (2).to_bytes(8, "little") + b"[]", "no valid safetensors header"),
        ("model.safetensors", (2).to_bytes(8, "little") + b"{}tail", "header says 10"),
        ("model (1).safetensors", b"", "Rename"),
        ("Config.json", b"{}", "more than case"),
        ("model.safetensors.index.json", b'{"weight_map": {"w": "../model.safetensors"}}', "beside it"),
        ("model.safetensors.index.json", b'{"weight_map": {"w": "config.json"}}', "beside it"),
        ("model.safetensors.index.json", b"{", "weight_map"),
    ],
)
def test_a_bad_model_folder_is_refused_with_its_cause(run, name, content, message):
    (run.model / name).write_bytes(content)
    with pytest.raises(PrimeError, match=message):
        run.publish()
    assert run.store.newest() is None


def test_versions_are_deltas_with_a_periodic_full_checkpoint(run):
    run.step(7, full_every=3)
    assert [manifest.full_version for manifest in run.manifests] == [0, 0, 0, 3, 3, 3, 6]
    assert all(manifest.update_bytes < manifest.full_bytes / 50 for manifest in run.manifests[1:])
    assert Store(run.store.path).newest() == run.manifests[6]
    assert (run.store.manifest(2), run.store.manifest(7)) == (run.manifests[2], None)


def test_a_delta_that_is_not_smaller_falls_back_to_full(run, client):
    run.step()
    run.weights = run.random.integers(0, 2**16, len(run.weights), dtype=np.uint16)
    manifest = run.step()
    assert manifest.is_full and manifest.delta is None
    stored = {path.name for path in (run.store.path / "versions/1").iterdir()}
    assert stored == {"manifest.json", ".manifest.json", *(shard.digest for shard in manifest.shards())}
    run.cost(client, 1)


def test_many_files_and_mixed_dtypes_travel_both_ways_as_deltas(run, client):
    tensors = {
        "steps": np.arange(101),
        "master": run.random.standard_normal(1_200_000, dtype=np.float32),
        "half": run.weights,
        "mask": np.ones(333, np.uint8),
    }

    def publish(metadata):
        nudge(tensors["master"].view(np.uint32), run.random)
        nudge(run.weights, run.random)
        save_tensors(run.model / "second.safetensors", tensors, metadata)
        run.save(metadata)
        run.publish()

    (run.model / "vocab.txt").write_text("removed later\n")
    (run.model / "empty.json").touch()
    publish({"step": "9"})
    (run.model / "vocab.txt").unlink()
    (run.model / "chat_template.jinja").write_text("{{ added }}")
    (run.model / "config.json").write_text("{}")
    publish({"step": "a longer header moves every tensor"})
    (run.model / "config.json").write_text('{"longer": "than it has ever been before"}')
    (run.model / "vocab.txt").write_text("back\n")
    publish({"step": "11"})
    full = run.cost(client, 0)
    assert all(run.cost(client, version) < full / 100 for version in (2, 0, 1, 2, 1))


def test_pruning_keeps_needed_versions_and_what_they_are_built_from(run, client):
    run.step(11, full_every=3)
    assert run.store.prune(1, needed={4, 99}) == [0, 1, 2, 5, 6, 7, 8]
    assert listed(run.store) == run.store.versions() == [3, 4, 9, 10]
    run.cost(client, 4)
    run.cost(client, 10)
    assert run.step(full_every=3).delta
    with pytest.raises(PrimeError):
        run.store.prune(0)


def test_pruning_runs_beside_publishing(run, client):
    run.step()
    with ThreadPoolExecutor(1) as pool:
        publishing = pool.submit(run.step, 12, full_every=2)
        while not publishing.done():
            Store(run.store.path).prune(1)
    assert publishing.result().version == 12
    assert all(manifest.delta for manifest in run.manifests[1:])
    assert listed(run.store) == run.store.versions()
    run.cost(client, 12)


def test_a_full_disk_leaves_the_last_version_whole(run, client, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run.step()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        run.step()
    assert listed(run.store) == [0] and not (run.store.path / ".draft").exists()
    run.cost(client, 0)
    assert run.step().version == 1
    run.cost(client, 1)


@pytest.mark.parametrize(("dies_in", "newest"), [("write_atomically", 0), ("sync_folder", 1)])
def test_a_publisher_killed_before_or_after_its_commit_carries_on(run, client, dies_in, newest):
    run.step()
    nudge(run.weights, run.random)
    run.save()
    script = (
        "import os, sys; from prime_common.shardcast.publishing import store;"
        "from prime_common.protocol.signing import Key;"
        f"store.{dies_in} = lambda *_: os.kill(os.getpid(), 9);"
        f"store.Store(sys.argv[1]).publish(sys.argv[2], Key({PUBLISHER.secret!r}))"
    )
    assert subprocess.run([sys.executable, "-c", script, run.store.path, run.model]).returncode == -9
    assert run.store.newest().version == listed(run.store)[-1] == newest
    manifest = run.step()
    assert manifest.version == newest + 1 and manifest.delta
    assert content_hash(client.fetch(manifest.version, manifest.content_hash)) == content_hash(run.model)


def test_a_damaged_store_heals_with_a_full_version(run, client):
    shard = run.store.path / "versions/0" / run.step().shards()[-1].digest
    shard.write_bytes(flip(shard.read_bytes()))
    assert run.step().is_full
    run.cost(client, 1)


@pytest.mark.parametrize("version", [0, 1])
def test_the_publishers_cache_hides_no_damage(run, client, version):
    run.step(3)
    shard = max((run.store.path / f"versions/{version}").glob("*[0-9a-f]"), key=lambda path: path.stat().st_size)
    shard.write_bytes(flip(shard.read_bytes()))
    assert run.step().delta is None
    run.cost(client, 3)


def test_a_damaged_cache_still_gives_a_right_delta(run, client):
    run.step(2)
    cached = list((run.store.path / ".latest").iterdir())
    assert cached
    for path in cached:
        path.write_bytes(flip(path.read_bytes()))
    assert not run.step().is_full
    run.cost(client, 2)


def test_a_store_has_one_publisher_at_a_time_and_one_key(run):
    run.step()
    with pytest.raises(PrimeError, match=PUBLISHER.address):
        run.store.publish(run.model, Key(b"\x09" * 32))
    with pytest.raises(PrimeError, match="Another process is publishing"):
        run.publish(progress=lambda *_: run.publish())


def test_documents_are_kept_for_good_under_their_keccak_hash(run):
    assert run.store.put_document(b"rules") == run.store.put_document(b"rules") == hash_bytes(b"rules")
    run.step(3, full_every=1)
    run.store.prune(1)
    assert run.store.document(hash_bytes(b"rules")) == b"rules"
    with pytest.raises(PrimeError, match="at most 16 MiB"):
        run.store.put_document(bytes(2**24 + 1))
    with pytest.raises(PrimeError, match="64 lower-case hex"):
        run.store.document("../index.json")
