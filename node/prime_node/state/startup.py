"""What `start` is doing before the daemon runs. It has its own file, as only a staked node has a ledger."""

import threading
import time
from contextlib import suppress

from prime_common.runtime.files import write_atomically
from prime_common.text import printable
from prime_node.state import activity
from prime_node.state.activity import Snapshot, State
from prime_node.state.folder import StateFolder


class Startup:
    def __init__(self, state: StateFolder) -> None:
        self._path = state.startup_path
        self._saved: Snapshot | None = None
        self._saved_at = 0.0
        self._closed = False
        self._lock = threading.Lock()
        self.set(State.STARTING, "")

    def set(self, state: State, detail: str) -> None:
        self._now = Snapshot(state=state, detail=printable(detail[:500]))
        activity.export_state(self, state)

    def save(self) -> float:
        """As `Activity.save`."""
        with self._lock:
            now, due = self._now, time.monotonic() - self._saved_at > activity.KEEP_ALIVE_SECONDS
            if not self._closed and (now != self._saved or due):
                write_atomically(self._path, now.model_copy(update={"updated_at": time.time()}).encode())
                self._saved, self._saved_at = now, time.monotonic()
        return activity.REPORT_SECONDS

    def close(self) -> None:
        with self._lock, suppress(OSError):  # a file that stays goes stale by itself
            self._closed = True
            self._path.unlink()


def read_startup(state: StateFolder) -> Snapshot | None:
    try:
        return Snapshot.decode(state.startup_path.read_bytes(), str(state.startup_path))
    except FileNotFoundError:
        return None
