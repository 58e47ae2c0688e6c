"""What each page shows of one pool's history."""

import re

import pytest
from selenium.common import JavascriptException

from prime_common.protocol.reasons import Reason
from prime_contracts.units import TOKEN
from prime_orchestrator.api.reports.terms import EXPLORERS
from tests.support.api import MARKUP
from tests.support.browser import PHONE
from tests.support.chain import new_key
from tests.support.dashboard import short


def test_the_overview_shows_the_run_and_text_from_a_node_stays_text(page, scene):
    page.open(scene.api)
    page.shows(".cases tr", short(scene.cheater), "Open", "50", "Appeal by")
    page.shows("#pool", "Pool 1", "Training")
    page.shows(".tile", "Policy version", "3", "of 10 steps")
    page.shows(".tile", "Earned", "0.03 SWARM")
    page.shows(".tile", "Settled on chain", "0.024 SWARM", "0.006 waits")
    page.shows(".chart", "Reward", "0.50", "step 3")
    assert len(page.texts(".chart .line")) == 4
    page.shows(".nodes tr", short(scene.gpu), "Online", "0.018", "100%", "2 × ", MARKUP, "80 GiB each")  # noqa: RUF001
    page.shows(".nodes tr", short(scene.cheater), "Accused", "50%", "2 cores")
    page.shows(".verdicts li", "Fraud", "tokens do not fit", "14.2%")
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
    page.shows(".tile", "300 SWARM", "3 nodes")
    page.shows(".payments tr", "Epoch 1", "0.012")
    page.click(".payments tr:last-child a")
    page.shows("dl", "0.012 SWARM", "12 tokens", scene.owner.address)
    page.shows(".submissions tr", scene.first_epoch[1][-4:], "Accepted", "0.006")
    assert len(page.texts(".submissions tbody tr")) == 2
    page.click(".submissions tbody a")
    page.shows("main", scene.first_epoch[1], "Accepted", "Trained on in step 2")

    page.open(scene.api, f"#/submission/{scene.rejected}")
    page.shows("dl", "Rejected", "tokens do not fit", MARKUP[:-1])
    assert page.texts("main img") == []


def test_a_look_up_sends_no_private_key(page, scene):
    page.open(scene.api)
    before = page.browser.current_url
    page.look_up("0x" + new_key().secret.hex())
    assert "public address" in page.run("return document.querySelector('input').validationMessage")
    assert page.browser.current_url == before


def test_a_chain_with_an_explorer_gets_links(page, scene, monkeypatch):
    monkeypatch.setitem(EXPLORERS, scene.pool.dev.deployment.chain_id, "https://explorer.invalid")
    page.open(scene.api, f"#/address/{scene.rival.address}")
    page.loads()
    links = page.run("return [...document.querySelectorAll('a.out')].map((it) => it.href)")
    paid, it = scene.api.get("/v1/epochs").json()[-1]["tx_hash"], scene.pool.dev.deployment
    in_footer = (scene.pool.operator.address, it.token, it.registry, it.staking, it.rewards)
    paths = (f"address/{scene.rival.address}", f"tx/{paid}", *(f"address/{address}" for address in in_footer))
    assert links == [f"https://explorer.invalid/{path}" for path in paths]


def test_each_node_has_its_reliability_and_one_that_never_connected_has_a_row(page, scene):
    page.open(scene.api, f"#/address/{scene.owner.address}")
    page.loads()
    gpu, _, absent = page.rows(".nodes")
    speed = scene.pool.summary(scene.gpu).tokens_per_second
    shown = float(gpu["Tokens/s"].replace("K", "e3").replace("M", "e6"))  # the speed is this machine's
    assert (gpu["Returned"], shown) == ("100%", pytest.approx(speed, rel=0.01))
    assert float(gpu["Uptime"].removesuffix("%")) > 90
    assert absent["Node"].endswith(short(scene.absent))
    assert (absent["State"], absent["Stake"], absent["Uptime"]) == ("Never connected", "100", "\N{EN DASH}")
    page.shows(".notice", "1 node staked, but never connected", "prime-worker check")


def test_a_lost_appeal_shows_what_the_chain_burned(page, scene):
    page.open(scene.api, f"#/address/{scene.loser.address}")
    page.loads()
    (case,) = page.rows(".cases")
    assert (case["State"], int(case["Burned"]) * TOKEN, scene.burned) == ("Appeal lost", scene.burned, 60 * TOKEN)
    page.shows(".tile", "Stake", f"{scene.pool.dev.chain.node(scene.lost.address).stake // TOKEN} SWARM")
    assert page.texts(".notice.case") == []


def test_a_banned_owner_and_its_node_are_told_why(page, scene):
    for key in (scene.banned, scene.barred):
        page.open(scene.api, f"#/address/{key.address}")
        page.shows(".notice.ban", "has banned", f"Floods the queue. {MARKUP[:-1]}", "untouched")
        page.shows(".nodes tr", "Banned", "Floods the queue.")
        assert page.texts("main img") == []


def test_a_validator_and_the_operator_are_found(page, scene):
    page.open(scene.api, f"#/address/{scene.pool.validators[0].address}")
    page.shows(".title", "Validator")
    page.shows(".tile", "Bond", "100 SWARM")
    page.shows(".cases tr", "Case 1", "Open")
    page.look_up(scene.pool.operator.address)
    page.shows("main", "This address is the pool's operator")


def test_every_missing_thing_says_what_is_missing(page, scene):
    page.open(scene.api)
    for fragment, words in {
        "#/epoch/99": ("No such epoch", "no epoch 99", "newest is epoch 2"),
        "#/run/2": ("No such run", "no run 2", "newest is run 1"),
        "#/epoch/0": ("No such epoch", "no epoch 0"),
        f"#/payment/{scene.owner.address}/99": ("No such payment", "no epoch 99"),
        f"#/payment/{scene.rival.address}/2": ("No such payment", f"Epoch 2 has no payment to {scene.rival.address}"),
        f"#/submission/0x{'0' * 64}": ("No such submission", "no submission with that hash"),
        "#/address/0x12": ("No such page", "cut short"),
    }.items():
        page.go(fragment)
        page.shows(".missing", *words)
        assert "settled yet" not in page.texts("main")[0]


def test_every_reason_has_words_of_its_own(page, scene):
    page.open(scene.api)
    script = "import('./dashboard/words.js').then((it) => arguments[1](arguments[0].map(it.reason)))"
    *known, later = page.browser.execute_async_script(script, [*Reason, "a-later-reason"])
    assert later == "A later reason" and len(set(known)) == len(Reason)
    assert [code for code, words in zip(Reason, known, strict=True) if words.lower() == code.replace("-", " ")] == []


def test_every_page_fits_a_phone_and_has_no_code_and_no_time_without_its_zone(page, scene):
    out_of_sight = """
        const sticksOut = (it) => it.getBoundingClientRect().right > arguments[0] + 0.5;
        return [...document.querySelectorAll("body *")].filter(sticksOut).map((it) => it.outerHTML.slice(0, 200))
    """
    zones = []
    page.browser.execute_cdp_cmd("Emulation.setTimezoneOverride", {"timezoneId": "Asia/Tokyo"})
    with page.on_a_phone():
        page.open(scene.api, "#/none")
        for fragment in scene.pages:
            page.go(fragment)
            assert page.run(out_of_sight, PHONE[0]) == [] and page.texts(".status.failed") == [], fragment
            (text,) = page.texts("body")
            assert not re.search(r"\w-mismatch|undefined|null|NaN|\[object", text), text
            zones += re.findall(r"\d\d:\d\d:\d\d\s?(\S{0,5})", text)
    page.browser.execute_cdp_cmd("Emulation.setTimezoneOverride", {"timezoneId": ""})
    assert len(zones) > 10 and set(zones) == {"GMT+9"}
