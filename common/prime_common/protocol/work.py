"""The signed documents of one group's way: assignment, submission, receipt."""

from typing import Literal

from prime_common.protocol.base import Address, Count, Document, Hash, Signature, added_field
from prime_common.protocol.group import Sampling
from prime_common.protocol.reasons import Reason
from prime_common.protocol.signing import Domain, HashedDocument, Key, hash_bytes, recover

_ASSIGNMENT_TYPE = "Assignment(bytes32 assignmentHash)"
_SUBMISSION_TYPE = (
    "Submission(uint256 poolId,bytes32 runHash,bytes32 assignmentHash,bytes32 payloadHash,uint64 issuedAt)"
)
_RECEIPT_TYPE = "Receipt(bytes32 submissionHash,uint64 receivedAt)"


class Assignment(HashedDocument):
    """Times are Unix seconds."""

    format: Literal[1] = 1
    pool_id: Count
    run_hash: Hash  # the pool's, on chain: of its charter, or of its rules if it has no charter
    policy_version: Count
    policy_hash: Hash
    node: Address
    sampling: Sampling
    issued_at: Count
    deadline: Count
    rules_hash: Hash | None = added_field()  # names the run, in a pool with a charter
    seal: Hash | None = added_field()  # in such a pool, the issuing database's mark, which only it can check


class SignedAssignment(Document):
    assignment: Assignment
    signature: Signature

    def signer(self, domain: Domain) -> Address | None:
        return recover(domain.digest(_ASSIGNMENT_TYPE, self.assignment.hash()), self.signature)


class Submission(Document):
    """A Parquet payload and the node's signature, which a contract can check as evidence."""

    format: Literal[1] = 1
    lease: SignedAssignment
    payload: bytes
    signature: Signature

    @property
    def assignment(self) -> Assignment:
        return self.lease.assignment

    def hash(self, domain: Domain) -> Hash:
        """The EIP-712 digest that the node signed. It names the submission everywhere."""
        return _submission_digest(domain, self.assignment, self.payload)

    def signer(self, domain: Domain) -> Address | None:
        return recover(self.hash(domain), self.signature)


class Receipt(Document):
    """The orchestrator's word on when a submission arrived. Lateness is judged by it."""

    format: Literal[1] = 1
    submission_hash: Hash
    received_at: Count
    signature: Signature

    def signer(self, domain: Domain) -> Address | None:
        return recover(domain.digest(_RECEIPT_TYPE, self.submission_hash, self.received_at), self.signature)


def _submission_digest(domain: Domain, assignment: Assignment, payload: bytes) -> Hash:
    # The evidence's age counts from the orchestrator's clock, so a cheater cannot sign it as already expired.
    fields = (assignment.pool_id, assignment.run_hash, assignment.hash(), hash_bytes(payload), assignment.issued_at)
    return domain.digest(_SUBMISSION_TYPE, *fields)


def sign_assignment(key: Key, domain: Domain, assignment: Assignment) -> SignedAssignment:
    return SignedAssignment(
        assignment=assignment, signature=key.sign(domain.digest(_ASSIGNMENT_TYPE, assignment.hash()))
    )


def sign_submission(key: Key, domain: Domain, lease: SignedAssignment, payload: bytes) -> Submission:
    signature = key.sign(_submission_digest(domain, lease.assignment, payload))
    return Submission(lease=lease, payload=payload, signature=signature)


def sign_receipt(key: Key, domain: Domain, submission_hash: Hash, received_at: int) -> Receipt:
    signature = key.sign(domain.digest(_RECEIPT_TYPE, submission_hash, received_at))
    return Receipt(submission_hash=submission_hash, received_at=received_at, signature=signature)


def check_deadline(assignment: Assignment, received_at: int) -> Reason | None:
    return Reason.LATE if received_at > assignment.deadline else None
