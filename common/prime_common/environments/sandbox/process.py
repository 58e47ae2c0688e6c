"""Runs a Python script in bubblewrap: no network, no host files but Python's own, and nothing writable."""

import json
import os
import platform
import select
import shutil
import site
import subprocess
import sys
import sysconfig
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import psutil

from prime_common.environments.interface import GraderFault
from prime_common.environments.sandbox.launcher import PROGRAM, STARTED
from prime_common.environments.sandbox.seccomp import MACHINES, build_filter

_POLL_SECONDS = 0.05
_WALL_SECONDS = 180
VARIABLES = {
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    # Each arena and each pool of threads reserves address space, which counts toward the limit on memory.
    "MALLOC_ARENA_MAX": "1",
    "MKL_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class Limits(NamedTuple):
    """For each run of a program. Time spent waiting for a core counts toward neither limit on time."""

    cpu_seconds: int = 6
    idle_seconds: float = 3
    memory_bytes: int = 2**30
    output_bytes: int = 2**24
    threads: int = 32


def memory_file(content: bytes = b"") -> IO[bytes]:
    file = os.fdopen(os.memfd_create("sandbox"), "w+b")
    file.write(content)
    file.seek(0)
    return file


def find_bubblewrap() -> str:
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        raise GraderFault(f"Code tasks need a sandbox, which runs only on Linux on {' or '.join(MACHINES)}.")
    if not (path := shutil.which("bwrap")):
        raise GraderFault("Code tasks need a sandbox, but bwrap is not on PATH. Install it: apt install bubblewrap")
    return path


def start_command() -> list[str]:
    """bubblewrap with every namespace its own, no privileges, and as yet no files."""
    command = [find_bubblewrap(), "--unshare-all", "--unshare-user", "--uid", "65534", "--gid", "65534"]
    return [*command, "--cap-drop", "ALL", "--die-with-parent", "--new-session", "--hostname", "sandbox"]


class Sandbox:
    """One run of the script `program`, which finds `job` in its global `JOB`. Leaving the `with` block ends it.

    The script may import the standard library and, with `packages`, what is in this installation's site-packages.
    It may also import the folder `library`, as a package of that name.
    """

    def __init__(
        self,
        job: dict[str, Any],
        limits: Limits,
        stdin: IO[bytes],
        stdout: IO[bytes],
        *,
        program: Path,
        packages: bool = False,
        library: Path | None = None,
    ) -> None:
        self._limits = limits
        self._inner: list[psutil.Process] = []
        with ExitStack() as files:
            job_file = files.enter_context(memory_file(json.dumps(job | {"limits": limits._asdict()}).encode()))
            filter_file = files.enter_context(memory_file(build_filter(platform.machine())))
            self._process = subprocess.Popen(
                _build_command(filter_file.fileno(), job_file.fileno(), program, packages, library),
                stdin=stdin,
                stdout=stdout,
                stderr=subprocess.PIPE,
                pass_fds=(job_file.fileno(), filter_file.fileno()),
                env=VARIABLES,
                cwd="/",
                start_new_session=True,
            )

    @property
    def pid(self) -> int:
        """Of bubblewrap. The interpreter is its grandchild, and ends with it."""
        return self._process.pid

    def wait(self, partner: Self | None = None) -> int | None:
        """The exit status, or None if the job or the partner that it talks to went over a limit."""
        jobs = [self, partner] if partner else [self]
        for job in jobs:
            job._await_start()
        assert self._process.stderr
        deadline, idle_seconds, cpu_seconds = time.monotonic() + _WALL_SECONDS, 0.0, 0.0
        # Only bubblewrap itself still holds the pipe, so it closes when the job ends.
        poller = select.poll()
        poller.register(self._process.stderr, 0)
        while not poller.poll(_POLL_SECONDS * 1000):
            states = [job._thread_states() for job in jobs]
            # Two jobs that take quick turns may each be asleep at the moment when it is looked at.
            earlier_cpu_seconds, cpu_seconds = cpu_seconds, sum(job._cpu_seconds() for job in jobs)
            if cpu_seconds == earlier_cpu_seconds and not any(state in "RD" for each in states for state in each):
                idle_seconds += _POLL_SECONDS
            if idle_seconds > self._limits.idle_seconds or max(map(len, states)) > self._limits.threads:
                return None
            if time.monotonic() > deadline:
                raise GraderFault("The machine is too busy to run a program within its time limit.")
        return self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.kill()

    def _await_start(self) -> None:
        """The launcher reports before it runs any untrusted code, so a failure up to here is never the program's."""
        assert self._process.stderr
        poller = select.poll()
        poller.register(self._process.stderr, select.POLLIN)
        report = b""
        while not report.endswith(STARTED):
            chunk = os.read(self._process.stderr.fileno(), 4096) if poller.poll(_WALL_SECONDS * 1000) else b""
            if not chunk:
                raise GraderFault(
                    f"Code tasks need a sandbox, and bubblewrap failed: {report.decode(errors='replace')[-300:]!r}. "
                    "It needs unprivileged user namespaces, which containers and AppArmor may forbid."
                )
            report += chunk

    def _cpu_seconds(self) -> float:
        with suppress(psutil.Error):  # it has ended
            return sum(sum(inner.cpu_times()[:2]) for inner in self._inner)
        return 0.0

    def _thread_states(self) -> list[str]:
        states = []
        with suppress(psutil.Error, OSError):
            # Below bubblewrap are its init process and the interpreter, which cannot fork.
            self._inner = self._inner or psutil.Process(self._process.pid).children(recursive=True)[1:]
            for task in (task for inner in self._inner for task in Path(f"/proc/{inner.pid}/task").iterdir()):
                with suppress(OSError):
                    states.append((task / "stat").read_bytes().rpartition(b") ")[2][:1].decode())
        return states


def _build_command(
    filter_descriptor: int, job_descriptor: int, program: Path, packages: bool, library: Path | None
) -> list[str]:
    python = Path(sys.executable).resolve()
    if sys.prefix != sys.base_prefix and python.is_relative_to(sys.prefix):  # a venv made with --copies
        python = Path(getattr(sys, "_base_executable", python)).resolve()
    libraries = Path(sysconfig.get_path("stdlib")).parent
    command = start_command()
    system = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")
    import_paths = site.getsitepackages() if packages else []
    for path in dict.fromkeys(map(str, (*system, libraries, libraries.resolve(), python, *import_paths))):
        command += ["--ro-bind-try", path, path]
    command += ["--ro-bind", str(Path(__file__).with_name("launcher.py")), "/launcher.py"]
    command += ["--ro-bind", str(program.resolve()), PROGRAM]
    if library:
        command += ["--ro-bind", str(library), f"/library/{library.name}"]
        import_paths.append("/library")
    command += ["--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/"]
    command += ["--seccomp", str(filter_descriptor)]
    return [*command, str(python), "-SPB", "/launcher.py", str(job_descriptor), *import_paths]
