"""The one reader of the chain's list of cases. It also ends the pool's cases whose time is up."""

import time
from functools import cache

import structlog
from sqlalchemy import select

from prime_contracts.client import Chain
from prime_contracts.errors import Reverted
from prime_contracts.records import Case, CaseStatus
from prime_orchestrator.cases.breaker import DATED
from prime_orchestrator.context import Context
from prime_orchestrator.store.database import Database
from prime_orchestrator.store.tables import (
    UNRESOLVED,
    AccusationRow,
    AccusationState,
    LeaseRow,
    SubmissionRow,
    WithheldRow,
)
from prime_orchestrator.verdicts.results import disclose_votes

log = structlog.get_logger()

_RESCAN_SECONDS = 600  # a reorg may reopen a closed case


class CaseWatcher:
    """The API, the announcements and pruning read its copy, so none of them causes an RPC call."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.cases: list[Case] | None = None  # of all pools, as the chain lists them. None until they are read.
        self._scanned_at = 0.0

    def read_cases(self) -> None:
        """Reads again from the first case that may still change. A failure leaves the last copy in place."""
        now = time.monotonic()
        known = (self.cases or []) if now < self._scanned_at + _RESCAN_SECONDS else []
        start = self.first_live(known)
        self.cases = known[:start] + self._context.chain.cases(start)
        if not start:
            self._scanned_at = now

    def first_live(self, cases: list[Case]) -> int:
        """The position of the pool's first open case, or the end of the list."""
        pool_id = self._context.run.pool_id
        return next((at for at, case in enumerate(cases) if case.pool_id == pool_id and not case.closed), len(cases))

    def of_pool(self) -> list[Case] | None:
        return self.cases and [case for case in self.cases if case.pool_id == self._context.run.pool_id]

    def follow_cases(self) -> None:
        """A duty apart from reading, so that a stuck transaction does not keep a new case from being announced."""
        chain, key, now = self._context.chain, self._context.run.key, self._context.chain.time()
        for case in self.of_pool() or ():
            if not case.closed and now >= case.deadline:
                try:
                    (chain.execute if case.status is CaseStatus.OPEN else chain.dismiss)(key, case.id)
                    log.info("case ended", case=case.id, node=case.node, executed=case.status is CaseStatus.OPEN)
                except Reverted as error:
                    log.info("case was not ended", case=case.id, cause=str(error))  # it has changed since it was read
        _update_accusations(self._context.database, chain, now)
        _disclose_spent_votes(self._context.database, chain, self.of_pool() or [], now)


def _voids(chain: Chain, case: Case, issued_at: float) -> bool:
    """A case voids all of its node's earlier work as evidence."""
    return case.opened_at + chain.parameters().clock_skew >= int(issued_at)


def _has_expired(chain: Chain, issued_at: float, now: int) -> bool:
    return now > issued_at + chain.parameters().evidence_max_age


def _update_accusations(database: Database, chain: Chain, now: int) -> None:
    with database.transaction() as db:
        rows = db.execute(DATED.where(UNRESOLVED)).all()
    cases_of = cache(chain.cases_of)
    for row, issued_at in rows:
        cases = [case for case in cases_of(row.node) if _voids(chain, case, issued_at)]
        if any(not case.closed for case in cases):
            state = AccusationState.OPENED
        elif cases:
            state = AccusationState.CLOSED
        elif row.state == AccusationState.HELD:
            continue  # even once it has expired, or a cheater would go free whenever the operator is slow
        else:
            state = AccusationState.DROPPED if _has_expired(chain, issued_at, now) else AccusationState.PENDING
        with database.transaction() as db:
            current = db.get_one(AccusationRow, row.submission)
            if current.state == row.state:
                current.state = state
                if state == AccusationState.DROPPED:
                    log.error("accusation dropped", node=row.node, cause="no case opened before the evidence expired")


def _disclose_spent_votes(database: Database, chain: Chain, cases: list[Case], now: int) -> None:
    """A node gets the fraud votes on its work once they can open no case."""
    query = select(WithheldRow.result, LeaseRow.node, LeaseRow.issued_at).select_from(WithheldRow)
    with database.transaction() as db:
        rows = db.execute(query.join(SubmissionRow).join(SubmissionRow.lease).order_by(WithheldRow.result)).all()
    newest = {case.node: case for case in cases}
    spent = [
        sequence
        for sequence, node, issued_at in rows
        if _has_expired(chain, issued_at, now) or (node in newest and _voids(chain, newest[node], issued_at))
    ]
    with database.transaction() as db:
        for sequence in spent:
            disclose_votes(db, sequence)
