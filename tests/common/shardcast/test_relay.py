import http.client
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from prime_common.errors import PrimeError
from prime_common.protocol.signing import Key
from prime_common.shardcast import Client, Store, Unavailable, fetch_document, relay, serve
from prime_common.shardcast.serving.admission import MAX_CLIENT_CONNECTIONS, Admission, client_of
from tests.support.shardcast import PUBLISHER, flip, is_shard, scripted_relay
from tests.support.waiting import eventually


def mirrored(run, folder):
    paths = [path.relative_to(run.store.path) for path in run.store.path.glob("versions/*/*")]
    return all(
        (folder / path).is_file() and (folder / path).read_bytes() == (run.store.path / path).read_bytes()
        for path in paths
    )


def test_a_tree_of_relays_takes_one_copy_from_the_origin(large_run, origin, tmp_path):
    run = large_run

    def download(number):
        with Client(tmp_path / f"cache{number}", [leaf.url], PUBLISHER.address) as client:
            run.cost(client, 1, wait_seconds=20)

    with (
        relay(tmp_path / "trunk", [origin.url], PUBLISHER.address) as trunk,
        relay(tmp_path / "leaf", [trunk.url], PUBLISHER.address) as leaf,
        ThreadPoolExecutor(3) as pool,
    ):
        run.step(2)
        list(pool.map(download, range(3)))
        assert fetch_document([leaf.url], run.store.put_document(b"leaves"), 20) == b"leaves"
    assert 1 < origin.bytes_sent / run.manifests[0].full_bytes < 1.02


def test_a_relay_forwards_a_shard_before_it_has_the_rest(run, tmp_path):
    first, *_, last = run.step().shards()
    release = threading.Event()

    def hold_the_last(request, body):
        if last.digest in request.path:
            release.wait(30)
        return body

    with (
        scripted_relay(run.store.path, hold_the_last) as upstream,
        relay(tmp_path / "relay", [upstream.url], PUBLISHER.address) as server,
    ):
        eventually(lambda: Store(tmp_path / "relay").versions())
        assert httpx.get(f"{server.url}/versions/0/{first.digest}").content == run.files[0]["config.json"]
        assert not (tmp_path / "relay/versions/0" / last.digest).exists()
        release.set()
        eventually(lambda: mirrored(run, tmp_path / "relay"))


def test_a_relay_keeps_what_its_upstream_keeps_and_outlives_it(run, tmp_path):
    run.step(8, full_every=2)
    document = run.store.put_document(b"rules")
    with serve(run.store.path) as origin, relay(tmp_path / "relay", [origin.url], PUBLISHER.address):
        eventually(lambda: mirrored(run, tmp_path / "relay"))
        run.store.prune(1, needed={1})
        eventually(lambda: Store(tmp_path / "relay").versions() == [0, 1, 6, 7])
    with (
        relay(tmp_path / "relay", [origin.url], PUBLISHER.address) as server,
        Client(tmp_path / "cache", [server.url], PUBLISHER.address) as client,
    ):
        run.cost(client, 1)
        assert fetch_document([server.url], document) == b"rules"
        run.step()
        with serve(run.store.path, port=origin.port):
            run.cost(client, 8, wait_seconds=20)


def test_a_stale_upstream_removes_nothing(run, origin, tmp_path):
    run.step(full_every=1)
    shutil.copytree(run.store.path, tmp_path / "stale")
    run.step(2, full_every=1)
    with relay(tmp_path / "relay", [origin.url], PUBLISHER.address):
        eventually(lambda: mirrored(run, tmp_path / "relay"))
    with scripted_relay(tmp_path / "stale") as stale, relay(tmp_path / "relay", [stale.url], PUBLISHER.address):
        eventually(lambda: stale.paths.count("/index.json") >= 2)
    assert Store(tmp_path / "relay").versions() == [0, 1, 2]


def test_a_relay_passes_on_nothing_from_a_lying_upstream(run, origin, tmp_path):
    run.step()
    with scripted_relay(run.store.path, lambda ask, body: flip(body) if is_shard(ask.path) else body) as liar:
        with (
            relay(tmp_path / "relay", [liar.url], PUBLISHER.address) as server,
            Client(tmp_path / "cache", [server.url], PUBLISHER.address) as client,
        ):
            eventually(lambda: Store(tmp_path / "relay").versions())
            with pytest.raises(Unavailable, match="503"):
                run.cost(client, 0, wait_seconds=0)
        assert [path.name for path in (tmp_path / "relay/versions/0").glob("[!.]*")] == ["manifest.json"]
        with relay(tmp_path / "relay", [liar.url, origin.url], PUBLISHER.address):
            eventually(lambda: mirrored(run, tmp_path / "relay"))


def test_a_relay_lists_nothing_that_another_key_signed(run, tmp_path):
    run.step()
    with (
        scripted_relay(run.store.path) as upstream,
        relay(tmp_path / "relay", [upstream.url], Key(b"\x09" * 32).address),
    ):
        eventually(lambda: upstream.paths.count("/versions/0/manifest.json") >= 2)
    assert Store(tmp_path / "relay").versions() == []


def test_a_restarted_relay_repairs_its_shards(run, origin, tmp_path):
    shard = tmp_path / "relay/versions/0" / run.step().shards()[-1].digest
    shutil.copytree(run.store.path / "versions", tmp_path / "relay/versions")
    shard.write_bytes(b"")
    with relay(tmp_path / "relay", [origin.url], PUBLISHER.address):
        eventually(lambda: mirrored(run, tmp_path / "relay"))


def test_a_relay_will_not_take_over_a_publishers_store(run, origin):
    run.step()
    with pytest.raises(PrimeError, match="publisher's store"), relay(run.store.path, [origin.url], PUBLISHER.address):
        pass


def test_the_server_gives_out_only_the_stores_public_files(run, origin):
    run.step()
    (run.store.path / "wallet.json").write_text("secret")
    with closing(http.client.HTTPConnection("127.0.0.1", origin.port)) as connection:
        for path in ("/", "/wallet.json", "/.index.lock", "/versions/0/../../wallet.json", "/../model/config.json"):
            connection.request("GET", path)
            with connection.getresponse() as response:
                assert (response.status, response.read()) == (404, b"")


def test_a_long_poll_returns_when_the_index_changes(run, origin):
    url = f"{origin.url}/index.json"
    known = {"If-None-Match": httpx.get(url).headers["ETag"]}
    assert httpx.get(url, headers=known).status_code == 304
    threading.Timer(0.3, run.step).start()
    assert httpx.get(url, headers=known | {"Prefer": "wait=20"}, timeout=30).json()["versions"] == [0]


def test_a_clients_connections_share_its_rate(run, tmp_path):
    run.step()
    with (
        serve(run.store.path, client_mbps=2) as server,
        Client(tmp_path / "cache", [server.url], PUBLISHER.address) as client,
    ):
        started = time.monotonic()
        size = run.cost(client, 0)
        assert time.monotonic() - started > size * 8 / 2e6 - 0.25


def test_one_client_cannot_take_anothers_rate_or_connections():
    admission = Admission(None)
    greedy, neighbour, other = map(client_of, ("2001:db8::1", "2001:db8::2", "::ffff:192.0.2.1"))
    assert (greedy, other) == (neighbour, "192.0.2.1")
    assert all(admission.enter(greedy) for _ in range(MAX_CLIENT_CONNECTIONS))
    assert not admission.enter(greedy) and admission.enter(other)
    assert admission.delay(greedy, 10**9) > 7
    admission.leave(greedy)
    assert admission.enter(greedy) and admission.delay(greedy, 1) > 0
    assert admission.delay(other, 1000) == admission.delay(client_of("127.0.0.1"), 10**9) == 0
