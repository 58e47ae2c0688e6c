"""Checks that a deployment is these sources, and writes what block explorers need to show the same."""

import json
from dataclasses import dataclass
from pathlib import Path

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address, Hash
from prime_common.protocol.signing import unhex
from prime_common.runtime.files import write_atomically
from prime_contracts.build.artifacts import CONTRACTS, Artifact, find_artifact, find_release, standard_input
from prime_contracts.build.creation import created_address
from prime_contracts.deployment import Creation
from prime_contracts.reader import ChainReader


@dataclass(frozen=True)
class Verified:
    contract: str
    address: Address
    creation_tx: Hash | None  # if it made the contract directly
    constructor_arguments: bytes
    artifact: Artifact  # of the build that made it


def verify_deployment(chain: ChainReader) -> list[Verified]:
    """Matching code is not enough: another constructor could have left any storage and immutables behind it."""
    deployment = chain.deployment
    creations = deployment.creations or (None,) * len(CONTRACTS)
    if not len(deployment.creation_txs) == len(creations) == len(CONTRACTS):
        raise PrimeError("The deployment file lacks some `creation_txs` or `creations`. Ask for the original file.")
    verified = [_verify(chain, *one) for one in zip(CONTRACTS, deployment.creation_txs, creations, strict=True)]
    for contract in ("Staking", "Rewards"):
        for part in ("Token", "Registry"):
            if (used := chain.view(contract, part.lower())) != deployment.address(part):
                raise PrimeError(f"{contract} uses the {part} at {used}, not the file's. Do not use this deployment.")
    return verified + ([_verify_steward(chain, deployment.steward)] if deployment.steward else [])


def _verify_steward(chain: ChainReader, address: Address) -> Verified:
    if not chain.is_steward(address) or (artifact := find_artifact("Steward", chain.state.code(address))) is None:
        raise PrimeError(
            f"{address} is not this release's Steward for these contracts. Do not use this deployment, unless the "
            "release that made it verifies it."
        )
    wiring = chain.state.contracts.encode("Steward", "deploy", chain.deployment.registry, chain.deployment.rewards)
    return Verified("Steward", address, None, wiring, artifact)


def _verify(chain: ChainReader, name: str, tx_hash: Hash, creation: Creation | None) -> Verified:
    address = chain.deployment.address(name)
    advice = "Do not use this deployment, unless the release that made it verifies it."
    if not (code := chain.state.code(address)):
        raise PrimeError(f"The chain has no contract at {address}, the file's {name}. Check the file and the RPC URL.")
    if (artifact := find_artifact(name, code)) is None:
        raise PrimeError(f"The code at {address} is not this release's {name}. {advice}")
    if creation:
        if created_address(creation.creator, artifact.bytecode + unhex(creation.arguments)) != address:
            raise PrimeError(f"The constructor of this release's {name} did not make {address}. {advice}")
        return Verified(name, address, None, unhex(creation.arguments), artifact)
    receipt = chain.state.recall("eth_getTransactionReceipt", tx_hash)
    if not receipt or not (transaction := chain.state.recall("eth_getTransactionByHash", tx_hash)):
        raise PrimeError(
            f"Only transaction {tx_hash} can show that {name} was made honestly, and the RPC node has pruned it or "
            "never knew it. Repeat the command once with an archive node's --rpc-url."
        )
    sent = unhex(transaction["input"])
    if (receipt.get("contractAddress") or "").lower() != address.lower() or not sent.startswith(artifact.bytecode):
        raise PrimeError(f"Transaction {tx_hash} did not make {address} with this release's {name}. {advice}")
    return Verified(name, address, tx_hash, sent[len(artifact.bytecode) :], artifact)


def write_explorer_files(verified: list[Verified], folder: Path) -> None:
    """The standard JSON input and each contract's constructor arguments for Basescan, and a request for Sourcify."""
    sources = standard_input(find_release([one.artifact for one in verified[: len(CONTRACTS)]]))
    write_atomically(folder / "standard-input.json", json.dumps(sources).encode())
    for one in verified:
        artifact = one.artifact
        if one.contract == "Steward":  # it may have been added by a later release than the others
            sources = standard_input(find_release([artifact]))
            write_atomically(folder / "Steward.standard-input.json", json.dumps(sources).encode())
        request = {
            "stdJsonInput": sources,
            "compilerVersion": artifact.compiler.removeprefix("v"),
            "contractIdentifier": f"{artifact.source}:{one.contract}",
        } | ({"creationTransactionHash": one.creation_tx} if one.creation_tx else {})
        write_atomically(folder / f"{one.contract}.sourcify.json", json.dumps(request).encode())
        write_atomically(folder / f"{one.contract}.arguments.txt", one.constructor_arguments.hex().encode())
