"""The owner, as `start` meets it: a wallet, and answers to questions."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from prime_common.errors import PrimeError
from prime_common.protocol.signing import Key
from prime_common.runtime.wallets import load_wallet


@dataclass
class Owner:
    """It keeps the key once it has opened the wallet, so it must not outlive the start."""

    wallet: Path | None
    password_file: Path | None
    agreed: bool  # in advance
    opened: Key | None = None

    def key(self) -> Key:
        if self.opened is None:
            if self.wallet is None:
                raise PrimeError(
                    "This node has no stake in that pool yet. Pass the wallet that pays it: --wallet FILE. "
                    "For a hardware wallet or a Safe, pass --unsigned --from ADDRESS."
                )
            with _interruptible():
                self.opened = load_wallet(self.wallet, self.password_file)
        return self.opened

    def consents(self, question: str) -> bool:
        if self.agreed:
            return True
        try:
            with _interruptible():
                return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
        except EOFError:
            return False


@contextmanager
def _interruptible() -> Iterator[None]:
    """At a prompt there is nothing to drain, so a signal ends the command at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
