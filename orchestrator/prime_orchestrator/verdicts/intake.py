"""Takes a submission: cheap checks, a durable row, a signed receipt."""

import secrets
from dataclasses import dataclass

from sqlalchemy.orm import Session

from prime_common.p2p.frames import Refused
from prime_common.protocol.base import Address, Hash
from prime_common.protocol.messages import RefusalCode
from prime_common.protocol.payload import decode_payload
from prime_common.protocol.reasons import InvalidSubmission, Outcome, Reason
from prime_common.protocol.signing import recover
from prime_common.protocol.work import Receipt, Submission, check_deadline, sign_receipt
from prime_orchestrator.context import Run
from prime_orchestrator.store.tables import LeaseRow, LeaseState, NodeRow, SubmissionRow
from prime_orchestrator.verdicts.decision import Decision
from prime_orchestrator.verdicts.games import take_turn, turns_up_to
from prime_orchestrator.verdicts.redo import charge_if_held_back
from prime_orchestrator.verdicts.results import record_decision
from prime_orchestrator.verdicts.states import Life, life_of

_random = secrets.SystemRandom()
_NO_SUCH_LEASE = f"{Reason.ASSIGNMENT_MISMATCH}: this node was given no such lease."


@dataclass(frozen=True)
class Inspected:
    submission: Submission
    hash: Hash
    lease_hash: Hash
    tokens: int
    fault: InvalidSubmission | None = None


def inspect(run: Run, peer: Address, submission: Submission) -> Inspected:
    """The checks whose time grows with the payload. They need no transaction, so they hold up no other peer."""
    if submission.assignment.node != peer or not run.is_own_key(submission.lease.signer(run.domain)):
        raise Refused(RefusalCode.INVALID, _NO_SUCH_LEASE)
    if recover(name := submission.hash(run.domain), submission.signature) != peer:
        raise Refused(RefusalCode.INVALID, f"{Reason.BAD_SIGNATURE}: the node's key did not sign this submission.")
    lease_hash = submission.assignment.hash()
    try:
        completions = decode_payload(submission.payload, submission.assignment.sampling, run.rules.model)
    except InvalidSubmission as invalid:
        return Inspected(submission, name, lease_hash, 0, invalid)
    return Inspected(submission, name, lease_hash, sum(len(completion.tokens) for completion in completions))


def take_submission(db: Session, run: Run, work: Inspected, now: float) -> Receipt:
    if (lease := db.get(LeaseRow, work.lease_hash)) is None:
        raise Refused(RefusalCode.INVALID, _NO_SUCH_LEASE)
    row = db.get(SubmissionRow, work.hash)
    if row is None:
        if lease.state == LeaseState.SUBMITTED:
            raise Refused(RefusalCode.INVALID, f"{Reason.DUPLICATE}: this lease already has another submission.")
        row = _add(db, run, lease, work, now)
    return receipt_for(run, row)


def receipt_for(run: Run, row: SubmissionRow) -> Receipt:
    return sign_receipt(run.key, run.domain, row.hash, int(row.received_at))


def _add(db: Session, run: Run, lease: LeaseRow, work: Inspected, now: float) -> SubmissionRow:
    node = db.get_one(NodeRow, lease.node)
    before = db.get(SubmissionRow, lease.follows) if lease.follows else None
    # Turns that are replayed together are audited together. An earlier verdict must not tell what the next will get.
    along = before if before and all(Life.HELD in life_of(turn) for turn in turns_up_to(db, before)) else None
    row = SubmissionRow(
        hash=work.hash,
        lease_hash=lease.hash,
        node=node.address,
        owner=node.owner,
        run=run.number,
        policy_version=lease.policy_version,
        received_at=now,
        tokens=0,
        audited=along.audited if along else _random.random() < run.settings.audit_share,
        game=lease.game,
        partial=lease.game is not None,
    )
    db.add(row)
    # An expired lease reserves no escrow. So its work is late, even if the clock has since been set back.
    expired, lease.state = lease.state == LeaseState.EXPIRED, LeaseState.SUBMITTED
    node.submitted += 1
    fault = work.fault
    if expired or check_deadline(work.submission.assignment, int(now)):
        node.late += 1
        node.missed += not expired and lease.issued_at >= run.started_at  # the sweep has not counted it
        fault = InvalidSubmission(Reason.LATE, f"it came {int(now) - lease.deadline} s after the deadline")
    if fault:
        record_decision(db, run, row, Decision(Outcome.REJECT, fault.reason, fault.detail), now)
    else:
        row.payload_hash = run.groups.put(row.hash, work.submission.payload)
        row.signature, row.tokens = work.submission.signature, work.tokens
        if row.game and not take_turn(db, row):
            charge_if_held_back(db, row, run, now)
    return row
