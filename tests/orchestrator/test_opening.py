"""`init` and `open`, through their command lines. tests/contracts/test_guide.py runs them with the real `prepare`."""

import json
import secrets
import shutil
import sys
import tomllib
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import pytest
import tomlkit

from prime_common.protocol.merkle import Shares
from prime_common.runtime.config import load_section
from prime_common.runtime.run import RunSettings
from prime_common.runtime.wallets import load_wallet
from prime_contracts.records import Cap
from prime_contracts.rpc.failover import Rpc
from prime_contracts.units import TOKEN
from prime_devnet.chain import give_gas
from prime_orchestrator.cli import main
from prime_orchestrator.opening import command
from prime_trainer.cli.options import read_job
from tests.support.chain import embedded_chain, make_rules, new_key
from tests.support.wallets import ContractWallet, HardwareWallet

ESCROW = 4 * 16 * 4 * 2 * 64 * 10**15  # four times init's steps and groups, for the rules of `make_rules`
GAS = 5 * 10**15
STEPS = 12  # of the operator: the pool, three for each of two validators, and five for the run


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def dev(tmp_path_factory):
    with embedded_chain(tmp_path_factory.mktemp("chain")) as dev:
        yield dev


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Gives the JSON, or with `fails` the error."""
    monkeypatch.chdir(tmp_path)

    def run(line, fails=False):
        monkeypatch.setattr(sys, "argv", ["prime-orchestrator", *line.split(), "--json"])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        output, run.shown = capsys.readouterr()
        assert bool(ended.value.code) == fails, run.shown
        return run.shown.partition("error: ")[2] if fails else json.loads(output)

    return run


@pytest.fixture
def keys(cli, dev, monkeypatch):
    """A folder that is ready for `open`. Its rules come without a model, which takes seconds to load."""

    def prepare(self, _):
        run = load_section(self.config, "run", RunSettings)
        if not run.rules_path.exists():
            run.dir.mkdir(exist_ok=True)
            rules = make_rules(price_per_token=run.price_per_token, salt=f"0x{secrets.token_hex(32)}")
            run.rules_path.write_bytes(rules.encode())

    monkeypatch.setattr(command.Open, "_prepare", prepare)
    addresses = cli("init")["addresses"]
    shutil.copy(dev.deployment_path, "deployment.json")
    give_gas(dev.url, addresses["operator"])
    dev.chain.transfer(dev.admin, addresses["operator"], 1000 * TOKEN)
    return addresses


def edit(section, to="run.toml", **values):
    document = tomlkit.parse(Path("run.toml").read_text())
    document[section].update(values)
    Path(to).write_text(tomlkit.dumps(document))


def assert_opened_once(chain, keys, operator):
    (pool,) = [one for one in chain.pools() if one.operator == operator]
    run = load_section(Path("run.toml"), "run", RunSettings)
    assert (run.pool, pool.run_hash, pool.orchestrator) == (pool.id, run.read_charter().hash(), keys["orchestrator"])
    assert [one.rules_hash for one in chain.runs(pool.id)] == [run.read_rules().hash()]
    assert (chain.escrow(pool.id).funded, pool.cap) == (ESCROW, Cap(100 * TOKEN))
    assert chain.token_balance(operator) == 800 * TOKEN - ESCROW and chain.gas_balance(keys["orchestrator"]) == GAS
    assert [(one.address, one.bond, one.can_vote(pool)) for one in chain.validators(pool.id)] == [
        (keys[name], 100 * TOKEN, True) for name in ("validator-1", "validator-2")
    ]
    assert all(chain.gas_balance(keys[name]) < GAS for name in ("validator-1", "validator-2"))
    return pool


def test_init_writes_the_devnets_run_and_overwrites_nothing(cli):
    Path("pool").mkdir()
    Path("pool/operator.json").write_text((own := new_key()).secret.hex())
    addresses = cli("init pool --host pool.example --port 5001")["addresses"]
    assert addresses["operator"] == own.address and len(set(addresses.values())) == 5
    assert "never overwritten" in cli("init pool", fails=True)
    assert all(load_wallet(f"pool/{name}.json").address == address for name, address in addresses.items())

    job, learns = read_job(Path("pool/run.toml")), read_job(files("prime_devnet") / "configs/default.toml")
    assert job.settings == learns.settings.model_copy(update={"device": "auto", "checkpoint_every": 10})
    across_hosts = learns.run.model_dump() | {"max_lag": 2}
    assert job.run.model_dump(exclude={"dir", "pool_dir", "deployment"}).items() <= across_hosts.items()
    assert job.dataset.digest == learns.dataset.digest
    assert tomllib.loads(Path("pool/run.toml").read_text())["pool"]["endpoints"] == ["/dns4/pool.example/tcp/5001"]


def test_init_reads_the_problems_before_it_makes_a_key(cli):
    assert "missing.csv" in cli("init --dataset missing.csv", fails=True)
    assert "--dataset" in cli("init --device cuda", fails=True)
    assert "peers can dial" in cli("init --host http://a", fails=True)
    assert not list(Path().iterdir())
    Path("own.csv").write_text("question,answer\n" + "".join(f"What is {n} + 1?,{n + 1}\n" for n in range(400)))
    for device, max_tokens in (("cpu", 256), ("cuda", 4096)):
        cli(f"init {device} --dataset own.csv --device {device} --host ::1")
        job = read_job(Path(device, "run.toml"))
        assert (job.run.max_tokens, job.dataset.task_types) == (max_tokens, {"verifiable_math"})


def test_it_shows_the_cost_and_keeps_no_rules_that_nobody_agreed_to(cli, dev, keys):
    block = dev.chain.block_number()
    plan = cli("open --wallet operator.json --dry-run")
    assert (plan["swarm"], plan["wei"]) == (str(ESCROW + 200 * TOKEN), str(3 * GAS))
    assert "at least 0.0005 SWARM a token" in cli.shown and "100 SWARM at once" in cli.shown
    assert "The cap is no less than the escrow" in cli.shown
    assert "--yes" in cli("open --wallet operator.json", fails=True)
    edit("pool", to="rich.toml", escrow=900.5)
    assert "needs 1100.5 SWARM, and holds 1000" in cli("open --config rich.toml --wallet operator.json -y", fails=True)
    assert dev.chain.block_number() == block and not list(Path("run").glob("*.json"))

    before = dev.chain.gas_balance(keys["operator"])
    assert cli("open --wallet operator.json --yes")["steps"] == plan["steps"]
    assert 0 < before - dev.chain.gas_balance(keys["operator"]) - 3 * GAS <= int(plan["fee"])
    assert_opened_once(dev.chain, keys, keys["operator"])


@pytest.mark.parametrize("moment", ["before each broadcast", "after each broadcast", "and the journal is lost"])
def test_killed_at_every_step_it_does_nothing_twice(cli, dev, keys, moment, monkeypatch, tmp_path):
    request, seen = Rpc.request, set()

    def killing(self, method, *params, **options):
        if method != "eth_sendRawTransaction" or params[0] in seen:
            return request(self, method, *params, **options)
        seen.add(params[0])
        if moment != "before each broadcast":
            request(self, method, *params, **options)
        raise Killed

    monkeypatch.setattr(Rpc, "request", killing)
    for attempt in range(STEPS + 3):
        if moment == "and the journal is lost":
            monkeypatch.setenv("PRIME_TRANSACTIONS_DIR", str(tmp_path / f"journal-{attempt}"))
        with suppress(Killed):
            cli("open --wallet operator.json --yes")
    assert cli("open --wallet operator.json")["steps"] == []
    assert (len(seen), dev.chain.state.nonce(keys["operator"])) == (STEPS + 2, STEPS)
    assert_opened_once(dev.chain, keys, keys["operator"])


def test_a_dry_run_does_not_finish_an_interrupted_transaction(cli, dev, keys, monkeypatch):
    request = Rpc.request

    def killing(self, method, *params, **options):
        if method == "eth_sendRawTransaction":
            raise Killed
        return request(self, method, *params, **options)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Rpc, "request", killing)
        cli("open --wallet operator.json --yes")
    assert "Create the pool" in cli("open --wallet operator.json --dry-run")["steps"]
    assert dev.chain.state.nonce(keys["operator"]) == 0


@pytest.mark.parametrize(("kind", "at_once", "rounds"), [(ContractWallet, None, 2), (HardwareWallet, 1, STEPS + 1)])
def test_a_wallet_elsewhere_sends_whole_batches_or_stops_after_each_transaction(cli, dev, keys, kind, at_once, rounds):
    wallet = kind(dev.url)
    give_gas(dev.url, wallet.address)
    dev.chain.transfer(dev.admin, wallet.address, 1000 * TOKEN)
    for number in range(rounds):
        batch = cli(f"open --unsigned --from {wallet.address}")
        assert not any(one["description"].startswith("Call ") for one in batch["transactions"])
        if number == 0:
            dev.create_stewarded_pool(dev.admin, new_key())  # takes the id that was next
        wallet.send_batch(batch, at_once)
    assert cli(f"open --unsigned --from {wallet.address}")["run"] == 1
    assert_opened_once(dev.chain, keys, wallet.address)


def test_the_next_run_opens_in_the_same_pool_once_it_may(cli, dev, keys):
    chain, line = dev.chain, "open --wallet operator.json --yes"
    pool_id = cli(line)["pool"]
    edit("run", to="next.toml", dir="next", price_per_token=4 * 10**14)
    assert "Run 1 of pool" in (error := cli(f"{line} --config next.toml", fails=True)) and "not over" in error
    shares = Shares(pool_id=pool_id, run=1, policy_version=1, model_hash=f"0x{'11' * 32}", tokens={keys["operator"]: 1})
    chain.finish_run(load_wallet("orchestrator.json"), shares)
    assert "new [run] dir" in cli(line, fails=True)
    assert "outside its pool's charter: its price_per_token" in cli(f"{line} --config next.toml", fails=True)
    assert "operator is" in cli("open --wallet trainer.json --config next.toml", fails=True)

    chain.remove_validator(load_wallet("operator.json"), pool_id, keys["validator-2"])
    edit("pool", validators=[stranger := new_key().address])
    edit("run", to="next.toml", dir="next", price_per_token=2 * 10**15)
    chain.set_cap(load_wallet("operator.json"), pool_id, Cap(5 * TOKEN))
    assert cli(f"{line} --config next.toml")["run"] == 2
    assert chain.pool(pool_id).cap == Cap(5 * TOKEN) and "keeps its cap" in cli.shown
    assert chain.escrow(pool_id).funded == 2 * ESCROW
    assert [one.address for one in chain.validators(pool_id) if one.admitted] == [keys["validator-1"], stranger]

    edit("run", to="third.toml", dir="third")
    assert cli(f"{line} --config third.toml --cut-short")["steps"] == ["Open run 3"]
    assert "holds run 2" in cli(f"{line} --config next.toml", fails=True)
