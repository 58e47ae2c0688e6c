"""What all the processes of one sandbox use together, which no resource limit covers."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

SCRATCH = ("/tmp", "/dev/shm")  # their files are kept in memory
_INODE_BYTES = 1024
_OWN_MEMORY = re.compile(rb"(?m)^(?:RssAnon|RssShmem|VmSwap):\s+(\d+) kB$")


class Consumption(NamedTuple):
    threads: int = 0
    memory_bytes: int = 0
    cpu_seconds: float = 0
    awake: bool = True  # a process is running, or waits for a core or a disk


class Meter:
    """Reads the sandbox's own /proc, so that a reading costs the same however many processes the machine has."""

    def __init__(self, bubblewrap_pid: int) -> None:
        self._bubblewrap_pid = bubblewrap_pid
        self._init: psutil.Process | None = None

    def read(self) -> Consumption:
        """Raises PermissionError if this machine hides the sandbox's processes. One that has ended uses nothing."""
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            # Its init process has the sandbox's files as its root by the time that it has a child.
            if not self._init and len(below := psutil.Process(self._bubblewrap_pid).children(recursive=True)) > 1:
                self._init = below[0]
            if self._init:
                try:
                    return _add_up(Path(f"/proc/{self._init.pid}/root"))
                except PermissionError:
                    if self._init.memory_info().rss:  # or else it is exiting
                        raise
        return Consumption()

    def kill(self) -> None:
        """The kernel ends all the sandbox's processes with its first."""
        with suppress(psutil.NoSuchProcess):
            if self._init:
                self._init.kill()


def _add_up(root: Path) -> Consumption:
    threads = memory_bytes = ticks = 0
    awake = False
    for folder in SCRATCH:
        files = os.statvfs(f"{root}{folder}")
        memory_bytes += (files.f_blocks - files.f_bfree) * files.f_frsize
        memory_bytes += (files.f_files - files.f_ffree) * _INODE_BYTES
    for process in (root / "proc").iterdir():
        if process.name.isdecimal():
            with suppress(FileNotFoundError, ProcessLookupError):
                fields = (process / "stat").read_bytes().rpartition(b") ")[2].split()
                awake |= fields[0] in b"RD"
                ticks += sum(map(int, fields[11:15]))  # its own, and those of the children that it has waited for
                threads += int(fields[17])
                memory_bytes += 1024 * sum(map(int, _OWN_MEMORY.findall((process / "status").read_bytes())))
    return Consumption(threads, memory_bytes, ticks / os.sysconf("SC_CLK_TCK"), awake)
