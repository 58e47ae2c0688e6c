"""Values on their way in from a command line, and out to a terminal or JSON."""

import ipaddress
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address, Document
from prime_common.protocol.signing import checksum_address
from prime_common.runtime.config import decode_text
from prime_common.text import escaped
from prime_contracts.deployment import has_typo
from prime_contracts.rpc.urls import public_part
from prime_contracts.units import format_tokens, parse_tokens

DocumentT = TypeVar("DocumentT", bound=Document)

_MAX_AMOUNT = 2**96 - 1
_MAX_FILE_BYTES = 64 * 2**20
_AMOUNTS = {
    *("amount", "appeal_bond", "balance", "bond", "faucet_amount", "fee", "funded", "min_stake", "paid", "penalty"),
    *("price_per_token", "refunded", "settled", "stake", "stake_floor", "total", "validator_price_per_token"),
}
_ENDPOINT = re.compile(r"/(ip4|ip6|dns|dns4|dns6)/([0-9A-Za-z.:-]+)/tcp/([0-9]{1,5})(/p2p/[0-9A-Za-z]+)?")


def parse_address(text: str, role: str) -> Address:
    """The text stays out of the errors, since it may be a key pasted in the wrong place."""
    text = text.strip()
    if not re.fullmatch(r"0x[0-9a-fA-F]{40}", text):
        raise PrimeError(f"The {role} must be an address: 0x and 40 hex digits. See: prime-worker wallet address")
    if has_typo(text):
        raise PrimeError(f"The {role}'s address fails its checksum, so it has a typo. Copy it again.")
    if int(text, 16) == 0:
        raise PrimeError(f"The {role} cannot be the zero address.")
    return checksum_address(text)


def parse_amount(text: str) -> int:
    if (amount := parse_tokens(text)) > _MAX_AMOUNT:
        raise PrimeError(f"An amount is at most {_MAX_AMOUNT // 10**18} SWARM. Give it in SWARM, not base units.")
    return amount


def check_endpoints(endpoints: Sequence[str]) -> None:
    for endpoint in endpoints:
        match = _ENDPOINT.fullmatch(endpoint)
        if (
            not match
            or not 0 < int(match[3]) < 2**16
            or (match[1].startswith("ip") and not _is_host(match[1], match[2]))
        ):
            raise PrimeError(
                f"{endpoint[:80]!r} is not an endpoint that peers can dial. "
                "Write /ip4/ADDRESS/tcp/PORT or /dns4/HOST/tcp/PORT, with the orchestrator's public address."
            )


def _is_host(protocol: str, text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return protocol == f"ip{address.version}" and not address.is_unspecified


def check_relays(relays: Sequence[str]) -> None:
    for relay in relays:
        name, parts = public_part(relay), urlsplit(relay)
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise PrimeError(
                f"The relay URL at {name} has a password or a query. It goes on chain for good: drop them."
            )


def read_document(path: Path, kind: type[DocumentT]) -> DocumentT:
    with path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise PrimeError(f"{path} is over {_MAX_FILE_BYTES // 2**20} MiB. Check the path.")
    try:
        return kind.decode(decode_text(data), str(path))
    except UnicodeDecodeError:
        raise PrimeError(f"{path} is not a JSON file. Check the path.") from None


def to_json(value: Any, name: str = "") -> Any:
    """Amounts become decimal strings of base units."""
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, dict):
        return {key: to_json(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return str(value) if name in _AMOUNTS and isinstance(value, int) else value


def tokens(amount: int) -> str:
    return f"{format_tokens(amount)} SWARM"


def table(rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns. Text from the chain is a stranger's, so control characters are spelt out."""
    cells = [[escaped(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
