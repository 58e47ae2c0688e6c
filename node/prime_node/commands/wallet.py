"""`prime-worker wallet new`."""

import sys
from pathlib import Path

from prime_common.runtime.wallets import create_key_file, new_password


def make_wallet(wallet: Path, password_file: Path | None) -> None:
    password = new_password(password_file)
    key = create_key_file(wallet, password)
    print(f"Wrote {wallet}{'' if password else ', not encrypted'}. Back it up: it is the only copy.", file=sys.stderr)
    print(key.address)
