import pytest

from tests.support.episode_pool import EpisodePool, episode_rules


@pytest.fixture
def make_pool(clean_stage, tmp_path, database_url):
    pools = []

    def make(replayed=True, terms=None, experts=None, **options):
        stage = clean_stage(rules=episode_rules(replayed, experts), **terms or {})
        pools.append(EpisodePool(stage, tmp_path, database_url, **options))
        return pools[-1]

    yield make
    for pool in pools:
        pool.database.close()
