import json
import re

import pytest

from prime_contracts.build.artifacts import load_artifact, standard_input
from prime_contracts.build.creation import LAUNCHER, created_address
from prime_contracts.client import Chain
from prime_contracts.deployment import Creation, load_deployment
from prime_contracts.errors import ChainUnavailable
from prime_contracts.transactions.sender import Call
from prime_contracts.units import TOKEN
from prime_devnet.chain import give_gas
from tests.support.chain import make_rules, new_key

ADDRESS = "0x5aAeb6053F3E94C9b9A09f33669435E7Ef1BeAed"


@pytest.fixture(scope="module")
def operator(dev):
    return dev.funded_key()


@pytest.fixture
def cli(cli, dev, monkeypatch, tmp_path):
    monkeypatch.setenv("PRIME_DEPLOYMENT", str(dev.deployment_path))
    (tmp_path / "rules.json").write_bytes(make_rules().encode())
    return cli


def test_deploy_estimates_then_deploys_once(cli, anvil_url, tmp_path):
    key = new_key()
    line = f"deploy --network base-sepolia --rpc-url {anvil_url} --deployment out/base.json --arbiter {ADDRESS}"
    plan = cli(f"{line} --dry-run", key)
    assert "Send it ETH on base-sepolia" in cli.error(line, key)
    give_gas(anvil_url, key.address)
    assert "at least 72 hours" in cli.error(f"{line} --set appeal_window=60", key)
    assert not (tmp_path / "out").exists()

    deployed = cli(f"{line} --set faucet_amount=2.5", key)
    assert cli(line, key) == deployed == json.loads((tmp_path / "out/base.json").read_text())
    assert deployed["rpc_urls"] == [anvil_url]

    with Chain(load_deployment(tmp_path / "out/base.json")) as chain:
        assert (chain.state.nonce(key.address), chain.arbiter()) == (5, ADDRESS)
        assert (chain.parameters().appeal_window, chain.parameters().faucet_amount) == (72 * 3600, 5 * TOKEN // 2)
        assert 0.5 < (100 * 10**18 - chain.gas_balance(key.address)) / int(plan["fee"]) < 1.1


def test_deploy_keeps_api_keys_out_of_the_file_and_overwrites_nothing(cli, dev, operator, tmp_path):
    line = f"deploy --network dev --rpc-url {dev.url}/v2/SECRET --deployment mine.json"
    assert cli(line, operator)["rpc_urls"] == []
    assert "Pass --rpc-url" in cli.error("pool list --deployment mine.json")
    dev.deployment.model_copy(update={"rewards": ADDRESS}).write(tmp_path / "mine.json")
    assert "names contracts that this chain lacks" in cli.error(line, operator)
    assert load_deployment("mine.json").rewards == ADDRESS
    assert "serves chain 1337, not 84532" in cli.error(
        line.replace("--network dev", "--network base-sepolia"), operator
    )


def test_no_address_is_invented(cli, dev, monkeypatch):
    assert "not base-sepolia" in cli.error(f"pool list --network base-sepolia --rpc-url {dev.url}")
    monkeypatch.delenv("PRIME_DEPLOYMENT")
    message = cli.error(f"pool list --network base-sepolia --rpc-url {dev.url}")
    assert "prime-contracts deploy --network base-sepolia" in message


def test_verify_writes_what_explorers_take(cli, dev, tmp_path):
    assert cli("verify --into out")["contracts"]["Staking"] == dev.deployment.staking
    request = json.loads((tmp_path / "out/Rewards.sourcify.json").read_text())
    assert request["stdJsonInput"] == standard_input() == json.loads((tmp_path / "out/standard-input.json").read_text())
    assert request["contractIdentifier"] == "Rewards.sol:Rewards"
    assert re.fullmatch(r"0\.8\.\d+\+commit\.[0-9a-f]{8}", request["compilerVersion"])
    words = (dev.deployment.token[2:].lower(), dev.deployment.registry[2:].lower(), "3c")
    assert (tmp_path / "out/Rewards.arguments.txt").read_text() == "".join(word.zfill(64) for word in words)


def test_verify_refuses_other_code_other_wiring_and_another_constructor(cli, dev, operator, tmp_path):
    def refusal(**changes):
        dev.deployment.model_copy(update=changes).write(tmp_path / "bad.json")
        return cli.error("verify --deployment bad.json")

    assert "is not this release's Staking" in refusal(staking=dev.deployment.rewards)
    assert "no contract at" in refusal(token=ADDRESS)
    other = cli(f"deploy --network dev --rpc-url {dev.url} --deployment other.json", operator)
    creations = dev.deployment.creations
    foreign = Creation(**other["creations"][0])
    assert "Staking uses the Token at" in refusal(token=other["token"], creations=(foreign, *creations[1:]))
    assert "did not make" in refusal(token=other["token"])
    assert "lacks some" in refusal(creations=creations[1:])

    # The right code, left behind by a constructor that first writes a storage slot.
    code = dev.chain.state.code(dev.deployment.token)
    constructor = bytes.fromhex(f"600160025561{len(code):04x}80600f5f395ff3")
    receipt = dev.chain._sender.send(operator, "test", Call(None, constructor + code)).receipt
    assert load_artifact("Token").matches(dev.chain.state.code(receipt["contractAddress"]))
    transactions = (receipt["transactionHash"], *dev.deployment.creation_txs[1:])
    as_of_0_1_0 = {"creation_txs": transactions, "creations": (None, *creations[1:])}
    assert "did not make" in refusal(token=receipt["contractAddress"], **as_of_0_1_0)

    # The same through the launcher, with a file that names the true creator and claims the honest constructor.
    receipt = dev.chain._sender.send(operator, "test", Call(None, LAUNCHER + constructor + code)).receipt
    claimed = Creation(creator=receipt["contractAddress"], arguments=creations[0].arguments)
    token = created_address(claimed.creator, constructor + code)
    assert dev.chain.state.code(token) == code
    assert "did not make" in refusal(token=token, creations=(claimed, *creations[1:]))
    assert not (tmp_path / "verification").exists()


def test_a_pool_from_creation_to_refund(cli, dev):
    key = dev.funded_key(tokens=0)
    assert cli("faucet", key)["balance"] == str(1000 * TOKEN)
    assert "Try again after" in cli.error("faucet", key)
    where = "--endpoint /dns4/pool.example/tcp/4001 --relay https://relay.example/run"
    pool = cli(f"pool create --rules rules.json --orchestrator {ADDRESS.lower()} {where} --escrow 0.5 --gpus 2", key)
    assert (pool["run_hash"], pool["orchestrator"], pool["slash_bps"]) == (make_rules().hash(), ADDRESS, 5000)
    assert (pool["escrow"]["funded"], pool["requirements"]["gpu_count"]) == (str(TOKEN // 2), 2)

    flag = f"--pool {pool['id']}"
    assert "now has 10.5 SWARM unsettled" in cli.text(f"pool fund 10 {flag}", key)
    cli(f"pool set-endpoints --endpoint /ip6/::1/tcp/1 {flag}", key)
    cli(f"pool pause {flag}", key)
    shown = cli(f"pool show {flag}")
    assert (shown["status"], shown["endpoints"], shown["relays"]) == ("paused", ["/ip6/::1/tcp/1"], pool["relays"])
    cli(f"pool resume {flag}", key)
    assert "--yes" in cli.error(f"pool close {flag}", key)
    assert cli("pool list")[-1]["status"] == "open"
    assert "Only the operator" in cli.error(f"pool close --yes {flag}", dev.admin)
    cli(f"pool close --yes {flag}", key)
    assert "has not posted its last settlement" in cli.error(f"pool refund {flag}", key)
    dev.advance(60)
    assert cli(f"pool refund {flag}", key)["amount"] == str(21 * TOKEN // 2)
    assert dev.chain.token_balance(key.address) == 1000 * TOKEN


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--escrow 1,000", "not an amount"),
        ("--escrow 1000000000000000000", "not base units"),
        ("--escrow 9999999", "prime-contracts faucet"),
        ("--min-stake 0.5", "at least 1 SWARM"),
        ("--quorum 1", "from 2 to 9"),
        ("--endpoint pool.example:4001", "/ip4/ADDRESS/tcp/PORT"),
        ("--endpoint /ip4/0.0.0.0/tcp/4001", "public address"),
        ("--relay relay.example", "https://HOST"),
        ("--relay https://relay.example/?token=SECRET", "goes on chain for good"),
        (f"--orchestrator {ADDRESS[:-1]}D", "typo"),
        (f"--orchestrator 0x{'ab' * 29}SECRET", "40 hex digits"),
        ("--rules missing.json", "No such file"),
    ],
)
def test_a_bad_pool_is_refused_and_nothing_is_sent(cli, dev, operator, options, cause):
    nonce = dev.chain.state.nonce(operator.address)
    message = cli.error(f"pool create --rules rules.json --orchestrator {ADDRESS} {options}", operator)
    assert cause in message
    assert "SECRET" not in message
    assert dev.chain.state.nonce(operator.address) == nonce


def test_rules_keep_their_hash_however_they_are_saved_and_unsafe_ones_are_refused(cli, operator, tmp_path):
    line = f"pool create --rules rules.json --orchestrator {ADDRESS}"
    (tmp_path / "rules.json").write_text(make_rules().model_dump_json(indent=2), encoding="utf-16", newline="\r\n")
    assert cli(line, operator)["run_hash"] == make_rules().hash()
    (tmp_path / "rules.json").write_bytes(make_rules(device_classes=("cuda",)).encode())
    assert "could slash an honest worker" in cli.error(line, operator)


def test_a_new_pool_shows_what_its_validators_cost(cli, operator, tmp_path):
    line = f"pool create --rules rules.json --orchestrator {ADDRESS}"
    assert "replayed" not in cli.text(line, operator)
    (tmp_path / "rules.json").write_bytes(make_rules(validator_price_per_token=10**14).encode())
    assert "0.0001 SWARM for each token replayed" in cli.text(line, operator)
    assert cli(line, operator)["validator_price_per_token"] == str(10**14)


def test_a_failed_read_after_a_payment_does_not_invite_a_second(cli, dev, operator, monkeypatch):
    def fail(*_):
        raise ChainUnavailable("Try again.")

    pool = dev.create_pool(operator, escrow=0)
    monkeypatch.setattr(Chain, "escrow", fail)
    for line in (f"pool fund 1 --pool {pool.id}", f"pool create --rules rules.json --orchestrator {ADDRESS}"):
        assert "Do not repeat" in cli.error(line, operator)


def test_a_strangers_text_stays_text(cli, dev, operator):
    pool = dev.create_pool(operator, escrow=0, relays=["\x1b[2J[red]\nrun this"])
    assert r"\x1b[2J[red]\nrun this" in cli.text(f"pool show --pool {pool.id}")


def test_a_false_accusation_costs_the_accusers(cli, dev, operator, tmp_path, monkeypatch):
    pool = dev.create_pool(operator, escrow=0)
    monkeypatch.setenv("PRIME_POOL", str(pool.id))
    liars, node = [dev.funded_key() for _ in range(2)], dev.add_node(operator, pool)
    for liar in liars:
        assert "100 SWARM short" in cli.text(f"validator admit {liar.address}", operator)
        assert "is voting" in cli.text("validator bond", liar)
    assert "nothing was sent" in cli.text("validator bond", liars[0])

    (tmp_path / "accusation.json").write_bytes(dev.accusation(pool, node, liars).encode())
    case = cli("case accuse accusation.json", liars[0])["case"]["id"]
    assert "deadline has not come" in cli.error(f"case execute {case}", liars[0])
    cli(f"case appeal {case} --signature {dev.chain.sign_appeal(node, case)}", dev.admin)
    cli("validator unbond", liars[0])
    assert "1 open case" in cli.error("validator withdraw", liars[0])
    assert "Only the arbiter" in cli.error(f"case rule {case} --slash", liars[0])
    assert "either" in cli.error(f"case rule {case}", dev.admin)
    call = cli(f"case rule {case} --overturn --unsigned")
    sent = dev.chain.state.rpc.request(
        "eth_getTransactionByHash", cli(f"case rule {case} --overturn", dev.admin)["tx_hash"]
    )

    assert (sent["to"], sent["input"]) == (call["to"].lower(), call["data"])
    assert cli(f"case show {case}")["status"] == cli(f"case list --node {node.address}")[0]["status"] == "overturned"
    assert dev.chain.node(node.address).stake == 100 * TOKEN
    assert cli("validator withdraw", liars[0])["amount"] == str(75 * TOKEN)
    cli(f"validator remove {liars[1].address}", operator)
    assert [(one["bond"], one["admitted"]) for one in cli("validator list")] == [("0", True), (str(75 * TOKEN), False)]


def test_cases_are_executed_and_dismissed(cli, dev, operator):
    pool = dev.create_pool(operator, escrow=0)
    validators = [dev.add_validator(operator, pool) for _ in range(2)]
    for _ in range(2):
        dev.chain.accuse(operator, dev.accusation(pool, dev.add_node(operator, pool), validators))
    first, second = (case["id"] for case in cli(f"case list --pool {pool.id}"))
    assert "ruling by" in cli.text(f"case appeal {second}", operator)
    dev.advance(120)
    assert "50 SWARM are burned" in cli.text(f"case execute {first}", operator)
    cli(f"case dismiss {second}", operator)
    assert "dismissed" in cli.text(f"case show {second}")
    assert "executed" in cli.text("case list")
    assert "no case 999" in cli.error("case show 999")


def test_the_admin_role_moves_in_two_steps(cli, dev, operator):
    cli(f"admin offer {operator.address}", dev.admin)
    assert "not the network's admin" in cli.error("admin pause", operator)
    cli("admin accept", operator)
    cli("admin pause", operator)
    assert "network is paused" in cli.error(f"pool create --rules rules.json --orchestrator {ADDRESS}", operator)
    cli("admin resume", operator)
    assert (cli("verify")["admin"], cli("verify")["paused"]) == (operator.address, False)


def test_show_and_list_give_a_pools_steward_and_runs(cli, dev, operator):
    pool = dev.create_stewarded_pool(operator, new_key())
    dev.chain.open_run(operator, pool.id, second := make_rules(max_tokens=8).hash())
    shown = cli(f"pool show --pool {pool.id}")
    assert (shown["steward"], shown["cap"]["amount"]) == (dev.deployment.steward, str(10_000 * TOKEN))
    assert [run["rules_hash"] for run in shown["runs"]] == [make_rules().hash(), second]
    assert re.search(rf"run 2 +opened .* {second}", cli.text(f"pool show --pool {pool.id}"))
    assert re.search(rf"^{pool.id} .* {pool.steward} +2$", cli.text("pool list"), re.MULTILINE)
    dev.chain.close_pool(operator, pool.id)
