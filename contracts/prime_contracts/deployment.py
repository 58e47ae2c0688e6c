"""The file that says where the contracts are. No address is built in."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address, Count, Document, Hash
from prime_common.protocol.signing import Domain, checksum_address
from prime_common.runtime.config import decode_text
from prime_common.runtime.files import write_atomically
from prime_contracts.rpc.urls import public_part

MAX_DEPLOYMENT_BYTES = 2**16


@dataclass(frozen=True)
class KnownNetwork:
    chain_ids: tuple[int, ...]
    rpc_url: str


NETWORKS = {
    "base-sepolia": KnownNetwork((84532,), "https://sepolia.base.org"),
    "dev": KnownNetwork((1337, 31337), "http://127.0.0.1:8545"),
}


def find_network(name: str) -> KnownNetwork:
    if name not in NETWORKS:
        raise PrimeError(f"{name[:40]!r} is not a network. Choose {' or '.join(NETWORKS)}.")
    return NETWORKS[name]


def has_typo(address: str) -> bool:
    """Only a mixed-case address carries a checksum."""
    return address[2:] not in (address[2:].lower(), address[2:].upper(), checksum_address(address)[2:])


def _checked(address: str) -> str:
    if has_typo(address):
        raise ValueError("its checksum is wrong, so it has a typo")
    return checksum_address(address)


_Contract = Annotated[Address, AfterValidator(_checked)]


class Creation(Document):
    """What a contract's CREATE2 address is a hash of, besides the compiled code."""

    creator: _Contract
    arguments: Annotated[str, Field(pattern=r"^0x([0-9a-f]{2})*$")]  # the constructor's, ABI-encoded


class Deployment(Document):
    """It is meant to be published, so `rpc_urls` holds no API key."""

    format: Literal[1] = 1
    chain_id: Count
    block: Count  # no event is older
    token: _Contract
    registry: _Contract
    staking: _Contract
    rewards: _Contract
    steward: _Contract | None = None  # for new pools. A pool names its own on chain, so only operators need this.
    creation_txs: tuple[Hash, ...] = ()  # in the order above
    creations: tuple[Creation | None, ...] | None = None  # likewise. A contract that 0.1.0 deployed has none.
    rpc_urls: Annotated[tuple[str, ...], Field(max_length=16)] = ()

    @property
    def domain(self) -> Domain:
        return Domain(self.chain_id, self.staking)

    def address(self, contract: str) -> Address:
        """Takes the Solidity name."""
        address: Address | None = getattr(self, contract.lower())
        if address is None:
            raise PrimeError("This deployment has no Steward, which a new pool needs. Run: prime-contracts add-steward")
        return address

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=2, exclude_none=True).encode() + b"\n")


def load_deployment(source: str | Path | None, network: str | None = None) -> Deployment:
    """Reads a path or an HTTP(S) URL. With `network`, refuses a deployment on another chain."""
    expected = find_network(network) if network else None
    if not source:
        raise PrimeError(
            f"No deployment file is given{f', and this release knows no contracts on {network}' if network else ''}. "
            "Ask the pool's operator for the file and pass --deployment FILE or URL, or deploy your own contracts: "
            f"prime-contracts deploy --network {network or 'base-sepolia'} --wallet FILE"
        )
    if str(source).startswith(("http://", "https://")):
        name, data = f"The file at {public_part(str(source))}", _download(str(source))
    else:
        name, data = str(source), _read(Path(source).expanduser())
    if len(data) > MAX_DEPLOYMENT_BYTES:
        raise PrimeError(f"{name} is over {MAX_DEPLOYMENT_BYTES} bytes, so it is not a deployment file.")
    try:
        deployment = Deployment.decode(decode_text(data), name)
    except UnicodeDecodeError:
        raise PrimeError(f"{name} is not text, so it is not a deployment file.") from None
    if expected and deployment.chain_id not in expected.chain_ids:
        raise PrimeError(f"{name} is for chain {deployment.chain_id}, which is not {network}. Leave out --network.")
    return deployment


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_DEPLOYMENT_BYTES + 1)
    except OSError as error:
        raise PrimeError(f"Cannot read the deployment file {path}: {error.strerror}.") from None


def _download(url: str) -> bytes:
    import httpx

    data = b""
    try:
        with httpx.stream("GET", url, timeout=20, follow_redirects=True) as response:
            if url.startswith("https:") and any(r.url.scheme != "https" for r in (*response.history, response)):
                raise PrimeError(f"{public_part(url)} redirects to plain HTTP, where anyone could alter the addresses.")
            if response.status_code != 200:
                raise PrimeError(
                    f"{public_part(url)} answered HTTP {response.status_code}. Check the --deployment URL."
                )
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > MAX_DEPLOYMENT_BYTES:
                    break
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise PrimeError(
            f"Cannot fetch the deployment file from {public_part(url)} ({type(error).__name__}). Check the URL."
        ) from None
    return data
