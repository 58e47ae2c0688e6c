"""Takes back work that a restore lost. The orchestrator's own signatures show that it leased and received that work."""

import structlog
from sqlalchemy.orm import Session

from prime_common.p2p.frames import Refused
from prime_common.protocol.base import Address
from prime_common.protocol.messages import Reclaim, RefusalCode
from prime_common.protocol.reasons import Outcome
from prime_common.runtime.rates import warn_sparingly
from prime_contracts.records import Node
from prime_orchestrator.context import Context
from prime_orchestrator.leasing.demand import can_cover_a_lease
from prime_orchestrator.leasing.issue import draw_of
from prime_orchestrator.leasing.prompts import Prompts
from prime_orchestrator.leasing.seal import is_sealed
from prime_orchestrator.members.reputation import enrol
from prime_orchestrator.store.database import count_rows
from prime_orchestrator.store.tables import LeaseRow, LeaseState, NodeRow, SubmissionRow, VoteRow
from prime_orchestrator.verdicts import games, states
from prime_orchestrator.verdicts.decision import Decision, Vote
from prime_orchestrator.verdicts.doubt import needs_two_accepts
from prime_orchestrator.verdicts.intake import Inspected, inspect, take_submission
from prime_orchestrator.verdicts.pruning import lacks_weights, prune_again_from
from prime_orchestrator.verdicts.queue import outcomes_of, read_panel, validator_row, voters
from prime_orchestrator.verdicts.redo import forget_redo
from prime_orchestrator.verdicts.results import record_decision
from prime_orchestrator.verdicts.scrutiny import find_accept_fault, follows_from_statistics
from prime_orchestrator.verdicts.wages import credit_replay

log = structlog.get_logger()


def find_lease(db: Session, context: Context, prompts: Prompts, node: Node, work: Inspected) -> LeaseRow | None:
    """One that the database lacks is adopted, if the escrow covers it."""
    if (lease := db.get(LeaseRow, work.lease_hash)) or not can_cover_a_lease(db, context):
        return lease
    _open_again(db, context, prompts, node, work)
    return db.get(LeaseRow, work.lease_hash)


def _open_again(db: Session, context: Context, prompts: Prompts, node: Node, work: Inspected) -> None:
    run, lease, assignment = context.run, work.submission.lease, work.submission.assignment
    if (assignment.pool_id, assignment.run_hash) != (run.pool_id, run.run_hash):  # one key may serve several pools
        raise Refused(RefusalCode.INVALID, "That lease is another pool's.")
    context.require_run(assignment.rules_hash)
    if run.charter and db.get(LeaseRow, work.lease_hash) is None:
        if lease.signer(run.domain) != run.key.address:  # its thief may have read the seal's secret too
            raise Refused(RefusalCode.INVALID, "That lease is not on record, and the key that signed it was replaced.")
        if not is_sealed(db, assignment):
            warn_sparingly("a lease has this key's signature and is not this database's: was the key stolen?")
            raise Refused(RefusalCode.INVALID, "The pool's database never issued that lease.")
    prompt = prompts.at(draw_of(assignment.sampling))
    game = assignment.sampling.episode  # its prompt was the environment's
    if not game and prompt.tokens != assignment.sampling.prompt_tokens:
        raise Refused(RefusalCode.INVALID, "The problem of that lease is no longer known.")
    enrol(db, node, context.clock())
    if (row := db.get(LeaseRow, work.lease_hash)) is None:
        terms = assignment.model_dump(include={"node", "policy_version", "issued_at", "deadline"})
        db.add(row := LeaseRow(hash=work.lease_hash, target_tokens=prompt.target_tokens, game=game, **terms))
        forget_redo(db, assignment.sampling)
    else:
        db.get_one(NodeRow, node.address).expired -= 1
    row.state, row.problem, row.document = LeaseState.OPEN, prompt.problem.encode(), lease.encode()


def reclaim(context: Context, prompts: Prompts, node: Node, request: Reclaim) -> None:
    """Changes nothing about work that the database has, unless its weights or payload are gone before its decision."""
    run, receipt = context.run, request.receipt
    work = inspect(run, node.address, request.submission)
    if receipt.submission_hash != work.hash or not run.is_own_key(receipt.signer(run.domain)):
        raise Refused(RefusalCode.INVALID, "The orchestrator did not sign that receipt for that submission.")
    votes = {
        signer: Vote(signer, signed, b"")
        for signed in request.verdicts
        if (signed.verdict.submission_hash, signed.verdict.outcome) == (work.hash, Outcome.ACCEPT)
        and (signer := signed.signer(run.domain))
    }
    stranded = (SubmissionRow.hash == work.hash) & lacks_weights(context.weights.versions())
    with context.database.transaction() as db:
        if (row := db.get(SubmissionRow, work.hash)) is None:
            row = _receive_again(db, context, prompts, node, work, receipt.received_at)
        elif states.life_of(row) & states.Life.QUEUED and not run.groups.has_payload(row):
            run.groups.put(row.hash, request.submission.payload)
            row.not_before = 0
            log.info("a lost payload is back", submission=work.hash, node=node.address)
        elif not count_rows(db, stranded):
            return
        if states.life_of(row) & states.Life.QUEUED:
            if game := games.game_with(db, row.lease):  # its later turns may have been played, and come back too
                games.give_up(db, game)
            states.set_aside(row)
            _accept_again(db, context, node, row, votes)


def _receive_again(
    db: Session, context: Context, prompts: Prompts, node: Node, work: Inspected, received_at: int
) -> SubmissionRow:
    lease = db.get(LeaseRow, work.lease_hash)
    expired = lease is not None and lease.state == LeaseState.EXPIRED
    if lease is None or expired:  # neither has any escrow reserved
        if not can_cover_a_lease(db, context):
            raise Refused(RefusalCode.UNAVAILABLE, "The pool's escrow cannot cover that work now.")
        _open_again(db, context, prompts, node, work)
    take_submission(db, context.run, work, received_at)
    row = db.get_one(SubmissionRow, work.hash)
    if expired and states.life_of(row) & states.Life.QUEUED:  # late or malformed work leaves its problem to another
        forget_redo(db, work.submission.assignment.sampling)
    prune_again_from(db, received_at)
    log.info("lost work is back", submission=work.hash, node=node.address)
    return row


def _accept_again(db: Session, context: Context, node: Node, row: SubmissionRow, votes: dict[Address, Vote]) -> None:
    """With too few sound accepts, it waits for a replay. The node chose which to show, so any doubt makes it two."""
    run, able = context.run, voters(db, read_panel(context)) - {row.owner, row.node}
    sound = [
        vote
        for vote in votes.values()
        if vote.validator in able
        and follows_from_statistics(vote.signed.verdict, run)
        and not find_accept_fault(
            run, row, vote.signed.verdict, grades=not row.game or bool(vote.signed.verdict.rewards)
        )
    ]
    accused = node.open_case or row.lease.issued_at < node.evidence_from
    doubted = accused or needs_two_accepts(db.get_one(NodeRow, row.node), row)
    refused = any(outcome is not Outcome.ACCEPT for outcome in outcomes_of(row))
    if row.suspect or refused or len(sound) < (2 if doubted else 1):
        return
    states.forget_check(row)
    row.votes = [VoteRow(validator=it.validator, cast_at=row.received_at, document=it.signed.encode()) for it in sound]
    for vote in sound:
        validator_row(db, vote.validator)
        credit_replay(db, run, row, vote.validator, vote.signed.verdict, row.received_at)
    record_decision(db, run, row, Decision(Outcome.ACCEPT, backers=tuple(sound)), context.clock())
