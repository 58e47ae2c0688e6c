"""The node key's ETH: what is kept for an appeal, what claims may spend, and its way back to the owner."""

from dataclasses import dataclass

from prime_common.protocol.base import Address
from prime_common.protocol.signing import Key
from prime_contracts.client import CLAIM_GAS, ETH_TRANSFER_GAS, Chain
from prime_contracts.records import Node, NodeStatus, Pool
from prime_contracts.transactions.fees import fair_fee, quote_fees
from prime_contracts.units import format_tokens

DEFAULT_GAS_WEI = 10**15
_APPEAL_GAS = 60_000
_LEAST_RESERVE_WEI = 2 * 10**14  # an appeal at 3 gwei, which is some hundred times Base's usual fee
_APPEALS_RESERVED = 4
_LOW_CLAIMS = 48
_TRANSACTION_BYTES = 1024  # a claim with the longest proof


@dataclass(frozen=True)
class Purse:
    """In wei, at the fees of the moment."""

    balance: int
    max_fee: int  # per gas
    l1_fee: int  # per transaction

    @property
    def reserve(self) -> int:
        """Claims never spend it."""
        return max(_LEAST_RESERVE_WEI, _APPEALS_RESERVED * (_APPEAL_GAS * self.max_fee + self.l1_fee))

    @property
    def claim_fee_cap(self) -> int:
        """The highest fee per gas at which a claim leaves the reserve whole."""
        return max(self.balance - self.reserve - self.l1_fee, 0) // CLAIM_GAS

    @property
    def claims_left(self) -> int:
        return max(self.balance - self.reserve, 0) // max(CLAIM_GAS * self.max_fee + self.l1_fee, 1)


def read_purse(chain: Chain, node: Address) -> Purse:
    l1_fee = fair_fee(chain.state, chain.block_number(), 0, _TRANSACTION_BYTES)
    return Purse(chain.gas_balance(node), quote_fees(chain.state).max_fee, l1_fee)


def gas_warning(purse: Purse, node: Node, pool: Pool, claims: bool) -> str | None:
    """None if the key has enough for what it may still have to send."""
    if node.status not in (NodeStatus.ACTIVE, NodeStatus.UNBONDING):
        return None
    effects = []
    if pool.slash_bps and purse.balance < purse.reserve // 2:
        effects.append("Without gas it can appeal only through the pool's operator, who also picks the validators.")
    if claims and node.status is NodeStatus.ACTIVE and (left := purse.claims_left) < _LOW_CLAIMS:
        reach = f"can pay for about {left} more claims" if left else "cannot claim your pay"
        effects.append(f"Its key holds {format_tokens(purse.balance)} ETH, and {reach}.")
    advice = f"Send about {format_tokens(DEFAULT_GAS_WEI)} ETH to the node, {node.address}."
    return " ".join([advice, *effects]) if effects else None


def leftover_gas(chain: Chain, node: Address) -> int:
    """All but the most that its transfer can cost, or 0 if that is not worth sending."""
    if not (balance := chain.gas_balance(node)):
        return 0
    fee = fair_fee(chain.state, chain.block_number(), ETH_TRANSFER_GAS, _TRANSACTION_BYTES)
    return balance - fee if balance > 2 * fee else 0


def return_gas(chain: Chain, key: Key, owner: Address) -> int:
    """Returns the wei sent. Only for a node that has withdrawn, since any other may still have to appeal."""
    nonce = chain.state.nonce(key.address)
    if wei := leftover_gas(chain, key.address):
        chain.send_eth(key, owner, wei, once=f"leftover gas at nonce {nonce}")
    return wei
