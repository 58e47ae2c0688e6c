"""Takes a submission: cheap checks, a durable row, a signed receipt."""

import secrets

from sqlalchemy.orm import Session

from prime_common.p2p.frames import Refused
from prime_common.protocol.base import Address
from prime_common.protocol.messages import RefusalCode
from prime_common.protocol.payload import decode_payload
from prime_common.protocol.reasons import InvalidSubmission, Outcome, Reason
from prime_common.protocol.work import Receipt, Submission, check_deadline, sign_receipt
from prime_orchestrator.context import Run
from prime_orchestrator.store.tables import LeaseRow, LeaseState, NodeRow, PayloadRow, SubmissionRow
from prime_orchestrator.verdicts.decision import Decision
from prime_orchestrator.verdicts.results import record_decision

_random = secrets.SystemRandom()


def take_submission(db: Session, run: Run, peer: Address, submission: Submission, now: float) -> Receipt:
    submission_hash = submission.hash(run.domain)
    lease = db.get(LeaseRow, submission.assignment.hash())
    if lease is None or lease.node != peer or submission.lease.signer(run.domain) != run.key.address:
        raise Refused(RefusalCode.INVALID, f"{Reason.ASSIGNMENT_MISMATCH}: this node was given no such lease.")
    if submission.signer(run.domain) != peer:
        raise Refused(RefusalCode.INVALID, f"{Reason.BAD_SIGNATURE}: the node's key did not sign this submission.")
    row = db.get(SubmissionRow, submission_hash)
    if row is None:
        if lease.state == LeaseState.SUBMITTED:
            raise Refused(RefusalCode.INVALID, f"{Reason.DUPLICATE}: this lease already has another submission.")
        row = _add(db, run, lease, submission, submission_hash, now)
    return receipt_for(run, row)


def receipt_for(run: Run, row: SubmissionRow) -> Receipt:
    return sign_receipt(run.key, run.domain, row.hash, int(row.received_at))


def _add(db: Session, run: Run, lease: LeaseRow, submission: Submission, hash: str, now: float) -> SubmissionRow:
    node = db.get_one(NodeRow, lease.node)
    row = SubmissionRow(
        hash=hash,
        lease_hash=lease.hash,
        node=node.address,
        owner=node.owner,
        policy_version=lease.policy_version,
        received_at=now,
        tokens=0,
        audited=_random.random() < run.settings.audit_share,
    )
    db.add(row)
    # An expired lease reserves no escrow. So its work is late, even if the clock has since been set back.
    expired, lease.state = lease.state == LeaseState.EXPIRED, LeaseState.SUBMITTED
    node.submitted += 1
    try:
        if expired or check_deadline(submission.assignment, int(now)):
            raise InvalidSubmission(Reason.LATE, f"it came {int(now) - lease.deadline} s after the deadline")
        sampling = submission.assignment.sampling
        completions = decode_payload(submission.payload, sampling, run.rules.model)
    except InvalidSubmission as invalid:
        record_decision(db, run, row, Decision(Outcome.REJECT, invalid.reason, invalid.detail), now)
        return row
    row.payload = PayloadRow(document=submission.encode())
    row.tokens = sum(len(completion.tokens) for completion in completions)
    return row
