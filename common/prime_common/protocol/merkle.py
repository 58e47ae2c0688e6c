"""An epoch's pay roll, and the Merkle tree over it that the Rewards contract checks."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Literal, Self

from eth_hash.auto import keccak
from pydantic import Field, model_validator

from prime_common.protocol.base import Address, Amount, Count, Document, Hash
from prime_common.protocol.signing import checksum_address, hash_bytes, unhex


class Leaf(Document):
    owner: Address
    cumulative: Amount  # all that the owner has earned in the pool, claimed or not


class Leaves(Document):
    """Its hash is on chain beside the root. Owners are in ascending order, so one pay roll has one form."""

    format: Literal[1] = 1
    pool_id: Count
    epoch: Annotated[Count, Field(ge=1)]
    leaves: Annotated[tuple[Leaf, ...], Field(min_length=1)]

    @classmethod
    def of(cls, pool_id: int, epoch: int, cumulative: Mapping[Address, int]) -> Self:
        owners = sorted(cumulative, key=str.lower)
        leaves = tuple(Leaf(owner=checksum_address(owner), cumulative=cumulative[owner]) for owner in owners)
        return cls(pool_id=pool_id, epoch=epoch, leaves=leaves)

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if any(first.owner.lower() >= second.owner.lower() for first, second in pairwise(self.leaves)):
            raise ValueError("owners must be distinct and in ascending order")
        return self

    def hash(self) -> Hash:
        return hash_bytes(self.encode())

    def total(self) -> int:
        return sum(leaf.cumulative for leaf in self.leaves)

    def cumulative(self, owner: Address) -> int:
        """0 for an owner with no leaf."""
        return next((leaf.cumulative for leaf in self.leaves if leaf.owner.lower() == owner.lower()), 0)

    def tree(self) -> "Tree":
        return Tree(self)


class Shares(Document):
    """What a finished run produced, and each owner's part in it. Its hash and its root are on chain."""

    format: Literal[1] = 1
    pool_id: Count
    run: Annotated[Count, Field(ge=1)]
    model_hash: Hash
    policy_version: Count
    tokens: dict[Address, Count]  # accepted in this run, by owner

    def hash(self) -> Hash:
        return hash_bytes(self.encode())

    def total(self) -> int:
        return sum(self.tokens.values())

    def tree(self) -> "Tree":
        """As for a pay roll, with tokens for amounts. A run that nobody worked for has one empty leaf."""
        return Leaves.of(self.pool_id, self.run, self.tokens or {"0x" + "00" * 20: 0}).tree()


class Tree:
    """Pairs are hashed in sorted order, and a level's odd one out moves up as it is. Build it once for many proofs."""

    def __init__(self, leaves: Leaves) -> None:
        self._positions = {leaf.owner.lower(): position for position, leaf in enumerate(leaves.leaves)}
        level = [_hash_leaf(leaves.pool_id, leaf.owner, leaf.cumulative) for leaf in leaves.leaves]
        self._levels = [level]
        while len(level) > 1:
            odd_one_out = level[-1:] if len(level) % 2 else []
            level = [_hash_pair(level[i], level[i + 1]) for i in range(0, len(level) - 1, 2)] + odd_one_out
            self._levels.append(level)
        self.root: Hash = "0x" + level[0].hex()

    def proof(self, owner: Address) -> tuple[Hash, ...]:
        """Raises KeyError for an owner with no leaf."""
        position = self._positions[owner.lower()]
        siblings = ((level, (position >> height) ^ 1) for height, level in enumerate(self._levels))
        return tuple("0x" + level[index].hex() for level, index in siblings if index < len(level))


def verify_proof(root: Hash, pool_id: int, owner: Address, cumulative: int, proof: Sequence[Hash]) -> bool:
    digest = _hash_leaf(pool_id, owner, cumulative)
    for sibling in proof:
        digest = _hash_pair(digest, unhex(sibling))
    return digest == unhex(root)


def _hash_leaf(pool_id: int, owner: Address, cumulative: int) -> bytes:
    # Hashed twice, so that no inner node can pass for a leaf.
    return keccak(keccak(pool_id.to_bytes(32) + unhex(owner).rjust(32, b"\0") + cumulative.to_bytes(32)))


def _hash_pair(first: bytes, second: bytes) -> bytes:
    return keccak(min(first, second) + max(first, second))
