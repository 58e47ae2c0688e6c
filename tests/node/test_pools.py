# ruff: noqa: F811
"""`prime-worker pools`, and the pools that `check` and `start` refuse."""

import json
import socket
import threading

import pytest

from prime_common.protocol.messages import Outlook
from prime_common.shardcast import Unavailable
from prime_contracts.records import Requirements
from prime_contracts.units import TOKEN
from prime_node.commands.pools import propose_pool
from prime_node.market import survey
from tests.node.test_cli import as_owner, cli  # noqa: F401
from tests.support.chain import new_key
from tests.support.scripted_pool import Worker, make_pool, pool, worker  # noqa: F401
from tests.support.waiting import eventually


def listed(cli, pool, *flags):
    return {row["pool"]: row for row in cli("pools", "--deployment", pool.dev.deployment_path, "--json", *flags)}


def test_the_list_needs_no_wallet_and_names_what_is_wrong_with_each_pool(cli, make_pool, pool, tmp_path):
    dear = make_pool(chartered=True, price_per_token=2 * pool.rules.price_per_token).train(nodes=1)
    pool.train(nodes=1)
    pool.settle({pool.operator.address: 7 * TOKEN})

    def another(rules=pool.rules, **terms):
        pool.store.put_document(rules.encode())
        servers = {"endpoints": pool.endpoints, "relays": pool.pool.relays}
        return pool.dev.create_pool(pool.operator, rules, **servers | terms).id

    rude = pool.rules.model_copy(update={"model": pool.rules.model.model_copy(update={"name": "\x1b[2J\n" * 999})})
    expected = {
        dear.pool.id: "training",
        pool.pool.id: "training",
        another(): "no-validators",
        another(escrow=1): "no-escrow",
        another(relays=[]): "unreachable",
        another(rude, endpoints=["/ip4/\x1b[2J"]): "unreachable",
        another(pool.rules.model_copy(update={"device_classes": ("cuda",)})): "unsafe",
        (closed := another()): "closed",
    }
    large = another(requirements=Requirements(gpu_count=8))
    pool.chain.close_pool(pool.operator, closed)
    rows = listed(cli, pool)
    assert {number: rows[number]["state"] for number in expected} == expected
    best, second = list(rows.values())[:2]
    assert (best["pool"], best["run"], best["fits"], best["speed_source"]) == (dear.pool.id, 1, True, "timed")
    assert int(best["pay_per_hour"]) > int(second["pay_per_hour"]) > 0
    assert (second["validators"], second["epochs"], second["settled"]) == (2, 1, str(7 * TOKEN))
    assert second["escrow_left"] == str(9993 * TOKEN)
    assert (rows[large]["fits"], rows[large]["pay_per_hour"]) == (False, "0")
    text = cli("pools", "--deployment", pool.dev.deployment_path)
    assert "gpu_count is 0" in text and "\x1b" not in text and max(map(len, text.splitlines())) < 400
    assert not (tmp_path / "home").exists()


def test_the_pay_rests_on_the_measured_speed_and_on_what_the_pool_can_give(cli, pool, worker):
    def row(**claims):
        pool.outlook = pool.outlook.model_copy(update=claims) if claims else pool.outlook
        return listed(cli, pool, "--state-dir", worker.state.path)[pool.pool.id]

    pool.wanted, price = 2, pool.rules.price_per_token
    with worker.running():
        eventually(lambda: len(pool.submissions) == 2)
    assert (row()["state"], row()["pay_per_hour"]) == ("no-validators", "0")
    pool.train().outlook = None
    assert (row()["state"], row()["pay_per_hour"], row()["steps_left"]) == ("unknown", None, None)  # as of 0.1.0
    pool.outlook = Outlook(state="training", steps_left=10**9, groups_per_step=8, nodes=3, tokens_per_second=2)
    assert "has 1 online" in row(validators=1)["detail"] and row(validators=2)["state"] == "training"
    assert (row()["speed_source"], row()["staked"], row()["pay_per_hour"]) == ("measured", True, str(1800 * price))
    assert row(steps_left=1)["pay_per_hour"] == str(8 * 8 * 12 // 4 * price)
    boast = row(steps_left=10**15, nodes=0, tokens_per_second=1e300)
    assert int(boast["pay_per_hour"]) == pytest.approx(min(3600 * boast["tokens_per_second"] * price, 10**22), rel=0.01)
    assert row(nodes=10**6, unmet_share=1)["pay_per_hour"] == str(10_000 * TOKEN // (10**6 + 1))
    assert row(state="free money")["state"] == "stalled"


def test_silent_pools_are_waited_for_together(cli, pool, monkeypatch):
    waits, wait = threading.Barrier(12), survey.wait
    monkeypatch.setattr(survey, "wait", lambda *given: (waits.wait(30), wait(*given)))
    monkeypatch.setattr(survey, "LIST_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        servers = {"endpoints": [f"/ip4/127.0.0.1/tcp/{port}"], "relays": [f"http://127.0.0.1:{port}"]}
        dead = [pool.dev.create_pool(pool.operator, pool.rules, escrow=0, **servers).id for _ in range(11)]
        rows = listed(cli, pool)
    assert {(rows[one]["state"], rows[one]["fits"], rows[one]["pay_per_hour"]) for one in dead} == {
        ("unreachable", None, None)
    }


def test_check_and_start_refuse_a_pool_in_which_a_new_node_could_not_earn(cli, pool, worker, monkeypatch):
    monkeypatch.delenv("PRIME_WAIT")
    flags = (*as_owner(worker), "--pool", pool.pool.id)

    def refusal():
        return cli("start", *flags, "--yes", fails=True)

    assert "needs 2 bonded validators" in refusal()
    pool.train(state="finished")
    assert "Its run is finished" in (said := refusal()) and "--wait" in said
    cli("check", *flags, "--json", fails=True)
    assert [check["name"] for check in json.loads(cli.output)["checks"] if not check["ok"]] == ["earning"]
    assert cli("check", *flags, "--wait", "--json")["ok"]
    assert "Note     Its run is finished" in cli("start", *flags, "--wait", "--dry-run")
    pool.orchestrator.close()
    assert "Cannot reach the orchestrator" in refusal()
    pool.origin.close()
    assert "Neither a relay nor the orchestrator" in refusal()
    pool.chain.pause_pool(pool.operator, pool.pool.id)
    assert "is paused" in refusal()
    assert pool.chain.nodes_of(worker.owner.address) == []


def test_auto_proposes_the_best_pool_and_yes_agrees_only_to_the_first_stake(cli, make_pool, pool, worker, capsys):
    def stakes():
        return [node.pool_id for node in pool.chain.nodes_of(worker.owner.address)]

    assert "No pool is training" in cli("start", *as_owner(worker), "--pool", "auto", "--dry-run", fails=True)
    slow = {"unmet_share": 0, "tokens_per_second": 1}
    dear = make_pool(price_per_token=2 * pool.rules.price_per_token).train(**slow)
    pool.train(**slow)
    with pytest.raises(Unavailable, match="could pay is 100 SWARM, and the wallet holds 0 SWARM"):
        propose_pool(pool.chain, worker.start().settings, worker.state, new_key().address)
    assert "Nothing was staked" in cli("start", *as_owner(worker), "--pool", "auto", fails=True)
    assert f"Pool {dear.pool.id} pays this machine best" in cli.output and not stakes()
    with worker.running({"pool": "auto"}):
        worker.reaches("idle")
    dear.outlook = Outlook(state="finished")
    with worker.running({"pool": "auto"}):
        eventually(lambda: f"To stake in it: prime-worker start --pool {pool.pool.id}" in capsys.readouterr().out)
        worker.reaches("idle")
    assert stakes() == [dear.pool.id]


def publish_shape(pool, **sizes):
    config = json.loads((path := pool.model / "config.json").read_text()) | sizes
    path.write_text(json.dumps(config))
    pool.run_store.publish(pool.model, pool.publisher, full_every=1)


def test_a_pool_that_understates_its_model_is_unsafe(cli, pool):
    publish_shape(pool.train(), num_hidden_layers=64)
    row = listed(cli, pool)[pool.pool.id]
    assert (row["state"], row["pay_per_hour"]) == ("unsafe", "0") and "its rules say" in row["detail"]


def test_no_shape_of_a_strangers_model_breaks_the_list(cli, make_pool, pool, monkeypatch):
    from prime_common.policy.hardware import timing

    odd, layers, write = make_pool().train(), [], timing._write_stand_in
    monkeypatch.setattr(timing, "_write_stand_in", lambda *given: (layers.append(given[2]), write(*given)))
    pool.train()
    thin = {"hidden_size": 2, "intermediate_size": 1, "vocab_size": 2, "num_hidden_layers": 1, "head_dim": 2}
    thin |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    for sizes in ({"num_hidden_layers": 300}, {"head_dim": 1}, {"num_attention_heads": 3, "num_key_value_heads": 2}):
        publish_shape(odd, **thin | sizes)
        assert int(listed(cli, pool)[pool.pool.id]["pay_per_hour"]) > 0
    assert max(layers) <= 64
