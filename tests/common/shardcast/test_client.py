import shutil
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from prime_common.errors import PrimeError
from prime_common.shardcast import Cancelled, Client, Store, Unavailable, fetch_document, relay
from prime_common.shardcast.manifest import BLOCK_BYTES
from tests.support.shardcast import PUBLISHER, files_of, find_nginx, flip, is_shard, nginx, scripted_relay
from tests.support.waiting import eventually


def test_a_client_moves_both_ways_by_deltas_even_across_a_full_checkpoint(run, client):
    run.step(9, full_every=4)
    full = run.manifests[0].full_bytes
    assert full < run.cost(client, 2) < 1.1 * full
    assert run.manifests[3].update_bytes <= run.cost(client, 3) < run.manifests[3].update_bytes + 600
    assert all(run.cost(client, version) < full / 5 for version in (4, 7, 1, 8, 0))
    assert run.cost(client, 0) == 0


def test_a_client_far_behind_takes_the_full_checkpoint_when_that_is_cheaper(run, client):
    run.step()
    run.cost(client, 0)
    for _ in range(4):
        run.weights[::2] = run.random.integers(0, 2**16, len(run.weights) // 2)
        last = run.step(full_every=4)
    assert sum(manifest.delta.size for manifest in run.manifests[1:]) > 1.2 * last.full_bytes
    assert run.cost(client, 4) < 1.05 * last.full_bytes


def test_a_client_whose_deltas_were_pruned_starts_again_from_a_full_checkpoint(run, client):
    run.step(9, full_every=3)
    run.cost(client, 3)
    run.store.prune(1, needed={2})
    run.cost(client, 2, wait_seconds=0)  # the one step back, from 3, is gone
    run.cost(client, 8, wait_seconds=0)


def test_a_newcomer_gets_a_version_that_repeats_its_base(run, client):
    run.step()
    run.cost(client, 0)
    run.step(2, full_every=2)
    run.publish()
    run.store.prune(1)
    run.cost(client, 3)
    assert run.cost(client, 2) == 0


def test_a_version_that_is_not_there_yet_is_waited_for(run, client, tmp_path):
    run.step(2)
    late = (run.store.path / "versions/1").rename(tmp_path / "late")
    with pytest.raises(Unavailable, match=r"version 1.*does not have it"):
        run.cost(client, 1, wait_seconds=0)
    threading.Timer(0.2, late.rename, [run.store.path / "versions/1"]).start()
    run.cost(client, 1, wait_seconds=20)


def test_the_least_recently_used_versions_are_removed(run, origin, tmp_path):
    run.step(4)
    with Client(tmp_path / "cache", [origin.url], PUBLISHER.address, keep=2) as client:
        for version in (1, 2, 1, 3):
            run.cost(client, version)
        with pytest.raises(PrimeError, match="Another download"):
            Client(tmp_path / "cache", [], PUBLISHER.address)
    assert len(list((tmp_path / "cache/models").iterdir())) == 2
    assert not list((tmp_path / "cache/shards").iterdir())
    with Client(tmp_path / "cache", [], PUBLISHER.address, keep=2) as offline:
        assert run.cost(offline, 1) == run.cost(offline, 3) == 0


@pytest.mark.parametrize("version", [0, 1])
def test_a_damaged_cache_is_neither_returned_nor_built_on(run, client, version):
    run.step(2)
    weights = client.fetch(0, run.manifests[0].content_hash) / "model.safetensors"
    weights.write_bytes(flip(weights.read_bytes()))
    assert run.cost(client, version) > run.manifests[0].full_bytes / 2


def test_a_download_resumes_after_a_restart_even_for_a_newer_version(large_run, origin, tmp_path):
    run = large_run
    run.step()
    served = iter(range(100))

    def fail_late(request, body):
        if is_shard(request.path) and len(body) == BLOCK_BYTES and next(served) >= 5:
            raise FileNotFoundError
        return body

    with (
        scripted_relay(run.store.path, fail_late) as failing,
        Client(tmp_path / "cache", [failing.url], PUBLISHER.address) as client,
        pytest.raises(Unavailable),
    ):
        run.cost(client, 0, wait_seconds=0)
    run.step(full_every=1)
    seen = []
    with Client(tmp_path / "cache", [origin.url], PUBLISHER.address, progress=lambda *at: seen.append(at)) as client:
        assert run.cost(client, 1) < run.manifests[0].full_bytes - 4 * BLOCK_BYTES
    assert seen == sorted(seen) and seen[-1][0] == seen[-1][1]


def test_stopping_ends_a_stalled_download(run, tmp_path):
    run.step()
    stop = threading.Event()

    def stall(request, body):
        if not is_shard(request.path):
            return body
        stop.set()
        request.server.ended.wait()
        return None

    with (
        scripted_relay(run.store.path, stall) as stalled,
        Client(tmp_path / "cache", [stalled.url], PUBLISHER.address, stop=stop) as client,
        pytest.raises(Cancelled),
    ):
        run.cost(client, 0, wait_seconds=600)


def test_threads_share_one_download(run, origin, tmp_path):
    run.step(3)
    with Client(tmp_path / "cache", [origin.url], PUBLISHER.address, keep=4) as client, ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda version: run.cost(client, version), [0, 1, 2] * 4))
        assert client.bytes_downloaded < 1.3 * run.manifests[0].full_bytes


def test_the_relay_list_may_change_and_hold_junk(run, origin, tmp_path):
    run.step()
    lists = iter([[], ["file:///x", "http://[", "http://a:b@127.0.0.1"], ["junk", origin.url + "/"]])
    with Client(tmp_path / "cache", lambda: next(lists), PUBLISHER.address) as client:
        run.cost(client, 0)


def test_too_little_disk_is_named_before_the_download(run, client, monkeypatch):
    run.step(2)
    run.cost(client, 0)
    usage = shutil.disk_usage(run.model)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(PrimeError, match="Free some space"):
        run.cost(client, 1)
    assert run.cost(client, 0) == 0


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_https_needs_a_trusted_certificate(run, tmp_path, monkeypatch):
    def pause_midway(request, body):
        request.begin(len(body))
        request.wfile.write(body[:100])
        time.sleep(0.3)
        request.wfile.write(body[100:])

    run.step()
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", "key", "-out", "cert"], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with scripted_relay(run.store.path, pause_midway, tls) as server:
        with (
            Client(tmp_path / "cache", [server.url], PUBLISHER.address) as client,
            pytest.raises(Unavailable, match=r"self.signed certificate.*PRIME_TLS_CA"),
        ):
            run.cost(client, 0, wait_seconds=0)
        monkeypatch.setenv("PRIME_TLS_CA", str(tmp_path / "cert"))
        with Client(tmp_path / "cache", [server.url], PUBLISHER.address) as client:
            run.cost(client, 0)


@pytest.mark.skipif(not find_nginx(), reason="nginx is not installed")
def test_nginx_serves_a_store(run, tmp_path):
    run.step(2)
    document = run.store.put_document(b"rules")
    with (
        nginx(run.store.path, tmp_path / "nginx") as server,
        Client(tmp_path / "cache", [server.url], PUBLISHER.address) as client,
        relay(tmp_path / "relay", [server.url], PUBLISHER.address),
    ):
        assert files_of(client.fetch_newest()[1]) == run.files[1]
        assert fetch_document([server.url], document) == b"rules"
        eventually(lambda: Store(tmp_path / "relay").versions() == [0, 1])
        assert run.step().update_bytes <= run.cost(client, 2) < 10_000
        eventually(lambda: Store(tmp_path / "relay").versions() == [0, 1, 2])
