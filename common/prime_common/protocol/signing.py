"""Keccak, secp256k1 keys and EIP-712 digests."""

from dataclasses import dataclass
from functools import cached_property

import coincurve
from eth_hash.auto import keccak

from prime_common.protocol.base import Address, Document, Hash, Signature

_CURVE_ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141
_DOMAIN_TYPE = "EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"


def hash_bytes(data: bytes) -> Hash:
    """Keccak-256, the hash that contracts can check."""
    return "0x" + keccak(data).hex()


def unhex(value: str) -> bytes:
    return bytes.fromhex(value.removeprefix("0x"))


def checksum_address(address: str) -> Address:
    digits = address.lower().removeprefix("0x")
    mask = keccak(digits.encode()).hex()
    return "0x" + "".join(digit.upper() if bit >= "8" else digit for digit, bit in zip(digits, mask, strict=False))


def address_of(public_key: bytes) -> Address:
    """Takes a compressed or uncompressed SEC 1 public key."""
    point = coincurve.PublicKey(public_key).format(compressed=False)
    return checksum_address(keccak(point[1:])[-20:].hex())


class Key:
    """A private key. Its repr shows only the address."""

    def __init__(self, secret: bytes) -> None:
        if len(secret) != 32 or not 0 < int.from_bytes(secret) < _CURVE_ORDER:
            raise ValueError("not a secp256k1 private key")
        self._key = coincurve.PrivateKey(secret)
        self.address = address_of(self._key.public_key.format())

    @property
    def secret(self) -> bytes:
        return self._key.secret

    def sign(self, digest: Hash) -> Signature:
        """r, s and v, with v as 27 or 28."""
        raw = self._key.sign_recoverable(unhex(digest), hasher=None)
        return "0x" + raw[:64].hex() + f"{raw[64] + 27:02x}"

    def __repr__(self) -> str:
        return f"Key({self.address})"


def recover(digest: Hash, signature: Signature) -> Address | None:
    """The signer, or None for any signature that the contracts would refuse, a high s included."""
    raw = unhex(signature)
    if len(raw) != 65 or raw[64] not in (27, 28) or int.from_bytes(raw[32:64]) > _CURVE_ORDER // 2:
        return None
    try:
        key = coincurve.PublicKey.from_signature_and_message(raw[:64] + bytes([raw[64] - 27]), unhex(digest), None)
    except ValueError:
        return None
    return address_of(key.format())


def _hash_struct(type_string: str, *values: int | str) -> bytes:
    words = [value.to_bytes(32) if isinstance(value, int) else unhex(value).rjust(32, b"\0") for value in values]
    return keccak(keccak(type_string.encode()) + b"".join(words))


@dataclass(frozen=True)
class Domain:
    """Binds a signature to one chain and one contract. Protocol documents use the Staking contract's domain."""

    chain_id: int
    contract: Address
    name: str = "prime-swarm"

    @cached_property
    def _separator(self) -> bytes:
        return _hash_struct(
            _DOMAIN_TYPE, hash_bytes(self.name.encode()), hash_bytes(b"1"), self.chain_id, self.contract
        )

    def digest(self, type_string: str, *values: int | str) -> Hash:
        """The digest of a flat struct. Values are unsigned integers or hex; pass a string member as its hash."""
        return hash_bytes(b"\x19\x01" + self._separator + _hash_struct(type_string, *values))


class HashedDocument(Document):
    """Other documents name it by its hash."""

    def hash(self) -> Hash:
        return hash_bytes(self.encode())
