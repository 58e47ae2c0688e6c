"""Amounts and times as people write them. SWARM and ETH both have 18 decimals."""

import re
from datetime import UTC, datetime

from prime_common.errors import PrimeError

TOKEN = 10**18


def format_tokens(amount: int) -> str:
    whole, part = divmod(abs(amount), TOKEN)
    return f"{'-' if amount < 0 else ''}{whole}.{part:018d}".rstrip("0").rstrip(".")


def parse_tokens(text: str) -> int:
    """Exact. A comma is refused, because it means thousands to some people and decimals to others."""
    match = re.fullmatch(r"([0-9]{0,30})(?:\.([0-9]{0,18}))?", text.strip().replace("_", ""))
    if not match or not (match[1] or match[2]):
        raise PrimeError(f"{text[:40]!r} is not an amount of SWARM. Write it like 1500 or 0.25, up to 18 decimals.")
    return int(match[1] or 0) * TOKEN + int((match[2] or "").ljust(18, "0"))


def format_time(timestamp: int) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S} UTC"
