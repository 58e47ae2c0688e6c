# ruff: noqa: F811
import io
import json
import os
import shlex
import signal
import socket
import stat
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from prime_common.errors import PrimeError
from prime_common.protocol import messages
from prime_common.protocol.messages import RefusalCode
from prime_common.protocol.reasons import Outcome, Reason
from prime_contracts.deployment import NETWORKS, Deployment
from prime_contracts.records import CaseStatus, NodeStatus, Requirements
from prime_contracts.units import TOKEN
from prime_node.cli import main
from prime_node.commands.connecting import trusted_rpc_urls
from prime_node.state.folder import Profile
from tests.support.calibration import make_calibration
from tests.support.scripted_pool import LaterRules, Worker, make_pool, pool, worker  # noqa: F401
from tests.support.waiting import eventually


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs prime-worker in this process, and gives its output. With `fails`, gives its error."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    monkeypatch.setattr("prime_node.cli.stop_on_signal", threading.Event)

    def run(*arguments, fails=False, stdin=""):
        monkeypatch.setattr("sys.argv", ["prime-worker", *map(str, arguments)])
        monkeypatch.setattr("sys.stdin", io.StringIO(stdin))
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        run.output, errors = capsys.readouterr()
        assert bool(ended.value.code) == fails, (ended.value.code, run.output, errors)
        if fails:
            return errors.partition("error: ")[2] or str(ended.value.code)
        return json.loads(run.output) if "--json" in arguments else run.output

    return run


def as_owner(worker):
    """The flags of an owner on a new machine."""
    return "--wallet", worker.wallet, "--deployment", worker.pool.dev.deployment_path


def test_a_new_wallet_is_private_and_prints_only_its_address(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("eth_keyfile.keyfile.get_default_work_factor_for_kdf", lambda _: 2)
    monkeypatch.setattr("eth_account.account.get_default_work_factor_for_kdf", lambda _: 2, raising=False)
    (tmp_path / "password").write_text("secret\r\n")
    flags = ("--wallet", tmp_path / "wallet.json", "--password-file", tmp_path / "password")
    address = cli("wallet", "new", *flags)
    assert len(address) == 43 and address == cli("wallet", "address", *flags)
    assert "ciphertext" in (tmp_path / "wallet.json").read_text()
    assert stat.S_IMODE((tmp_path / "wallet.json").stat().st_mode) == 0o600
    assert "never overwritten" in cli("wallet", "new", *flags, fails=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("start", "--wallet", "ab" * 32), "not a file name"),
        (("wallet", "address", "--wallet", "w", "0x" + "ab" * 32), "not a file name"),
        (("start", "--wallet", *["abab"] * 12), "not a file name"),
        (("start", "--network", "base-sepolia"), "No deployment file"),
        (("start", "--gpus", "0,0"), "different GPU numbers"),
        (("start", "--engine", "jax"), "'auto', 'vllm' or 'torch'"),
        (("start", "--batch-groups", "0"), "batch_groups"),
        (("status",), "holds no node"),
        (("appeal", "--wallet", "w", "--signature", "0x12"), "130 hex digits"),
    ],
)
def test_bad_input_names_its_cause(cli, arguments, message):
    error = cli(*arguments, fails=True)
    assert message in error and "abab" not in error


def test_start_shows_the_risk_and_stakes_nothing_without_a_yes(cli, pool, worker):
    start, block = ("start", *as_owner(worker)), pool.chain.block_number()
    offer = cli(*start, "--dry-run")
    assert "100 SWARM, back 20 minutes after leaving" in offer
    assert "50 SWARM are burned if 2 validators" in offer and "10 SWARM more if an appeal is lost" in offer
    assert "Nothing was staked" in cli(*start, stdin="n\n", fails=True)
    assert "--yes" in cli(*start, fails=True)
    assert "Raise --max-disk-gib" in cli(*start, "--yes", "--max-disk-gib", "0.0001", fails=True)
    assert "Pass the wallet" in cli("start", *as_owner(worker)[2:], fails=True)
    assert pool.chain.block_number() == block


def test_start_refuses_a_pool_that_it_could_not_serve_safely(cli, pool, worker):
    def start_in(rules=pool.rules, **terms):
        pool.store.put_document(rules.encode())
        other = pool.dev.create_pool(pool.operator, rules, relays=pool.pool.relays, **terms)
        return cli("start", *as_owner(worker), "--yes", "--pool", other.id, fails=True)

    calibration = make_calibration(pool.rules.model.hash, device_classes=("cuda",))
    assert "could slash an honest worker" in start_in(pool.rules.model_copy(update={"calibration": calibration}))
    on_gpus = pool.rules.model_copy(update={"calibration": calibration, "device_classes": ("cuda",)})
    assert "would run torch on cpu" in start_in(on_gpus)
    huge = pool.rules.model.model_copy(update={"parameters": 10**13})
    assert "disk:" in start_in(pool.rules.model_copy(update={"model": huge}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("prime_node.machine.fitness.memory_bytes", lambda: 2**20)
        assert "memory:" in start_in()
    assert "gpu_count is 0" in start_in(requirements=Requirements(gpu_count=1))
    assert "prime-contracts faucet" in start_in(min_stake=5000 * TOKEN)

    terms = {"orchestrator": pool.operator.address, "price_per_token": 1, "run_hash": pool.rules.hash()}
    terms |= {"min_stake": 100 * TOKEN, "slash_bps": 5000, "quorum": 2, "requirements": vars(Requirements())}
    created = pool.chain.transact(pool.operator, "Registry", "createPool", terms, [], pool.pool.relays)
    flags = ("--yes", "--pool", created.event("PoolCreated").args["pool_id"])
    assert "the price 1 on chain" in cli("start", *as_owner(worker), *flags, fails=True)
    assert pool.chain.nodes_of(worker.owner.address) == []


def test_rules_of_a_later_release_ask_for_an_upgrade_and_nothing_is_staked(cli, pool, worker):
    pool.rules = LaterRules(**dict(pool.rules))
    later = pool.dev.create_pool(pool.operator, pool.rules, endpoints=pool.endpoints, relays=pool.pool.relays)
    flags = (*as_owner(worker), "--pool", later.id)

    def asks_for_an_upgrade():
        assert "Upgrade prime-swarm" in cli("start", *flags, "--yes", fails=True)
        cli("check", *flags, "--json", fails=True)
        fixes = {check["name"]: check["fix"] for check in json.loads(cli.output)["checks"]}
        assert "Upgrade prime-swarm" in fixes["rules"] and "Upgrade prime-swarm" in fixes["orchestrator"]

    asks_for_an_upgrade()  # only the orchestrator has the rules
    pool.refusals = {messages.GetRules: RefusalCode.UPGRADE}
    asks_for_an_upgrade()
    pool.store.put_document(pool.rules.encode())
    asks_for_an_upgrade()
    assert pool.chain.nodes_of(worker.owner.address) == []


def test_start_trusts_neither_the_contracts_nor_the_arbiter_that_the_operator_names(cli, pool, worker):
    deployment = pool.dev.deployment
    deployment.model_copy(update={"rewards": deployment.registry}).write(pool.folder / "false.json")
    error = cli("start", "--wallet", worker.wallet, "--deployment", pool.folder / "false.json", "--yes", fails=True)
    assert "is not this release's Rewards" in error

    own = pool.dev.create_pool(pool.dev.admin, pool.rules, relays=pool.pool.relays)
    for pool_id, warns in ((pool.pool.id, False), (own.id, True)):
        offer = cli("start", *as_owner(worker), "--dry-run", "--pool", pool_id)
        assert pool.dev.admin.address in offer and ("WARNING" in offer) == warns


def test_off_a_dev_chain_the_deployment_file_never_picks_the_rpc_url():
    contracts = dict.fromkeys(("token", "registry", "staking", "rewards"), "0x" + "11" * 20)

    def urls(chain_id, given=()):
        deployment = Deployment(chain_id=chain_id, block=0, rpc_urls=("http://operator.invalid",), **contracts)
        return trusted_rpc_urls(Profile(source="", deployment=deployment, rpc_urls=given))

    assert urls(84532) == (NETWORKS["base-sepolia"].rpc_url,)
    assert urls(84532, ("http://mine.invalid",)) == ("http://mine.invalid",)
    assert urls(1337) == ("http://operator.invalid",)
    with pytest.raises(PrimeError, match="--rpc-url"):
        urls(8453)


def test_check_passes_and_then_names_a_fix_for_each_fault(cli, pool, worker, monkeypatch):
    report = cli("check", *as_owner(worker), "--json")
    names = {check["name"] for check in report["checks"]}
    assert report["ok"] and names >= {
        "gpus",
        "memory",
        "disk",
        "clock",
        "chain",
        "gas",
        "stake",
        "relays",
        "orchestrator",
    }

    def failures(*flags):
        cli("check", *flags, "--json", fails=True)
        return {check["name"]: check["fix"] for check in json.loads(cli.output)["checks"] if not check["ok"]}

    cli("wallet", "new", "--wallet", pool.folder / "empty.key")
    pool.origin.close()
    pool.clock_offset = 600
    failed = failures("--wallet", pool.folder / "empty.key", "--gpus", "7")
    assert failed.keys() == {"gpus", "gas", "stake", "clock", "relays", "engine"} and all(failed.values())
    pool.orchestrator.close()
    assert failures(*as_owner(worker)).keys() == {"orchestrator", "relays", "rules"}


def test_status_says_what_was_earned_and_why_not_and_shows_an_appeal_that_anyone_can_send(cli, pool, worker):
    status = ("status", "--state-dir", worker.state.path)
    pool.wanted, pool.refusals = 2, {messages.RelayAppeal: RefusalCode.INVALID}
    with worker.running():
        first, second = eventually(lambda: len(pool.submissions) == 2 and list(pool.submissions.values()))
        validator = pool.dev.add_validator(pool.operator, pool.pool)
        pool.decide(second, Outcome.REJECT, validator, Reason.TOPLOC_MISMATCH, "[red]\x1b[2Jtoo far")
        earned = pool.earned(worker.address)
        pool.settle({worker.owner.address: earned})
        report = eventually(
            lambda: (found := cli(*status, "--json"))["rejected"] and found["state"] == "idle" and found
        )
        assert report["running"] and report["policy_version"] == 0 and report["tokens_per_second"] > 0
        assert (report["earned"], report["claimable"], report["stake"]) == (str(earned), str(earned), str(100 * TOKEN))
        assert "toploc-mismatch: [red] [2Jtoo far" in cli(*status)

        case = pool.chain.case(pool.accuse(first))
        eventually(lambda: pool.count(messages.RelayAppeal))
    report = cli(*status, "--json")
    assert (report["running"], report["state"], report["case"]["appeal_deadline"]) == (False, "accused", case.deadline)
    assert report["case"]["relay_command"] in cli(*status)
    command = shlex.split(report["case"]["relay_command"])[1:-2]
    cli(*command, *as_owner(Worker(pool, "stranger")))
    assert pool.chain.case(case.id).status is CaseStatus.APPEALED


def test_the_wallet_alone_claims_appeals_leaves_and_withdraws_with_the_orchestrator_gone(cli, pool, worker):
    owner, chain = worker.owner, pool.chain
    first, second = (pool.dev.add_node(owner, pool.pool) for _ in range(2))
    pool.orchestrator.close()
    assert cli("claim", *as_owner(worker), "--json")["claimed"] == "0"
    pool.settle({owner.address: 7 * TOKEN})
    pool.settle({owner.address: 1, pool.operator.address: 7 * TOKEN})  # a later root takes nothing away
    assert cli("status", *as_owner(worker), "--json")["claimable"] == str(7 * TOKEN)
    assert "Claimed 7 SWARM" in (said := cli("claim", *as_owner(worker)))
    assert "used epoch 1" in said and "epoch 2 cannot be read or gives less" in said
    assert "Nothing to claim" in cli("claim", *as_owner(worker))
    pool.origin.close()
    assert "Cannot read the pay roll" in cli("claim", *as_owner(worker), fails=True)

    assert "nothing to appeal" in cli("appeal", *as_owner(worker), fails=True)
    validators = [pool.dev.add_validator(pool.operator, pool.pool) for _ in range(2)]
    chain.accuse(pool.operator, pool.dev.accusation(pool.pool, second, validators))
    assert cli("appeal", *as_owner(worker), "--json")["node"] == second.address

    assert "has not left" in cli("withdraw", *as_owner(worker), fails=True)
    assert "--all" in cli("leave", *as_owner(worker), fails=True)
    cli("leave", *as_owner(worker), "--node", first.address.lower())
    assert [chain.node(key.address).status for key in (first, second)] == [NodeStatus.UNBONDING, NodeStatus.ACTIVE]
    cli("leave", *as_owner(worker))
    error = cli("withdraw", *as_owner(worker), fails=True)
    assert "unbonding until" in error and "frozen by case 1" in error
    pool.dev.advance(chain.parameters().unbonding_period + 1)  # and no ruling came
    assert cli("withdraw", *as_owner(worker), "--json")["withdrawn"] == str(200 * TOKEN)
    assert chain.token_balance(owner.address) == 1007 * TOKEN


def test_the_proof_that_the_daemon_saved_claims_after_the_relays_are_gone(cli, pool, worker, monkeypatch):
    monkeypatch.setattr("prime_node.pay.watch.SETTLEMENT_SLACK_SECONDS", 1)
    pool.wanted, pool.epoch_seconds = 1, 0
    with worker.running():
        eventually(lambda: pool.submissions)
        pool.settle({worker.owner.address: pool.earned(worker.address)})
        eventually(lambda: worker.read(lambda ledger: ledger.note("entitlement")))
    pool.origin.close()
    result = cli("claim", "--wallet", worker.wallet, "--state-dir", worker.state.path, "--json")
    assert (result["claimed"], result["notes"]) == (str(pool.earned(worker.address)), [])


IMPATIENT_WORKER = """
import runpy
from prime_node.commands import start
start._PATIENCE_SECONDS = 0.5
runpy.run_module("prime_node")
"""


class Gate(BaseHTTPRequestHandler):
    """An RPC URL that is down until its server has an upstream."""

    def do_POST(self):
        request = self.rfile.read(int(self.headers["Content-Length"]))
        upstream = self.server.upstream
        body = self.server.client.post(upstream, json=json.loads(request)).content if upstream else b""
        self.send_response_only(200 if upstream else 503)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_the_real_process_waits_for_its_rpc_serves_metrics_leaks_no_secret_and_stops_on_sigterm(pool, worker, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ThreadingHTTPServer(("127.0.0.1", 0), Gate) as gate, httpx.Client() as gate.client:
        gate.upstream, pool.wanted = None, 1
        threading.Thread(target=gate.serve_forever, daemon=True).start()
        flags = (*as_owner(worker), "--state-dir", worker.state.path, "--yes", "--metrics-port", port)
        flags += ("--rpc-url", f"http://127.0.0.1:{gate.server_port}/api-key-1234")
        with (tmp_path / "log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-c", IMPATIENT_WORKER, "start", *map(str, flags)],
                stdout=subprocess.DEVNULL,
                stderr=log,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
            )
        try:
            eventually(lambda: "waiting for the chain" in (tmp_path / "log").read_text(), 90)
            metrics = f"http://127.0.0.1:{port}/metrics"
            assert 'prime_worker_state{state="waiting"} 1.0' in gate.client.get(metrics).text
            gate.upstream = pool.dev.url
            eventually(lambda: pool.submissions, 90)
            eventually(lambda: "prime_worker_submissions_total 1.0" in gate.client.get(metrics).text)
            process.send_signal(signal.SIGTERM)
            assert process.wait(30) == 0
        finally:
            process.kill()
            gate.shutdown()
    text = (tmp_path / "log").read_text()
    assert json.loads(text.splitlines()[-1])["state"] == "stopped"
    assert not any(
        secret in text for secret in ("api-key", worker.owner.secret.hex(), worker.state.node_key().secret.hex())
    )
