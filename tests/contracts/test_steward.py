import json

import numpy
import pytest
from safetensors.numpy import save_file

from prime_common import shardcast
from prime_common.errors import PrimeError, TooNew
from prime_common.protocol.charter import Charter
from prime_common.protocol.merkle import Leaves, Shares
from prime_contracts import client, following
from prime_contracts.build.artifacts import load_artifact
from prime_contracts.build.creation import LAUNCHER, created_address
from prime_contracts.build.verification import verify_deployment
from prime_contracts.client import Chain
from prime_contracts.errors import Reverted
from prime_contracts.records import NOBODY, Cap, FormerKey
from prime_contracts.transactions.sender import Call, Sender
from prime_contracts.units import TOKEN
from tests.support.chain import make_rules, new_key
from tests.support.waiting import eventually

CAP = Cap(100 * TOKEN, 86_400)


@pytest.fixture(scope="module")
def operator(dev):
    return dev.funded_key(10**6 * TOKEN)


@pytest.fixture(scope="module")
def hot(dev):
    return dev.funded_key(0)


@pytest.fixture
def pool(dev, operator, hot):
    return dev.create_stewarded_pool(operator, hot, cap=CAP)


def test_a_pool_shows_its_key_its_cap_and_its_runs(dev, operator, hot, pool):
    chain, rules = dev.chain, make_rules()
    assert (pool.steward, pool.orchestrator, pool.cap) == (dev.deployment.steward, hot.address, CAP)
    assert (pool.run_hash, pool.run.rules_hash) == (Charter.around(rules).hash(), rules.hash())

    tokens = {operator.address: 5, hot.address: 7}
    shares = Shares(pool_id=pool.id, run=1, model_hash=rules.model.hash, policy_version=3, tokens=tokens)
    chain.finish_run(hot, shares)
    chain.open_run(operator, pool.id, make_rules(max_lag=3).hash())
    first, second = chain.runs(pool.id)
    assert (first.finished, first.shares_hash, first.total_shares) == (True, shares.hash(), 12)
    assert chain.has_shares(pool.id, 1, hot.address, 7, shares.tree().proof(hot.address))
    assert not chain.has_shares(pool.id, 1, hot.address, 8, shares.tree().proof(hot.address))
    assert (second.number, second.finished) == (2, False)

    new = new_key().address
    chain.replace_orchestrator(operator, pool.id, new)
    with Chain(dev.deployment.model_copy(update={"steward": None})) as with_the_old_file:
        now = with_the_old_file.choose_pool(pool.id)
    assert (now.orchestrator, now.run) == (new, second)
    assert now.former_keys == (FormerKey(hot.address, now.former_keys[0].replaced_at, 0),)
    with pytest.raises(Reverted, match="Only the orchestrator"):
        chain.settle(hot, Leaves.of(pool.id, 1, {hot.address: 1}))


@pytest.mark.parametrize("owners", [1, 4, 5, 11])
def test_the_steward_builds_the_root_that_owners_have_proofs_for(dev, hot, pool, monkeypatch, owners):
    monkeypatch.setattr(client, "LEAVES_AT_ONCE", 4)
    leaves = Leaves.of(pool.id, 1, {new_key().address: TOKEN + index for index in range(owners)})
    dev.chain.settle(hot, leaves)
    epoch = dev.chain.latest_epoch(pool.id)
    assert (epoch.root, epoch.total, epoch.leaves_hash) == (leaves.tree().root, leaves.total(), leaves.hash())


def test_a_closed_pool_is_refunded_once_both_keys_agree(dev, operator, hot, pool):
    chain = dev.chain
    with pytest.raises(Reverted, match="allows only 100 SWARM"):
        chain.settle(hot, Leaves.of(pool.id, 1, {hot.address: CAP.amount + 1}))
    chain.settle(hot, Leaves.of(pool.id, 1, {hot.address: CAP.amount}))
    chain.close_pool(operator, pool.id)
    with pytest.raises(Reverted, match="has not posted its last settlement"):
        chain.refund(operator, pool.id)
    chain.finalize(hot, pool.id, 1)
    with pytest.raises(Reverted, match="Only the operator"):
        chain.refund(hot, pool.id)
    assert chain.refund(operator, pool.id).event("Refunded").args["amount"] == 9_900 * TOKEN


def test_a_pool_may_get_its_key_later_and_one_without_a_steward_says_so(dev, operator):
    bare = dev.chain.create_pool(operator, Charter.around(make_rules()))
    assert (bare.orchestrator, bare.cap, bare.run) == (NOBODY, None, None)
    plain = dev.create_pool(operator)
    assert (plain.steward, dev.chain.runs(plain.id)) == (None, [])
    with pytest.raises(PrimeError, match="has no steward"):
        dev.chain.replace_orchestrator(operator, plain.id, new_key().address)


def launch(dev, code):
    receipt = Sender(dev.chain.state).send(dev.admin, code.hex(), Call(None, LAUNCHER + code)).receipt
    return created_address(receipt["contractAddress"], code)


@pytest.mark.parametrize("forgery", ["storage", "wiring"])
def test_a_look_alike_is_no_steward(dev, operator, forgery):
    chain, artifact = dev.chain, load_artifact("Steward")
    if forgery == "wiring":
        wiring = chain.state.contracts.encode("Steward", "deploy", dev.deployment.registry, dev.deployment.token)
        code = artifact.bytecode + wiring
    else:  # stores a word, and leaves the real one's code, immutables and all
        real = chain.state.code(dev.deployment.steward)
        code = bytes.fromhex(f"6001 5f 55 61{len(real):04x} 80 600e 5f 39 5f f3") + real
    fake = launch(dev, code)
    assert artifact.matches(chain.state.code(fake))

    assert dev.create_pool(operator, orchestrator=fake).steward is None
    with Chain(dev.deployment.model_copy(update={"steward": fake})) as misled:
        with pytest.raises(PrimeError, match="not this release's Steward"):
            verify_deployment(misled)
        with pytest.raises(PrimeError, match="not this release's Steward"):
            misled.create_pool(operator, Charter.around(make_rules()))


def test_a_steward_is_added_to_a_deployment_in_a_new_file(dev, operator, hot, cli, tmp_path):
    old = dev.deployment.model_copy(update={"steward": None})
    old.write(tmp_path / "old.json")
    with Chain(old) as chain, pytest.raises(PrimeError, match="add-steward"):
        chain.create_pool(operator, Charter.around(make_rules()))
    assert "exists" in cli.error("add-steward --deployment old.json --out old.json", hot)

    added = cli("add-steward --deployment old.json", hot)
    assert "steward" not in json.loads((tmp_path / "old.json").read_text())
    assert cli("verify --deployment stewarded.json")["contracts"]["Steward"] == added["steward"]
    assert added["steward"] != dev.deployment.steward
    assert "already has" in cli.error("add-steward --deployment stewarded.json --out again.json", hot)


def test_a_follower_learns_of_a_new_key_without_waiting_and_never_goes_back(dev, operator, pool, monkeypatch):
    monkeypatch.setattr(following, "KEY_CHECK_SECONDS", 0)
    follower, new = dev.chain.follow_pool(pool), new_key().address
    dev.chain.replace_orchestrator(operator, pool.id, new)
    eventually(lambda: follower.orchestrator() == new, 30)
    assert following.PoolFollower(lambda _: pool, follower.last)().orchestrator == new


def test_the_operator_replaces_the_key_and_sets_the_cap(dev, operator, hot, pool, cli):
    flags, new = f"--pool {pool.id} --deployment {dev.deployment_path}", new_key().address
    assert "Only the operator" in cli.error(f"pool replace-key {new} {flags}", hot)
    assert "serves only once" in cli.error(f"pool replace-key {hot.address} {flags}", operator)
    assert "above 0" in cli.error(f"pool set-cap 0 {flags}", operator)
    cli(f"pool replace-key {new} {flags}", operator)
    assert "can take 5 SWARM" in cli.text(f"pool set-cap 2.5 {flags}", operator)
    now = dev.chain.choose_pool(pool.id)
    assert (now.orchestrator, now.cap) == (new, Cap(5 * TOKEN // 2, 86_400))


def test_anyone_checks_a_share_and_a_model_against_the_chain(dev, operator, hot, pool, cli, tmp_path):
    flags = f"--pool {pool.id} --deployment {dev.deployment_path}"
    assert "no outcome of any run" in cli.error(f"pool share {flags}")
    (model := tmp_path / "model").mkdir()
    save_file({"weight": numpy.zeros(2, "float32")}, model / "model.safetensors")
    tokens = {operator.address: 30, hot.address: 10}
    shares = Shares(pool_id=pool.id, run=1, model_hash=shardcast.content_hash(model), policy_version=4, tokens=tokens)
    dev.chain.finish_run(hot, shares)
    shardcast.Store(tmp_path / "origin").put_document(shares.encode())
    with shardcast.serve(tmp_path / "origin", host="127.0.0.1", port=0) as relay:
        dev.chain.set_endpoints(operator, pool.id, (), [relay.url])
        (part,) = cli(f"pool share {hot.address.lower()} --model model --out kept.json {flags}")["owners"]
    assert (part["tokens"], part["share"], len(part["proof"])) == (10, 0.25, 1)

    assert "75.00%: 30 of 40 tokens" in cli.text(f"pool share --shares kept.json {flags}")
    assert cli(f"pool share {new_key().address} --shares kept.json {flags}")["owners"][0]["tokens"] == 0
    save_file({"weight": numpy.ones(2, "float32")}, model / "model.safetensors")
    assert "not a folder with the model" in cli.error(f"pool share --model model --shares kept.json {flags}")
    (tmp_path / "false.json").write_bytes(shares.model_copy(update={"tokens": {hot.address: 40}}).encode())
    assert "not what the chain records" in cli.error(f"pool share --shares false.json {flags}")
    with pytest.raises(TooNew):
        Shares.decode(shares.encode().replace(b'"format":1', b'"format":2'))

    cli(f"pool strike-outcome 1 {flags}", operator)
    assert "no outcome of a run 1" in cli.error(f"pool share --run 1 {flags}")
