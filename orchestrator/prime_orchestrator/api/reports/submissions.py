"""Each submission, with its verdicts and its pay."""

from sqlalchemy import select
from sqlalchemy.orm import Session, selectinload
from starlette.exceptions import HTTPException

from prime_common.protocol.base import Address, Amount, Hash
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.verdict import SignedVerdict
from prime_orchestrator.api.reports.base import Filter, Report, run_rules
from prime_orchestrator.store.tables import NodeRow, SubmissionRow, Use, VoteRow
from prime_orchestrator.verdicts.states import Life, life_of


class VerdictReport(Report):
    """Without its signature: with those of a fraud, anyone could open a case that the breaker holds back."""

    validator: Address
    outcome: Outcome
    reason: Reason | None
    cast_at: float


class SubmissionReport(Report):
    hash: Hash
    node: Address
    owner: Address
    received_at: float
    run: int
    """From 1. Each run numbers its versions and steps anew."""
    policy_version: int
    episode: Hash | None
    """Names the group of episodes that it is a turn of. Null in a run without episodes."""
    tokens: int
    outcome: Outcome | None
    """Null while it is being checked."""
    reason: Reason | None
    detail: str
    """A validator's own text."""
    pay: Amount
    epoch: int | None
    """The epoch that pays for it."""
    step: int | None
    use: Use | None
    """What that step did with it. Pay does not depend on this."""
    verdicts: tuple[VerdictReport, ...]
    """Empty until there is an outcome, so that no validator can follow another."""


def submission_reports(db: Session, only: Filter, before: Hash | None, limit: int) -> list[SubmissionReport]:
    """Paged by position, not by offset, so that the millionth costs as little as the first."""
    if only.node:  # the index on nodes begins with the owner, so filter by both
        if (node := db.get(NodeRow, only.node)) is None:
            return []
        only = only._replace(owner=node.owner)
    query = select(SubmissionRow).options(selectinload(SubmissionRow.votes))
    query = query.where(*only.on(owner=SubmissionRow.owner, node=SubmissionRow.node, epoch=SubmissionRow.epoch))
    if before:
        at = _submission_row(db, before).received_at
        query = query.where(
            SubmissionRow.received_at <= at, (SubmissionRow.received_at < at) | (SubmissionRow.hash < before)
        )
    query = query.order_by(SubmissionRow.received_at.desc(), SubmissionRow.hash.desc()).limit(limit)
    return [_submission(db, row) for row in db.scalars(query).all()]


def submission_report(db: Session, submission_hash: Hash) -> SubmissionReport:
    return _submission(db, _submission_row(db, submission_hash))


def _submission_row(db: Session, submission_hash: Hash) -> SubmissionRow:
    if (row := db.get(SubmissionRow, submission_hash)) is None:
        raise HTTPException(404, "This pool has no submission with that hash.")
    return row


def _submission(db: Session, row: SubmissionRow) -> SubmissionReport:
    life = life_of(row)
    return SubmissionReport.of(
        row,
        episode=row.game,
        pay=run_rules(db, row.run).pay(row.tokens) if Life.ACCEPTED in life else 0,
        step=row.step if Life.USED in life else None,
        verdicts=() if life & Life.QUEUED else tuple(map(_verdict, row.votes)),
    )


def _verdict(vote: VoteRow) -> VerdictReport:
    return VerdictReport.of(SignedVerdict.decode(vote.document).verdict, validator=vote.validator, cast_at=vote.cast_at)
