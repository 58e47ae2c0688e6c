"""A submission's life. No other module writes the columns that hold it, or spells a condition on them.

Replayed:  WAITING <-> DEALT, then ACCEPTED, REJECTED or FRAUD. An accept that is not PAID can go back to WAITING.
Graded:    ACCEPTED -> GRADED, with the accepting validator's rewards. They are all zero if the reward function failed.
Paid:      ACCEPTED -> PAID, when an epoch takes it. That is final, and depends on neither grade nor use.
Trained:   ACCEPTED and GRADED -> USED, when a step trains on it or drops it. That is final, even if it is reopened.

A turn of a group of episodes is HELD before it is WAITING, so that the group's turns are replayed together. It is also
partial: no batch counts it. The group's last turn stops being so while all are accepted, and the others share its use.
"""

from collections.abc import Iterable, Sequence
from enum import Flag, auto
from typing import Any

from sqlalchemy import BindParameter, ColumnElement, Select, update
from sqlalchemy.orm import Session

from prime_common.protocol.base import Address, Hash
from prime_common.protocol.filtering import has_signal
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.spot_checks import SpotCheck
from prime_orchestrator.store.tables import THIS_RUN, SubmissionRow, Use

Condition = ColumnElement[bool]

# Each tests the outcome, because the table's indexes begin with it.
IN_QUEUE: Condition = SubmissionRow.outcome.is_(None)
IS_DECIDED: Condition = SubmissionRow.outcome.in_(list(Outcome))
IS_ACCEPTED: Condition = SubmissionRow.outcome == Outcome.ACCEPT
IS_HELD = IN_QUEUE & SubmissionRow.held
IS_WAITING = IN_QUEUE & SubmissionRow.checker.is_(None) & ~SubmissionRow.held
IS_DEALT = IN_QUEUE & SubmissionRow.checker.is_not(None)
IS_PENDING = IN_QUEUE & SubmissionRow.step.is_(None)  # a turn is, only while its group rests on it
IS_UNPAID = IS_ACCEPTED & SubmissionRow.epoch.is_(None)
IS_GROUP = IS_ACCEPTED & ~SubmissionRow.partial
IS_UNUSED = IS_GROUP & SubmissionRow.step.is_(None)
BETWEEN_VALIDATORS = IS_WAITING & SubmissionRow.votes.any()
WAS_ACCEPTED: Condition = SubmissionRow.task_reward.is_not(None)  # has no index of its own
OF_THIS_RUN: Condition = SubmissionRow.run == THIS_RUN  # nor has this. Each run numbers its steps and versions anew.
STANDS_FOR_GROUP: Condition = SubmissionRow.game.is_(None) | SubmissionRow.grades  # nor has this


def dealt_to(validator: Address | BindParameter[Address]) -> Condition:
    return IN_QUEUE & (SubmissionRow.checker == validator)


def dealt_to_none_of(validators: Iterable[Address]) -> Condition:
    return IS_DEALT & SubmissionRow.checker.not_in(validators)


def paid_in(epochs: Select[Any] | Sequence[int]) -> Condition:
    return IS_ACCEPTED & SubmissionRow.epoch.in_(epochs)


def shown_at(step: int) -> Condition:
    return IS_DECIDED & (SubmissionRow.step == step) & OF_THIS_RUN & ~(IS_ACCEPTED & SubmissionRow.partial)


def trained_in(first_step: int, last_step: int) -> list[Condition]:
    """One query for each, to stay on the index. A trained group is back in the queue while it is checked again."""
    trained = SubmissionRow.step.between(first_step, last_step) & (SubmissionRow.use == Use.TRAINED) & OF_THIS_RUN
    trained &= ~SubmissionRow.partial
    return [IS_DECIDED & trained, IN_QUEUE & trained]


class Life(Flag):
    """A submission is in exactly one of the first six states. It may also be graded, paid and used."""

    HELD = auto()
    WAITING = auto()
    DEALT = auto()
    ACCEPTED = auto()
    REJECTED = auto()
    FRAUD = auto()
    GRADED = auto()
    PAID = auto()
    USED = auto()
    QUEUED = HELD | WAITING | DEALT
    REFUSED = REJECTED | FRAUD


class IllegalTransition(Exception):
    """A bug. It rolls the transaction back, so that no work is paid or trained on twice."""


def life_of(row: SubmissionRow) -> Life:
    if row.outcome is None:
        life = Life.HELD if row.held else Life.DEALT if row.checker else Life.WAITING
    else:
        life = {Outcome.ACCEPT: Life.ACCEPTED, Outcome.REJECT: Life.REJECTED}.get(Outcome(row.outcome), Life.FRAUD)
    for state, mark in ((Life.GRADED, row.task_reward), (Life.PAID, row.epoch), (Life.USED, row.use)):
        if mark is not None:
            life |= state
    return life


def stands_for_group(row: SubmissionRow) -> bool:
    """It is a whole group, or the turn that ended one. So its accept has the rewards, and counts as a group's."""
    return row.grades or not row.game


def _require(row: SubmissionRow, transition: str, one_of: Life, unless: Life | None = None) -> None:
    if not (life := life_of(row)) & one_of or (unless and life & unless):
        raise IllegalTransition(f"Cannot {transition} submission {row.hash}, which is {life.name}.")


def hold(row: SubmissionRow) -> None:
    _require(row, "hold", Life.WAITING, unless=Life.GRADED | Life.USED)
    row.held = True


def record(row: SubmissionRow, record_hash: Hash, grades: bool) -> None:
    """The environment has answered. No validator has seen it yet, so all of them get the same check."""
    _require(row, "record", Life.HELD)
    row.record_hash, row.grades = record_hash, grades


def release(row: SubmissionRow) -> None:
    _require(row, "release", Life.HELD)
    row.held = False


def complete(row: SubmissionRow, all_accepted: bool = True) -> None:
    """Of a group's last turn."""
    _require(row, "complete", Life.ACCEPTED if all_accepted else Life.ACCEPTED | Life.QUEUED, unless=Life.USED)
    row.partial = not all_accepted


def deal(row: SubmissionRow, validator: Address, now: float) -> None:
    _require(row, "deal", Life.WAITING)
    row.checker, row.dealt_at, row.spot_check = validator, now, None


def ask(row: SubmissionRow, spot: SpotCheck | None) -> None:
    """Its validator is handed the check. The verdict is held to this, whatever happens meanwhile."""
    _require(row, "ask for", Life.DEALT)
    row.spot_check = spot.encode() if spot else None


def take_back(row: SubmissionRow, called_fraud: bool = False) -> None:
    """Its validator has voted, given up, fallen silent or been barred."""
    _require(row, "take back", Life.DEALT)
    row.checker = None
    row.suspect |= called_fraud


def forget_check(row: SubmissionRow) -> None:
    """For verdicts that come back after a restore, and answer a check of which there is no record."""
    _require(row, "forget the check of", Life.QUEUED)
    row.spot_check = None


def decide(row: SubmissionRow, outcome: Outcome) -> None:
    _require(row, "decide", Life.QUEUED)
    row.outcome, row.checker, row.held = outcome, None, False


def reopen(row: SubmissionRow) -> None:
    _require(row, "reopen", Life.ACCEPTED, unless=Life.PAID)
    row.outcome = None


def grade(row: SubmissionRow, task_rewards: Sequence[float]) -> None:
    """The signal is that of the task reward, since a length penalty gives every group some advantage."""
    _require(row, "grade", Life.ACCEPTED, unless=Life.PAID)
    row.task_reward, row.has_signal = sum(task_rewards) / (len(task_rewards) or 1), has_signal(task_rewards)


def withhold(row: SubmissionRow) -> None:
    """No step will train on it."""
    _require(row, "withhold", Life.GRADED, unless=Life.USED)
    row.has_signal = False


def set_aside(row: SubmissionRow) -> None:
    """A restore lost what became of it, and a step may have trained on it. So none will, and it counts in no batch."""
    if Life.USED not in life_of(row):
        row.step, row.use = 0, Use.STALE


def set_all_aside(db: Session) -> None:
    """The run is over. What no step took must not reach the next run's trainer."""
    db.execute(update(SubmissionRow).where(IS_ACCEPTED, SubmissionRow.step.is_(None)).values(step=0, use=Use.STALE))
    show_refused(db, 0)


def use(row: SubmissionRow, step: int, oldest_version: int) -> Use:
    _require(row, "use", Life.ACCEPTED, unless=Life.USED)
    _require(row, "use", Life.GRADED)
    how = Use.STALE if row.policy_version < oldest_version else Use.TRAINED if row.has_signal else Use.NO_SIGNAL
    row.step, row.use = step, how
    return how


def share_use(row: SubmissionRow, last: SubmissionRow) -> None:
    """Of an earlier turn of the group that `last` stands for."""
    _require(row, "use", Life.ACCEPTED, unless=Life.USED)
    row.step, row.use = last.step, last.use


def pay_all(db: Session, epoch: int) -> None:
    db.execute(update(SubmissionRow).where(IS_UNPAID).values(epoch=epoch))


def renumber_epoch(db: Session, old: int, new: int) -> None:
    db.execute(update(SubmissionRow).where(paid_in([old])).values(epoch=new))


def show_refused(db: Session, step: int) -> None:
    """Refused work gets a step too, only so that it is shown among that step's rollouts. It is not USED."""
    refused = SubmissionRow.outcome.in_((Outcome.REJECT, Outcome.FRAUD)) & SubmissionRow.step.is_(None)
    db.execute(update(SubmissionRow).where(refused).values(step=step))
