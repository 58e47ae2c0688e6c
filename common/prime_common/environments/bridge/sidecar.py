"""The process that holds an environment, and the limits that it is held to."""

import json
import os
import platform
import select
import subprocess
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from prime_common.environments.bridge.confinement import Purpose, choose_variables, confine
from prime_common.environments.bridge.settings import VerifiersSettings
from prime_common.environments.episodes.interface import LostToAnother, SessionLost
from prime_common.environments.interface import GraderFault, RewardError
from prime_common.environments.sandbox.meter import Consumption, Meter
from prime_common.environments.sandbox.process import memory_file
from prime_common.environments.sandbox.seccomp import build_sidecar_filter
from prime_common.text import printable

MAX_THREADS = 2048  # of all its processes together
_LOAD_SECONDS = {"run": 600, "set up": 3600, "fetch": 3600}
_MAX_REPLY_BYTES = {"run": 2**22, "set up": 2**26, "fetch": 2**26}
_POLL_SECONDS = 0.1
_LONGEST_GAP_SECONDS = 2  # between two readings. Any more is a pause of this process, and not the sidecar's doing.
_BUSY_FACTOR = 10  # how far waiting for a core may stretch a call


@dataclass
class _Allowance:
    """A call spends its CPU time and its time asleep. Between calls, only CPU time counts."""

    seconds: float
    in_call: bool
    spent_seconds: float = 0

    def spend(self, seconds: float, cpu_seconds: float, awake: bool) -> bool:
        """Whether any is left."""
        at_least = (seconds / _BUSY_FACTOR if awake else seconds) if self.in_call else 0
        self.spent_seconds += max(min(cpu_seconds, seconds), at_least)
        return self.spent_seconds <= self.seconds


class Sidecar:
    """Thread-safe, and takes one call at a time. Once it has died or was closed, every call raises SessionLost."""

    def __init__(self, settings: VerifiersSettings, purpose: Purpose = "run") -> None:
        self._settings, self._purpose, self._lock = settings, purpose, threading.Lock()
        self._last_words, self._excess = b"", ""
        self._allowance = _Allowance(_LOAD_SECONDS[purpose], in_call=True)
        started: Future[None] = Future()
        self._keeper = threading.Thread(target=self._keep, args=[started], name="sidecar", daemon=True)
        self._keeper.start()
        started.result()
        try:
            self.call("limit", memory_bytes=settings.memory_bytes, threads=MAX_THREADS)
            fetched = str(settings.home) if purpose == "run" else None
            self.call("load", _LOAD_SECONDS[purpose], name=settings.name, args=settings.args, fetched=fetched)
            if purpose == "run":
                self.call("serve", _LOAD_SECONDS[purpose])
        except SessionLost as lost:  # another start would end the same way
            self.close()
            raise GraderFault(str(lost)) from None
        except BaseException:
            self.close()
            raise

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return not self._excess and self._process.poll() is None

    def call(self, call: str, timeout_seconds: float | None = None, /, **arguments: Any) -> Any:
        name, request = self._settings.name, json.dumps([call, arguments], default=str).encode() + b"\n"
        with self._lock:
            if not self.alive:
                raise LostToAnother(self._describe_end())
            self._allowance = _Allowance(timeout_seconds or self._settings.timeout_seconds, in_call=True)
            try:
                reply = self._exchange(request)
            except BaseException:
                self._end()  # its next reply would answer this request
                raise
            self._allowance = _Allowance(self._settings.timeout_seconds, in_call=False)
        match reply:
            case {"result": result}:
                return result
            case {"unsupported": str(why)}:
                raise RewardError(f"The environment {name} cannot be trained on", "", f"The cause: {why}.")
            case {"failed": str(why)}:
                raise GraderFault(printable(f"The environment {name} failed: {why[-3000:]}", keep="\n"))
        raise GraderFault(f"The sidecar of {name} gave a reply that answers nothing.")

    def close(self) -> None:
        self._kill()  # first, since a call in progress holds the lock
        with self._lock:
            self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _keep(self, started: Future[None]) -> None:
        """bubblewrap dies with the thread that started it, so nothing in it ever runs unwatched."""
        try:
            self._start()
        except Exception as error:
            started.set_exception(GraderFault(f"Cannot start the sidecar of {self._settings.name}: {error}"))
            return
        started.set_result(None)
        assert self._process.stderr
        with self._process.stderr as errors:
            try:
                self._excess = self._watch(errors.fileno())
            except OSError as error:
                self._excess = f"cannot be held to its limits: {error}."
            finally:
                self._kill()

    def _start(self) -> None:
        command, pipe = confine(self._settings, self._purpose), subprocess.PIPE
        with memory_file(build_sidecar_filter(platform.machine())) as filter_file:
            self._process = subprocess.Popen(
                [*command, "--seccomp", str(filter_file.fileno()), str(self._settings.python), "-Pm", "inside"],
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                pass_fds=[filter_file.fileno()],
                env=choose_variables(self._settings, self._purpose),
                cwd="/",
                start_new_session=True,
            )
        self._meter = Meter(self._process.pid)

    def _watch(self, errors: int) -> str:
        """Returns the limit that it went over, or nothing if it ended. bubblewrap holds the pipe open until then."""
        poller = select.poll()
        poller.register(errors, select.POLLIN)
        before, read_at, gap_seconds = Consumption(), time.monotonic(), _POLL_SECONDS
        while True:
            if poller.poll(max(read_at + gap_seconds - time.monotonic(), 0) * 1000):
                if not (chunk := os.read(errors, 2**16)):
                    return ""
                self._last_words = (self._last_words + chunk)[-1500:]
            if (seconds := time.monotonic() - read_at) < gap_seconds:
                continue
            read_at, own_seconds = time.monotonic(), time.thread_time()
            now = self._meter.read()
            # With hundreds of processes, readings come less often, and take a twentieth of a core.
            gap_seconds = min(max(20 * (time.thread_time() - own_seconds), _POLL_SECONDS), _LONGEST_GAP_SECONDS)
            if excess := self._find_excess(before, now, min(seconds, _LONGEST_GAP_SECONDS)):
                return excess
            before = now

    def _find_excess(self, before: Consumption, now: Consumption, seconds: float) -> str:
        allowance, memory_bytes = self._allowance, self._settings.memory_bytes
        if now.memory_bytes > memory_bytes:
            return (
                f"took over {memory_bytes / 2**30:.3g} GiB of memory. "
                "Raise the source's `memory_gib`, or play fewer episodes at once."
            )
        if now.threads > MAX_THREADS:
            return f"had over {MAX_THREADS} processes and threads."
        if allowance.spend(seconds, now.cpu_seconds - before.cpu_seconds, now.awake):
            return ""
        if not allowance.in_call:
            return f"computed for {allowance.seconds:g} seconds while nothing was asked of it."
        return (
            f"gave no answer in {allowance.seconds:g} seconds. "
            "If it is only slow, raise the source's `timeout_seconds`."
        )

    def _exchange(self, request: bytes) -> Any:
        """Both pipes close when the keeper kills it, so no wait here needs a limit of its own."""
        process, name, most_bytes = self._process, self._settings.name, _MAX_REPLY_BYTES[self._purpose]
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(request)
            process.stdin.flush()
        line = process.stdout.readline(most_bytes)
        if line.endswith(b"\n"):
            try:
                return json.loads(line)
            except (ValueError, RecursionError):
                raise GraderFault(f"The sidecar of {name} gave a reply that is not JSON.") from None
        if len(line) == most_bytes:
            raise GraderFault(f"The environment {name} gave a response of over {most_bytes >> 20} MiB.")
        self._end()
        raise (GraderFault if self._excess else SessionLost)(self._describe_end())

    def _describe_end(self) -> str:
        if self._excess:
            return f"The environment {self._settings.name} {self._excess}"
        words = printable(self._last_words.decode(errors="replace").strip(), keep="\n")
        return f"The sidecar of {self._settings.name} has died." + (f" Its last output:\n{words}" if words else "")

    def _kill(self) -> None:
        self._meter.kill()
        self._process.kill()

    def _end(self) -> None:
        self._kill()
        self._process.wait()
        self._keeper.join(5)
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(BrokenPipeError):
                pipe.close()
