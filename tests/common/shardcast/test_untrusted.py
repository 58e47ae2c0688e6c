"""What a relay, or a publisher, can and cannot make a client do."""

import json
import shutil
import threading
from collections import Counter
from contextlib import closing

import pytest

from prime_common.errors import PrimeError
from prime_common.protocol.signing import Key, hash_bytes
from prime_common.shardcast import Client, Unavailable, fetch_document, serve
from prime_common.shardcast.fetching import sources
from prime_common.shardcast.manifest import Delta, Shard, digest_of
from tests.support.shardcast import PUBLISHER, Run, files_of, flip, is_shard, scripted_relay


def lie(request, body):
    return flip(body)


def cut(request, body):
    request.begin(len(body))
    request.wfile.write(body[: len(body) // 2])


def flood(request, body):
    request.begin()
    request.wfile.write(body)
    while True:
        request.wfile.write(bytes(65536))


def stall(request, body):
    request.server.ended.wait()


def drip_headers(request, body):
    request.wfile.write(b"HTTP/1.1 200 OK\r\nServer: ")
    while not request.server.ended.wait(0.05):
        request.wfile.write(b"a")


def babble(request, body):
    request.wfile.write(b"\x1b[2J not HTTP\r\n")


def redirect(request, body):
    request.wfile.write(f"HTTP/1.1 302 Found\r\nLocation: {request.server.url}/elsewhere\r\n\r\n".encode())


@pytest.mark.parametrize("fault", [lie, cut, flood, stall, drip_headers, babble, redirect])
def test_a_client_leaves_a_bad_relay_and_stays_away(run, origin, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(sources, "STALL_SECONDS", 0.5)
    run.step(5)
    with scripted_relay(run.store.path, lambda ask, body: fault(ask, body) if is_shard(ask.path) else body) as bad:
        urls = [bad.url]
        with Client(tmp_path / "cache", lambda: urls, PUBLISHER.address) as client:
            with pytest.raises(Unavailable, match=bad.url) as failure:
                run.cost(client, 0, wait_seconds=0)
            assert str(failure.value).isprintable() and "/elsewhere" not in bad.paths
            assert client.bytes_downloaded < 2 * run.manifests[0].full_bytes
            monkeypatch.undo()
            urls.append(origin.url)
            bad.paths.clear()
            for version in range(5):
                run.cost(client, version)
            assert not bad.paths


@pytest.mark.parametrize("rival_is_known_to_be_fast", [False, True])
def test_a_slow_relay_is_left_only_for_one_known_to_be_faster(run, origin, monkeypatch, rival_is_known_to_be_fast):
    def crawl(request, body):
        request.begin(len(body))
        for start in range(0, len(body), 10_000):
            request.wfile.write(body[start : start + 10_000])
            request.server.ended.wait(0.05)

    monkeypatch.setattr(sources, "STALL_SECONDS", 0.6)
    shard = run.step().shards()[-1]
    with scripted_relay(run.store.path, crawl) as slow, closing(sources.Sources()) as relays:
        relays.use([slow.url, origin.url])
        rival = next(source for source in relays.ranked() if source.url == origin.url)
        rival.rest(5)  # so that the slow one is asked first
        if rival_is_known_to_be_fast:
            rival.measure(10**8, 1)
        relays.shard(0, shard, memoryview(bytearray(shard.size)))
    assert bool(origin.bytes_sent) == rival_is_known_to_be_fast


def test_relays_are_drawn_by_success_and_bandwidth():
    relays = sources.Sources()
    relays.use(f"http://127.0.0.1/{name}" for name in ("fast", "slow", "flaky"))
    for source in relays.ranked():
        source.measure(10**6, 10 if "slow" in source.url else 1)
        for _ in range(4):
            source.record("flaky" not in source.url)
    firsts = Counter(relays.ranked()[0].url.rpartition("/")[2] for _ in range(2000))
    assert firsts["fast"] > 1600 and firsts["slow"] > 50 and firsts["flaky"] > 20


def put(run, manifest):
    (run.store.path / f"versions/{manifest.version}/manifest.json").write_bytes(manifest.encode())


def test_forged_manifests_are_refused(run, client):
    run.step(2)
    old, new = run.manifests
    forgeries = [
        new.signed_by(Key(b"\x09" * 32)),
        new.model_copy(update={"signature": None}),
        new.model_copy(update={"files": old.files}),
        old.model_copy(update={"version": 1, "full_version": 1}),
    ]
    for forged in forgeries:
        put(run, forged)
        with pytest.raises(Unavailable, match="not signed by the publisher"):
            client.fetch_newest(0)
    shutil.copy(run.store.path / "versions/0/manifest.json", run.store.path / "versions/1")
    with pytest.raises(Unavailable, match="manifest of version 0 for version 1"):
        client.fetch_newest(0)


def test_a_signed_version_with_another_hash_is_refused(run, client):
    run.step(2)
    with pytest.raises(Unavailable, match="its version 1 is"):
        client.fetch(1, run.manifests[0].content_hash, 0)


def test_newest_never_rolls_back_but_a_hash_may(run, origin, tmp_path):
    run.step()
    shutil.copytree(run.store.path, tmp_path / "stale")
    run.step()
    with serve(tmp_path / "stale") as stale:
        with Client(tmp_path / "cache", [stale.url, origin.url], PUBLISHER.address, keep=1) as client:
            assert files_of(client.fetch_newest()[1]) == run.files[1]
        with Client(tmp_path / "cache", [stale.url], PUBLISHER.address) as client:
            with pytest.raises(Unavailable, match="rollback from 1"):
                client.fetch_newest(0)
            run.cost(client, 0)


def test_another_run_of_the_same_publisher_is_not_newer(run, client, tmp_path):
    run.step()
    client.fetch_newest()
    other = Run(tmp_path / "other", seed=1)
    other.step(3)
    shutil.copytree(other.store.path, run.store.path, dirs_exist_ok=True)
    with pytest.raises(Unavailable, match="another of the publisher's stores"):
        client.fetch_newest(0)


def test_a_silent_relay_and_a_boastful_one_do_not_hide_the_newest(run, origin, tmp_path, monkeypatch):
    monkeypatch.setattr("prime_common.shardcast.fetching.client._STRAGGLER_SECONDS", 0.1)
    run.step(2)
    boast = json.dumps({"versions": [10**9]}).encode()
    with (
        scripted_relay(run.store.path, stall) as silent,
        scripted_relay(run.store.path, lambda *_: boast) as boastful,
        Client(tmp_path / "cache", [silent.url, boastful.url, origin.url], PUBLISHER.address) as client,
    ):
        assert client.fetch_newest(0)[0].version == 1


@pytest.mark.parametrize("name", ["../a.json", "/a.json", "a/b.json", "..\\a.json", "a.json\n", "a.py", "a.bin"])
def test_even_the_publisher_cannot_send_code_or_leave_the_folder(run, client, tmp_path, name):
    manifest = run.step()
    files = (manifest.files[0].model_copy(update={"name": name}), manifest.files[1])
    put(run, manifest.model_copy(update={"files": files}).signed_by(PUBLISHER))
    with pytest.raises(Unavailable, match="not the plain name"):
        client.fetch_newest(0)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.name != ".lock"]


def test_a_weight_map_that_points_at_a_disguised_pickle_is_refused(run, client):
    (run.model / "map.json").write_text('{"weight_map": {"weight": "config.json"}}')
    manifest = run.step()
    config, weight_map, weights = manifest.files
    files = (config, weights, weight_map.model_copy(update={"name": "model.safetensors.index.json"}))
    put(run, manifest.model_copy(update={"files": files}).signed_by(PUBLISHER))
    with pytest.raises(PrimeError, match="not a safetensors file beside it"):
        client.fetch_newest(0)


@pytest.mark.parametrize("damage", [flip, lambda data: data[:5] + b"\xff" * 4 + data[9:], lambda data: data[:-9]])
def test_a_signed_delta_that_gives_other_bytes_is_refused(run, client, damage):
    manifest = run.step(2)
    run.cost(client, 0)
    data = damage((run.store.path / "versions/1" / manifest.delta.shards[0].digest).read_bytes())
    (run.store.path / "versions/1" / digest_of(data)).write_bytes(data)
    delta = Delta(base=manifest.delta.base, shards=(Shard(digest=digest_of(data), size=len(data)),))
    put(run, manifest.model_copy(update={"delta": delta}).signed_by(PUBLISHER))
    with pytest.raises(PrimeError, match="cannot be rebuilt as published"):
        run.cost(client, 1)
    assert run.cost(client, 0) == 0


def test_a_document_is_checked_and_waited_for(run, origin):
    with pytest.raises(Unavailable, match="does not have it"):
        fetch_document([origin.url], hash_bytes(b"leaves"))
    threading.Timer(0.1, run.store.put_document, [b"leaves"]).start()
    with scripted_relay(run.store.path, lie) as liar:
        assert fetch_document([liar.url, origin.url], hash_bytes(b"leaves"), 20) == b"leaves"
        with pytest.raises(Unavailable, match="does not match its hash"):
            fetch_document([liar.url], hash_bytes(b"leaves"))
