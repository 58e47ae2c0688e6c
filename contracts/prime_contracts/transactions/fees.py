"""What a transaction may cost: gas on the chain itself, and on Base the fee for posting its bytes to Ethereum."""

import hashlib
import os
from dataclasses import dataclass
from decimal import Decimal

from prime_common.errors import PrimeError
from prime_common.protocol.signing import unhex
from prime_contracts.errors import ChainUnavailable
from prime_contracts.rpc.failover import quantity
from prime_contracts.rpc.state import ChainState

_GWEI = 10**9
_ORACLE = "0x420000000000000000000000000000000000000F"


@dataclass(frozen=True)
class Fees:
    """In wei per gas."""

    max_fee: int
    tip: int


def _ceiling() -> int:
    try:
        return int(Decimal(os.environ.get("PRIME_MAX_FEE_GWEI", "50")) * _GWEI)
    except (ArithmeticError, ValueError):
        raise PrimeError("PRIME_MAX_FEE_GWEI must be a number, such as 50 or 0.5.") from None


def quote_fees(state: ChainState) -> Fees:
    """Leaves room for the base fee to double."""
    base_fee, ceiling = state.head().base_fee, _ceiling()
    tip = state.rpc.request("eth_maxPriorityFeePerGas", parse=quantity)
    if base_fee + tip > ceiling:
        raise ChainUnavailable(
            f"Gas costs {(base_fee + tip) / _GWEI:g} gwei, above the limit of {ceiling / _GWEI:g}. "
            "Wait, or raise PRIME_MAX_FEE_GWEI."
        )
    return Fees(min(2 * base_fee + tip, ceiling), tip)


def raise_fees(old: Fees, quote: Fees) -> Fees | None:
    """A replacement needs both fees 10% higher. None if that passes the limit."""
    tip = max(quote.tip, old.tip * 9 // 8 + 1)
    max_fee = max(quote.max_fee, old.max_fee * 9 // 8 + 1, tip)
    return Fees(max_fee, tip) if max_fee <= _ceiling() else None


def fair_fee(state: ChainState, block: int, gas: int, size_bytes: int) -> int:
    """The most that a transaction had to cost in that block. The tip and the L1 part are priced as they are now."""
    price = 2 * (state.block(block).base_fee + quote_fees(state).tip)
    return gas * price + l1_fee(state, hashlib.shake_128().digest(size_bytes))  # bytes that do not compress


def l1_fee(state: ChainState, transaction: bytes) -> int:
    """Zero on a chain without the oracle, where the call returns nothing."""
    call = {"to": _ORACLE, "data": "0x" + state.contracts.encode("Oracle", "getL1Fee", transaction.hex()).hex()}
    return int(state.rpc.request("eth_call", call, state.tag(), parse=lambda reply: int.from_bytes(unhex(reply))))
