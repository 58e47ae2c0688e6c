"""Reproduces a verdict from its evidence bundle, with no network."""

from collections.abc import Sequence
from pathlib import Path

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address, Count, Document, Hash
from prime_common.protocol.judging import Judgement
from prime_common.protocol.limits import Statistics
from prime_common.protocol.reasons import InvalidSubmission, Outcome, Reason
from prime_common.protocol.structure import open_submission
from prime_common.shardcast import content_hash
from prime_validator.evidence.bundles import CHECKPOINT_FOLDER, EVIDENCE_FILE, read_evidence


class Audit(Document):
    """If `submission_hash` is that of a case on chain, it vouches for the rules, the lease and the checkpoint too."""

    submission_hash: Hash
    pool_id: Count
    node: Address
    orchestrator: Address
    validator: Address
    recorded: Outcome
    outcome: Outcome
    reason: Reason | None
    detail: str
    statistics: Statistics | None


def audit(bundle: Path, checkpoint: Path | None, devices: Sequence[str]) -> Audit:
    path = bundle / EVIDENCE_FILE if bundle.is_dir() else bundle
    evidence = read_evidence(path)
    terms, submission, signed = evidence.terms, evidence.submission, evidence.verdict
    assignment, validator = submission.assignment, signed.signer(terms.domain)
    if validator is None or signed.verdict.submission_hash != submission.hash(terms.domain):
        raise PrimeError(f"The verdict in {path} is not a signed verdict on its submission. Ask for the bundle again.")
    folder = checkpoint or path.parent / CHECKPOINT_FOLDER
    if not folder.is_dir() or content_hash(folder) != assignment.policy_hash:
        raise PrimeError(
            f"{folder} does not hold policy version {assignment.policy_version} ({assignment.policy_hash}). "
            "Name a folder that does with --checkpoint."
        )
    from prime_common.replayer import Replayer

    try:
        completions = open_submission(terms, submission, evidence.receipt)
        replayer = Replayer(terms.rules, devices)
        replayer.load(folder, assignment.policy_hash)
        judgement, statistics, *_ = replayer.examine(assignment.sampling, completions)
    except InvalidSubmission as error:
        judgement, statistics = Judgement(Outcome.REJECT, error.reason, error.detail), None
    return Audit(
        submission_hash=signed.verdict.submission_hash,
        pool_id=terms.pool_id,
        node=assignment.node,
        orchestrator=terms.orchestrator,
        validator=validator,
        recorded=signed.verdict.outcome,
        statistics=statistics,
        **judgement._asdict(),
    )
