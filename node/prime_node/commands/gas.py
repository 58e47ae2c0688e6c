"""`start`'s offer to give the node key a little of the owner's ETH."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import structlog

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address
from prime_common.protocol.signing import Key
from prime_contracts.client import Chain
from prime_contracts.errors import ChainUnavailable
from prime_contracts.records import Node
from prime_contracts.transactions.fees import quote_fees
from prime_contracts.units import TOKEN, format_tokens
from prime_contracts.unsigned import Unsent
from prime_node.pay.gas import DEFAULT_GAS_WEI
from prime_node.settings import WorkerSettings

log = structlog.get_logger()

_OWNERS_GAS = 1_000_000  # the join, a few claims, leaving and withdrawing


class GasTransfer(NamedTuple):
    node: Address
    wei: int
    label: str  # tells a repeat of this transfer from a later one


def agree_on_gas(
    chain: Chain, owner: Address, node: Address, settings: WorkerSettings, ask: Callable[[str], bool]
) -> GasTransfer | None:
    """Shows the offer, and returns what the owner agrees to. It only fills the key up to the setting."""
    wanted = DEFAULT_GAS_WEI if settings.gas_eth is None else int(settings.gas_eth * TOKEN)
    if (wei := wanted - chain.gas_balance(node)) <= 0:
        return None
    if settings.gas_eth is None and chain.gas_balance(owner) - wei < _kept_wei(chain, owner):
        print(
            "Gas      none, since the wallet would have too little ETH left to claim and leave. "
            f"To send it anyway: --gas {format_tokens(wanted)}",
            flush=True,
        )
        return None
    label = f"fill {node} by {wei} to {wanted} at nonce {chain.state.nonce(node)}"
    uses = "appeals without the operator" + (", and claims your pay to your address" if settings.auto_claim else "")
    print(
        f"Gas      {format_tokens(wei)} ETH from the owner to the node's key, with which the node {uses}. "
        "What is left comes back on withdraw. To send none: --gas 0",
        flush=True,
    )
    return GasTransfer(node, wei, label) if ask(f"Send {format_tokens(wei)} ETH to {node}?") else None


def _kept_wei(chain: Chain, owner: Address) -> int:
    if chain.state.code(owner):  # a Safe's gas is paid by whoever executes
        return 0
    return max(DEFAULT_GAS_WEI, _OWNERS_GAS * quote_fees(chain.state).max_fee)


def send_gas(chain: Chain, owner: Key, transfer: GasTransfer | None) -> None:
    """Safe to repeat. A wallet that lacks the ETH only gets a warning, since the node can work without."""
    if transfer is None:
        return
    node, wei, label = transfer
    try:
        receipt = chain.send_eth(owner, node, wei, once=label)
    except Unsent:
        pass  # it is printed with the stake's transactions
    except ChainUnavailable:
        raise
    except PrimeError as error:
        log.warning("the node was given no gas", cause=str(error))
    else:
        log.info("gave the node gas", node=node, eth=format_tokens(wei), transaction=receipt.tx_hash)


def refill_gas(
    chain: Chain,
    open_wallet: Callable[[], Key],
    nodes: Sequence[Node],
    settings: WorkerSettings,
    ask: Callable[[str], bool],
    dry_run: bool,
) -> None:
    """For nodes that are staked already. They must start whatever happens here, so a fault is only logged."""
    open_wallet = cache(open_wallet)
    try:
        for node in nodes:
            if (transfer := agree_on_gas(chain, node.owner, node.address, settings, ask)) and not dry_run:
                if open_wallet().address != node.owner:
                    raise PrimeError(f"The node belongs to {node.owner}, and its leftover gas would go there.")
                send_gas(chain, open_wallet(), transfer)
    except (PrimeError, OSError) as error:
        log.warning("the node was given no gas", cause=str(error))
