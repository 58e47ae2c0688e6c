"""Proofs of pay for owners who can reach no relay."""

import threading

from sqlalchemy import select

from prime_common.p2p.frames import Refused
from prime_common.protocol.base import Address, Hash
from prime_common.protocol.merkle import Leaves, Tree
from prime_common.protocol.messages import PayProof, RefusalCode
from prime_orchestrator.store.database import Database
from prime_orchestrator.store.tables import EpochRow

_NEWEST = (
    select(EpochRow.index, EpochRow.leaves_hash)
    .where(EpochRow.posted | EpochRow.tx_hash.is_not(None))
    .order_by(EpochRow.index.desc())
    .limit(1)
)


class Proofs:
    """Only of the newest epoch on chain, so that strangers cannot make it build one tree after another."""

    def __init__(self, database: Database) -> None:
        self._database, self._lock = database, threading.Lock()
        self._built: tuple[Hash, dict[str, int], Tree] | None = None

    def prove(self, owner: Address) -> PayProof:
        with self._lock:
            with self._database.transaction() as db:
                if (newest := db.execute(_NEWEST).first()) is None:
                    raise Refused(RefusalCode.INVALID, "Nothing has been settled yet.")
                known = self._built is not None and self._built[0] == newest.leaves_hash
                document = None if known else db.get_one(EpochRow, newest.index).leaves
            if document:
                leaves = Leaves.decode(document)
                amounts = {leaf.owner.lower(): leaf.cumulative for leaf in leaves.leaves}
                self._built = newest.leaves_hash, amounts, leaves.tree()
            assert self._built
            _, amounts, tree = self._built
        if owner.lower() not in amounts:
            raise Refused(RefusalCode.INVALID, f"The pay roll of epoch {newest.index} does not name {owner}.")
        return PayProof(epoch=newest.index, cumulative=amounts[owner.lower()], proof=tree.proof(owner))
