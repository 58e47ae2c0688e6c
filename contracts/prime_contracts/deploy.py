"""Deploys the contracts. The sender's journal remembers each one, so an interrupted deployment resumes."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import structlog

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address
from prime_common.protocol.signing import Key, checksum_address, hash_bytes
from prime_contracts.build.artifacts import COMPILED, CONTRACTS, builds, load_artifact
from prime_contracts.build.creation import LAUNCHER, created_address
from prime_contracts.deployment import NETWORKS, Creation, Deployment, load_deployment
from prime_contracts.records import Parameters
from prime_contracts.rpc.failover import Json, Rpc, quantity
from prime_contracts.rpc.state import ChainState
from prime_contracts.rpc.urls import is_loopback, public_part
from prime_contracts.transactions.fees import l1_fee, quote_fees
from prime_contracts.transactions.sender import Call, Sender, SendingPace, estimate_gas
from prime_contracts.units import TOKEN

_DAY = 24 * 3600

SUPPLY = 10**9 * TOKEN  # minted to the deployer
PUBLIC_PARAMETERS = Parameters(
    appeal_window=3 * _DAY,
    ruling_window=7 * _DAY,
    evidence_max_age=_DAY,
    clock_skew=120,
    unbonding_period=7 * _DAY,
    settlement_window=7 * _DAY,
    appeal_bond_bps=2_000,
    validator_cut_bps=2_500,
    stake_floor=TOKEN,
    faucet_amount=1_000 * TOKEN,
)
DEV_PARAMETERS = replace(
    PUBLIC_PARAMETERS,
    appeal_window=20,
    ruling_window=120,
    evidence_max_age=900,
    unbonding_period=1200,
    settlement_window=60,
)

log = structlog.get_logger()


def default_parameters(chain_id: int) -> Parameters:
    return DEV_PARAMETERS if chain_id in NETWORKS["dev"].chain_ids else PUBLIC_PARAMETERS


@dataclass(frozen=True)
class Estimate:
    contract: str
    gas: int
    fee: int  # in wei, at today's prices and with the L1 part
    deployed: Address | None = None  # by an interrupted run, so it costs nothing more


class Deployer:
    def __init__(
        self,
        key: Key,
        rpc: Rpc,
        path: Path,
        parameters: Parameters | None = None,
        arbiter: Address | None = None,
        admin: Address | None = None,
        pace: SendingPace | None = None,
    ) -> None:
        self._key, self._path, self._state = key, path, ChainState(rpc)
        self._sender = Sender(self._state, pace)
        self._arbiter, self._admin = arbiter or key.address, admin or key.address
        self._parameters = parameters or default_parameters(rpc.chain_id)
        self._builds = list(builds())

    def finished(self) -> Deployment | None:
        """The deployment that the file already holds. A file that does not fit this chain is never overwritten."""
        if not self._path.exists():
            return None
        deployment = load_deployment(self._path)
        if deployment.chain_id != self._state.rpc.chain_id or not self._state.code(deployment.rewards):
            raise PrimeError(
                f"{self._path} names contracts that this chain lacks. Move it away, or choose another file."
            )
        return deployment

    def _step(self, name: str, addresses: dict[str, Address]) -> tuple[str, bytes, bytes]:
        """The intent, the creation code, and the constructor arguments that end it."""
        # An estimate uses the deployer's address for contracts that do not exist yet.
        token, registry, _, rewards = (addresses.get(other, self._key.address) for other in CONTRACTS)
        arguments: dict[str, tuple[Any, ...]] = {
            "Token": (self._key.address, SUPPLY, self._parameters.faucet_amount),
            "Registry": (self._admin, self._parameters.stake_floor),
            "Staking": (token, registry, asdict(self._parameters) | {"arbiter": self._arbiter}),
            "Rewards": (token, registry, self._parameters.settlement_window),
            "Steward": (registry, rewards),
        }
        encoded, path = self._state.contracts.encode(name, "deploy", *arguments[name]), bytes(self._path.resolve())
        self._builds = [build for build in self._builds if build in builds(name)] or [None]
        codes = {build: load_artifact(name, build).bytecode + encoded for build in self._builds}
        intents = {build: f"deploy {name} {hash_bytes(path + code)}" for build, code in codes.items()}
        # A deployment that an earlier release began is finished with that release's build.
        begun = self._state.journal.read(self._key.address).intents()
        self._builds = [build for build in self._builds if intents[build] in begun] or self._builds
        return intents[self._builds[0]], codes[self._builds[0]], encoded

    def _locate(self, receipt: Json, code: bytes, arguments: bytes) -> tuple[Address, Creation | None]:
        made = checksum_address(receipt["contractAddress"])
        if self._state.code(made):  # 0.1.0 sent it, with no launcher
            return made, None
        return created_address(made, code), Creation(creator=made, arguments=f"0x{arguments.hex()}")

    def estimate(self) -> list[Estimate]:
        """Sends nothing. It also finds parameters that a constructor would refuse, before any gas is spent."""
        price = self._state.head().base_fee + quote_fees(self._state).tip
        addresses: dict[str, Address] = {}
        estimates = []
        for name in COMPILED:
            intent, code, arguments = self._step(name, addresses)
            if receipt := self._sender.earlier(self._key, intent):
                addresses[name], _ = self._locate(receipt, code, arguments)
                estimates.append(Estimate(name, 0, 0, addresses[name]))
            else:
                gas = estimate_gas(self._state, self._key.address, Call(None, LAUNCHER + code))
                estimates.append(Estimate(name, gas, gas * price + l1_fee(self._state, code)))
        return estimates

    def gas_balance(self) -> int:
        return self._state.balance(self._key.address)

    def run(self, rpc_urls: Sequence[str]) -> Deployment:
        """`rpc_urls` go into the file, if they are safe to publish."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        addresses: dict[str, Address] = {}
        intents, receipts, creations = [], [], []
        for name in COMPILED:
            intent, code, arguments = self._step(name, addresses)
            receipt = self._sender.send(self._key, intent, Call(None, LAUNCHER + code), once=True).receipt
            addresses[name], creation = self._locate(receipt, code, arguments)
            creations.append(creation)
            intents.append(intent)
            receipts.append(receipt)
            log.info("deployed", contract=name, address=addresses[name])
        chain_id = self._state.rpc.chain_id
        # The Steward's address proves by itself how it was made.
        creations, receipts = creations[: len(CONTRACTS)], receipts[: len(CONTRACTS)]
        deployment = Deployment.model_validate(
            {name.lower(): address for name, address in addresses.items()}
            | {"chain_id": chain_id, "rpc_urls": _publishable(rpc_urls, chain_id), "creations": creations}
            | {"block": quantity(receipts[0]["blockNumber"]), "creation_txs": [r["transactionHash"] for r in receipts]}
        )
        deployment.write(self._path)
        self._sender.forget(self._key, *intents)
        return deployment

    def add_steward(self, deployment: Deployment) -> Deployment:
        """Writes a new file, since release 0.1.0 cannot read one that names a Steward. Any key may do it."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        intent, code, arguments = self._step("Steward", {name: deployment.address(name) for name in CONTRACTS})
        receipt = self._sender.send(self._key, intent, Call(None, LAUNCHER + code), once=True).receipt
        deployment = deployment.model_copy(update={"steward": self._locate(receipt, code, arguments)[0]})
        deployment.write(self._path)
        self._sender.forget(self._key, intent)
        return deployment


def _publishable(rpc_urls: Sequence[str], chain_id: int) -> list[str]:
    """A provider's URL may hold a key even in its host name, so the network's public URL stands in for it."""
    if all(map(is_loopback, rpc_urls)):
        return [url for url in rpc_urls if url.rstrip("/") == public_part(url)]
    return [one.rpc_url for name, one in NETWORKS.items() if name != "dev" and chain_id in one.chain_ids]


def deploy(
    key: Key,
    rpc_urls: Sequence[str],
    path: Path,
    parameters: Parameters | None = None,
    arbiter: Address | None = None,
    pace: SendingPace | None = None,
) -> Deployment:
    """Deploys, resumes, or returns what `path` already holds. The key is the admin, and by default the arbiter."""
    with closing(Rpc(rpc_urls)) as rpc:
        deployer = Deployer(key, rpc, path, parameters, arbiter, pace=pace)
        return deployer.finished() or deployer.run(rpc_urls)
