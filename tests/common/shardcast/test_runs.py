"""A pool's origin lists a store for each run, and relays follow them."""

import pytest

from prime_common.protocol.leases import run_url
from prime_common.shardcast import Client, Store, Unavailable, fetch_document, relay
from tests.support.chain import make_rules, new_key
from tests.support.shardcast import Run, files_of
from tests.support.waiting import eventually


class PoolRun:
    def __init__(self, tmp_path, number):
        self.run, self.publisher = Run(tmp_path / f"run-{number}", seed=number), new_key()
        self.cache, self.pool = tmp_path / f"cache-{number}", Store(tmp_path / "origin")
        self.manifest = self.run.store.publish(self.run.model, self.publisher)
        self.name = self.pool.put_document(make_rules(publisher=self.publisher.address).encode())
        self.pool.add_run(self.name, self.run.store.path)

    def fetch(self, server, wait_seconds=20):
        with Client(self.cache, [run_url(server.url, self.name)], self.publisher.address) as client:
            assert files_of(client.fetch(0, self.manifest.content_hash, wait_seconds)) == files_of(self.run.model)


def test_relays_carry_on_into_a_run_with_another_publisher_and_drop_the_one_before(origin, tmp_path):
    first = PoolRun(tmp_path, 1)
    with relay(tmp_path / "trunk", [origin.url]) as trunk, relay(tmp_path / "leaf", [trunk.url]) as leaf:
        eventually(lambda: Store(tmp_path / "leaf").runs() == [first.name])
        second = PoolRun(tmp_path, 2)
        second.fetch(leaf)
        first.fetch(leaf)
        first.pool.drop_run(first.name)
        eventually(lambda: Store(tmp_path / "leaf").runs() == [second.name])
        assert fetch_document([leaf.url], first.name)
    assert first.run.store.versions() == [0]
    second.cache = tmp_path / "again"
    with relay(tmp_path / "leaf", [trunk.url]) as leaf:  # whose upstream is now down
        second.fetch(leaf)


def test_a_relay_that_is_given_a_publisher_mirrors_no_other(origin, tmp_path):
    first, second = PoolRun(tmp_path, 1), PoolRun(tmp_path, 2)
    with relay(tmp_path / "relay", [origin.url], first.publisher.address) as server:
        first.fetch(server)
        with pytest.raises(Unavailable):
            second.fetch(server, 0)
    assert Store(tmp_path / "relay").runs() == [first.name]


def test_a_runs_link_holds_when_the_operators_folder_moves(tmp_path):
    name = PoolRun(tmp_path / "here", 1).name
    (tmp_path / "here").rename(tmp_path / "there")
    assert Store(tmp_path / "there/origin/runs" / name).versions() == [0]
