"""Runs each role as a process, restarts one that dies, and stops them all."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Self

from prime_common.errors import FatalError, PrimeError

_STOP_SECONDS = 30
_TAIL_BYTES = 2**16
_CRASH_LOOP_EXITS = 4
_CRASH_LOOP_SECONDS = 300


@dataclass
class Child:
    role: str
    name: str
    command: Sequence[str]
    metrics_port: int
    may_finish: bool = False  # exit 0 means that its work is done
    environment: dict[str, str] = field(default_factory=dict)  # on top of the supervisor's
    process: subprocess.Popen[bytes] | None = None
    failed_at: list[float] = field(default_factory=list)

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    @property
    def finished(self) -> bool:
        return self.may_finish and self.process is not None and self.process.poll() == 0


class Supervisor:
    def __init__(self, log_folder: Path, environment: dict[str, str]) -> None:
        self._log_folder = log_folder
        self._environment = environment
        self.children: list[Child] = []
        log_folder.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Workers hand in what they have finished, so they go before the orchestrator and the chain.
        self.stop(child for child in self.children if child.role in ("worker", "validator", "trainer"))
        self.stop(self.children)

    def start(self, child: Child) -> None:
        self.children.append(child)
        self._spawn(child)

    def _spawn(self, child: Child) -> None:
        with self.log_path(child).open("ab") as log:
            command = [*child.command, "--metrics-port", str(child.metrics_port)]
            child.process = spawn(command, log, self._environment | child.environment)

    def log_path(self, child: Child) -> Path:
        return self._log_folder / f"{child.name}.log"

    def restart_dead(self) -> list[Child]:
        """Raises if a role keeps failing by itself. One that is killed from outside always comes back."""
        dead = []
        for child in self.children:
            code = child.process.poll() if child.process else None
            if code is None or child.finished:
                continue
            if code == FatalError.exit_code:
                raise FatalError(f"{child.name} stopped. {last_error(_tail(self.log_path(child)))}")
            now = time.monotonic()
            if code not in (0, -signal.SIGKILL, -signal.SIGTERM):
                child.failed_at = [*(at for at in child.failed_at if now - at < _CRASH_LOOP_SECONDS), now]
            if len(child.failed_at) >= _CRASH_LOOP_EXITS:
                log = self.log_path(child)
                raise PrimeError(f"{child.name} keeps failing: {_last_line(log)} Its log is {log}.")
            dead.append(child)
        return self.restart(dead)

    def restart(self, children: list[Child]) -> list[Child]:
        for child in children:
            self._spawn(child)
        return children

    def stop(self, children: Iterable[Child]) -> None:
        processes = []
        for child in children:
            if child.process is not None:
                child.process.terminate()
                processes.append(child.process)
                child.process = None
        deadline = time.monotonic() + _STOP_SECONDS
        for process in processes:
            try:
                process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def spawn(command: Sequence[str], output: IO[bytes], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        env=environment,
        start_new_session=True,  # Ctrl-C reaches the supervisor alone, which stops the roles in order
        preexec_fn=_die_with_parent(),
    )


def _die_with_parent() -> Callable[[], None] | None:
    """On Linux a killed supervisor takes its children with it, so that their folders and ports are free again."""
    if sys.platform != "linux":
        return None
    import ctypes

    prctl = ctypes.CDLL(None).prctl
    set_parent_death_signal = 1

    def arrange() -> None:
        prctl(set_parent_death_signal, int(signal.SIGKILL))

    return arrange


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _TAIL_BYTES, 0))
        return file.read().decode(errors="replace").strip()


def last_error(output: str) -> str:
    """It may have many lines, as a reward's traceback does."""
    return f"\n{output}".rpartition("\nerror: ")[2]


def _last_line(log: Path) -> str:
    line = (_tail(log).splitlines() or [""])[-1]
    try:
        return str(json.loads(line)["event"])
    except (ValueError, KeyError, TypeError):
        return line.removeprefix("error: ")
