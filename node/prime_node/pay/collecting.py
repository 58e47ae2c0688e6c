"""Claims to the owner's address with the node key's gas, in every pool where the owner has or had a node."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import structlog

from prime_common.errors import PrimeError
from prime_common.protocol.base import Hash
from prime_common.runtime.retrying import Chore
from prime_contracts.claims import Entitlement, OwnerPay, read_pay
from prime_contracts.errors import Reverted
from prime_contracts.records import CaseStatus, NodeStatus, Pool, PoolStatus
from prime_contracts.units import TOKEN, format_tokens
from prime_node import metrics
from prime_node.pay.earnings import saved_entitlement
from prime_node.pay.gas import gas_warning, read_purse, return_gas
from prime_node.pay.pacing import DUST_TOKENS, ClaimPace, Haste, turns_to_wait
from prime_node.pool.membership import PoolMember
from prime_node.pool.standing import Standing
from prime_node.state.ledger import Ledger

log = structlog.get_logger()

LEAST_TURN_SECONDS = 3
_POLLS_ELSEWHERE = 10  # the owner's other pools, and the gas, are read once in so many polls
_WARN_SECONDS = 6 * 3600


@dataclass
class _Account:
    pace: ClaimPace
    root: Hash | None = None  # the newest whose leaf is known
    pay: OwnerPay | None = None
    claimed: int | None = None
    obstacle: str | None = None


class Collector:
    """`haste` is what the daemon knows of its own pool beyond the chain."""

    def __init__(self, member: PoolMember, standing: Standing, ledger: Ledger, haste: Callable[[], Haste]) -> None:
        self._chain, self._key, self._owner = member.chain, member.key, member.node.owner
        self._settings, self._standing, self._ledger, self._haste = member.settings, standing, ledger, haste
        self._accounts: dict[int, _Account] = {}
        self._warned_at: float | None = None
        slow_seconds = _POLLS_ELSEWHERE * standing.poll_seconds
        # An old pool's dead relays must not hold up the claims in this one.
        claiming = (
            Chore("claim", self.claim_here, standing.poll_seconds),
            Chore("claim-elsewhere", self.claim_elsewhere, slow_seconds),
        )
        self.chores = (Chore("gas", self.mind_gas, slow_seconds), *(claiming if self._settings.auto_claim else ()))
        ledger.set_note("auto_claim", self._settings.auto_claim)

    def claim_here(self) -> None:
        if self._may_spend():
            node = self._standing.node
            left = node is None or node.status is not NodeStatus.ACTIVE
            self._collect(self._standing.pool, max(self._haste(), Haste.ENDING if left else Haste.ROUTINE))

    def claim_elsewhere(self) -> None:
        if not self._may_spend():
            return
        faults = []
        for pool_id in sorted({one.pool_id for one in self._chain.nodes_of(self._owner)} - {self._standing.pool.id}):
            try:
                self._collect(self._chain.choose_pool(pool_id), Haste.ROUTINE)
            except PrimeError as error:
                faults.append(str(error))
        if faults:
            log.debug("cannot claim in every pool", cause=" ".join(faults))

    def mind_gas(self) -> None:
        """Warns while it is low, and gives it back once the stake is withdrawn."""
        if (node := self._standing.node) is None:
            return
        is_done = node.status is NodeStatus.WITHDRAWN and not self._has_pay_to_claim()
        if is_done and (wei := return_gas(self._chain, self._key, self._owner)):
            log.info("returned the leftover gas", node=node.address, to=self._owner, eth=format_tokens(wei))
        purse = read_purse(self._chain, node.address)
        warning = gas_warning(purse, node, self._standing.pool, self._settings.auto_claim)
        metrics.GAS.set(self, purse.balance / TOKEN)
        metrics.GAS_LOW.set(self, warning is not None)
        if warning is None:
            self._warned_at = None
        elif self._warned_at is None or time.monotonic() - self._warned_at > _WARN_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("low on gas", detail=warning)

    def _has_pay_to_claim(self) -> bool:
        if not self._settings.auto_claim or not read_purse(self._chain, self._key.address).claims_left:
            return False
        return read_pay(self._chain, self._standing.pool, self._owner, self._saved()).claimable > 0

    def _may_spend(self) -> bool:
        """The key sends one transaction at a time, so a claim must not get in front of an appeal."""
        case = self._standing.case
        is_urgent = case is not None and case.status is CaseStatus.OPEN and self._settings.auto_appeal
        return self._standing.is_fresh() and not is_urgent and self._chain.gas_balance(self._key.address) > 0

    def _saved(self) -> list[Entitlement]:
        return list(filter(None, [saved_entitlement(self._ledger)]))

    def _collect(self, pool: Pool, haste: Haste) -> None:
        chain, now = self._chain, time.monotonic()
        account = self._accounts.setdefault(pool.id, _Account(ClaimPace(self._settings.claim_minutes * 60)))
        if (latest := chain.latest_epoch(pool.id)) is None:
            return
        if account.pay is None or latest.root != account.root:
            after = account.pay.last_epoch if account.pay else 0
            known = [account.pay.best] if account.pay and account.pay.best else []
            account.pay = read_pay(chain, pool, self._owner, self._saved() + known, after)
            account.root = None if account.pay.doubt else latest.root
        best, claimed = account.pay.best, chain.claimed(pool.id, self._owner)
        if account.claimed is not None and claimed > account.claimed:  # by another node, or by the owner
            account.pace.note_claim(now)
        account.claimed = claimed
        if best is None or best.cumulative <= claimed:
            return

        purse, due = read_purse(chain, self._key.address), best.cumulative - claimed
        haste = max(haste, Haste.ENDING if _has_ended(pool) else Haste.ROUTINE)
        # The first claim is never dust: it shows the owner that pay arrives.
        is_dust = claimed > 0 and due < DUST_TOKENS * pool.price_per_token
        turns = turns_to_wait(self._key.address, chain.nodes_of(self._owner), pool.id, claimed)
        turn_seconds = turns * max(2 * self._standing.poll_seconds, LEAST_TURN_SECONDS)
        obstacle = account.pace.obstacle(now, haste, is_dust, purse.max_fee, turn_seconds)
        if not purse.claims_left:
            obstacle = "the gas that is left is kept for an appeal"
        if obstacle:
            if obstacle != account.obstacle:
                log.info("a claim waits", pool=pool.id, swarm=format_tokens(due), cause=obstacle)
            account.obstacle = obstacle
        else:
            self._claim(account, best, purse.max_fee, purse.claim_fee_cap)

    def _claim(self, account: _Account, best: Entitlement, fee: int, fee_cap: int) -> None:
        try:
            leaf = best.pool_id, best.epoch, best.owner, best.cumulative, best.proof
            receipt = self._chain.claim(self._key, *leaf, fee_cap=fee_cap)
        except Reverted as error:
            if error.name == "NothingToClaim":  # someone was first, which the next look notes
                return
            # Such as an escrow that a false root has emptied. A claim that fails on chain costs gas.
            account.pace.note_claim(time.monotonic())
            account.root = None
            raise
        amount = receipt.event("Claimed").args["amount"]
        account.pace.note_claim(time.monotonic(), fee)
        account.claimed, account.obstacle = None, None
        metrics.CLAIMED.inc(amount / TOKEN)
        facts = {"swarm": format_tokens(amount), "to": best.owner, "transaction": receipt.tx_hash}
        log.info("claimed", pool=best.pool_id, **facts)


def _has_ended(pool: Pool) -> bool:
    return pool.status is not PoolStatus.OPEN or bool(pool.run and pool.run.finished)
