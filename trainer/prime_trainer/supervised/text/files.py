"""A source's files, each read by ranges of bytes, so that a disk and the Hub look alike."""

import glob
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import IO, Any, NamedTuple

import structlog

from prime_common.errors import PrimeError
from prime_common.runtime.files import stamp_files

log = structlog.get_logger()

_BUFFER_BYTES = 2**20
_SAMPLES, _SAMPLE_BYTES = 16, 2**16
# What lies beside the data in a dataset's folder.
_NOT_TEXT = re.compile(r"(?i)readme\.md|dataset_infos?\.json|state\.json|_success|thumbs\.db|.*\.(?:fai|gzi|md5)")


class TextUnavailable(PrimeError):
    """The bytes cannot be had on this host. Unlike damage, this is never skipped: other islands may have them."""


@dataclass(frozen=True)
class TextFile:
    name: str
    measure: Callable[[], int]  # its size in bytes
    fetch: Callable[[int, int], bytes]  # exactly the bytes from a start to an end

    def open(self, start: int, end: int) -> IO[bytes]:
        return io.BufferedReader(_ByteRange(self, start, end), _BUFFER_BYTES)


class TextFiles(NamedTuple):
    files: Sequence[TextFile]
    digest: str  # the same on every host that has the same data


class _ByteRange(io.RawIOBase):
    def __init__(self, file: TextFile, start: int, end: int) -> None:
        self._file, self._start, self._size, self._position = file, start, end - start, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if count := max(0, min(len(buffer), self._size - self._position)):
            first = self._start + self._position
            buffer[:count] = self._file.fetch(first, first + count)
            self._position += count
        return count


def find_paths(pattern: str, folder: Path) -> list[Path]:
    """The files that a file's name, a folder or a glob stands for, each once. A folder's hidden files are left out."""

    def match(text: str) -> list[Path]:
        return sorted(folder / each for each in glob.glob(text, root_dir=folder, recursive=True))  # noqa: PTH207

    named, found = Path(pattern).expanduser(), []
    for path in [folder / named] if (folder / named).exists() else match(str(named)):
        inside = match(f"{glob.escape(str(path))}/**") if path.is_dir() else []
        found += [path, *(each for each in inside if not _NOT_TEXT.fullmatch(each.name))]
    if not (paths := list(dict.fromkeys(path.resolve() for path in found if path.is_file()))):
        raise PrimeError(
            f"There is no file at {folder / named}. Give a file, a folder or a glob, "
            'or for the Hugging Face Hub, { dataset = "NAME" }.'
        )
    return paths


def open_paths(paths: Sequence[Path]) -> TextFiles:
    """A corpus can be too large to hash, so the digest has each file's size and at most 1 MiB from all over it."""
    files, digest = [], sha256()
    for path in paths:
        size, read = path.stat().st_size, partial(_read_range, path, stamp_files([path]))
        files.append(TextFile(str(path), partial(int, size), read))
        digest.update(f"{path.suffix.lower()}/{size}/".encode())
        for start in range(0, size, max(_SAMPLE_BYTES, -(-size // _SAMPLES))):
            digest.update(read(start, min(size, start + _SAMPLE_BYTES)))
    if empty := [file.name for file in files if not file.measure()]:
        log.warning("some files of a source are empty", files=len(empty), first=empty[0])
    return TextFiles(files, digest.hexdigest())


def _read_range(path: Path, stamp: object, start: int, end: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(start)
            data = file.read(end - start)
        if stamp_files([path]) == stamp:
            return data
    except OSError as error:
        raise TextUnavailable(f"Cannot read {path}: {error.strerror}.") from None
    raise TextUnavailable(f"{path} was changed while the run was reading it. Put it back, and start the run again.")
