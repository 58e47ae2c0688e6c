import re
import time

import pytest
from selenium.common import JavascriptException

from prime_common.protocol.messages import Heartbeat, RequestJob
from prime_contracts.units import TOKEN
from prime_orchestrator.api.reports.terms import EXPLORERS
from prime_orchestrator.context import VALIDATOR_SILENCE_SECONDS
from prime_orchestrator.health.monitor import SPEED_SECONDS
from tests.orchestrator.test_health import damaged
from tests.support.api import MARKUP, add_history, api_of, new_pool, numbered, play
from tests.support.browser import chromium, resize
from tests.support.chain import new_key
from tests.support.shardcast import wait_until


class Page:
    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script

    def open(self, api, fragment=""):
        self.browser.get("about:blank")
        self.browser.get_log("browser")
        self.browser.get(f"{api.base_url}{fragment}")

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map((it) => it.innerText)", selector)

    def shows(self, selector, *parts):
        """Waits for one element that has all the parts."""
        deadline = time.monotonic() + 30
        while not any(all(part in text for part in parts) for text in self.texts(selector)):
            assert time.monotonic() < deadline, f"{selector} shows {self.texts(selector)}, in {self.texts('body')}"
            time.sleep(0.03)

    def click(self, selector):
        self.run("document.querySelector(arguments[0]).click()", selector)

    def look_up(self, text):
        box = self.browser.find_element("name", "query")
        box.clear()
        box.send_keys(text + "\n")

    def refresh_now(self):
        self.run("document.dispatchEvent(new Event('visibilitychange'))")


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield Page(browser)


@pytest.fixture(scope="module")
def scene(tmp_path_factory, tiny_model):
    with new_pool(tmp_path_factory.mktemp("pool"), tiny_model) as pool:
        scene = play(pool)
        with api_of(pool) as scene.api:
            yield scene


def short(key):
    return key.address[-4:]


def test_the_overview_shows_the_run_and_text_from_a_node_stays_text(page, scene):
    page.open(scene.api)
    page.shows(".cases tr", short(scene.cheater), "Open", "50", "Appeal by")
    page.shows("#pool", "Pool 1", "Training")
    page.shows(".tile", "Policy version", "3", "of 10 steps")
    page.shows(".tile", "Earned", "0.03 SWARM", "0.024 settled")
    page.shows(".chart", "Reward", "0.50", "step 3")
    assert len(page.texts(".chart .line")) == 4
    page.shows(".nodes tr", short(scene.gpu), "Online", "0.018", "100%", MARKUP, "80 GiB")
    page.shows(".nodes tr", short(scene.cheater), "Accused", "50%", "2 cores")
    page.shows(".verdicts li", "Fraud", "sampling-mismatch", "14.2%")
    page.shows(".epochs tr", "Epoch 1", "0.018", "Settled")
    assert page.texts("main img, td b, a[href^=http]") == [] and page.browser.title == "Pool 1 · prime-swarm"
    assert page.browser.get_log("browser") == []
    loaded = page.run("return performance.getEntriesByType('resource').map((it) => it.name)")
    assert loaded and all(url.startswith(str(scene.api.base_url)) for url in loaded)
    with pytest.raises(JavascriptException, match="TrustedHTML"):
        page.run("document.body.innerHTML = '<b></b>'")


def test_an_owner_follows_a_payment_down_to_its_verdicts(page, scene):
    page.open(scene.api)
    page.look_up(f" {scene.owner.address.lower()} ")
    page.shows(".tile", "Settled", "0.018 SWARM")
    page.shows(".tile", "Not yet settled", "0.006 SWARM")
    page.shows(".tile", "300 SWARM", "3 nodes, 1 never connected")
    page.shows(".payments tr", "Epoch 1", "0.012")
    page.click(".payments tr:last-child a")
    page.shows("dl", "0.012 SWARM", "12 tokens × 0.001", scene.owner.address)  # noqa: RUF001
    page.shows(".submissions tr", scene.first_epoch[1][-4:], "Accepted", "0.006")
    assert len(page.texts(".submissions tbody tr")) == 2
    page.click(".submissions tbody a")
    page.shows(".story", scene.first_epoch[1], "Accepted", "Trained on in step 2")

    page.open(scene.api, f"#/submission/{scene.rejected}")
    page.shows("dl", "Rejected", "sampling-mismatch", MARKUP[:-1])
    assert page.texts("main img") == []


def test_a_look_up_says_why_it_finds_nothing_and_sends_no_private_key(page, scene):
    page.open(scene.api, f"#/address/{scene.absent.address}")
    page.shows(".nodes", "never connected")
    page.look_up(new_key().address)
    page.shows("main", "Not found", "no node, owner")
    before = page.browser.current_url
    page.look_up("0x" + new_key().secret.hex())
    assert "public address" in page.run("return document.querySelector('input').validationMessage")
    assert page.browser.current_url == before


def test_a_chain_with_an_explorer_gets_links(page, scene, monkeypatch):
    monkeypatch.setitem(EXPLORERS, scene.pool.dev.deployment.chain_id, "https://explorer.invalid")
    page.open(scene.api, f"#/address/{scene.rival.address}")
    page.shows(".payments", "Settled")
    links = page.run("return [...document.querySelectorAll('main a.out')].map((it) => it.href)")
    paid = scene.api.get("/v1/epochs").json()[-1]["tx_hash"]
    assert links == [f"https://explorer.invalid/{path}" for path in (f"address/{scene.rival.address}", f"tx/{paid}")]


@pytest.fixture
def live(page, tmp_path, tiny_model):
    """A pool of its own, and a call that has the page show it as it now is."""
    with new_pool(tmp_path, tiny_model) as pool, api_of(pool) as api:
        page.open(api)

        def look():
            pool.duties.monitor.answer_afresh()
            page.refresh_now()

        yield pool, look


def tile(page, label, value):
    page.shows(".tile", f"{label}\n{value}\n")


def test_a_frozen_trainer_and_a_damaged_database_are_not_shown_as_training(page, live):
    pool, look = live
    node = pool.add_node()
    pool.accepted(node)
    pool.batch(1)
    pool.announce(1)
    pool.accepted(node)
    look()
    page.shows("#pool .pill.good", "Training")
    last_step = page.browser.execute_async_script(
        "import('./dashboard/format.js').then((it) => arguments[1](it.time(arguments[0])))",
        pool.duties.monitor.answer().last_step_at,
    )
    pool.ahead_seconds = pool.settings.stall_seconds + 1
    look()
    page.shows("#pool .pill.bad", "Stalled")
    page.shows("#notices", "no step since", "waiting for the trainer")
    page.shows(".tile", "Policy version", f"Last step {last_step}")
    with damaged(pool, "submissions"):
        look()
        page.shows("#pool .pill.bad", "Unknown")
        page.shows(".notice.bad", "cannot read its database", "restore a backup")
    pool.batch(2)
    pool.announce(2)
    look()
    page.shows("#pool .pill.good", "Training")
    assert page.texts(".notice") == []


def test_only_peers_that_are_heard_and_may_take_part_count_as_online(page, live, silence):
    (pool, look), owner = live, live[0].dev.funded_key()
    dev, (awake, frozen) = pool.dev, pool.validators
    _, slashed, banned, departed = nodes = [pool.add_node(owner) for _ in range(4)]

    def hear(*validators):
        pool.duties.read_chain()
        for node in nodes:
            pool.call(node, Heartbeat())
        for validator in validators:
            pool.call(validator, RequestJob(pulses=True))
        look()

    hear(awake, frozen)
    tile(page, "Nodes online", 4)
    tile(page, "Validators online", 2)
    dev.chain.accuse(awake, dev.accusation(pool.on_chain, slashed, pool.validators))
    dev.advance(dev.chain.parameters().appeal_window + 1)
    pool.follow_cases()
    pool.order("ban", banned.address)
    dev.chain.leave(owner, departed.address)
    silence(VALIDATOR_SILENCE_SECONDS + 1)
    hear(awake)
    tile(page, "Nodes online", 1)
    tile(page, "Validators online", 1)
    for node, word in zip(nodes, ("Online", "Slashed", "Banned", "Leaving"), strict=True):
        page.shows(".nodes tr", short(node), word)


def test_a_backlog_that_the_trainer_takes_in_is_not_shown_as_verification(page, live):
    pool, look = live
    node = pool.add_node()
    pool.accepted(node)
    pool.accepted(node)
    look()
    wait_until(lambda: re.search(r"Verified tokens/s\s+[\d.]*[1-9]", "".join(page.texts(".tile"))))
    pool.ahead_seconds = SPEED_SECONDS + 1
    for step in (1, 2):
        pool.batch(step)
        pool.announce(step)
    look()
    page.shows(".chart", "Trainer's intake", "step 2")
    tile(page, "Verified tokens/s", 0)
    assert not any("Verified" in text for text in page.texts(".chart"))


def test_a_pool_from_empty_and_paused_to_a_thousand_nodes_on_a_phone_and_offline(page, tmp_path, tiny_model):
    resize(page.browser, 360, 740)
    with new_pool(tmp_path, tiny_model) as pool:
        pool.context.mode = "paused"
        with api_of(pool) as api:
            page.open(api)
            for part, text in {
                "cases": "No cases",
                "nodes": "No node has",
                "chart": "No steps",
                "epochs": "Nothing",
            }.items():
                page.shows(f".{part}", text)
            page.shows("#notices", "has paused the run")

            pool.context.mode = "running"
            pool.dev.chain.fund_pool(pool.operator, pool.on_chain.id, 5000 * TOKEN)  # the history earns 3,000
            pool.duties.read_chain()
            add_history(pool, 1000, range(1, 3), 10, steps_per_epoch=2)
            pool.context.nodes.hear(numbered("node", 0))
            pool.duties.monitor.observe()
            page.refresh_now()
            page.shows(".nodes", numbered("node", 999)[-4:], "10 of 1,000")
            page.click(".nodes .pager button:last-child")
            page.shows(".nodes", numbered("node", 989)[-4:], "20 of 1,000")
            page.click(".nodes th[aria-sort] button")
            page.shows(".nodes tbody tr:first-child", numbered("node", 0)[-4:])
            assert len(page.texts(".nodes tbody tr")) == 10 and page.texts(".notice") == []
            assert page.run("return document.documentElement.scrollWidth") == 360
        page.refresh_now()
        page.shows("#notices", "does not answer", "These figures are from")
        page.shows(".nodes", "of 1,000")
        with api_of(pool, api.base_url.port):
            page.shows("#pool", "Training")  # by its own timer
    resize(page.browser, 1360, 900)
