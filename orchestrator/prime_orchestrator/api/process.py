"""Keeps the API running in a child process, so that no reader takes the writer's time or memory."""

import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import structlog

from prime_common.errors import PrimeError
from prime_common.runtime.retrying import Backoff
from prime_common.runtime.threads import start_thread
from prime_orchestrator.api.feed import Feed

_SETTLED_SECONDS = 60  # a child that lived this long is started again at once

log = structlog.get_logger()


@contextmanager
def serve_api(feed: Feed, host: str, port: int) -> Iterator[int]:
    """Yields the port that it bound. It keeps the port between two children, and connections wait for the next."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise PrimeError(f"Cannot serve the API on {host}:{port} ({error.strerror}). Change api_port.") from None
    with listener:
        keeper = _Keeper(feed, listener)
        thread = start_thread("api", keeper.keep)
        try:
            yield listener.getsockname()[1]
        finally:
            keeper.stop()
            thread.join()


class _Keeper:
    def __init__(self, feed: Feed, listener: socket.socket) -> None:
        self._feed, self._listener = feed, listener
        self._stopped = threading.Event()
        self._child: subprocess.Popen[bytes] | None = None

    def keep(self) -> None:
        backoff = Backoff()
        while not self._stopped.is_set():
            began = time.monotonic()
            try:
                cause = f"exit code {self._run_child()}"
            except OSError as error:
                cause = str(error)
            if time.monotonic() - began > _SETTLED_SECONDS:
                backoff.reset()
            if not self._stopped.wait(backoff.delay()):
                log.warning("the API's process ended, and is started again", cause=cause)

    def stop(self) -> None:
        self._stopped.set()
        if self._child:
            self._child.kill()

    def _run_child(self) -> int:
        # PRIME_* variables may hold the wallet's password, and the URLs of RPC providers and webhooks.
        environment = {
            name: value
            for name, value in os.environ.items()
            if name == "PRIME_LOG_LEVEL" or not name.upper().startswith("PRIME_")
        }
        with self._feed.lines() as lines:
            sockets = [each.fileno() for each in (self._listener, *lines)]
            command = [sys.executable, "-P", "-m", "prime_orchestrator.api", *map(str, sockets)]
            # In a group of its own, so that Ctrl-C reaches only the writer.
            child = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=sockets, env=environment, process_group=0)
        with suppress(BrokenPipeError), child:
            self._child = child
            if self._stopped.is_set():
                child.kill()
            assert child.stdin
            pickle.dump(pickle.dumps(self._feed.setup()), child.stdin)
            child.stdin.flush()
            log.info("the API's process started", pid=child.pid)
            child.wait()
        return child.wait()
