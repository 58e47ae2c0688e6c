"""The memory and the disk that this process may use."""

import shutil
from pathlib import Path

import psutil

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def memory_bytes() -> int:
    """A container sees the host's memory, and is killed at its own limit."""
    try:
        limit = _CGROUP_LIMIT.read_text().strip()
    except OSError:
        limit = ""
    total = psutil.virtual_memory().total
    return min(total, int(limit)) if limit.isdigit() else total


def free_disk_bytes(folder: Path) -> int:
    """The folder need not exist yet."""
    path = folder.absolute()
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free
