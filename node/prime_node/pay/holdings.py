"""What an owner has in every pool of a deployment."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

import structlog

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address
from prime_common.text import printable
from prime_contracts.claims import Entitlement, read_pay
from prime_contracts.client import Chain
from prime_contracts.records import Node
from prime_node.pay.earnings import saved_entitlement
from prime_node.state.folder import StateFolder
from prime_node.state.ledger import Ledger

log = structlog.get_logger()


def saved_claims(stakes: Iterable[StateFolder]) -> list[Entitlement]:
    """The proofs in these stakes' ledgers, not yet checked against the chain."""
    found: list[Entitlement] = []
    for stake in stakes:
        try:
            if stake.ledger_path.exists():
                with closing(Ledger(stake.ledger_path)) as ledger:
                    found += filter(None, [saved_entitlement(ledger)])
        except PrimeError as error:
            log.warning("cannot read the claim that the daemon saved", cause=str(error))
    return found


def read_holdings(
    chain: Chain, owner: Address, nodes: Sequence[Node], saved: Sequence[Entitlement]
) -> list[dict[str, Any]]:
    """A row for each pool. An amount that is not known is None. With a `doubt`, `claimable` is a lower bound."""
    rows = []
    for pool_id in sorted({node.pool_id for node in nodes}):
        stake = sum(node.stake for node in nodes if node.pool_id == pool_id)
        row: dict[str, Any] = {"pool_id": pool_id, "status": None, "stake": str(stake)}
        try:
            pool = chain.choose_pool(pool_id)
            pay = read_pay(chain, pool, owner, saved)
            claimable = None if pay.doubt and not pay.claimable else str(pay.claimable)
            row |= {"status": pool.status, "claimable": claimable, "claimed": str(pay.claimed), "doubt": pay.doubt}
        except PrimeError as error:
            doubt = f"Cannot read pool {pool_id}. {printable(str(error)[:500])}"
            row |= {"claimable": None, "claimed": None, "doubt": doubt}
        rows.append(row)
    return rows


def add_up(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Unless `complete`, `claimable` is a lower bound, and None in place of 0."""
    complete, claimable = not any(row["doubt"] for row in rows), sum(int(row["claimable"] or 0) for row in rows)
    claimed = [row["claimed"] for row in rows]
    return {
        "stake": str(sum(int(row["stake"]) for row in rows)),
        "claimable": str(claimable) if claimable or complete else None,
        "claimed": None if None in claimed else str(sum(map(int, claimed))),
        "complete": complete,
    }
