import json
import re
import shlex
import subprocess
from dataclasses import replace
from datetime import datetime

import pytest
from selenium.common import JavascriptException
from typer.testing import CliRunner

from prime_common.protocol.merkle import Shares
from prime_common.protocol.messages import Evaluation, Heartbeat, ReportEvaluation, RequestJob
from prime_common.protocol.reasons import Reason
from prime_common.runtime.wallets import load_wallet
from prime_contracts.cli import app as contracts_app
from prime_contracts.deploy import PUBLIC_PARAMETERS
from prime_contracts.records import PoolStatus, Requirements
from prime_contracts.units import TOKEN
from prime_devnet.chain import give_gas
from prime_node.cli import app as worker_app
from prime_orchestrator.api.reports.terms import EXPLORERS
from prime_orchestrator.context import VALIDATOR_SILENCE_SECONDS
from prime_orchestrator.health.monitor import SPEED_SECONDS
from tests.orchestrator.test_health import damaged
from tests.orchestrator.test_runs import go_on
from tests.support.api import MARKUP, add_history, api_of, new_pool, numbered, play
from tests.support.browser import PHONE, Page, chromium
from tests.support.chain import new_key
from tests.support.restoring import settle
from tests.support.shardcast import wait_until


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


def short(key):
    return key.address[-4:]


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
    assert (gpu["Returned"], float(gpu["Tokens/s"])) == ("100%", pytest.approx(speed, rel=0.01))
    assert float(gpu["Uptime"].removesuffix("%")) > 90
    assert absent["Node"].endswith(short(scene.absent))
    assert (absent["State"], absent["Stake"], absent["Uptime"]) == ("Never connected", "100", "\N{EN DASH}")
    page.shows(".notice", "1 node staked, but never connected", "prime-worker check")


def run_copied(command, folder, monkeypatch, *more):
    """Runs it as the real program would, in a folder that has wallet.json or will."""
    monkeypatch.chdir(folder)
    program, *arguments = shlex.split(command)
    app = {"prime-worker": worker_app, "prime-contracts": contracts_app}[program]
    environment = {"PRIME_STATE_DIR": str(folder / "state")}
    return CliRunner().invoke(app, [*arguments, *more], env=environment, catch_exceptions=False)


def test_a_newcomer_on_a_phone_gets_from_an_unstaked_address_to_commands_that_work(page, scene, tmp_path, monkeypatch):
    with page.on_a_phone():
        page.open(scene.api)
        page.shows(".offer", "1,000 SWARM", "million", "100 SWARM", "burns 50%")
        assert page.run("return document.querySelector('.offer .primary').getBoundingClientRect().bottom") < PHONE[1]
        page.look_up(new_key().address)
        page.shows("main", "No stake in this pool", "Join this pool")
        page.click(".offer .primary")
        page.shows(".terms", "0.001 SWARM for each accepted token")
        page.shows(".terms", "What you need", "CPU", "PyTorch")
        page.shows(".terms", "100 SWARM for each node", "50 SWARM is burned if 2 validators", "burns 10 SWARM more")
        page.browser.execute_cdp_cmd("Browser.grantPermissions", {"permissions": ["clipboardReadWrite"]})
        page.browser.find_elements("css selector", ".command button")[-1].click()
        page.shows(".command button", "Copied")
        copied = page.browser.execute_async_script("navigator.clipboard.readText().then(arguments[0])")
    new, faucet, check, start = page.texts(".command code")
    file_url = page.run("return document.querySelector('a[download]').href")
    assert copied == start == f"prime-worker start --pool 1 --wallet wallet.json --deployment {file_url}"
    assert check == start.replace("start", "check")
    assert scene.api.get(file_url).json() == json.loads(scene.pool.dev.deployment_path.read_text())

    assert run_copied(new, tmp_path, monkeypatch).exit_code == 0
    owner = load_wallet(tmp_path / "wallet.json").address
    give_gas(scene.pool.dev.url, owner)
    assert run_copied(faucet, tmp_path, monkeypatch).exit_code == 0
    page.shows(".steps", f"faucet gives {scene.pool.dev.chain.token_balance(owner) // TOKEN:,} SWARM")


def test_a_gpu_pool_says_what_it_needs_and_a_paused_one_warns_a_newcomer(page, scene, monkeypatch):
    pool, members = scene.pool, scene.pool.context.members
    needs = Requirements(gpu_count=2, gpu_memory_mib=24576, disk_gib=500)
    on_chain = replace(members.view.pool, requirements=needs, status=PoolStatus.PAUSED)
    model = pool.rules.model.model_copy(update={"name": f"$(id) {MARKUP}"})
    rules = pool.rules.model_copy(update={"model": model, "device_classes": ("cpu", "cuda"), "engines": ("vllm",)})
    terms = {"rules": rules, "memory_bytes": {"cuda": 70 * 2**30}, "arbiter": pool.operator.address}
    monkeypatch.setattr(members, "view", replace(members.view, pool=on_chain))
    monkeypatch.setattr(pool.feed, "terms", replace(pool.feed.terms, **terms))
    page.open(scene.api, "#/join")
    page.shows(
        ".terms", "NVIDIA GPU", "About 70 GiB of GPU memory", "2 GPUs, 24 GiB on each GPU, 500 GiB of disk", "vLLM"
    )
    page.shows(".terms", model.name)
    page.shows(".terms", "It is the operator")
    page.shows("main .notice", "would earn nothing", "It is paused", "stays locked")
    assert page.texts("main img") == [] and "$" not in "".join(page.texts(".command"))


def test_a_link_cannot_put_a_command_of_its_own_into_one_to_copy(page, scene):
    page.open(scene.api)
    page.loads()
    script = """
        history.replaceState(null, "", arguments[0]);
        import("/dashboard/commands.js").then((it) => arguments[1](it.command(it.ownerFlags()).firstChild.textContent))
    """
    path = "/a'$(echo)';echo&b/"  # a proxy may serve the page under any path
    words = page.browser.execute_async_script(script, path)
    origin = page.run("return location.origin")
    printed = subprocess.run(["sh", "-c", f"printf '%s\\n' {words}"], capture_output=True, text=True, check=True)
    assert printed.stdout.splitlines()[2:] == ["--deployment", f"{origin}{path}deployment.json"]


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


# The network between the page and the API, for the routes that a test names.
FAULTY_NETWORK = """
    const fetchForReal = fetch;
    window.faults = {};
    window.fetch = async (url, options) => {
        const fault = faults[new URL(url, location.href).pathname.split("/")[2]];
        if (fault === "drop") throw new TypeError("Failed to fetch");
        if (fault === "proxy") return new Response("<h1>Bad gateway</h1>", {status: 502});
        if (fault === "hold") await new Promise((resolve) => (window.release = resolve));
        return fetchForReal(url, options);
    };
"""


def open_with_faults(page, scene, fragment, **faults):
    page.open(scene.api, "#/none")
    page.shows("#pool", "Pool 1", "Training")
    page.until("return performance.getEntriesByName(new URL('v1/status?', location).href).length")  # the round's last
    page.run(f"{FAULTY_NETWORK}; window.faults = arguments[0]; location.hash = arguments[1]", faults, fragment)


def test_a_part_that_fails_fails_alone_and_comes_back(page, scene):
    def only_these_fail(cause, *parts):
        page.shows(".status.failed", parts[-1], cause)
        page.loads()
        assert [re.match(r"Could not load (.*?)\.", it)[1] for it in page.texts(".status.failed")] == list(parts)
        assert "Training" in page.texts("#pool")[0] and page.texts(".offline, #notices .bad") == []

    others = ("status", "shares", "reasons", "validators", "cases")
    open_with_faults(page, scene, "#/", **dict.fromkeys(("terms", "curve", "pool", "nodes", "epochs"), "drop"))
    only_these_fail("No answer came", "the pool's terms", "the curves", "the pool's funds", "the nodes", "the epochs")
    page.shows(".cases tr", "Case 1")
    open_with_faults(page, scene, "#/", **dict.fromkeys(others, "proxy"))
    lists = ("the shares", "the verdicts", "the validators", "the cases")
    only_these_fail("HTTP 502", "the open cases", "the run's progress", *lists)
    page.run("window.faults = {health: 'drop', nodes: 'proxy'}")
    page.refresh_now()
    page.shows(".nodes", short(scene.gpu), "HTTP 502", "These figures are from")
    page.shows("#notices", "Could not load the run's state")
    page.until("return document.querySelectorAll('.status.failed').length === 1 && !document.querySelector('.offline')")
    page.run("window.faults = {}")
    page.refresh_now()
    page.until("return !document.querySelector('.status.failed, #notices .notice')")


def test_a_slow_part_holds_up_no_other_and_a_slow_page_says_what_it_waits_for(page, scene):
    open_with_faults(page, scene, "#/", curve="hold", addresses="hold")
    page.shows(".cases tr", "Case 1")
    page.shows(".status", "the curves")
    assert page.texts(".chart") == []
    page.run("release()")
    page.shows(".chart", "Reward")
    page.look_up(scene.owner.address)
    page.shows("main", "Still waiting for the address")
    page.run("window.faults = {}; release()")
    page.shows(".tile", "Settled", "0.018 SWARM")


def test_an_open_case_has_a_banner_whose_command_appeals(page, scene, tmp_path, monkeypatch):
    """The last to use the scene, which it changes."""
    with page.on_a_phone():
        page.open(scene.api)
        page.shows(".notice.case", "Case 1 is open", short(scene.cheater), "Appeal by")
        page.click(".notice.case > a:last-child")
        page.shows(".notice.case", "50 SWARM is burned", "A lost appeal burns 60 SWARM", " left")
        box = page.run("return document.querySelector('.deadline').getBoundingClientRect().toJSON()")
        assert box["top"] > 0 and box["right"] <= PHONE[0] and box["bottom"] <= PHONE[1]
    deadline = datetime.fromtimestamp(scene.pool.dev.chain.case(1).deadline).astimezone()
    page.shows(".deadline", f"{deadline:%b} {deadline.day}, {deadline:%Y, %H:%M:%S}")
    (tmp_path / "wallet.json").write_text(scene.rival.secret.hex())
    result = run_copied(*page.texts(".command code"), tmp_path, monkeypatch)
    assert result.exit_code == 0, result.output
    scene.pool.duties.watcher.read_cases()
    page.refresh_now()
    page.shows(".notice.case", "Case 1 is appealed", "Ruling by", "60 SWARM is burned")
    assert page.texts(".command") == []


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
    with page.on_a_phone(), new_pool(tmp_path, tiny_model) as pool:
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
            page.shows(".offer", "would earn nothing", "It is paused")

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


def test_each_run_shows_its_shares_as_the_chain_records_them(page, tmp_path, tiny_model, monkeypatch):
    with new_pool(tmp_path, tiny_model, stewarded=True, run={"steps": 1, "groups_per_step": 3}) as pool:
        first, second = pool.dev.funded_key(), pool.dev.funded_key()
        nodes = [pool.add_node(owner) for owner in (first, first, second)]
        for node in nodes:
            pool.accepted(node)
        pool.batch(1)
        pool.announce(1)
        evaluation = Evaluation(problems=1, accuracy=1, lenient_accuracy=1)
        pool.call(pool.trainer, ReportEvaluation(stage="after", version=1, evaluation=evaluation))
        settle(pool)
        pool.duties.record_outcome()
        go_on(pool, price_per_token=3 * pool.rules.price_per_token)
        pool.accepted(nodes[2])
        with api_of(pool) as api:
            page.open(api, "#/runs")
            page.loads()
            assert [(it["Run"], it["Price"], it["Tokens"], it["Earned"]) for it in page.rows(".runs")] == [
                ("Run 2", "3,000", "6", "0.018"),
                ("Run 1", "1,000", "18", "0.018"),
            ]
            page.shows(".charter", "At least 0.0005 SWARM", "Burns 50%", "8 completions of 256 tokens", "stolen key")
            page.go("#/run/1")
            assert [(it["Owner"][-4:], it["Share"], it["Tokens"]) for it in page.rows(".shares")] == [
                (short(first), "66.6%", "12"),
                (short(second), "33.3%", "6"),
            ]
            record, _ = pool.dev.chain.runs(pool.on_chain.id)
            recorded = Shares.decode(pool.origin.document(record.shares_hash)).tokens
            assert {it["owner"]: it["tokens"] for it in api.get("/v1/shares?run=1").json()} == recorded
            page.shows(".record", record.model_hash, record.shares_root, "18", "prime-contracts pool share")
            (tmp_path / "shares.json").write_bytes(pool.origin.document(record.shares_hash))  # the pool has no relay
            checked = run_copied(*page.texts(".command code"), tmp_path, monkeypatch, "--shares", "shares.json")
            assert checked.exit_code == 0 and "12 of 18 tokens" in checked.output and page.texts(".danger") == []
            page.go(f"#/address/{second.address}")
            assert [(it["Run"], it["Share"], it["Earned"]) for it in page.rows(".shares")] == [
                ("Run 2", "100%", "0.018"),
                ("Run 1", "33.3%", "0.006"),
            ]
            page.shows(".tile", "Earned", "0.024 SWARM")
            page.shows(".tile", "Settled", "0.006 SWARM")


def test_back_returns_to_the_same_page_of_every_list(page, tmp_path, tiny_model):
    owner = numbered("owner", 0)
    with new_pool(tmp_path, tiny_model) as pool, api_of(pool) as api:
        add_history(pool, 100, range(1, 8), 600, steps_per_epoch=1)
        page.open(api, "#/none")
        for fragment, name, sorted_by in (
            (f"#/payment/{owner}/1", "submissions", None),
            (f"#/address/{owner}", "submissions", None),
            (f"#/address/{owner}", "payments", None),
            ("#/epoch/1", "payments", None),
            ("#/", "epochs", None),
            ("#/", "shares", None),
            ("#/", "nodes", "th[aria-sort] button"),
        ):
            page.go("#/join")
            page.go(fragment)
            rows = f".{name} tbody td:first-child"
            for button in filter(None, (sorted_by, ".pager button:last-child")):
                before = page.texts(rows)
                page.click(f".{name} {button}")
                wait_until(lambda: page.texts(rows) != before)  # noqa: B023
            page.run("document.querySelector(arguments[0]).scrollIntoView()", rows)
            second, scrolled = page.texts(rows), page.run("return scrollY")
            page.click(f"{rows} a")
            page.until(f"return location.hash !== '{fragment}' && !document.querySelector('.status.loading')")
            for come_back in (page.browser.back, *([page.browser.refresh] if sorted_by else [])):
                come_back()
                wait_until(lambda: page.texts(rows) == second)  # noqa: B023
                page.until(f"return Math.abs(scrollY - {scrolled}) < 2")
