"""Decided groups as the trainer is shown them."""

from collections.abc import Callable, Sequence

import structlog
from sqlalchemy import select
from sqlalchemy.orm import Session

from prime_common.protocol.group import ChatMessage, Problem
from prime_common.protocol.messages import RequestRollouts, RolloutGroup, RolloutPage, UngradedGroup
from prime_common.protocol.payload import decode_payload
from prime_common.protocol.reasons import InvalidSubmission
from prime_common.protocol.verdict import SignedVerdict, Verdict
from prime_common.protocol.work import Submission
from prime_orchestrator.context import Run
from prime_orchestrator.store.tables import SubmissionRow, VoteRow
from prime_orchestrator.verdicts.states import Life, life_of, shown_at

log = structlog.get_logger()

# A page is built in one transaction, which every other peer waits for.
_PAGE_GROUPS = 64
_PAGE_TOKENS = 200_000

Conversation = Callable[[Problem, int | None], Sequence[ChatMessage]]


def read_rollouts(db: Session, run: Run, conversation: Conversation, request: RequestRollouts) -> RolloutPage:
    """Leaves out a group whose payload is malformed or has been pruned."""
    query = select(SubmissionRow).where(shown_at(request.step))
    size = max(1, min(_PAGE_GROUPS, _PAGE_TOKENS // run.lease_tokens))
    query = query.order_by(SubmissionRow.received_at, SubmissionRow.hash).offset(request.offset).limit(size + 1)
    rows = db.scalars(query).all()
    groups = (_rollout_group(run, conversation, row) for row in rows[:size])
    return RolloutPage(groups=tuple(filter(None, groups)), next_offset=request.offset + size if rows[size:] else None)


def _rollout_group(run: Run, conversation: Conversation, row: SubmissionRow) -> RolloutGroup | None:
    if not (row.payload and row.lease.problem):
        return None
    try:
        prompt_tokens, completions = read_tokens(run, row)
    except InvalidSubmission as error:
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
        task_rewards=verdict.task_rewards if verdict and verdict.reward_error is None else (),
        reward_parts=(verdict and verdict.reward_parts) or {},
    )


def ungraded_group(run: Run, row: SubmissionRow) -> UngradedGroup:
    prompt_tokens, completions = read_tokens(run, row)
    problem = Problem.decode(row.lease.problem or b"")
    return UngradedGroup(problem=problem, prompt_tokens=prompt_tokens, completions=completions)


def read_tokens(run: Run, row: SubmissionRow) -> tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]:
    """The prompt's, and each completion's."""
    submission = Submission.decode(row.document)
    sampling = submission.assignment.sampling
    # Release 0.1.0 stored proofs with any modulus that a wide model could need. Only the tokens matter here.
    completions = decode_payload(
        submission.payload, sampling, run.rules.model.model_copy(update={"hidden_size": 2**16})
    )
    return sampling.prompt_tokens, tuple(completion.tokens for completion in completions)


def accepting_verdict(row: SubmissionRow) -> Verdict:
    return best_accept(row)[0]


def best_accept(row: SubmissionRow) -> tuple[Verdict, VoteRow]:
    """The first that has rewards, if any has, and of those the first that replayed the whole group."""
    accepts = ((SignedVerdict.decode(vote.document).verdict, vote) for vote in row.votes)
    return min(accepts, key=lambda accept: (accept[0].reward_error is not None, accept[0].sample is not None))
