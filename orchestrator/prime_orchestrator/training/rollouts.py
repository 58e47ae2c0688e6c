"""Decided groups as the trainer is shown them."""

from collections.abc import Callable, Collection, Sequence

import structlog
from sqlalchemy import select
from sqlalchemy.orm import Session

from prime_common.protocol.base import Address
from prime_common.protocol.group import ChatMessage, Problem
from prime_common.protocol.messages import RequestRollouts, RolloutGroup, RolloutPage, UngradedGroup
from prime_common.protocol.payload import read_packed_tokens, unpack_tokens
from prime_common.protocol.verdict import SignedVerdict, Verdict
from prime_orchestrator.context import Run
from prime_orchestrator.store.groups import LostFile
from prime_orchestrator.store.tables import SubmissionRow
from prime_orchestrator.verdicts.games import read_record
from prime_orchestrator.verdicts.states import Life, life_of, shown_at

log = structlog.get_logger()

# A page is built in one transaction, which every other peer waits for.
_PAGE_GROUPS = 64
_PAGE_TOKENS = 200_000

Conversation = Callable[[Problem, int | None], Sequence[ChatMessage]]


def read_rollouts(db: Session, run: Run, conversation: Conversation, request: RequestRollouts) -> RolloutPage:
    """Leaves out a group whose payload is malformed, pruned or lost."""
    query = select(SubmissionRow).where(shown_at(request.step))
    size = max(1, min(_PAGE_GROUPS, _PAGE_TOKENS // (run.rules.group_size * run.rules.episode_limits.tokens)))
    query = query.order_by(SubmissionRow.received_at, SubmissionRow.hash).offset(request.offset).limit(size + 1)
    rows = db.scalars(query).all()
    groups = (_rollout_group(run, conversation, row) for row in rows[:size])
    return RolloutPage(groups=tuple(filter(None, groups)), next_offset=request.offset + size if rows[size:] else None)


def _rollout_group(run: Run, conversation: Conversation, row: SubmissionRow) -> RolloutGroup | None:
    if not (row.payload_hash and row.lease.problem):
        return None
    try:
        prompt_tokens, completions = read_tokens(run, row)
        if group := read_record(run, row).group if row.record_hash else None:
            completions = tuple(episode.turns[-1].sampled for episode in group.episodes)
    except LostFile as error:
        log.warning("rollout left out", submission=row.hash, cause=str(error))
        return None
    problem = Problem.decode(row.lease.problem)
    verdict = accepting_verdict(row) if Life.ACCEPTED in life_of(row) else None
    return RolloutGroup(
        submission_hash=row.hash,
        node=row.node,
        policy_version=row.policy_version,
        problem_id=problem.id,
        messages=tuple(conversation(problem, row.lease.target_tokens)),
        prompt_tokens=prompt_tokens,
        completions=completions,
        outcome=row.outcome,
        reason=row.reason,
        use=row.use,
        task_rewards=verdict.task_rewards if verdict and verdict.grading_error is None else (),
        reward_parts=(verdict and verdict.reward_parts) or {},
        episodes=group.episodes if group else None,
    )


def ungraded_group(run: Run, row: SubmissionRow) -> UngradedGroup:
    prompt_tokens, completions = read_tokens(run, row)
    problem = Problem.decode(row.lease.problem or b"")
    played = {"episodes": read_record(run, row).group, "target_tokens": row.lease.target_tokens} if row.grades else {}
    return UngradedGroup(problem=problem, prompt_tokens=prompt_tokens, completions=completions, **played)


def read_tokens(run: Run, row: SubmissionRow) -> tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]:
    """The prompt's, and each completion's."""
    submission = run.groups.read_submission(row)
    completions = tuple(map(unpack_tokens, read_packed_tokens(submission.payload)))
    return submission.assignment.sampling.prompt_tokens, completions


def accepting_verdict(row: SubmissionRow, barred: Collection[Address] = ()) -> Verdict:
    """The first that has rewards, if any has, and of those the first that replayed the whole group.

    A barred validator's accept stays on work that was already settled. It is taken only if there is no other.
    """
    votes = [vote for vote in row.votes if vote.validator not in barred] or row.votes
    accepts = (SignedVerdict.decode(vote.document).verdict for vote in votes)
    return min(accepts, key=lambda accept: (accept.grading_error is not None, accept.sample is not None))
