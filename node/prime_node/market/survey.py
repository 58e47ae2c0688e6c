"""Reads what the chain, the orchestrator and the relays say of each pool. A dead pool costs one short wait."""

import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from prime_common.p2p.client import Refused, Unreachable
from prime_common.policy.hardware.sizes import Shape
from prime_common.protocol.base import Address
from prime_common.protocol.judging import check_rules
from prime_common.protocol.leases import Terms
from prime_common.protocol.messages import Outlook, RulesReply
from prime_common.protocol.signing import Key
from prime_common.runtime.threads import beside
from prime_common.shardcast import Unavailable
from prime_common.text import printable
from prime_contracts.client import Chain
from prime_contracts.pool_terms import read_terms
from prime_contracts.records import Epoch, Pool, PoolStatus
from prime_node.machine.capacity import read_shape
from prime_node.market.prospects import PoolState, Prospect, bar_on_chain, judge_pool
from prime_node.pool.rules import ask_pool, needs_upgrade, stated_document

T = TypeVar("T")

LIST_SECONDS = 6  # for one pool's servers, in a list of all
ONE_POOL_SECONDS = 30
_POOLS_AT_ONCE = 64
_CHAIN_READERS = 4  # a public RPC URL limits each client's rate


@dataclass(frozen=True)
class Listing:
    pool: Pool
    escrow_left: int
    validators: tuple[Address, ...]  # admitted and bonded
    last_epoch: Epoch | None
    prospect: Prospect
    terms: Terms | None = None
    shape: Shape | None = None
    outlook: Outlook | None = None

    def for_owner(self, owner: Address | None) -> Prospect:
        """A validator never checks its own nodes' work. An audited or disputed group stays unpaid without a second."""
        bonded, needed = len(set(self.validators) - {owner}), self.pool.quorum if self.pool.slash_bps else 1
        online = min(self.outlook.validators, bonded) if self.outlook else bonded
        if self.prospect.may_earn and online < needed:
            has = f"{bonded}" if bonded < needed else f"{online} online"
            detail = f"It needs {needed} bonded validators to check a node's work, and has {has}."
            return Prospect(PoolState.NO_VALIDATORS, detail)
        return self.prospect


def survey_pools(chain: Chain) -> list[Listing]:
    turn = threading.Semaphore(_CHAIN_READERS)

    def survey(pool_id: int) -> Listing:
        with turn:
            listing = _read_chain(chain, chain.choose_pool(pool_id))
        return _ask_servers(chain, listing, LIST_SECONDS)

    with ThreadPoolExecutor(_POOLS_AT_ONCE) as threads:
        return list(threads.map(survey, range(1, chain.view("Registry", "poolCount") + 1)))


def survey_pool(chain: Chain, pool: Pool) -> Listing:
    return _ask_servers(chain, _read_chain(chain, pool), ONE_POOL_SECONDS)


def _read_chain(chain: Chain, pool: Pool) -> Listing:
    validators = tuple(one.address for one in chain.validators(pool.id) if one.can_vote(pool))
    prospect = bar_on_chain(pool) or Prospect(PoolState.UNKNOWN, "")
    return Listing(pool, chain.escrow(pool.id).unsettled, validators, chain.latest_epoch(pool.id), prospect)


def _ask_servers(chain: Chain, listing: Listing, seconds: float) -> Listing:
    """Whatever a stranger's servers do, and however long they take, it is that pool's fault alone."""
    pool = listing.pool
    if pool.status is PoolStatus.CLOSED or (pool.steward and pool.run is None):
        return listing
    # A throwaway key, so that the orchestrator does not take this for a node's daemon.
    reply = beside("survey", partial(ask_pool, pool, Key(secrets.token_bytes(32))))
    relayed = beside("survey", partial(read_terms, chain, pool))
    shape = beside("survey", lambda: read_shape(pool, relayed.result()))
    pending: Sequence[Future[object]] = (reply, shape)  # type: ignore[assignment]
    wait(pending, seconds)
    try:
        listing = replace(listing, terms=(terms := _find_terms(chain, pool, relayed, reply)))
        check_rules(terms.rules)
        if shape.done() and not shape.exception():
            listing = replace(listing, shape=shape.result())
        answer = _result(reply, "Its orchestrator")
        if answer.rules.hash() != terms.rules.hash():
            prospect = Prospect(PoolState.STARTING, "Its orchestrator does not serve its newest run yet.")
        else:
            listing = replace(listing, outlook=answer.outlook)
            prospect = judge_pool(pool, terms, listing.escrow_left, answer.outlook)
        if prospect.may_earn:
            _result(shape, "Its relays")
    except Exception as error:
        away = isinstance(error, Unavailable | Unreachable | Refused)
        state = PoolState.OUTDATED if needs_upgrade(error) else PoolState.UNREACHABLE if away else PoolState.UNSAFE
        prospect = Prospect(state, printable(str(error)[:300]))
    return replace(listing, prospect=bar_on_chain(pool) or prospect)


def _find_terms(chain: Chain, pool: Pool, relayed: Future[Terms], reply: Future[RulesReply]) -> Terms:
    try:
        return _result(relayed, "Its relays")
    except Unavailable:
        return read_terms(chain, pool, fetch=partial(stated_document, _result(reply, "Its orchestrator")))


def _result(future: Future[T], source: str) -> T:
    if not future.done():
        raise Unavailable(f"{source} gave no answer in time.")
    return future.result()
