"""Pages of a pool that changes while they are open."""

import re

import pytest

from prime_common.protocol.merkle import Shares
from prime_common.protocol.messages import Evaluation, Heartbeat, ReportEvaluation, RequestJob
from prime_contracts.units import TOKEN
from prime_orchestrator.context import VALIDATOR_SILENCE_SECONDS
from prime_orchestrator.health.monitor import SPEED_SECONDS
from tests.orchestrator.test_health import damaged
from tests.orchestrator.test_runs import go_on
from tests.support.api import add_history, api_of, new_pool, numbered
from tests.support.dashboard import run_copied, short
from tests.support.restoring import settle
from tests.support.waiting import eventually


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
    eventually(lambda: re.search(r"Verified tokens/s\s+[\d.]*[1-9]", "".join(page.texts(".tile"))))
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
                eventually(lambda: page.texts(rows) != before)  # noqa: B023
            page.run("document.querySelector(arguments[0]).scrollIntoView()", rows)
            second, scrolled = page.texts(rows), page.run("return scrollY")
            page.click(f"{rows} a")
            page.until(f"return location.hash !== '{fragment}' && !document.querySelector('.status.loading')")
            for come_back in (page.browser.back, *([page.browser.refresh] if sorted_by else [])):
                come_back()
                eventually(lambda: page.texts(rows) == second)  # noqa: B023
                page.until(f"return Math.abs(scrollY - {scrolled}) < 2")
