"""What a validator is asked to do with a submission, and whether its verdict answers that."""

import secrets
from collections.abc import Sequence

import numpy
from sqlalchemy.orm import Session

from prime_common.protocol.base import Address
from prime_common.protocol.episode import TurnOf
from prime_common.protocol.group import PolicyVersion, Problem
from prime_common.protocol.judging import judge, may_slash
from prime_common.protocol.leases import Terms
from prime_common.protocol.messages import Check, ReportVerdict
from prime_common.protocol.reasons import InvalidSubmission, Outcome
from prime_common.protocol.rewards import find_reward_fault
from prime_common.protocol.signing import hash_bytes
from prime_common.protocol.structure import open_submission
from prime_common.protocol.verdict import Verdict
from prime_common.protocol.work import Submission
from prime_orchestrator.context import Run
from prime_orchestrator.members.reputation import read_bias
from prime_orchestrator.store.tables import NodeRow, PolicyRow, SubmissionRow
from prime_orchestrator.verdicts import states
from prime_orchestrator.verdicts.games import read_record
from prime_orchestrator.verdicts.intake import receipt_for
from prime_orchestrator.verdicts.spot_checks import asked_sample, choose_spot_check

_random = secrets.SystemRandom()
_GRADING_SHARE = 0.8  # of a check's time. The rest is for the step under way, and for the verdict to arrive.


def make_checks(
    db: Session, run: Run, job: Sequence[tuple[SubmissionRow, Submission, TurnOf | None]], now: float
) -> list[Check]:
    """One draw serves a whole job: a test for staleness reloads weights, once for all of a job's tests."""
    draw = _random.random()
    return [_make_check(db, run, *each, draw, now) for each in job]


def read_turn(run: Run, row: SubmissionRow) -> TurnOf | None:
    if row.grades:
        return read_record(run, row)
    return TurnOf(number=row.lease.turn or 0) if row.game else None


def _make_check(
    db: Session, run: Run, row: SubmissionRow, submission: Submission, turn: TurnOf | None, draw: float, now: float
) -> Check:
    bias = read_bias(db.get_one(NodeRow, row.node))
    tested = run.rules.limits and bias.wants_stale_test(draw)
    previous = db.get(PolicyRow, row.policy_version - 1) if tested else None
    states.ask(row, spot := choose_spot_check(db, run, row))
    return Check(
        submission=submission,
        receipt=receipt_for(run, row),
        problem=Problem.decode(row.lease.problem or b""),
        target_tokens=row.lease.target_tokens,
        closely=bias.wants_control(run.rules) or bool(row.votes),  # a second opinion never rests on a running level
        previous=previous and PolicyVersion.decode(previous.document).model_copy(update={"reference": None}),
        spot=spot,
        turn=turn,
        grade_seconds=_GRADING_SHARE * run.settings.check_seconds if row.grades else None,
        waited_seconds=now - max(row.dealt_at or 0, run.started_at) if row.grades else None,
    )


def find_verdict_fault(run: Run, row: SubmissionRow, peer: Address, report: ReportVerdict) -> str | None:
    verdict = report.verdict.verdict
    if report.verdict.signer(run.domain) != peer:
        return "this validator did not sign it"
    if verdict.outcome is Outcome.FRAUD and not may_slash(run.rules):
        return "this run does not slash"
    if verdict.outcome is Outcome.REJECT and not verdict.reason:
        return "it names no reason"
    if verdict.culprits and (verdict.outcome is Outcome.ACCEPT or not run.rules.limits):
        return "it names culprits where there can be none"
    sample = asked_sample(run, row, verdict) if verdict.sample else None
    if verdict.sample != (tuple(sample) if sample else None):
        return "its sample is not the one that was asked for"
    if verdict.outcome is Outcome.REJECT and verdict.statistics is None:
        return None if _is_malformed(run, row) else "it gives no statistics, and the submission is well formed"
    if not follows_from_statistics(verdict, run):
        return "its outcome does not follow from its statistics"
    replayed = numpy.full(row.tokens, sample is None)
    for tokens in (sample or {}).values():
        replayed[tokens.start : tokens.stop] = True
    if verdict.statistics and verdict.statistics.tokens != replayed.sum():
        return "its statistics are not of the tokens that it had to replay"
    if verdict.outcome is not Outcome.ACCEPT:
        return None
    if fault := find_accept_fault(run, row, verdict, grades=states.stands_for_group(row)):
        return fault
    if len(report.logprobs) != 4 * row.tokens or hash_bytes(report.logprobs) != verdict.logprobs_hash:
        return "the log-probabilities are not the ones that it signs"
    logprobs = numpy.frombuffer(report.logprobs, "<f4")
    if not numpy.isfinite(logprobs[replayed]).all():
        return "a log-probability is not finite"
    if not numpy.isnan(logprobs[~replayed]).all():
        return "it has a log-probability for a token that it did not replay"
    return None


def find_accept_fault(run: Run, row: SubmissionRow, verdict: Verdict, grades: bool) -> str | None:
    """In its token count or its rewards."""
    if verdict.tokens != row.tokens:
        return "its token count does not fit the group"
    return find_reward_fault(verdict, run.rules, row.lease.target_tokens, grades)


def follows_from_statistics(verdict: Verdict, run: Run) -> bool:
    """Statistics of fraud may come with a reject: from a shadow validator, or one whose control was in doubt."""
    rounding, relative = verdict.rounding, run.rules.limits is not None
    if verdict.statistics is None or (rounding is not None) != relative or (verdict.staleness and not relative):
        return False
    if (verdict.statistics.routes is None) != (run.rules.model.experts is None):
        return False
    if rounding and not rounding.measured and verdict.outcome is not Outcome.ACCEPT:
        return False
    outcome = judge(verdict.statistics, run.rules, rounding).outcome
    return outcome is verdict.outcome or (outcome, verdict.outcome) == (Outcome.FRAUD, Outcome.REJECT)


def _is_malformed(run: Run, row: SubmissionRow) -> bool:
    terms = Terms.of(run.domain, run.pool_id, run.key.address, run.rules, run.charter)
    terms = terms.model_copy(update={"former_keys": {key.address: key.replaced_at for key in run.former_keys}})
    try:
        open_submission(terms, run.groups.read_submission(row), receipt_for(run, row))
    except InvalidSubmission:
        return True
    return False
