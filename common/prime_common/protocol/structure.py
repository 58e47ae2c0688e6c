"""The checks that need no model: signatures, the lease against the rules, lateness and the payload's structure."""

from prime_common.protocol.group import Completion
from prime_common.protocol.leases import LeaseFault, Terms, check_assignment
from prime_common.protocol.payload import decode_payload
from prime_common.protocol.reasons import InvalidSubmission, Reason
from prime_common.protocol.work import Receipt, Submission, check_deadline


def open_submission(terms: Terms, submission: Submission, receipt: Receipt) -> tuple[Completion, ...]:
    """The completions to replay. Raises InvalidSubmission."""
    domain, assignment = terms.domain, submission.assignment
    if submission.signer(domain) != assignment.node:
        raise InvalidSubmission(Reason.BAD_SIGNATURE, "the assigned node did not sign the submission")
    receipted = terms.is_orchestrator(receipt.signer(domain), receipt.received_at)
    if receipt.submission_hash != submission.hash(domain) or not receipted:
        raise InvalidSubmission(Reason.BAD_SIGNATURE, "the pool's orchestrator signed no receipt for this submission")
    if fault := check_assignment(submission.lease, terms):
        named = Reason.BAD_SIGNATURE if fault is LeaseFault.SIGNATURE else Reason.ASSIGNMENT_MISMATCH
        raise InvalidSubmission(named, f"the lease is not valid: {fault}")
    if reason := check_deadline(assignment, receipt.received_at):
        raise InvalidSubmission(reason, f"it arrived {receipt.received_at - assignment.deadline} s after its deadline")
    return decode_payload(submission.payload, assignment.sampling, terms.rules.model)
