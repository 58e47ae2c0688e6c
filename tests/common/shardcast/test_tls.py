import json
import socket
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

from prime_common.errors import PrimeError
from prime_common.runtime.tls import server_tls
from prime_common.shardcast import Client, serve
from prime_common.shardcast.cli import app
from prime_common.shardcast.serving import admission
from prime_common.shardcast.serving import server as server_module
from tests.support.shardcast import COMMAND, PUBLISHER, Run, files_of, free_port, listening, relay_process
from tests.support.tls import make_pair, stalled_clients
from tests.support.waiting import eventually


def test_weights_pass_from_an_origin_through_a_relay_over_tls(tmp_path, monkeypatch):
    run, port, options = Run(tmp_path, words=3_000_000), free_port(), {}
    run.step()
    for name in ("first", "second"):
        options[name] = ["--tls-cert", f"{tmp_path}/{name}.pem", "--tls-key", f"{tmp_path}/{name}.key"]
        assert CliRunner().invoke(app, ["make-cert", "127.0.0.1", *options[name]]).exit_code == 0
    (tmp_path / "both").write_text((tmp_path / "first.pem").read_text() + (tmp_path / "second.pem").read_text())
    monkeypatch.setenv("PRIME_TLS_CA", str(tmp_path / "both"))
    with (
        listening([*COMMAND, "serve", "--store", run.store.path, "--port", port, *options["first"]], port),
        relay_process(tmp_path / "relay", f"https://127.0.0.1:{port}", *options["second"]) as relay,
    ):
        fetch = ["fetch", "--from", relay.url.replace("http", "https"), "--into", tmp_path / "cache", "--json"]
        eventually((tmp_path / "relay/versions/0/manifest.json").exists)
        printed = subprocess.check_output([*COMMAND, *fetch, "--publisher", PUBLISHER.address])
    assert files_of(Path(json.loads(printed)["path"])) == run.files[0]


@pytest.fixture
def secure_origin(run, tmp_path, monkeypatch):
    cert, key = make_pair(tmp_path)
    monkeypatch.setenv("PRIME_TLS_CA", str(cert))
    monkeypatch.setattr(admission, "MAX_CONNECTIONS", 16)
    run.step()
    with serve(run.store.path, tls=server_tls(cert, key)) as server:
        yield server


def test_a_stalled_handshake_blocks_nobody_and_is_dropped(run, tmp_path, secure_origin, monkeypatch):
    with (
        stalled_clients(secure_origin.port),
        Client(tmp_path / "cache", [secure_origin.url], PUBLISHER.address) as client,
    ):
        assert run.cost(client, 0, wait_seconds=0) > 0
    monkeypatch.setattr(server_module, "HANDSHAKE_SECONDS", 0.1)
    with stalled_clients(secure_origin.port) as (silent, halfway, _):
        silent.settimeout(5)
        assert silent.recv(1) == halfway.recv(1) == b""


def test_a_full_server_turns_clients_away_without_waiting_for_their_handshake(secure_origin):
    held = [socket.create_connection(("127.0.0.1", secure_origin.port), timeout=5) for _ in range(18)]
    assert held[-1].recv(1) == b""
    for connection in held:
        connection.close()


def test_a_client_refuses_to_start_with_a_trust_file_that_it_cannot_read(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIME_TLS_CA", str(tmp_path / "missing"))
    with pytest.raises(PrimeError, match=r"PRIME_TLS_CA's file .* cannot be read"):
        Client(tmp_path / "cache", [], PUBLISHER.address)
