import shutil
from contextlib import closing

import pytest

from prime_common.protocol.signing import Key
from prime_common.shardcast import Client, Store, Unavailable, serve
from prime_common.shardcast.fetching.sources import Sources
from prime_common.shardcast.publishing.copying import follow_store
from tests.support.shardcast import PUBLISHER, Run


def follow(store, origin, publisher=PUBLISHER):
    with serve(origin.path) as server, closing(Sources()) as sources:
        sources.use([server.url])
        follow_store(store, sources, publisher.address, (first := []).append)
    return first[0] if first else None


@pytest.fixture
def runs(tmp_path):
    """Two publishers with versions 0 to 2 in common."""
    pool, island = Run(tmp_path / "pool"), Run(tmp_path / "island", seed=1)
    pool.publish()
    pool.step(2, full_every=4)
    shutil.copytree(pool.store.path, island.store.path)
    return pool, island


@pytest.mark.parametrize(("own_steps", "pool_steps", "first"), [(0, 1, 3), (0, 4, 4), (1, 1, 3), (3, 1, 3), (1, 7, 8)])
def test_a_store_that_is_behind_or_has_forked_can_publish_the_next_version(
    runs, tmp_path, own_steps, pool_steps, first
):
    pool, island = runs
    for _ in range(own_steps):
        island.step()
    newest = pool.step(pool_steps, full_every=4)
    assert follow(island.store, pool.store) == first
    assert island.store.newest() == newest
    pool.store = island.store
    assert pool.step().delta
    with serve(island.store.path) as server, Client(tmp_path / "cache", [server.url], PUBLISHER.address) as client:
        assert pool.cost(client, newest.version + 1)


def test_a_store_that_is_ahead_keeps_its_versions(runs, tmp_path):
    pool, island = runs
    newest = island.step(3, full_every=4)
    assert follow(island.store, pool.store) is None
    island.store.prune(1)
    assert follow(island.store, pool.store) is None
    assert follow(island.store, Store(tmp_path / "empty")) is None
    assert island.store.newest() == newest


def test_nothing_is_dropped_for_a_version_that_another_key_signed(runs):
    pool, island = runs
    pool.step()
    with pytest.raises(Unavailable, match="not signed by the publisher"):
        follow(island.store, pool.store, Key(b"\1" * 32))
    assert island.store.versions() == [0, 1, 2]
