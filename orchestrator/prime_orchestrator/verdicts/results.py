"""Records a decision: the submission's row, the node's standing, and what the node is told."""

import structlog
from prometheus_client import Counter
from sqlalchemy import select
from sqlalchemy.orm import Session

from prime_common.protocol.base import Address
from prime_common.protocol.messages import Result
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.runtime.metrics import counter_by_outcome
from prime_common.text import printable
from prime_orchestrator.context import Run
from prime_orchestrator.members.reputation import add_to_bias, widen_window
from prime_orchestrator.store.database import count_rows, get_fact, set_fact
from prime_orchestrator.store.tables import (
    FIRST_WINDOW,
    AccusationRow,
    AccusationState,
    NodeRow,
    ReasonRow,
    ResultRow,
    SubmissionRow,
    WithheldRow,
)
from prime_orchestrator.verdicts import games, states
from prime_orchestrator.verdicts.decision import Decision
from prime_orchestrator.verdicts.doubt import count_double_accept
from prime_orchestrator.verdicts.pace import time_accepted
from prime_orchestrator.verdicts.redo import charge_for_waste, pass_on

log = structlog.get_logger()

CLEAN_HISTORY_GROUPS = 20
_FOLLOWS_REFUSED = Decision(Outcome.REJECT, Reason.UNCHECKED, "it follows a turn that was refused")
_DECISIONS = counter_by_outcome("prime_orchestrator_decisions", "Decisions on submissions.")
_ACCEPTED_TOKENS = Counter("prime_orchestrator_accepted_tokens", "Completion tokens in accepted groups.")


def record_decision(db: Session, run: Run, row: SubmissionRow, decision: Decision, now: float) -> None:
    node = db.get_one(NodeRow, row.node)
    # Such a turn is replayed all the same, or a mild reject could shield the fraud after it.
    if follows := games.own_spoiled_before(db, row) if decision.outcome is Outcome.ACCEPT else None:
        decision = _FOLLOWS_REFUSED
    states.decide(row, decision.outcome)
    if decision.outcome is not Outcome.ACCEPT:
        _note_reason(db, node, row, decision)
        if decision.reason != Reason.UNCHECKED:  # no validator could grade that problem
            pass_on(db, row.lease)
        elif game := games.game_with(db, row.lease):
            games.give_up(db, game)
    verdict = decision.backers[0].signed.verdict if decision.backers else None
    # The bias limit allows for independent noise, and a group that is accepted again has the same noise twice.
    again = decision.outcome is Outcome.ACCEPT and states.Life.GRADED in states.life_of(row)
    if verdict and verdict.outcome is not Outcome.FRAUD and decision.reason != Reason.DISPUTED and not again:
        add_to_bias(node, [vote.signed.verdict for vote in decision.backers], run.rules, now)

    if decision.outcome is Outcome.ACCEPT and verdict:
        if not again:
            _ACCEPTED_TOKENS.inc(row.tokens)
        states.grade(row, verdict.task_rewards)
        node.accepted += 1
        node.accepted_tokens += row.tokens
        if states.stands_for_group(row):
            widen_window(node)
            if len(decision.backers) > 1:
                count_double_accept(node, row)
        time_accepted(node, row, run)
    elif decision.outcome is Outcome.FRAUD:
        clean = _has_clean_history(db, node)
        db.add(AccusationRow(submission=row.hash, node=row.node, owner=row.owner, found_at=now, clean_history=clean))
        node.fraud += 1
        node.window = 1
    else:
        node.rejected += 1
        # A late submission already cost the node when its lease expired. The other two are not the node's fault,
        # unless a validator refused the work.
        if decision.backers or decision.reason not in games.BLAMELESS:
            charge_for_waste(node, row, run, now, "This node's work keeps being rejected.")

    result = Result(
        sequence=0,
        submission_hash=row.hash,
        outcome=decision.outcome,
        reason=decision.reason,
        detail=decision.detail,
        pay=run.rules.pay(row.tokens) if decision.outcome is Outcome.ACCEPT else 0,
        verdicts=tuple(vote.signed for vote in decision.backers),
        follows=follows,
    )
    db.add(told := ResultRow(node=row.node, document=result.encode()))
    # The node can excuse a turn only once it has the votes on the one that it follows, so it is told again then.
    awaits_votes = follows and count_rows(db, WithheldRow.submission == follows)
    if awaits_votes or any(vote.outcome is Outcome.FRAUD for vote in decision.backers):
        db.flush()
        db.add(WithheldRow(result=told.sequence, submission=follows or row.hash))
    _DECISIONS.labels(decision.outcome, decision.reason or "").inc()
    log.info("decided", submission=row.hash, node=row.node, outcome=decision.outcome, reason=decision.reason)
    for later in games.built_on(db, row):
        reopen(db, later)
        record_decision(db, run, later, Decision(Outcome.ACCEPT), now)  # which it can no longer be


def has_long_history() -> states.Condition:
    """Of a node. Its `accepted` will not do: that counts turns, and a fraud vote takes back its unsettled accepts."""
    its_own = (SubmissionRow.owner == NodeRow.owner) & (SubmissionRow.node == NodeRow.address)
    groups = states.WAS_ACCEPTED & states.STANDS_FOR_GROUP
    accepted = select(SubmissionRow.hash).where(its_own, groups).correlate(NodeRow)
    return accepted.offset(CLEAN_HISTORY_GROUPS - 1).limit(1).scalar_subquery().is_not(None)


def _has_clean_history(db: Session, node: NodeRow) -> bool:
    accused = (AccusationRow.node == node.address) & (AccusationRow.state != AccusationState.DISMISSED)
    return bool(count_rows(db, (NodeRow.address == node.address) & has_long_history())) and not count_rows(db, accused)


def halt_if_ungraded(db: Session, row: SubmissionRow, decision: Decision) -> None:
    """The first group on which the run's own reward failed halts the run, until the operator resumes it."""
    error = decision.backers[0].signed.verdict.reward_error if decision.outcome is Outcome.ACCEPT else None
    if error is not None and not get_fact(db, "reward_error"):
        set_fact(db, "reward_error", {"submission": row.hash, "summary": printable(error)})


def _note_reason(db: Session, node: NodeRow, row: SubmissionRow, decision: Decision) -> None:
    row.reason = node.last_reason = decision.reason
    row.detail = printable(decision.detail).strip()  # a validator's text, and PostgreSQL refuses a NUL
    if (count := db.get(ReasonRow, (decision.outcome, decision.reason or ""))) is None:
        db.add(count := ReasonRow(outcome=decision.outcome, reason=decision.reason or "", groups=0))
    count.groups += 1


def reopen(db: Session, row: SubmissionRow) -> None:
    """Puts an accepted, unsettled submission back in the queue, and takes back what the accept gave its node."""
    node = db.get_one(NodeRow, row.node)
    node.accepted -= 1
    node.accepted_tokens -= row.tokens
    if node.window > FIRST_WINDOW and states.stands_for_group(row):
        node.window -= 1
    states.reopen(row)
    games.note_reopened(db, row)


def results_after(db: Session, node: Address, sequence: int) -> tuple[Result, ...]:
    """With signed fraud votes, a node could open its own case when that suits it, even one that the breaker holds."""
    query = select(ResultRow, WithheldRow.result).outerjoin(WithheldRow, WithheldRow.result == ResultRow.sequence)
    query = query.where(ResultRow.node == node, ResultRow.sequence > sequence).order_by(ResultRow.sequence).limit(100)
    results = []
    for row, withheld in db.execute(query):
        result = Result.decode(row.document)
        verdicts = [one for one in result.verdicts if withheld is None or one.verdict.outcome is not Outcome.FRAUD]
        results.append(result.model_copy(update={"sequence": row.sequence, "verdicts": tuple(verdicts)}))
    return tuple(results)


def disclose_votes(db: Session, sequence: int) -> None:
    """Sends that result again, whole. A node counts its work as owed until it sees a validator's signed refusal."""
    first = db.get_one(ResultRow, sequence)
    db.delete(db.get_one(WithheldRow, sequence))
    db.add(ResultRow(node=first.node, document=first.document))
