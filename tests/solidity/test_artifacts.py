import shutil
from dataclasses import replace

import pytest

from prime_common.errors import PrimeError
from prime_contracts.build import artifacts
from prime_contracts.build.artifacts import (
    COMPILED,
    CONTRACTS,
    FOLDER,
    RELEASED,
    builds,
    find_release,
    load_artifact,
    standard_input,
)
from prime_contracts.build.compiler import SOURCES, build_input, compile_contracts, record_release

needs_tools = pytest.mark.skipif(not (SOURCES / "node_modules").is_dir(), reason="run: npm ci --prefix contracts")


@pytest.fixture
def checkout(tmp_path):
    copy = tmp_path / "my contracts"
    shutil.copytree(SOURCES, copy, ignore=shutil.ignore_patterns("node_modules", "prime_contracts", "out", "cache"))
    (copy / "node_modules").symlink_to(SOURCES / "node_modules")
    return copy


@needs_tools
def test_the_shipped_artifacts_are_what_the_sources_compile_to(tmp_path):
    fresh = {path.name: path.read_text() for path in compile_contracts(into=tmp_path)}
    stale = [name for name, content in fresh.items() if (FOLDER / name).read_text() != content]
    assert not stale, "Run: prime-contracts compile"
    assert {path.name for path in FOLDER.iterdir()} == {*fresh, RELEASED.name}


@needs_tools
def test_a_windows_checkout_gives_the_same_input(checkout):
    for path in (*checkout.glob("*.sol"), *checkout.glob("staking/*.sol")):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_text().replace("\n", "\r\n").encode())
    assert build_input(checkout) == standard_input()


@needs_tools
def test_a_compile_error_names_the_place_and_writes_nothing(checkout, tmp_path):
    (checkout / "Rewards.sol").write_text("contract Rewards {")
    with pytest.raises(PrimeError, match=r"(?s)do not compile.*Rewards\.sol:1"):
        compile_contracts(checkout, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@needs_tools
def test_a_missing_import_is_named(checkout):
    (checkout / "libraries/Paging.sol").unlink()
    with pytest.raises(PrimeError, match=r"Paging\.sol is missing"):
        build_input(checkout)


def test_compiling_without_a_checkout_or_tools_says_what_to_do(tmp_path):
    with pytest.raises(PrimeError, match="needs a checkout"):
        build_input(tmp_path)
    (tmp_path / "package.json").touch()
    with pytest.raises(PrimeError, match="npm ci"):
        build_input(tmp_path)


def test_damaged_artifacts_say_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setattr(artifacts, "FOLDER", tmp_path)
    (tmp_path / artifacts.INPUT_FILE).write_text("{")
    with pytest.raises(PrimeError, match="Reinstall"):
        standard_input()


def test_a_recorded_build_reads_back_and_a_damaged_one_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(artifacts, "RELEASED", tmp_path)
    path = record_release("9.9.9", tmp_path)
    assert list(builds()) == [None, "9.9.9"]
    assert [load_artifact(name, "9.9.9") for name in CONTRACTS] == [load_artifact(name) for name in CONTRACTS]
    assert standard_input("9.9.9") == standard_input()

    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(PrimeError, match=r"9\.9\.9\.zip is missing or damaged\. Reinstall"):
        standard_input("9.9.9")


def test_contracts_of_different_builds_have_no_common_sources():
    with pytest.raises(PrimeError, match="different releases"):
        find_release([load_artifact("Token"), replace(load_artifact("Staking"), bytecode=b"another build")])


@pytest.mark.parametrize(("name", "release"), [(name, release) for name in COMPILED for release in builds(name)])
def test_code_matches_whatever_its_immutables_but_not_otherwise(name, release):
    artifact, current = load_artifact(name, release), load_artifact(name)
    code = bytearray(artifact.deployed_bytecode)
    for start, length in artifact.immutable_references:
        code[start : start + length] = b"\xff" * length
    assert code != artifact.deployed_bytecode
    assert current.matches(bytes(code))

    assert not current.matches(b"")
    assert not current.matches(bytes(code) + b"\0")
    assert not any(load_artifact(other).matches(bytes(code)) for other in CONTRACTS if other != name)
    # The opcodes on both sides of each immutable, the first opcode, and the hash of the sources near the end.
    edges = [place for start, length in artifact.immutable_references for place in (start - 1, start + length)]
    for place in (*edges, 0, len(code) - 20):
        changed = code.copy()
        changed[place] ^= 1
        assert not current.matches(bytes(changed))
