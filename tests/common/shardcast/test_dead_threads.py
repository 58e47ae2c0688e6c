"""A program that uses SHARDCAST as a library gets an error, and is not ended."""

import queue
import threading

import pytest

from prime_common.errors import PrimeError
from prime_common.shardcast import relay, serve
from prime_common.shardcast.fetching import sources
from prime_common.shardcast.serving import mirror, server
from tests.support.shardcast import PUBLISHER


def bug(*_):
    raise ZeroDivisionError


@pytest.fixture
def deaths(monkeypatch):
    deaths = queue.SimpleQueue()
    monkeypatch.setattr(threading, "excepthook", lambda death: deaths.put(death.thread))
    return deaths


def test_a_server_whose_thread_died_raises_when_its_block_ends(tmp_path, monkeypatch, deaths):
    monkeypatch.setattr(server.StoreServer, "service_actions", bug)
    with pytest.raises(PrimeError, match="shardcast-server died"), serve(tmp_path):
        deaths.get(timeout=60).join()


def test_a_relay_whose_thread_died_raises_when_its_block_ends(tmp_path, origin, monkeypatch, deaths):
    monkeypatch.setattr(mirror.Mirror, "_prune", bug)
    with (
        pytest.raises(PrimeError, match="shardcast-mirror died"),
        relay(tmp_path / "relay", [origin.url], PUBLISHER.address),
    ):
        deaths.get(timeout=60).join()


def test_a_fault_on_a_clients_thread_reaches_its_caller(client, monkeypatch):
    monkeypatch.setattr(sources.Sources, "ask", bug)
    with pytest.raises(ZeroDivisionError):
        client.fetch_newest()
