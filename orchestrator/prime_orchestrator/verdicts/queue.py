"""The validation queue: who replays what, and what their verdicts add up to."""

import hmac
import secrets
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass

import structlog
from sqlalchemy import bindparam, func, select
from sqlalchemy.orm import Session, joinedload, selectinload

from prime_common.p2p.frames import Refused
from prime_common.protocol.base import Address, Hash
from prime_common.protocol.messages import Check, RefusalCode, ReportVerdict, RequestJob, ReturnCheck
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.verdict import SignedVerdict
from prime_orchestrator.context import Context, Run
from prime_orchestrator.members.reputation import read_bias
from prime_orchestrator.store.groups import LostFile
from prime_orchestrator.store.memory import remembered_rows
from prime_orchestrator.store.tables import LeaseRow, NodeRow, SubmissionRow, ValidatorRow, VoteRow
from prime_orchestrator.verdicts import states
from prime_orchestrator.verdicts.decision import STRIKES_TO_BAR, Decision, Vote, decide
from prime_orchestrator.verdicts.disputes import count_disputes
from prime_orchestrator.verdicts.doubt import begin_doubt, casts_doubt, needs_two_accepts
from prime_orchestrator.verdicts.games import note_accept
from prime_orchestrator.verdicts.results import halt_if_ungraded, record_decision, reopen
from prime_orchestrator.verdicts.scrutiny import find_verdict_fault, make_checks, read_turn
from prime_orchestrator.verdicts.spot_checks import drop_overtaken_accepts
from prime_orchestrator.verdicts.wages import credit_replay, forfeit_held

log = structlog.get_logger()

_FORGIVEN_PER_AGREEMENT = 0.05
_MAX_RETURN_BACKOFF_SECONDS = 300
MAX_RETURNS = 32  # about two hours. A problem whose own tests are broken would stay in the queue for ever.
# How long accepted work of a node in doubt waits for a validator that is away. The operator has that long to act.
DOUBT_PATIENCE_SECONDS = 86400
ROOM = 8  # groups that a validator may hold: the job in hand, and the next
JOB_BYTES = 2**26  # a job ends with the payload that passes this
_DRAW_KEY = secrets.token_bytes(32)
_URGENCY = (SubmissionRow.suspect.desc(), SubmissionRow.policy_version, SubmissionRow.received_at)
# Built once, since validators ask all the time, and building a query takes longer than running it.
_VALIDATORS = select(ValidatorRow.address, ValidatorRow.barred, ValidatorRow.passed_over_until)
_GROUPS = func.count(func.coalesce(SubmissionRow.game, SubmissionRow.hash).distinct())
_HANDS = (
    select(SubmissionRow.checker, _GROUPS, func.min(SubmissionRow.dealt_at), func.min(SubmissionRow.not_before))
    .where(states.IN_QUEUE, ~SubmissionRow.held)
    .group_by(SubmissionRow.checker)
)
_WITH_VOTES = select(SubmissionRow).options(joinedload(SubmissionRow.votes))
_WAITING = _WITH_VOTES.where(states.IS_WAITING, SubmissionRow.not_before <= bindparam("now")).order_by(*_URGENCY)
_SUSPECT_AND_WAITING = _WAITING.where(SubmissionRow.suspect)
_DEALT_TO = (
    _WITH_VOTES.options(joinedload(SubmissionRow.lease).undefer(LeaseRow.problem).undefer(LeaseRow.document))
    .where(states.dealt_to(bindparam("validator")))
    .order_by(*_URGENCY)
)
_BY_HASH = _WITH_VOTES.options(joinedload(SubmissionRow.lease)).where(SubmissionRow.hash == bindparam("hash"))


@dataclass(frozen=True)
class Panel:
    """The validators that are bonded and not banned, and those of them heard from lately."""

    bonded: Set[Address]
    present: Set[Address]


def read_panel(context: Context) -> Panel:
    bonded = context.members.view.validators.difference(context.bans.reasons)
    return Panel(bonded, bonded & context.validators.present())


def next_checks(db: Session, run: Run, panel: Panel, peer: Address, request: RequestJob, now: float) -> list[Check]:
    if all(address != peer for address, *_ in remembered_rows(db, _VALIDATORS)):
        validator_row(db, peer)
    if peer in barred_validators(db):
        raise Refused(RefusalCode.NOT_ADMITTED, "Other validators contradicted this one's verdicts. Ask the operator.")
    if not _deal(db, run, panel, now)[peer]:
        return []
    rows = db.scalars(_DEALT_TO, {"validator": peer}).unique().all()
    # Changing weights is slow, so finish the loaded version first. But a fraud vote cannot wait behind the rechecks
    # that it caused: its evidence expires.
    versions = {row.policy_version for row in rows if row.suspect == rows[0].suspect}
    version = request.loaded_version if request.loaded_version in versions else min(versions, default=None)
    groups: dict[Hash, list[SubmissionRow]] = {}
    for row in rows:
        if row.policy_version == version:
            groups.setdefault(row.game or row.hash, []).append(row)
    job, size = [], 0
    for row in (row for turns in list(groups.values())[: request.capacity] for row in sorted(turns, key=_turn_number)):
        try:
            job.append((row, run.groups.read_submission(row), read_turn(run, row)))
        except LostFile as lost:
            _give_up(db, run, row, lost, now)
            continue
        if (size := size + len(job[-1][1].payload)) >= JOB_BYTES:
            break
    return make_checks(db, run, job, now)


def _turn_number(row: SubmissionRow) -> int:
    return row.lease.turn or 0


def _give_up(db: Session, run: Run, row: SubmissionRow, lost: LostFile, now: float) -> None:
    log.error("a submission cannot be checked", submission=row.hash, cause=str(lost))
    record_decision(db, run, row, Decision(Outcome.REJECT, Reason.UNCHECKED, "the orchestrator lost its payload"), now)


def _deal(db: Session, run: Run, panel: Panel, now: float) -> Counter[Address]:
    """Deals the waiting submissions. Returns how many groups each validator then holds."""
    present = panel.present - barred_validators(db)
    _take_back_idle_checks(db, run, present, now)
    hands = remembered_rows(db, _HANDS)
    held = Counter({checker: count for checker, count, *_ in hands if checker})
    if all(checker or not_before > now for checker, _, _, not_before in hands):
        return held
    with_room = {validator for validator in present if held[validator] < ROOM}
    passed_over = {address for address, _, until in remembered_rows(db, _VALIDATORS) if until > now}
    drawn_for: dict[Hash, Address] = {}  # a group's turns go together, since one prefill replays them all
    for row in db.scalars(_WAITING if with_room else _SUSPECT_AND_WAITING, {"now": now}).unique().all():
        able = _yet_to_vote(present, row)
        able, group = able - passed_over - {row.returned_by} or able, row.game or row.hash
        if drawn_for.get(group) in able and not row.votes:
            states.deal(row, drawn_for[group], now)
        elif drawn := _draw(row, able, with_room | {drawn_for[group]} if group in drawn_for else with_room):
            states.deal(row, drawn, now)
            if drawn == drawn_for.get(group):
                continue
            drawn_for[group] = drawn
            held[drawn] += 1
            if held[drawn] == ROOM:
                with_room.remove(drawn)
    return held


def _take_back_idle_checks(db: Session, run: Run, present: Set[Address], now: float) -> None:
    """From validators that are late or silent."""
    patience_seconds = run.settings.check_seconds
    dealt_since = {checker: since for checker, _, since, _ in remembered_rows(db, _HANDS) if checker}
    if now > max(run.started_at, min(dealt_since.values(), default=now)) + patience_seconds:
        overdue = states.IS_DEALT & (SubmissionRow.dealt_at < now - patience_seconds)
        for row in db.scalars(select(SubmissionRow).where(overdue)).all():
            validator_row(db, row.checker or "").passed_over_until = now + 3 * patience_seconds
            _take_back(db, run, row, "no verdict came in time", now)
    if dealt_since.keys() - present:
        for row in db.scalars(select(SubmissionRow).where(states.dealt_to_none_of(present))).all():
            states.take_back(row)


def _draw(row: SubmissionRow, able: Set[Address], with_room: Set[Address]) -> Address | None:
    """A first check goes to any validator with room. None means that the submission waits.

    Validators that replay nothing always have room, and would get all of each other's audits. So a second opinion is
    drawn without regard to room, and waits for its validator: the draw comes out the same until a check is returned.
    A fraud vote does not wait, because a slow validator could keep it from its quorum.
    """
    if not row.votes:
        return secrets.choice(sorted(choices)) if (choices := able & with_room) else None
    name = f"{row.game or row.hash} {row.returns}"
    lots = {hmac.digest(_DRAW_KEY, f"{name} {each}".encode(), "sha256"): each for each in able}
    drawn = lots[min(lots)] if lots else None
    return drawn if row.suspect or drawn in with_room else None


def _yet_to_vote(validators: Set[Address], row: SubmissionRow) -> Set[Address]:
    return validators - {row.owner, row.node} - {vote.validator for vote in row.votes}


def voters(db: Session, panel: Panel) -> Set[Address]:
    """The validators whose verdicts count, present or not."""
    return panel.bonded - barred_validators(db)


def count_stranded(db: Session, panel: Panel) -> int:
    """Submissions that need another verdict, which no validator that is present can give."""
    present = panel.present & voters(db, panel)
    rows = db.scalars(select(SubmissionRow).where(states.BETWEEN_VALIDATORS).options(selectinload(SubmissionRow.votes)))
    return sum(not _yet_to_vote(present, row) for row in rows)


def barred_validators(db: Session) -> set[Address]:
    return {address for address, barred, _ in remembered_rows(db, _VALIDATORS) if barred}


def validator_row(db: Session, address: Address) -> ValidatorRow:
    if (row := db.get(ValidatorRow, address)) is None:
        db.add(row := ValidatorRow(address=address))
        db.flush()
    return row


def return_check(db: Session, run: Run, peer: Address, request: ReturnCheck, now: float) -> None:
    row = db.get(SubmissionRow, request.submission_hash)
    if row is not None and row.checker == peer:
        _take_back(db, run, row, request.cause, now)


def _take_back(db: Session, run: Run, row: SubmissionRow, cause: str, now: float) -> None:
    log.warning("check returned", submission=row.hash, validator=row.checker, cause=cause)
    row.returned_by = row.checker
    states.take_back(row)
    row.not_before = now + min(2**row.returns - 1, _MAX_RETURN_BACKOFF_SECONDS)
    row.returns += 1
    if row.returns >= MAX_RETURNS:
        record_decision(db, run, row, Decision(Outcome.REJECT, Reason.UNCHECKED, "no validator could check it"), now)


def take_verdict(db: Session, run: Run, panel: Panel, peer: Address, report: ReportVerdict, now: float) -> None:
    verdict = report.verdict.verdict
    row = db.scalars(_BY_HASH, {"hash": verdict.submission_hash}).unique().one_or_none()
    if row is not None and any(vote.validator == peer for vote in row.votes):
        return
    if row is None or row.checker != peer:
        raise Refused(RefusalCode.INVALID, "That submission is not this validator's to check.")
    try:
        if fault := find_verdict_fault(run, row, peer, report):
            raise Refused(RefusalCode.INVALID, f"The verdict is unusable: {fault}.")
        credit_replay(db, run, row, peer, verdict, now)
    except LostFile as lost:
        _give_up(db, run, row, lost, now)
        return
    if verdict.outcome is Outcome.ACCEPT:
        run.groups.put(row.hash, report.logprobs)
    node = db.get_one(NodeRow, row.node)
    row.votes.append(VoteRow(validator=peer, cast_at=now, document=report.verdict.encode()))
    states.take_back(row, called_fraud=verdict.outcome is Outcome.FRAUD)
    if casts_doubt(outcomes_of(row)):
        _doubt(db, panel, node, now)
    drop_overtaken_accepts(row, verdict)
    _conclude(db, run, panel, row, node, now)


def outcomes_of(row: SubmissionRow) -> list[Outcome]:
    return [SignedVerdict.decode(vote.document).verdict.outcome for vote in row.votes]


def _doubt(db: Session, panel: Panel, node: NodeRow, now: float) -> None:
    """The node's unsettled work that one validator alone accepted goes to another. That first accept still counts."""
    begin_doubt(node, now)
    votes = select(func.count()).where(VoteRow.submission == SubmissionRow.hash).scalar_subquery()
    query = select(SubmissionRow).where(states.IS_UNPAID, SubmissionRow.node == node.address, votes == 1)
    able = voters(db, panel)
    rows = [row for row in db.scalars(query).all() if _yet_to_vote(able, row)]
    for row in rows:
        reopen(db, row)
    log.warning("node needs two accepts", node=node.address, rechecks=len(rows))


def conclude_overdue(db: Session, run: Run, panel: Panel, now: float) -> None:
    """Decides submissions whose second opinion is not coming."""
    query = select(SubmissionRow, NodeRow).join(NodeRow).where(states.IN_QUEUE, SubmissionRow.votes.any())
    for row, node in db.execute(query.options(selectinload(SubmissionRow.votes))).all():
        _conclude(db, run, panel, row, node, now)


def _conclude(db: Session, run: Run, panel: Panel, row: SubmissionRow, node: NodeRow, now: float) -> None:
    if not (votes := _read_votes(run, row)):
        return
    others = _yet_to_vote(voters(db, panel), row)
    # A pool with one validator rests on that one's word for every node, so there one accept must do.
    needs_two = bool(others) and needs_two_accepts(node, row)
    patience_seconds = 2 * run.settings.check_seconds
    if needs_two and Outcome.ACCEPT in outcomes_of(row):
        patience_seconds = max(patience_seconds, DOUBT_PATIENCE_SECONDS)
    waited_seconds = now - max(row.votes[-1].cast_at, run.started_at, node.doubted_at)
    more_to_come = bool(others) and waited_seconds < patience_seconds
    if len(row.votes) == 1 and needs_two and more_to_come:
        return  # spares the query below for every recheck, at every round
    # A validator that has been outvoted is audited every time, until it is forgiven or barred.
    audited = row.audited or validator_row(db, row.votes[0].validator).strikes > 0
    audited = audited or read_bias(node).wants_second_opinion(votes[0].signed.verdict, run.rules)
    decision = decide(
        votes, quorum=run.quorum, audited=audited, needs_two=needs_two, more_to_come=more_to_come, rules=run.rules
    )
    if decision is None:
        return
    # Only the votes behind the decision stay: the trainer and an accusation are built from them.
    backers = {vote.validator for vote in decision.backers}
    row.votes = [vote for vote in row.votes if vote.validator in backers]
    record_decision(db, run, row, decision, now)
    count_disputes(db, decision, now)
    confirmed = len(backers) > 1 or not others  # one validator alone must not be able to halt a pool that has others
    if row.game and decision.outcome is Outcome.ACCEPT:
        note_accept(db, row, decision.backers[0].signed.verdict, confirmed)
    elif confirmed:
        halt_if_ungraded(db, row, decision)
    if len(backers) > 1 and decision.reason != Reason.DISPUTED:
        for address in backers:
            validator = validator_row(db, address)
            validator.strikes = max(validator.strikes - _FORGIVEN_PER_AGREEMENT, 0)
    for address, strikes in decision.strikes.items():
        validator = validator_row(db, address)
        validator.strikes += strikes
        log.warning("validator contradicted", validator=address, submission=row.hash, strikes=validator.strikes)
        if validator.strikes >= STRIKES_TO_BAR and not validator.barred:
            _bar(db, validator)


def _read_votes(run: Run, row: SubmissionRow) -> list[Vote]:
    """Log-probabilities are read only to compare accepts. An accept that has lost them is asked for again."""
    compares, votes = outcomes_of(row).count(Outcome.ACCEPT) > 1, []
    for vote in list(row.votes):
        signed = SignedVerdict.decode(vote.document)
        needed = compares and signed.verdict.outcome is Outcome.ACCEPT
        try:
            votes.append(
                Vote(vote.validator, signed, run.groups.read(row.hash, signed.verdict.logprobs_hash) if needed else b"")
            )
        except LostFile as lost:
            log.error("an accept is dropped", submission=row.hash, cause=str(lost))
            row.votes.remove(vote)
    return votes


def _bar(db: Session, validator: ValidatorRow) -> None:
    """Takes back its checks and voids its votes on unpaid work. What it alone accepted is replayed again."""
    validator.barred = True
    forfeit_held(db, validator)
    for row in db.scalars(select(SubmissionRow).where(states.dealt_to(validator.address))).all():
        states.take_back(row)
    voted = SubmissionRow.votes.any(VoteRow.validator == validator.address)
    for row in db.scalars(select(SubmissionRow).where(states.IN_QUEUE | states.IS_UNPAID, voted)).all():
        row.votes = [vote for vote in row.votes if vote.validator != validator.address]
        if states.Life.ACCEPTED in states.life_of(row) and not row.votes:
            reopen(db, row)
    log.error("validator barred", validator=validator.address)
