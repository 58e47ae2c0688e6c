import pytest

from prime_contracts.deploy import PUBLIC_PARAMETERS
from tests.support.api import MARKUP, api_of, new_pool, play
from tests.support.browser import Page, chromium


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield Page(browser)


@pytest.fixture(scope="module")
def played(tmp_path_factory, tiny_model):
    """After `play`, one more node has lost an appeal, and one more owner is banned."""
    with new_pool(tmp_path_factory.mktemp("pool"), tiny_model, parameters=PUBLIC_PARAMETERS) as pool:
        scene, dev = play(pool), pool.dev
        scene.loser, scene.banned = dev.funded_key(), dev.funded_key()
        scene.lost, scene.barred = pool.add_node(scene.loser), pool.add_node(scene.banned)
        dev.chain.accuse(pool.validators[0], dev.accusation(pool.on_chain, scene.lost, pool.validators))
        dev.chain.appeal(scene.loser, 2)
        supply = dev.chain.token_supply()
        dev.chain.rule(dev.admin, 2, True)
        scene.burned = supply - dev.chain.token_supply()
        pool.order("ban", scene.banned.address, f"Floods the queue. {MARKUP[:-1]}")
        pool.duties.read_chain()
        scene.pages = [
            *("#/", "#/join", "#/epoch/1", f"#/payment/{scene.owner.address}/1", f"#/submission/{scene.fraud}"),
            *("#/runs", "#/run/1", f"#/address/{pool.validators[0].address}"),
            *(f"#/address/{it.address}" for it in (scene.owner, scene.rival, scene.cpu, scene.banned)),
        ]
        with api_of(pool) as scene.api:
            yield scene


@pytest.fixture
def scene(played):
    """However long the earlier tests took, the chain has just been read and the validators heard."""
    played.pool.duties.read_chain()
    for validator in played.pool.validators:
        played.pool.context.validators.hear(validator.address)
    played.pool.duties.monitor.observe()
    return played
