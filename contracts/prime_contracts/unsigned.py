"""--unsigned: a command prints its transactions, for a wallet that is somewhere else.

`Unsigned` stands in for the key. A write that is given one adds its call to it and raises `Unsent`, since there is no
receipt to go on with. A command with several writes suppresses that for each, and ends with `stop_if_unsent`.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address, Hash
from prime_common.protocol.signing import Key, hash_bytes
from prime_common.runtime.cli import print_result
from prime_common.runtime.wallets import load_wallet
from prime_contracts.records import NOBODY
from prime_contracts.values import parse_address

ANYONE = NOBODY  # stands for a sender that was not named


@dataclass(frozen=True)
class Printed:
    to: Address
    wei: int
    data: bytes
    description: str


class Unsigned(Key):
    def __init__(self, address: Address) -> None:
        self.address = address
        self.chain_id = 0
        self.calls: list[Printed] = []
        self.note = ""  # what is left to do once the calls are mined

    def sign(self, digest: Hash) -> NoReturn:
        raise PrimeError(f"This needs a signature of {self.address}, so it cannot be done with --unsigned.")


class Unsent(Exception):
    def __init__(self, key: Unsigned) -> None:
        self.key = key


def stop_if_unsent(key: Key, *notes: str) -> None:
    if isinstance(key, Unsigned) and key.calls:
        key.note = " ".join([key.note, *notes]).strip()
        raise Unsent(key)


def load_signer(wallet: Path | None, password_file: Path | None, unsigned: bool, sender: str | None) -> Key:
    """From the options --wallet, --password-file, --unsigned and --from."""
    if sender is not None:
        if not unsigned:
            raise PrimeError("--from gives only an address, which cannot sign. Add --unsigned, or pass --wallet FILE.")
        return Unsigned(parse_address(sender, "sender"))
    if wallet is None:
        raise PrimeError(
            "Say who will sign: --unsigned --from ADDRESS"
            if unsigned
            else "This command signs a transaction. Pass --wallet FILE, or set PRIME_WALLET. "
            "For a hardware wallet or a Safe, pass --unsigned --from ADDRESS."
        )
    key = load_wallet(wallet, password_file)
    return Unsigned(key.address) if unsigned else key


@contextmanager
def printing_unsent(as_json: bool) -> Iterator[None]:
    try:
        yield
    except Unsent as unsent:
        safe = "For a Safe, add --json, save the output, and load that file in its Transaction Builder."
        print_result(as_json, safe_batch(unsent.key), [*describe_unsent(unsent.key), safe])


def describe_unsent(key: Unsigned) -> Iterator[str]:
    """With a line for Foundry's `cast`, which signs with a Ledger or a Trezor."""
    named = key.address != ANYONE
    yield f"Nothing was sent. On chain {key.chain_id}, send in this order{f' from {key.address}' * named}:"
    for number, call in enumerate(key.calls, 1):
        words = [call.to, *([f"0x{call.data.hex()}"] * bool(call.data)), *(["--value", str(call.wei)] * bool(call.wei))]
        words += ["--chain", str(key.chain_id), *(["--from", key.address] * named)]
        yield f"\n{number}. {call.description}\ncast send {' '.join(words)} --ledger"
    yield "\ncast takes its node from ETH_RPC_URL, and --trezor in place of --ledger."
    if key.note:
        yield key.note


def safe_batch(key: Unsigned) -> dict[str, Any]:
    """The file that a Safe's Transaction Builder loads. It ignores the fields that it does not know."""
    transactions = [
        {"to": call.to, "value": str(call.wei), "data": f"0x{call.data.hex()}", "description": call.description}
        for call in key.calls
    ]
    meta = {
        "name": None,  # the checksum leaves it out
        "description": " ".join([*(call.description for call in key.calls), key.note]).strip(),
        "createdFromSafeAddress": "" if key.address == ANYONE else key.address,
    }
    batch: dict[str, Any] = {"version": "1.0", "chainId": str(key.chain_id), "createdAt": int(time.time() * 1000)}
    batch |= {"meta": meta, "transactions": transactions, "chain_id": key.chain_id}
    if len(transactions) == 1:  # as release 0.1.0 printed a call
        batch |= {name: transactions[0][name] for name in ("to", "data")}
    return batch | {"meta": meta | {"name": "prime-swarm", "checksum": hash_bytes(_checksummed_text(batch).encode())}}


def _checksummed_text(value: Any) -> str:
    """The Builder's own serialization: an object is its sorted keys, and then each value with a comma."""
    if isinstance(value, dict):
        names = sorted(value)
        return "{" + _checksummed_text(names) + "".join(f"{_checksummed_text(value[name])}," for name in names) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_checksummed_text, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
