"""When a sample of a group may stand for all of it, and what an accept on a sample is worth."""

import structlog
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from prime_common.protocol.payload import read_packed_tokens
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.spot_checks import SpotCheck, draw_completions, why_no_spot_checks
from prime_common.protocol.verdict import SignedVerdict, Verdict
from prime_orchestrator.context import Run
from prime_orchestrator.members.reputation import read_bias
from prime_orchestrator.store.tables import FIRST_WINDOW, BatchRow, NodeRow, SubmissionRow, VoteRow
from prime_orchestrator.verdicts.doubt import needs_two_accepts
from prime_orchestrator.verdicts.intake import receipt_for
from prime_orchestrator.verdicts.states import Life, life_of

log = structlog.get_logger()

TRUSTED_AFTER_GROUPS = 20


def announce_spot_checks(run: Run) -> None:
    if (
        run.settings.spot_check_share < 1
        and not run.rules.episodes
        and (cause := why_no_spot_checks(run.rules, run.min_stake))
    ):
        log.warning("every group is replayed whole", cause=cause)


def choose_spot_check(db: Session, run: Run, row: SubmissionRow) -> SpotCheck | None:
    count = run.settings.spot_check_completions(run.rules.group_size)
    if row.game or count >= run.rules.group_size or why_no_spot_checks(run.rules, run.min_stake):
        return None
    node = db.get_one(NodeRow, row.node)
    if node.fraud or needs_two_accepts(node, row) or read_bias(node).wants_control(run.rules):
        return None
    # A recheck looks further than the first check did, and a refusal can be confirmed only on the whole group.
    if Life.GRADED in life_of(row) or any(_verdict(vote).outcome is not Outcome.ACCEPT for vote in row.votes):
        return None
    stale = row.policy_version < (db.scalar(select(func.max(BatchRow.step))) or 0) - run.rules.max_lag
    trusted = run.settings.spot_check_trained and node.accepted >= TRUSTED_AFTER_GROUPS and node.window > FIRST_WINDOW
    return SpotCheck(completions=count, any_rewards=stale or trusted)


def asked_sample(run: Run, row: SubmissionRow, verdict: Verdict) -> dict[int, range] | None:
    """The places of the completions that its check asked this verdict to rest on, with those of their tokens.

    None if it had to rest on all of them.
    """
    if row.spot_check is None or verdict.outcome is not Outcome.ACCEPT or verdict.reward_error is not None:
        return None
    spot = SpotCheck.decode(row.spot_check)
    if not spot.covers(verdict.task_rewards):
        return None
    lengths = [len(packed) // 4 for packed in read_packed_tokens(run.groups.read(row.hash, row.payload_hash))]
    places = draw_completions(receipt_for(run, row), lengths, spot.completions)
    return {place: range(sum(lengths[:place]), sum(lengths[: place + 1])) for place in places}


def payable_tokens(run: Run, row: SubmissionRow, verdict: Verdict) -> int:
    """An accept earns no more than was asked of it, or a validator would gain by never taking a sample."""
    sample = asked_sample(run, row, verdict)
    return sum(map(len, sample.values())) if sample else row.tokens


def drop_overtaken_accepts(row: SubmissionRow, verdict: Verdict) -> None:
    """A refusal contradicts an accept on a sample only if the sample holds one of its culprits.

    Otherwise both may be right. So the accept is dropped, and its validator may be asked again, for the whole group.
    """
    if verdict.outcome is not Outcome.ACCEPT:
        culprits = set(verdict.culprits or ())
        row.votes = [vote for vote in row.votes if not (sample := _verdict(vote).sample) or culprits & set(sample)]


def _verdict(vote: VoteRow) -> Verdict:
    return SignedVerdict.decode(vote.document).verdict
