"""The process that holds an environment: its own venv in bubblewrap, with no network but its own loopback."""

import json
import os
import select
import subprocess
import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from prime_common.environments.bridge.settings import VerifiersSettings
from prime_common.environments.episodes.interface import SessionLost
from prime_common.environments.interface import GraderFault, RewardError
from prime_common.environments.sandbox.process import VARIABLES, start_command
from prime_common.text import printable

# To "set up" is to write to the venv. To "fetch" is to do so with the machine's network.
Purpose = Literal["run", "set up", "fetch"]

_LOAD_SECONDS = 3600
_MAX_REPLY_BYTES = 2**26
_SCRATCH_BYTES = 2**32
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives", "/etc/ssl/certs", "/etc/hosts")
_FOR_FETCHING = ("HF_ENDPOINT", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy")


class Sidecar:
    """Thread-safe, and takes one call at a time. Once it has died or was closed, every call raises SessionLost."""

    def __init__(self, settings: VerifiersSettings, purpose: Purpose = "run") -> None:
        self._settings, self._lock = settings, threading.Lock()
        self._last_words: deque[bytes] = deque(maxlen=20)
        started: Future[subprocess.Popen[bytes]] = Future()
        arguments = (_build_command(settings, purpose), _choose_variables(settings, purpose), started)
        self._keeper = threading.Thread(target=self._keep, args=arguments, name="sidecar", daemon=True)
        self._keeper.start()
        self._process = started.result()
        try:
            fetched = str(settings.home) if purpose == "run" else None
            self.facts = self.call("load", _LOAD_SECONDS, name=settings.name, args=settings.args, fetched=fetched)
            if purpose == "run":
                self.call("serve")
        except BaseException:
            self.close()
            raise

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, call: str, timeout_seconds: float | None = None, /, **arguments: Any) -> Any:
        name, request = self._settings.name, json.dumps([call, arguments], default=str).encode() + b"\n"
        with self._lock:
            try:
                reply = json.loads(self._exchange(request, timeout_seconds or self._settings.timeout_seconds))
            except BaseException:
                self._end()  # its next reply would answer this request
                raise
        if "unsupported" in reply:
            raise RewardError(f"The environment {name} cannot be trained on", "", f"The cause: {reply['unsupported']}.")
        if "failed" in reply:
            raise GraderFault(printable(f"The environment {name} failed: {reply['failed'][-3000:]}", keep="\n"))
        return reply["result"]

    def close(self) -> None:
        self._process.kill()  # first, since a call in progress holds the lock
        with self._lock:
            self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _keep(self, command: list[str], variables: dict[str, str], started: Future[subprocess.Popen[bytes]]) -> None:
        """bubblewrap dies with the thread that started it, so that thread must last."""
        pipe = subprocess.PIPE
        try:
            process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, env=variables, cwd="/", start_new_session=True
            )
        except OSError as error:
            started.set_exception(GraderFault(f"Cannot start the sidecar: {error}."))
            return
        started.set_result(process)
        assert process.stderr
        with process.stderr:
            while line := process.stderr.readline(500):
                self._last_words.append(line)

    def _exchange(self, request: bytes, timeout_seconds: float) -> bytearray:
        process, name, reply = self._process, self._settings.name, bytearray()
        assert process.stdin and process.stdout
        if not process.stdin.closed:
            with suppress(BrokenPipeError):
                process.stdin.write(request)
                process.stdin.flush()
            deadline, poller = time.monotonic() + timeout_seconds, select.poll()
            poller.register(process.stdout, select.POLLIN)
            while True:
                if not poller.poll(max(deadline - time.monotonic(), 0) * 1000):
                    raise GraderFault(
                        f"The environment {name} gave no answer in {timeout_seconds:g} seconds. "
                        "If it is only slow, raise the source's `timeout_seconds`."
                    )
                if not (chunk := os.read(process.stdout.fileno(), 2**16)):
                    break
                reply += chunk
                if reply.endswith(b"\n"):
                    return reply
                if len(reply) > _MAX_REPLY_BYTES:
                    raise GraderFault(f"The environment {name} gave a response of over {_MAX_REPLY_BYTES >> 20} MiB.")
        self._end()
        words = printable(b"".join(self._last_words).decode(errors="replace")[-1500:].strip(), keep="\n")
        raise SessionLost(f"The sidecar of {name} has died." + (f" Its last output:\n{words}" if words else ""))

    def _end(self) -> None:
        self._process.kill()
        self._process.wait()
        self._keeper.join(5)
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(BrokenPipeError):
                pipe.close()


def _build_command(settings: VerifiersSettings, purpose: Purpose) -> list[str]:
    """Unlike a code task, an environment may start processes and listen on ports, so no system call is filtered."""
    command = [*start_command(), "--dev", "/dev", "--proc", "/proc"]
    for scratch in ("/tmp", "/dev/shm"):
        command += ["--size", str(_SCRATCH_BYTES), "--tmpfs", scratch]
    # The venv's interpreter is a link into an installation, perhaps by way of other links.
    config = dict(line.partition(" = ")[::2] for line in (settings.venv / "pyvenv.cfg").read_text().splitlines())
    interpreter = settings.python.resolve()
    paths = [*_SYSTEM, *(str(interpreter.parents[1] / part) for part in ("bin", "lib", "lib64"))]
    paths += [config["home"], str(Path(config["home"]).with_name("lib"))]
    if purpose == "fetch":
        command.append("--share-net")
        paths += ["/etc/resolv.conf", "/etc/nsswitch.conf", "/etc/pki"]
    for path in dict.fromkeys(paths):
        if path in _SYSTEM or not path.startswith(("/usr/", "/bin/", "/lib/")):
            command += ["--ro-bind-try", path, path]
    command += ["--ro-bind" if purpose == "run" else "--bind", str(settings.venv), str(settings.venv)]
    command += ["--ro-bind", str(Path(__file__).with_name("inside")), "/sidecar/inside"]
    command += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]
    return [*command, str(settings.python), "-Pm", "inside"]


def _choose_variables(settings: VerifiersSettings, purpose: Purpose) -> dict[str, str]:
    variables = VARIABLES | {
        "PATH": f"/tmp/bin:{settings.python.parent}:/usr/bin:/bin",
        "HOME": "/tmp/home" if purpose == "run" else str(settings.home),
        "USER": "sandbox",
        "PYTHONPATH": "/sidecar",
    }
    if purpose == "fetch":
        return variables | {name: os.environ[name] for name in _FOR_FETCHING if name in os.environ}
    return variables | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
