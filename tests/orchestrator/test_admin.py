import json
import threading
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
from eth_account import Account
from eth_account.messages import encode_typed_data
from structlog.testing import capture_logs
from typer.testing import CliRunner

from prime_common.errors import PrimeError
from prime_common.p2p.frames import Refused
from prime_common.protocol import messages
from prime_common.protocol.admin import Order, sign_order
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.signing import Domain
from prime_contracts.units import TOKEN
from prime_orchestrator.admin import remote
from prime_orchestrator.admin.orders import Admin, serve_admin
from prime_orchestrator.cli import app
from prime_orchestrator.settings import OrchestratorSettings
from tests.orchestrator.conftest import one_database
from tests.orchestrator.test_accusations import trip  # noqa: F401
from tests.orchestrator.test_checks import convict, offered
from tests.support.chain import new_key

GROUP_PAY = 6 * 10**15


def test_any_wallet_that_signs_typed_data_can_sign_an_order():
    key, domain = new_key(), Domain(84532, new_key().address)
    order = Order(pool_id=3, sequence=4, expires_at=5, action="ban", target=new_key().address, reason="spam é")
    members = {
        ("format", "uint8"): 1,
        ("poolId", "uint256"): 3,
        ("sequence", "uint64"): 4,
        ("expiresAt", "uint64"): 5,
        ("action", "string"): "ban",
        ("target", "address"): order.target,
        ("reason", "string"): order.reason,
    }
    typed = encode_typed_data(
        {"name": "prime-swarm", "version": "1", "chainId": 84532, "verifyingContract": domain.contract},
        {"Order": [{"name": name, "type": kind} for name, kind in members]},
        {name: value for (name, _), value in members.items()},
    )
    assert Account.recover_message(typed, signature=sign_order(key, domain, order).signature) == key.address


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"action": "ban"}, "take a target"),
        ({"target": "0x" + "11" * 20}, "take a target"),
        ({"reason": "a\x1b[2Jb"}, "printable"),
        ({"format": 2}, "Upgrade"),
    ],
)
def test_a_malformed_order_is_named(fields, cause):
    with pytest.raises(PrimeError, match=cause):
        Order.decode(json.dumps({"pool_id": 1, "sequence": 1, "expires_at": 1, "action": "pause"} | fields))


@one_database
def test_a_key_that_the_settings_name_gives_orders_for_an_operator_that_cannot_sign(make_pool):
    deputy = new_key()
    pool = make_pool(validators=0, admin=deputy.address.lower())
    admin, domain = Admin(pool.context, pool.duties.monitor), pool.dev.chain.domain
    order = Order(pool_id=pool.on_chain.id, sequence=1, expires_at=int(pool.context.clock()) + 600, action="pause")
    with pytest.raises(PrimeError, match="Only pool"):
        admin.handle(deputy.address, messages.GiveOrder(signed=sign_order(new_key(), domain, order)))
    state = admin.handle(deputy.address, messages.GiveOrder(signed=sign_order(deputy, domain, order)))
    assert state.next_sequence("pause") == 2


@one_database
def test_an_order_needs_the_operators_fresh_signature_and_cannot_be_replayed(make_pool):
    pool = make_pool(validators=0, own_key=True)
    domain, now = pool.dev.chain.domain, int(pool.context.clock())
    order = Order(pool_id=pool.on_chain.id, sequence=1, expires_at=now + 600, action="pause")
    pause = sign_order(pool.operator, domain, order)

    def give(signed):
        return Admin(pool.context, pool.duties.monitor).handle(pool.operator.address, messages.GiveOrder(signed=signed))

    for signed, cause in [
        (sign_order(pool.orchestrator, domain, order), "Only pool"),
        (sign_order(pool.operator, replace(domain, chain_id=1), order), "Only pool"),
        (sign_order(pool.operator, replace(domain, contract=new_key().address), order), "Only pool"),
        (sign_order(pool.operator, domain, order.model_copy(update={"pool_id": 9})), "Only pool"),
        (pause.model_copy(update={"order": order.model_copy(update={"action": "drain"})}), "Only pool"),
        (sign_order(pool.operator, domain, order.model_copy(update={"expires_at": now - 1})), "expired"),
        (sign_order(pool.operator, domain, order.model_copy(update={"sequence": 2})), "next order is 1"),
    ]:
        with pytest.raises(Refused, match=cause):
            give(signed)
    with pytest.raises(Refused, match="admin_listen"):
        pool.call(pool.operator, messages.GiveOrder(signed=pause))
    assert pool.context.mode == "running"
    assert give(pause).mode == "paused"
    pool.order("resume")
    pool.restart()
    with pytest.raises(Refused, match="next order is 3"):
        give(pause)
    state = pool.admin_state()
    assert (state.mode, state.orders[0].signed, state.orders[1].signed.order.action) == ("running", pause, "resume")


def test_pause_and_drain_stop_new_leases_and_pay_for_the_old(make_pool):
    pool = make_pool(validators=1)
    node = pool.add_node()
    first, second = pool.work(node, 2).leases
    pool.order("pause")
    pool.restart()
    assert pool.work(node, 2, held=[first]).leases == (second,)
    pool.submit(node, first)
    pool.judge()
    assert "paused the pool" in pool.work(node, held=[second]).idle_reason
    assert not pool.order("drain").safe_to_stop
    assert "draining" in pool.work(node, held=[second]).idle_reason
    for step in (pool.duties.settle, lambda: pool.submit(node, second), pool.duties.settle, pool.judge):
        step()
        assert not pool.admin_state().safe_to_stop
    for _ in range(2):
        pool.duties.settle()
    assert pool.admin_state().safe_to_stop
    assert pool.dev.chain.latest_epoch(pool.on_chain.id).total == 2 * GROUP_PAY

    pool.ahead_seconds = 10**5
    pool.duties.keep_time()
    assert not pool.order("resume").safe_to_stop
    assert len(pool.work(node, 8).leases) == 4


def test_a_ban_stops_new_work_and_takes_neither_pay_nor_stake(pool):
    owner, chain = pool.dev.funded_key(), pool.dev.chain
    node, sibling = pool.add_node(owner), pool.add_node(owner)
    (lease,) = pool.work(node).leases

    def flagged():
        return [pool.summary(each).banned for each in (node, sibling)]

    pool.order("ban", node.address.lower(), "It floods the log.")
    pool.order("ban", owner.address)
    pool.restart()
    assert pool.work(node, held=[lease]).idle_reason.endswith("untouched. It floods the log.")
    assert "banned this node's owner" in pool.work(sibling).idle_reason
    assert flagged() == [True, True]
    with pytest.raises(Refused, match=f"unban {owner.address}"):
        pool.order("unban", sibling.address)
    with pytest.raises(Refused, match="no node, owner or validator"):
        pool.order("ban", new_key().address)

    pool.submit(node, lease)
    sitter, check = pool.next_check()
    pool.order("ban", sitter.address, "Too slow.")
    for request in (messages.RequestJob(), pool.report(sitter, check)):
        with pytest.raises(Refused, match=r"banned this validator\. Too slow") as caught:
            pool.call(sitter, request)
        assert caught.value.may_pass_later
    pool.validators.remove(sitter)
    pool.judge()
    pool.ahead_seconds = pool.settings.epoch_seconds + 1
    pool.duties.settle()
    assert pool.results(node)[0].pay == chain.latest_epoch(pool.on_chain.id).total == GROUP_PAY
    assert chain.node(node.address).stake == 100 * TOKEN

    pool.order("unban", owner.address)
    assert flagged() == [True, False]
    assert pool.work(sibling).leases
    assert pool.order("unban", sitter.address).bans == {node.address: "It floods the log."}
    assert pool.job(sitter).policy


@one_database
def test_unban_restores_a_barred_validator(make_pool):
    pool = make_pool(validators=3)
    blind, *others = pool.validators
    pool.submit(pool.add_node())
    for validator, outcome in [(others[0], Outcome.FRAUD), (blind, Outcome.ACCEPT), (others[1], Outcome.FRAUD)]:
        pool.validators = [validator]
        pool.judge(outcome)
        pool.context.validators._heard.clear()
    assert pool.admin_state().barred_validators == (blind.address,)
    assert not pool.order("unban", blind.address).barred_validators
    pool.validators = [blind]
    pool.accepted(node := pool.add_node())
    assert pool.results(node)[0].outcome is Outcome.ACCEPT


@one_database
def test_the_operator_is_warned_of_a_coming_case_and_of_a_lost_quorum(pool):
    def shown(state):
        lines = []
        remote.Remote(SimpleNamespace(show=lambda _, text: lines.append(text)), None).show(state)
        return lines[0]

    convict(pool, pool.add_node())
    assert "Open cases: 0. Accusations that may open one: 1." in shown(pool.order("drain"))
    pool.dev.chain.accuse(*offered(pool)[0])
    pool.follow_cases()
    pool.duties.read_chain()
    assert "Open cases: 1. Accusations that may open one: 0." in shown(pool.admin_state())
    assert "short of a quorum: 1" in shown(pool.order("ban", pool.validators[0].address))
    state = pool.order("unban", pool.validators[0].address)
    assert (state.validators_short, state.validators_wanted) == (0, 1)
    assert "short of a quorum" not in shown(state)
    assert "Validators to admit: 1" in shown(state)


@contextmanager
def commands(pool, tmp_path):
    config = tmp_path / "run.toml"
    for name in ("operator", "orchestrator"):
        (tmp_path / f"{name}.key").write_text(getattr(pool, name).secret.hex())
        (tmp_path / f"{name}.key").chmod(0o600)

    def run(*words, wallet="operator"):
        words += ("--wallet", tmp_path / f"{wallet}.key") if wallet else ()
        return CliRunner().invoke(app, [*map(str, words), "--config", str(config)], catch_exceptions=False).stdout

    with (
        capture_logs(),
        serve_admin(pool.context, pool.duties.monitor) as server,
    ):  # the server's log would mix with the output
        config.write_text(
            f'[run]\nmodel = "test"\npool = {pool.on_chain.id}\ndeployment = "{pool.dev.deployment_path}"\n'
            f'rpc_urls = ["{pool.dev.url}"]\n[orchestrator]\nadmin_listen = "{server.endpoints[0]}"\n'
        )
        yield run


@one_database
def test_the_commands_release_and_dismiss_held_accusations(trip, tmp_path):  # noqa: F811
    pool, (first, second, _) = trip(admin_listen="/ip4/127.0.0.1/tcp/0")
    with commands(pool, tmp_path) as run:
        assert "accusations are held: 3. The first evidence expires at" in run("status", wallet=None)
        assert run("accusations", wallet=None).count("Its evidence expires at") == 3
        shown = run("release", first.address, "--reason", "audited")
        assert (first.address in shown, second.address in shown) == (False, True)
        assert run("dismiss") == "No accusation is held.\nAccusations on their way to the chain: 1.\n"
        assert f"UTC: release {first.address} audited" in run("status", wallet=None)
        with pytest.raises(PrimeError, match="No accusation is held"):
            run("release")


@one_database
def test_the_commands_run_a_pool(make_pool, tmp_path, monkeypatch):
    assert OrchestratorSettings().admin_listen.startswith("/ip4/127.0.0.1/")
    monkeypatch.setattr(remote, "_POLL_SECONDS", 0.05)
    pool = make_pool(validators=1, own_key=True, admin_listen="/ip4/127.0.0.1/tcp/0")
    node = pool.add_node()
    with commands(pool, tmp_path) as run:
        assert json.loads(run("pause", "--json"))["mode"] == pool.context.mode == "paused"
        assert run("resume").startswith("The run is blocked.\nNo node is online.\n")
        pool.accepted(node)
        assert run("status", wallet=None).startswith("The run is training.\nOpen leases: 0.")
        assert f"Banned: {node.address} junk" in run("ban", node.address, "--reason", "junk")
        assert "Banned" not in run("unban", node.address)
        assert "Not yet settled: 1" in run("drain", "--no-wait")
        settler = threading.Timer(0.3, lambda: [pool.duties.settle() for _ in range(2)])
        settler.start()
        assert "safe to stop" in run("drain")
        settler.join()
        assert f"UTC: ban {node.address} junk" in run("status", wallet=None)
        for words, wallet, cause in [
            (["pause"], "orchestrator", f"operator is {pool.operator.address}"),
            (["pause"], None, "--wallet"),
            (["pause", "--reason", "a\nb"], "operator", "one line"),
            (["ban", "0x12"], "operator", "40 hex digits"),
            (["unban", node.address], "operator", "not banned"),
        ]:
            with pytest.raises(PrimeError, match=cause):
                run(*words, wallet=wallet)
    with pytest.raises(PrimeError, match="Check that it runs"):
        run("status", wallet=None)
