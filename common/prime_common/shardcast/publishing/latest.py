"""The publisher's copy of the newest version's blocks.

A delta needs the last version, and rebuilding that from the store costs more with each delta since a full checkpoint.
This is only a cache: it is never synced, and a block that fails its hash is rebuilt.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from prime_common.shardcast.errors import Corrupt
from prime_common.shardcast.folder import read_range
from prime_common.shardcast.manifest import Block, Digest, digest_of


class LatestBlocks:
    def __init__(self, store: Path) -> None:
        self._folder = store / ".latest"
        self._folder.mkdir(exist_ok=True)

    def read(self, block: Block, digest: Digest, buffer: memoryview) -> bool:
        """Whether the buffer now starts with that block."""
        try:
            return digest_of(read_range(self._path(block), 0, block.size, buffer)) == digest
        except (OSError, Corrupt):
            return False

    def write(self, block: Block, data: memoryview) -> None:
        """In place, which costs far less than a new file. On a full disk it does without."""
        with suppress(OSError), os.fdopen(os.open(self._path(block), os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
            file.write(data)

    def keep_only(self, blocks: Iterable[Block]) -> None:
        for path in set(self._folder.iterdir()) - set(map(self._path, blocks)):
            path.unlink()

    def _path(self, block: Block) -> Path:
        return self._folder / f"{block.name}.{block.number}"
