import pytest

from prime_contracts.build.artifacts import COMPILED, load_artifact
from prime_contracts.records import PoolStatus
from prime_contracts.transactions.descriptions import SENTENCES
from prime_contracts.units import TOKEN
from prime_contracts.unsigned import Printed, Unsigned, safe_batch
from tests.support.chain import make_rules, new_key
from tests.support.wallets import ContractWallet, HardwareWallet

ADDRESS = "0x5aAeb6053F3E94C9b9A09f33669435E7Ef1BeAed"


@pytest.fixture
def cli(cli, dev, monkeypatch, tmp_path):
    monkeypatch.setenv("PRIME_DEPLOYMENT", str(dev.deployment_path))
    (tmp_path / "rules.json").write_bytes(make_rules().encode())
    return cli


@pytest.mark.parametrize("kind", [HardwareWallet, ContractWallet])
def test_a_wallet_elsewhere_runs_a_pool_from_its_creation_to_its_refund(cli, dev, kind):
    wallet, chain, hot = kind(dev.url), dev.chain, dev.funded_key(0)

    def send(line):
        block, batch = chain.block_number(), cli(f"{line} --unsigned --from {wallet.address}")
        assert chain.block_number() == block
        wallet.send_batch(batch)
        return [one["description"] for one in batch["transactions"]], batch["meta"]["description"]

    send("faucet")
    _, said = send(f"pool create --rules rules.json --orchestrator {hot.address} --escrow 300")
    assert "prime-contracts pool fund 300" in said
    pool = chain.pools()[-1]
    assert send(f"pool fund 300 --pool {pool.id}")[0] == [
        f"Let the contract {dev.deployment.rewards} take 300 SWARM, for the next transaction.",
        f"Pay 300 SWARM into the escrow of pool {pool.id}.",
    ]
    send(f"validator admit {wallet.address} --pool {pool.id}")
    wallet.send_lines(cli.text(f"validator bond --pool {pool.id} --unsigned --from {wallet.address}"))
    assert (
        chain.validator(pool.id, wallet.address).can_vote(pool) and chain.token_balance(wallet.address) == 600 * TOKEN
    )
    for line in ("pool set-endpoints --relay http://r.invalid/{0}", "validator unbond", "validator withdraw"):
        send(f"{line} --pool {pool.id}")
    assert send(f"pool pause --pool {pool.id}")[0] == [f"Pause pool {pool.id}."]
    assert send(f"pool resume --pool {pool.id}")[0] == [f"Resume pool {pool.id}."]
    send(f"pool close --pool {pool.id}")
    chain.finalize(hot, pool.id, 0)
    send(f"pool refund --pool {pool.id}")
    assert (chain.pool(pool.id).status, chain.token_balance(wallet.address)) == (PoolStatus.CLOSED, 1000 * TOKEN)


def test_an_approval_that_was_sent_is_not_printed_again(cli, dev):
    wallet, pool = HardwareWallet(dev.url), dev.create_pool(dev.admin)
    dev.chain.transfer(dev.admin, wallet.address, TOKEN)
    line = f"pool fund 1 --pool {pool.id} --unsigned --from {wallet.address}"
    wallet.send_batch(first := cli(line), count=1)
    assert cli(line)["transactions"] == first["transactions"][1:]


def test_what_the_contracts_would_refuse_is_not_printed(cli, dev):
    pool, key = dev.create_pool(dev.admin), dev.funded_key()
    assert "Only the operator" in cli.error(f"pool close --pool {pool.id} --unsigned --from {ADDRESS}")
    assert "holds 0 SWARM" in cli.error(f"pool fund 1 --pool {pool.id} --unsigned --from {ADDRESS}")
    dev.chain.close_pool(dev.admin, pool.id)
    assert "closed" in cli.error(f"pool fund 1 --pool {pool.id} --unsigned", key)
    assert "--from ADDRESS" in cli.error("faucet --unsigned")
    assert "Add --unsigned" in cli.error(f"faucet --from {ADDRESS}", new_key())
    assert "typo" in cli.error(f"faucet --unsigned --from {ADDRESS.replace('a', 'A', 1)}")


def test_a_wallet_in_the_environment_does_not_stand_for_the_multisig(cli, dev, monkeypatch, tmp_path):
    """As in release 0.1.0, which did not even open it."""
    call = cli("admin pause --unsigned")
    (tmp_path / "operator.key").write_text(new_key().secret.hex())
    monkeypatch.setenv("PRIME_WALLET", "operator.key")
    assert cli("admin pause --unsigned")["data"] == call["data"]
    assert cli.error(f"admin pause --unsigned --from {ADDRESS}")


def test_the_checksum_is_the_one_that_the_transaction_builder_computes(monkeypatch):
    """The expected value is from `addChecksum` in the npm package @morpho-labs/gnosis-tx-builder."""
    monkeypatch.setattr("time.time", lambda: 1)
    key = Unsigned(ADDRESS)
    key.chain_id, key.calls = 84532, [Printed(ADDRESS, 5, b"", 'Send "é".'), Printed(ADDRESS, 0, b"\x01", "Call.")]
    assert safe_batch(key)["meta"]["checksum"] == "0x1bd630c5718b57b10bd0390add12d900b9fbc0492162c0a0da66e7bd75994bfb"


def test_each_sentence_is_for_a_function_that_exists():
    functions = {one["name"] for name in COMPILED for one in load_artifact(name).abi if one["type"] == "function"}
    assert SENTENCES.keys() <= functions
