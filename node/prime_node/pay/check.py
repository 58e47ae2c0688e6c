"""The pay check: stops the node's work while the pool's settlements fall short of what it owes."""

import math
import time
from contextlib import suppress

import structlog

from prime_common.errors import PrimeError
from prime_contracts.claims import keep_entitlement, payable, read_entitlement
from prime_contracts.client import Chain
from prime_contracts.errors import ChainUnavailable
from prime_contracts.records import Epoch, Node, Pool
from prime_contracts.units import TOKEN, format_tokens
from prime_node import metrics
from prime_node.pay.earnings import saved_entitlement
from prime_node.state.ledger import Ledger

log = structlog.get_logger()


class PayCheck:
    """Compares the owner's leaf with this node's accepted work.

    A leaf is the pay of all of an owner's nodes. So the check is exact for an owner with one working node. With
    several, the pay of one can hide a debt to another.
    """

    def __init__(self, chain: Chain, ledger: Ledger, node: Node) -> None:
        self.complaint: str | None = ledger.note("complaint")
        self.settled_before = 0.0  # results that were seen before this time are covered by a root
        self.settled: int | None = None  # of this node's pay, once that has been checked
        self._chain, self._ledger, self._node = chain, ledger, node
        self._epoch: Epoch | None = None
        self._covered = 0  # of the owner's best leaf, when the chain last answered

    def run(self, pool: Pool, grace_seconds: float, limit_seconds: float = math.inf) -> None:
        """Work must be in a root `grace_seconds` after it was accepted, and `limit_seconds` after it was made."""
        cutoff = time.time() - grace_seconds
        due = self._ledger.owed_before(cutoff, time.time() - limit_seconds)
        cause = ""
        try:
            epoch = self._chain.latest_epoch(pool.id) if self._ledger.totals().owed else None
            if epoch and (self._epoch is None or epoch.root != self._epoch.root):
                self._take(pool, epoch)
        except PrimeError as error:  # pay that the node cannot see counts as not settled
            cause = f" {error}"
        best = saved_entitlement(self._ledger)
        try:
            self._covered = payable(self._chain, best) if best else 0
            if best and self._covered < best.cumulative:
                cause += " Its roots promise pay that its escrow has paid to others."
            # Pay that has arrived needs no pay roll, once the node knows what part of it is its own.
            if self._ledger.note("earned_before_joining") is not None:
                self._covered = max(self._covered, self._chain.claimed(pool.id, self._node.owner))
        except PrimeError as error:
            cause = f" {error}"
        self.settled = settled = max(self._covered - (self._ledger.note("earned_before_joining") or 0), 0)
        complaint = None
        if settled < due:
            cause = cause or self._blame_cap(pool, due - settled)
            complaint = (
                f"The pool has settled {format_tokens(settled)} SWARM of the {format_tokens(due)} that are due for "
                f"this node's accepted work. The node works again once the rest is settled.{cause}"
            )
        before, self.complaint, self.settled_before = self.complaint, complaint, 0 if complaint else cutoff
        if complaint != before:
            self._ledger.set_note("complaint", complaint)
        metrics.SHORTFALL.set(self, max(due - settled, 0) / TOKEN)

    def _blame_cap(self, pool: Pool, shortfall: int) -> str:
        """A cap excuses nothing, since work past it is credit too. But it tells the operator what to mend."""
        with suppress(ChainUnavailable):
            if pool.steward and (pool.cap is None or self._chain.allowance(pool.id).left < shortfall):
                return " The pool's cap on settlements holds it back, and the operator can raise that."
        return ""

    def _take(self, pool: Pool, epoch: Epoch) -> None:
        entitlement, best = read_entitlement(pool, epoch, self._node.owner), saved_entitlement(self._ledger)
        # Every root stays claimable, so a later and lower leaf takes nothing away.
        if best is None or entitlement.cumulative >= best.cumulative:
            self._ledger.set_note("entitlement", entitlement.model_dump(mode="json"))
        keep_entitlement(self._chain, entitlement)
        self._epoch = epoch
        if self._ledger.note("earned_before_joining") is None:
            # What the owner's earlier nodes earned must not hide a debt to this one.
            try:
                earlier = [past for past in self._chain.epochs(pool.id) if past.settled_at < self._node.joined_at]
                before = read_entitlement(pool, earlier[-1], self._node.owner).cumulative if earlier else 0
                self._ledger.set_note("earned_before_joining", before)
            except PrimeError as error:
                log.warning("cannot read what the owner earned before this node joined", cause=str(error))
