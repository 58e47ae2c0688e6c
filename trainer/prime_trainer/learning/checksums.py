"""Whether a checkpoint's files are as they were written. Each rank reads a share of them, and all get one answer."""

import hashlib
import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, TypeVar

from blake3 import blake3

from prime_common.errors import PrimeError, TooNew
from prime_common.protocol.base import Document
from prime_common.runtime.files import write_atomically
from prime_trainer.learning.ranks import Ranks

CHECKSUMS = "checksums.json"
T = TypeVar("T", bound=Document)


class Damaged(PrimeError):
    """Names a file within a checkpoint, and its fault. Every rank raises it together."""


class Checksums(Document):
    format: Literal[1] = 1
    files: dict[str, str]  # the BLAKE3 of each other file of the checkpoint


def write_checksums(folder: Path, ranks: Ranks) -> None:
    """Each rank hashes the files that it wrote, which its host still has in memory."""
    own: dict[str, str] | OSError
    try:
        own = {path.name: _hash(path) for path in folder.glob(f"__{ranks.rank}_*")}
    except OSError as error:
        own = error
    files: dict[str, str] = {}
    for share in ranks.gather(own):
        if isinstance(share, OSError):
            raise share
        files |= share
    if ranks.leads:
        files |= {path.name: _hash(path) for path in folder.iterdir() if path.name not in files}
        write_atomically(folder / CHECKSUMS, Checksums(files=files).encode())


def verify_checksums(folder: Path, ranks: Ranks) -> bool:
    """False if the checkpoint has none. Raises Damaged."""
    if not ranks.share((folder / CHECKSUMS).exists()):
        return False
    files = sorted(read_document(Checksums, folder / CHECKSUMS, ranks).files.items())
    _agree(_compare(folder, dict(files[ranks.rank :: ranks.count])), ranks)
    return True


def verify_archives(folder: Path, ranks: Ranks) -> None:
    """For a checkpoint of release 0.1.0. torch stores each tensor as a zip archive, but never reads its CRC."""
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    name, fault = ".metadata", None
    try:
        places = list(FileSystemReader(folder).read_metadata().storage_data.values())
        for place in places[ranks.rank :: ranks.count]:
            with (folder / (name := place.relative_path)).open("rb") as file:
                file.seek(place.offset)
                if zipfile.ZipFile(io.BytesIO(file.read(place.length))).testzip():
                    raise zipfile.BadZipFile
    except OSError as error:
        fault = _unreadable(name, error)
    except Exception:  # a damaged pickle or archive can raise almost anything
        fault = f"{name} is not as it was written"
    _agree(fault, ranks)


def read_document(kind: type[T], path: Path, ranks: Ranks) -> T:
    """The leader's reading. Raises Damaged, or TooNew."""
    content: bytes | str = b""
    if ranks.leads:
        try:
            content = path.read_bytes()
        except OSError as error:
            content = _unreadable(path.name, error)
    if isinstance(content := ranks.share(content), str):
        raise Damaged(content)
    try:
        return kind.decode(content, str(path))
    except TooNew:
        raise
    except PrimeError:
        raise Damaged(f"{path.name} is not as it was written") from None


def _compare(folder: Path, files: Mapping[str, str]) -> str | None:
    for name, expected in files.items():
        try:
            if _hash(folder / name) != expected:
                return f"{name} does not match its checksum"
        except OSError as error:
            return _unreadable(name, error)
    return None


def _agree(own_fault: str | None, ranks: Ranks) -> None:
    if fault := next(filter(None, ranks.gather(own_fault)), None):
        raise Damaged(fault)


def _unreadable(name: str, error: OSError) -> str:
    return f"{name} is missing" if isinstance(error, FileNotFoundError) else f"{name} cannot be read ({error.strerror})"


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, blake3).hexdigest()  # type: ignore[type-var]
