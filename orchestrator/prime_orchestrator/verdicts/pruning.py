"""Drops weights and payloads that nothing can need any more."""

from collections.abc import Sequence, Set

from sqlalchemy import select
from sqlalchemy.orm import Session

from prime_common.protocol.base import Hash
from prime_common.protocol.reasons import Outcome, Reason
from prime_orchestrator.context import Run
from prime_orchestrator.store.database import get_fact, set_fact
from prime_orchestrator.store.tables import (
    IS_KEPT,
    UNRESOLVED,
    AccusationRow,
    BatchRow,
    LeaseRow,
    LeaseState,
    SubmissionRow,
    Use,
)
from prime_orchestrator.verdicts.decision import Decision
from prime_orchestrator.verdicts.results import record_decision
from prime_orchestrator.verdicts.states import IN_QUEUE, IS_UNPAID, OF_THIS_RUN, Condition, Life, life_of, take_back

_ROWS_A_ROUND = 100  # every peer waits while their files are deleted


def needed_versions(db: Session, in_cases: Set[Hash]) -> set[int]:
    """Unsettled accepts count too: they are replayed again if their validator is barred."""
    versions = set(db.scalars(select(LeaseRow.policy_version).where(LeaseRow.state == LeaseState.OPEN).distinct()))
    for condition in (IN_QUEUE, IS_UNPAID, *_evidence(in_cases)):
        versions.update(db.scalars(select(SubmissionRow.policy_version).where(condition, OF_THIS_RUN).distinct()))
    return versions


def runs_with_evidence(db: Session, in_cases: Set[Hash]) -> set[int]:
    return {run for condition in _evidence(in_cases) for run in db.scalars(select(SubmissionRow.run).where(condition))}


def _evidence(in_cases: Set[Hash]) -> tuple[Condition, Condition]:
    accused = select(AccusationRow.submission).where(UNRESOLVED)
    return SubmissionRow.hash.in_(in_cases), SubmissionRow.hash.in_(accused)


def lacks_weights(versions: Sequence[int]) -> Condition:
    """Of a submission whose version the origin has pruned. Only a restore brings one into the queue."""
    return (SubmissionRow.policy_version < max(versions, default=0)) & SubmissionRow.policy_version.not_in(versions)


def give_up_without_weights(db: Session, run: Run, versions: Sequence[int], now: float) -> None:
    """No validator is dealt such work. Its node has a lease's time after the start to show an accept."""
    for row in db.scalars(select(SubmissionRow).where(IN_QUEUE, lacks_weights(versions))).all():
        wait_for_node(run, row)
        if now > row.not_before:
            record_decision(db, run, row, Decision(Outcome.REJECT, Reason.UNCHECKED, "its weights are gone"), now)


def wait_for_node(run: Run, row: SubmissionRow) -> None:
    if row.checker:
        take_back(row)
    row.not_before = run.started_at + run.settings.lease_seconds


def prune_again_from(db: Session, received_at: float) -> None:
    set_fact(db, "pruned_until", min(get_fact(db, "pruned_until") or 0, received_at))


def prune_payloads(db: Session, run: Run, in_cases: Set[Hash], now: float) -> None:
    """Rows and signed verdicts stay, since they explain each payment. So does the payload of every fraud."""
    since, until = get_fact(db, "pruned_until") or 0, now - run.settings.keep_payload_seconds
    if until < since + 60:
        return
    kept_steps = set(db.scalars(select(BatchRow.step).where(IS_KEPT)))  # the trainer may ask for these again
    old = select(SubmissionRow).where(SubmissionRow.received_at >= since, SubmissionRow.received_at < until)
    for row in db.scalars(old.order_by(SubmissionRow.received_at).limit(_ROWS_A_ROUND)).all():
        since, life = row.received_at, life_of(row)
        in_use = life & Life.QUEUED or (Life.ACCEPTED in life and (Life.USED | Life.PAID) not in life)
        in_kept_batch = row.use == Use.TRAINED and row.run == run.number and row.step in kept_steps
        if in_use or row.hash in in_cases or in_kept_batch:
            break  # the next round starts here
        if Life.FRAUD not in life:
            row.lease.document = row.lease.problem = None
            row.signature = row.payload_hash = None
            run.groups.drop(row.hash)
    set_fact(db, "pruned_until", since)
