import asyncio
import pickle
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from random import Random

import httpx
import psutil
import pytest
from sqlalchemy.exc import OperationalError
from structlog.testing import capture_logs

from prime_common.errors import PrimeError
from prime_contracts.client import Chain
from prime_contracts.records import Hardware, Node, NodeStatus
from prime_orchestrator.api import line, reader, server
from prime_orchestrator.api.feed import Feed
from prime_orchestrator.api.process import serve_api
from prime_orchestrator.api.reports import run as run_reports
from prime_orchestrator.api.view import apply_changes
from tests.orchestrator.test_health import daemon_config
from tests.support.api import api_child, api_of, api_process_of, client_of, new_pool, numbered
from tests.support.tls import make_pair, stalled_clients
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def pool(tmp_path_factory, tiny_model):
    with new_pool(tmp_path_factory.mktemp("pool"), tiny_model) as pool:
        yield pool


def test_the_api_holds_no_secret_and_follows_its_writer_through_a_freeze_and_a_kill(tmp_path, tiny_model, monkeypatch):
    def is_ready():
        with suppress(httpx.TransportError):
            return api.get("/readyz").status_code == 200

    def has_ended(child):
        with suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE and child.num_threads() == 1
        return True

    monkeypatch.setenv("PRIME_PASSWORD", "hunter2")
    with new_pool(tmp_path, tiny_model) as pool:
        (config, port), wallet = daemon_config(pool), tmp_path / "wallet"
        wallet.touch(0o600)
        wallet.write_text(pool.orchestrator.secret.hex())
        command = [
            Path(sys.executable).with_name("prime-orchestrator"),
            "start",
            "--config",
            config,
            "--wallet",
            wallet,
        ]
        with subprocess.Popen(command) as writer, client_of(port) as api, ThreadPoolExecutor() as threads:
            try:
                eventually(is_ready, 120)
                first = api_child(writer.pid)
                assert "hunter2" in psutil.Process(writer.pid).environ().values()
                assert "hunter2" not in first.environ().values() and str(tmp_path) not in " ".join(first.cmdline())
                assert not any("torch" in each.path for each in first.memory_maps())

                first.kill()
                eventually(lambda: has_ended(first))
                assert api.get("/v1/pool").json()["id"] == pool.on_chain.id  # the connection waits for the next child

                writer.send_signal(signal.SIGSTOP)
                live, ready, health, nodes = threads.map(api.get, ("/healthz", "/readyz", "/v1/health", "/v1/nodes"))
                assert (live.status_code, ready.status_code, nodes.status_code) == (503, 503, 503)
                assert ready.text == health.json()["causes"][0]["text"] == line.SILENT and not health.json()["ready"]
                writer.send_signal(signal.SIGCONT)
                eventually(is_ready)
                assert api.get("/v1/nodes").json() == []
                second = api_child(writer.pid)
            finally:
                writer.kill()
        eventually(lambda: has_ended(second))
        socket.create_server(("127.0.0.1", port)).close()


def test_nothing_that_the_writer_sends_holds_its_key(pool):
    in_file, in_settings = (f"{pool.dev.url}/?key=rpc-secret-{number}" for number in range(2))
    with Chain(pool.dev.deployment.model_copy(update={"rpc_urls": (in_file,)}), [in_settings]) as pool.context.chain:
        feed = Feed(pool.context, pool.duties.watcher, pool.duties.monitor)
        sent = pickle.dumps((feed.setup(), feed.view()))
    assert pool.orchestrator.secret not in sent and pool.dev.url.encode() not in sent and b"rpc-secret" not in sent


def test_a_port_in_use_is_refused_by_name_and_a_stop_leaves_nothing(pool):
    with serve_api(pool.feed, "127.0.0.1", 0) as port, pytest.raises(PrimeError, match=f"{port}.*Change api_port"):
        serve_api(pool.feed, "127.0.0.1", port).__enter__()
    assert not [child for child in psutil.Process().children() if "prime_orchestrator.api" in child.cmdline()]
    socket.create_server(("127.0.0.1", port)).close()


def test_a_view_is_rebuilt_from_changes_that_hold_only_what_changed(pool):
    random, addresses = Random(0), [numbered("node", n) for n in range(20)]

    def node(address):
        return Node(address, address, 1, random.choice((1, 2)), NodeStatus.ACTIVE, 0, 0, 0, 0, Hardware())

    old = copy = None
    for _ in range(50):
        nodes = {address: node(address) for address in addresses[: random.randrange(20)]}
        new = replace(pool.feed.view(), nodes=nodes, present=frozenset(random.sample(addresses, 10)))
        copy, old = apply_changes(copy, pickle.loads(pickle.dumps(new.changes_since(old)))), new
        assert copy == new and list(copy.nodes) == list(nodes)
    joined = node(addresses[-1])
    again = {address: replace(each) for address, each in nodes.items()} | {joined.address: joined}
    changes = replace(new, nodes=again, present=new.present | {"new"}).changes_since(new)
    assert changes == {"nodes": {joined.address: joined}, "present": {"new"}}


def test_a_flood_shares_its_answers_and_gets_only_a_share_of_the_writer(monkeypatch):
    monkeypatch.setattr(line, "_BURST_SECONDS", 0)
    (ours, theirs), answers = socket.socketpair(), []

    def read():
        until = time.thread_time() + 0.002
        while time.thread_time() < until:
            pass
        answers.append(time.monotonic())
        return answers[-1]

    async def flood():
        asking = line.Line(theirs)

        async def ask():
            for _ in range(3):
                asked_at = time.monotonic()
                assert await asking.ask() > asked_at

        await asyncio.gather(*(ask() for _ in range(500)))

    with ThreadPoolExecutor(1) as thread, theirs:
        thread.submit(line.answer_line, ours, read)
        try:
            asyncio.run(flood())
        finally:
            theirs.shutdown(socket.SHUT_RDWR)
    assert len(answers) < 10 and answers[-1] - answers[0] >= (len(answers) - 1) * 0.002 / line._CPU_SHARE


def test_a_database_that_hangs_gets_one_read_and_holds_up_no_health_check(pool, monkeypatch):
    reads, released = [], threading.Event()

    def hang(*_):
        reads.append(1)
        released.wait(60)
        return []

    monkeypatch.setattr(run_reports, "reason_counts", hang)
    monkeypatch.setattr(server, "MAX_REPORTS", 2)
    with api_of(pool) as api, ThreadPoolExecutor() as threads, monkeypatch.context() as patch:
        patch.setattr(pool.database, "snapshot", hang)
        held = [threads.submit(api.get, f"/v1/{route}") for route in ("reasons", "status")]
        eventually(lambda: len(reads) == 2)
        assert [api.get(route).status_code for route in ("/healthz", "/readyz", "/v1/health", "/")] == [200] * 4
        refused = api.get("/v1/cases")
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "5")
        patch.setattr(server, "MAX_REPORTS", 3)
        patch.setattr(reader, "PATIENCE_SECONDS", 0.05)
        assert api.get("/v1/reasons").json() == {"detail": reader.BUSY} and len(reads) == 2
        released.set()
        assert held[0].result().json() == []


@pytest.mark.parametrize(("fault", "status"), [(OperationalError("", (), "hunter2"), 503), (KeyError("hunter2"), 500)])
def test_a_failure_shows_nothing_and_passes(pool, monkeypatch, fault, status):
    def fail(*_):
        raise fault

    with api_of(pool) as api:
        with monkeypatch.context() as patch, capture_logs() as logs:
            patch.setattr(run_reports, "reason_counts", fail)
            patch.setattr(pool.database, "snapshot", fail)
            replies = [api.get(f"/v1/{route}") for route in ("reasons", "status")]
        assert [reply.status_code for reply in replies] == [status, 503] and logs
        assert all("hunter2" not in it.text and "'none'" in it.headers["content-security-policy"] for it in replies)
        assert api.get("/v1/reasons").status_code == api.get("/v1/status").status_code == 200


def test_a_request_with_a_large_body_is_answered_and_its_connection_goes_on(pool):
    with api_of(pool) as api:
        assert api.post("/v1/status", content=bytes(4 << 20)).status_code == 405
        assert api.get("/v1/status").status_code == 200


def test_tls_is_served_beside_stalled_handshakes_and_renewed(tmp_path, tiny_model, monkeypatch):
    def ask(port, trusted):
        with client_of(port, "https", ssl.create_default_context(cadata=trusted)) as client:
            return client.get("/v1/status").json()["pool_id"]

    cert, key = make_pair(tmp_path)
    with new_pool(tmp_path, tiny_model, tls_cert=cert, tls_key=key) as pool:
        with api_process_of(pool) as api, stalled_clients(port := api.base_url.port):
            old = cert.read_text()
            assert ask(port, old) == pool.on_chain.id
            cert.unlink()
            key.unlink()
            make_pair(tmp_path)
            assert ask(port, cert.read_text()) == pool.on_chain.id
            with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
                ask(port, old)
        monkeypatch.setattr(server, "HANDSHAKE_SECONDS", 0.1)
        with api_of(pool) as api, stalled_clients(api.base_url.port) as (silent, halfway, _):
            assert silent.recv(1) == halfway.recv(1) == b""
