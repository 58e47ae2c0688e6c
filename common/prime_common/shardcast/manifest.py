"""A store's formats: the signed manifest of each version, the index, and the paths of both."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple, Self

from blake3 import blake3
from pydantic import AfterValidator, Field, model_validator

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address, Count, Document, Hash, Signature, added_field
from prime_common.protocol.signing import Key, hash_bytes, recover
from prime_common.shardcast.errors import Corrupt
from prime_common.text import escaped

# Part of the format: the content hash is a hash of the blocks' hashes.
BLOCK_BYTES = 4 << 20
MAX_SHARD_BYTES = BLOCK_BYTES + 4096
MAX_MANIFEST_BYTES = 32 << 20
MAX_INDEX_BYTES = 8 << 20
MAX_DOCUMENT_BYTES = 16 << 20
MAX_RUNS = 8  # that a store lists at once
INDEX_PATH = "index.json"

_PUBLISHED = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,120}\.(safetensors|json|jinja)|merges\.txt|vocab\.txt")

# BLAKE3, as 64 hex digits.
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


def digest_of(data: bytes | bytearray | memoryview) -> Digest:
    return blake3(data).hexdigest()


def manifest_path(version: int) -> str:
    return f"versions/{version}/manifest.json"


def shard_path(version: int, digest: Digest) -> str:
    return f"versions/{version}/{digest}"


def document_path(document_hash: Hash) -> str:
    if not re.fullmatch(r"0x[0-9a-f]{64}", document_hash):
        raise PrimeError("A document's hash is 0x and 64 lower-case hex digits.")
    return f"documents/{document_hash}"


def is_published(name: str) -> bool:
    """Weights, JSON and tokenizer text. Never a pickle, code or a path."""
    return _PUBLISHED.fullmatch(name) is not None


def _check_name(name: str) -> str:
    if not is_published(name):
        raise ValueError("not the plain name of a safetensors, JSON or tokenizer file")
    return name


class Block(NamedTuple):
    """A piece of a model file. The same `key` in two versions holds the same weights."""

    name: str
    number: int
    offset: int
    size: int

    @property
    def key(self) -> tuple[str, int]:
        return self.name, self.number


def cut_blocks(name: str, size: int, header_bytes: int) -> Iterator[Block]:
    """The header is block 0, so that a longer header moves no weight into another block."""
    if header_bytes:
        yield Block(name, 0, 0, header_bytes)
    for number, offset in enumerate(range(header_bytes, size, BLOCK_BYTES), start=1):
        yield Block(name, number, offset, min(BLOCK_BYTES, size - offset))


class File(Document):
    name: Annotated[str, AfterValidator(_check_name)]
    size: Count
    header_bytes: Annotated[int, Field(ge=0, le=BLOCK_BYTES)]
    digests: tuple[Digest, ...]  # one for each block

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        expected = bool(self.header_bytes) + len(range(self.header_bytes, self.size, BLOCK_BYTES))
        if self.header_bytes > self.size or len(self.digests) != expected:
            raise ValueError("the block hashes do not cover the stated size")
        return self


def hash_files(files: Iterable[File]) -> Hash:
    return "0x" + digest_of(b"prime-swarm model 1\n" + b"\n".join(file.encode() for file in files))


def blocks_of(files: Iterable[File]) -> dict[Block, Digest]:
    return {
        block: digest
        for file in files
        for block, digest in zip(cut_blocks(file.name, file.size, file.header_bytes), file.digests, strict=True)
    }


class Shard(Document):
    """A file of the store: one block of a full checkpoint, or a run of a delta's patches."""

    digest: Digest
    size: Annotated[int, Field(gt=0, le=MAX_SHARD_BYTES)]


class Delta(Document):
    base: Hash  # the content hash of the version before
    shards: tuple[Shard, ...]

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)


class Manifest(Document):
    format: Literal[1] = 1
    store_id: Digest  # drawn at version 0; tells apart the runs of one publisher
    version: Count
    files: Annotated[tuple[File, ...], Field(min_length=1, max_length=4096)]
    full_version: Count  # the last version, up to this one, that is stored in full
    delta: Delta | None = None
    signature: Signature | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [file.name for file in self.files]
        if names != sorted(names) or len({name.lower() for name in names}) != len(names):
            raise ValueError("file names must be sorted, and differ in more than case")
        if self.full_version > self.version or not (self.is_full or self.delta) or (self.delta and not self.version):
            raise ValueError("the version cannot be rebuilt from earlier ones")
        return self

    @property
    def content_hash(self) -> Hash:
        return hash_files(self.files)

    @property
    def is_full(self) -> bool:
        return self.full_version == self.version

    @property
    def full_bytes(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def update_bytes(self) -> int:
        """What a client one version behind downloads, this manifest included."""
        return len(self.encode()) + (self.delta.size if self.delta else self.full_bytes)

    def shards(self) -> list[Shard]:
        """All that the version's folder holds, the delta first."""
        blocks = blocks_of(self.files) if self.is_full else {}
        full = [Shard(digest=digest, size=block.size) for block, digest in blocks.items()]
        return [*(self.delta.shards if self.delta else ()), *full]

    def signed_by(self, key: Key) -> Self:
        return self.model_copy(update={"signature": key.sign(self._signed_hash())})

    def signer(self) -> Address | None:
        return recover(self._signed_hash(), self.signature) if self.signature else None

    def _signed_hash(self) -> Hash:
        # No transaction and no EIP-712 message starts with this text.
        return hash_bytes(b"prime-swarm manifest\n" + self.model_copy(update={"signature": None}).encode())


def open_manifest(data: bytes, version: int, publisher: Address, store_id: Digest | None = None) -> Manifest:
    """Reads what a relay sent when it was asked for `version`."""
    try:
        manifest = Manifest.decode(data, "the manifest")
    except PrimeError as error:
        raise Corrupt(escaped(str(error))) from None
    if (manifest.signer() or "").lower() != publisher.lower():
        raise Corrupt(f"the manifest is not signed by the publisher {publisher}")
    if manifest.version != version:
        raise Corrupt(f"it sent the manifest of version {manifest.version} for version {version}")
    if store_id not in (None, manifest.store_id):
        raise Corrupt("it serves another of the publisher's stores; to follow that one, use a new folder")
    return manifest


class Index(Document):
    """What a store holds. It is unsigned, so it only says where to look."""

    format: Literal[1] = 1
    versions: tuple[Count, ...] = ()
    documents: tuple[Hash, ...] = ()
    runs: tuple[Hash, ...] | None = added_field()  # each is a store in `runs/`, named by the hash of its rules


def open_index(data: bytes) -> Index:
    try:
        return Index.decode(data, "the index")
    except PrimeError as error:
        raise Corrupt(escaped(str(error))) from None
