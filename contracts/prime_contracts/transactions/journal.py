"""What a key has sent, on disk. Every process of a user shares it, so that they take turns with the key's nonces."""

import os
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from prime_common.protocol.base import Address, Amount, Count, Document, Hash, added_field
from prime_common.runtime.files import write_atomically
from prime_contracts.errors import ChainUnavailable


class Transaction(Document):
    """Enough to sign it again. `hashes` has one entry for each fee that it was signed with."""

    intent: str
    pays: bool
    nonce: Count
    to: Address | None = None
    data: bytes
    wei: Amount | None = added_field()
    gas: Count
    max_fee: Amount
    tip: Amount
    fee_cap: Amount | None = added_field()  # `max_fee` is never raised past it
    hashes: tuple[Hash, ...] = ()
    refused: bool = False  # no node has taken it, and its sender was told so


class KeyHistory(Document):
    format: Literal[1] = 1
    pending: Transaction | None = None
    recent: tuple[Transaction, ...] = ()  # mined, oldest first, and kept in case a reorg drops them
    untraceable: tuple[Transaction, ...] = ()  # payments that may have been made, until their callers are told
    # Receipts by intent, for callers that may ask again after the node has pruned them. 0.1.0 kept only the hash.
    done: dict[str, dict[str, Any] | Hash] = {}  # noqa: RUF012

    def intents(self) -> set[str]:
        """Those that were begun, and whose callers have not had the result."""
        return {*self.done, *(one.intent for one in (self.pending, *self.untraceable) if one)}


def journal_root() -> Path:
    if folder := os.environ.get("PRIME_TRANSACTIONS_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "prime-swarm/transactions"


class Journal:
    """One chain's folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def turn(self, address: Address, wait_seconds: float) -> AbstractContextManager[object]:
        self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        try:
            return FileLock(self._folder / f"{address}.lock").acquire(wait_seconds)
        except Timeout:
            raise ChainUnavailable(f"Another process is still sending from {address}. Try again later.") from None

    def read(self, address: Address) -> KeyHistory:
        path = self._folder / f"{address}.json"
        return KeyHistory.decode(path.read_bytes(), str(path)) if path.exists() else KeyHistory()

    def write(self, address: Address, history: KeyHistory) -> None:
        write_atomically(self._folder / f"{address}.json", history.encode(), mode=0o600)

    def confirmed_block(self) -> int:
        """The newest block that held a transaction of this user's."""
        with suppress(OSError, ValueError):
            return int((self._folder / "block").read_text())
        return 0

    def note_confirmed_block(self, number: int) -> None:
        with FileLock(self._folder / "block.lock"):
            if number > self.confirmed_block():
                write_atomically(self._folder / "block", str(number).encode())
