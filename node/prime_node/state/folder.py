"""The state folder: one node's key, what it remembers of its pool, and its caches.

A node key is staked in one pool. So each further stake has a folder of its own: `stakes/2`, `stakes/3` and so on.
"""

import os
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Literal

from prime_common.errors import PrimeError
from prime_common.protocol.base import Count, Document, Hash
from prime_common.protocol.signing import Key
from prime_common.runtime.files import write_atomically
from prime_common.runtime.wallets import create_key_file, load_wallet
from prime_contracts.deployment import Deployment


class Profile(Document):
    """What `start` was last told, so that later commands need no flags."""

    format: Literal[1] = 1
    source: str
    deployment: Deployment
    rpc_urls: tuple[str, ...] = ()
    pool_id: Count | None = None


class StateFolder:
    """Holds nothing that the owner's money depends on: the wallet alone can claim, leave and withdraw."""

    def __init__(self, path: Path | None = None) -> None:
        home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
        self.path = (path or home / "prime-swarm" / "worker").expanduser()
        self.key_path = self.path / "node.key"
        self.ledger_path = self.path / "ledger.sqlite"
        self.weights_path = self.path / "weights"
        self.rules_path = self.path / "rules.json"
        self.runs_path = self.path / "runs"
        self.roots_path = self.path / "roots.json"
        self.startup_path = self.path / "startup.json"
        self._profile_path = self.path / "profile.json"

    def stakes(self) -> list["StateFolder"]:
        """This folder and those within it, if they have a node key, oldest first. Some may not be staked."""
        numbered = (path for path in self.path.glob("stakes/*") if path.name.isdecimal())
        folders = (self, *map(StateFolder, sorted(numbered, key=lambda path: int(path.name))))
        return [folder for folder in folders if folder.key_path.exists()]

    def next_stake(self) -> "StateFolder":
        folders = (StateFolder(self.path / "stakes" / str(number)) for number in count(2))
        return next(folder for folder in folders if not folder.path.exists())

    def weights_folders(self) -> list[Path]:
        """Of every run of every stake."""
        return [path for folder in self.stakes() for path in folder.path.glob("weights*") if path.is_dir()]

    def node_key(self) -> Key:
        """Made on first use."""
        if not self.key_path.exists():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Another process may have made it meanwhile.
            with suppress(PrimeError):
                create_key_file(self.key_path)
        return load_wallet(self.key_path)

    def existing_key(self) -> Key | None:
        return load_wallet(self.key_path) if self.key_path.exists() else None

    def profile(self) -> Profile | None:
        if not self._profile_path.exists():
            return None
        return Profile.decode(self._profile_path.read_bytes(), str(self._profile_path))

    def remember(self, profile: Profile) -> None:
        # An RPC URL may hold an API key.
        write_atomically(self._profile_path, profile.encode(), mode=0o600)

    def forget_work(self) -> None:
        """For a node that joins afresh, as after a dev chain's reset. The key stays."""
        for path in (*self.path.glob(f"{self.ledger_path.name}*"), *self.path.glob("appeals/*.json")):
            path.unlink()

    def document_path(self, name: Hash) -> Path:
        """Of a charter, or of the rules of one of its runs."""
        return self.runs_path / f"{name}.json"

    def appeal_path(self, case_id: int) -> Path:
        return self.path / "appeals" / f"case-{case_id}.json"


def folder_bytes(folder: Path) -> int:
    """Counts a hard-linked file once, and skips files that vanish meanwhile."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                facts = Path(parent, name).lstat()
                sizes[facts.st_ino] = facts.st_size
    return sum(sizes.values())
