"""A deployment is never upgraded, so this release must know the contracts of every earlier one."""

import json
import subprocess
import sys
from dataclasses import asdict

import pytest
from eth_abi import encode

from prime_common.protocol.signing import hash_bytes
from prime_contracts.build.artifacts import COMPILED, CONTRACTS, builds, load_artifact, standard_input
from prime_contracts.build.compiler import SOURCES
from prime_contracts.build.verification import verify_deployment
from prime_contracts.client import Chain
from prime_contracts.deploy import DEV_PARAMETERS, SUPPLY, deploy
from prime_contracts.transactions.sender import Call, Sender
from prime_devnet.chain import give_gas
from tests.formats.conftest import FROZEN
from tests.support.chain import new_key


@pytest.fixture
def build(release):
    return release.name if release.name in FROZEN else None


def contracts_of(build):
    return CONTRACTS if build == "0.1.0" else COMPILED


def test_every_release_has_a_recorded_build_and_no_other_build_is_trusted():
    assert set(builds()) == {None, *FROZEN}, "python -m tests.formats.write records a release's build"


def test_the_code_on_a_releases_chain_is_its_recorded_build(old_chain, build):
    chain, _ = old_chain
    for name in contracts_of(build):
        code = chain.state.code(chain.deployment.address(name))
        assert load_artifact(name, build).built(code)
        assert load_artifact(name).matches(code)


def test_verify_accepts_a_releases_chain_and_gives_explorers_that_releases_sources(release, old_chain, build, tmp_path):
    _, url = old_chain
    flags = ["--deployment", release / "deployment.json", "--rpc-url", url, "--into", tmp_path]
    program = [sys.executable, "-c", "from prime_contracts.cli import main; main()"]
    subprocess.run([*program, "verify", *flags], check=True)
    assert json.loads((tmp_path / "standard-input.json").read_bytes()) == standard_input(build)
    for name in contracts_of(build):
        assert json.loads((tmp_path / f"{name}.sourcify.json").read_bytes())["stdJsonInput"] == standard_input(build)


@pytest.mark.parametrize(("name", "version"), [(name, each) for each in FROZEN for name in contracts_of(each)])
def test_the_abi_is_that_of_every_release(name, version):
    # `internalType` says where the source declares a struct. No selector, topic or encoding depends on it.
    released = json.dumps(load_artifact(name, version).abi).replace("struct Staking.", "struct IStaking.")
    assert load_artifact(name).abi == json.loads(released)


@pytest.mark.slow
@pytest.mark.parametrize("version", FROZEN)
def test_a_releases_sources_compile_to_its_build(version):
    request = json.dumps(standard_input(version))
    solc = subprocess.run([SOURCES / "tools/solc", "--standard-json"], input=request, text=True, stdout=subprocess.PIPE)
    compiled = json.loads(solc.stdout)["contracts"]
    for name in contracts_of(version):
        artifact = load_artifact(name, version)
        assert compiled[artifact.source][name]["evm"]["bytecode"]["object"] == artifact.bytecode.hex()


class Killed(BaseException):
    pass


def begin_as_0_1_0(chain, key, path, count):
    """Sends the first `count` contracts, under the intents that 0.1.0 writes to the journal."""
    values, addresses = asdict(DEV_PARAMETERS), []
    periods = ("appeal_window", "ruling_window", "evidence_max_age", "clock_skew", "unbonding_period")
    staking = [values[name] for name in (*periods, "appeal_bond_bps", "validator_cut_bps")]
    for name in CONTRACTS[:count]:
        words = {
            "Token": [key.address, SUPPLY, values["faucet_amount"]],
            "Registry": [key.address, values["stake_floor"]],
            "Staking": [*addresses[:2], key.address, *staking],
            "Rewards": [*addresses[:2], values["settlement_window"]],
        }[name]
        arguments = encode(["address" if isinstance(word, str) else "uint256" for word in words], words)
        code = load_artifact(name, "0.1.0").bytecode + arguments
        intent = f"deploy {name} {hash_bytes(bytes(path.resolve()) + code)}"
        addresses.append(Sender(chain.state).send(key, intent, Call(None, code), once=True).receipt["contractAddress"])


@pytest.mark.parametrize(("count", "in_flight"), [(2, False), (3, True), (3, False)])
def test_a_deploy_that_0_1_0_began_is_finished_with_no_contract_sent_twice(
    old_chain, tmp_path, monkeypatch, count, in_flight
):
    (chain, url), key, path = old_chain, new_key(), tmp_path / "deployment.json"
    give_gas(url, key.address)
    if in_flight:
        begin_as_0_1_0(chain, key, path, count - 1)
        write = chain.state.journal.write

        def die_once_written(address, history):
            write(address, history)
            if history.pending:
                raise Killed

        with monkeypatch.context() as patch:
            patch.setattr(chain.state.journal, "write", die_once_written)
            with pytest.raises(Killed):
                begin_as_0_1_0(chain, key, path, count)
    else:
        begin_as_0_1_0(chain, key, path, count)

    with Chain(deploy(key, [url], path), [url]) as resumed:
        verify_deployment(resumed)
        assert resumed.state.nonce(key.address) == len(COMPILED)
        staking = load_artifact("Staking", "0.1.0" if count > 2 else None)
        assert staking.built(resumed.state.code(resumed.deployment.staking))
