"""Files that survive a kill or a full disk, and folders that one process owns."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import AcquireReturnProxy, FileLock, Timeout

from prime_common.errors import PrimeError


def write_atomically(path: Path, data: bytes, mode: int = 0o644, overwrite: bool = True) -> None:
    """Readers see the old content or the new, never a part. Without `overwrite`, raises FileExistsError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".part")
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
        if overwrite:
            draft.replace(path)
        else:
            path.hardlink_to(draft)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Makes the folder's renames durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def stamp_files(paths: Iterable[Path]) -> object:
    """It differs once any of them has been written or replaced."""
    stats = {path.name: path.stat() for path in paths}
    return {name: (stat.st_size, stat.st_mtime_ns, stat.st_ino) for name, stat in stats.items()}


def take_lock(path: Path, if_taken: str) -> "AcquireReturnProxy[FileLock]":
    """Takes it at once, or raises `if_taken`. The result releases it as a `with` block ends, on whichever thread."""
    try:
        return FileLock(path, thread_local=False).acquire(timeout=0)
    except Timeout:
        raise PrimeError(if_taken) from None


@contextmanager
def own_folder(folder: Path) -> Iterator[Path]:
    """Creates the folder and locks it until the block or the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with take_lock(folder / ".lock", f"Another process is using {folder}. Stop it, or choose another folder."):
        yield folder
