"""A game is a group of episodes in a pool. Each of its turns is a lease and a submission, with a verdict of its own.

NEW -> LEASED <-> STEPPING -> ENDED, and its row is deleted once a batch has taken it. On the way it may wait for a node
as PARKED, LEFT or STALE. Each lease names the turn that it follows, so a game that is cut back grows a second branch.
The game itself is only the line of turns that leads to its `tip`.
"""

from typing import NamedTuple

import structlog
from sqlalchemy import select
from sqlalchemy.orm import Session, joinedload

from prime_common.protocol.base import Address, Hash
from prime_common.protocol.episode import TurnOf
from prime_common.protocol.reasons import Reason
from prime_common.protocol.verdict import Verdict
from prime_common.runtime.metrics import counter_by
from prime_common.text import printable
from prime_orchestrator.context import Run
from prime_orchestrator.store.database import get_fact, set_fact
from prime_orchestrator.store.memory import remembered_rows
from prime_orchestrator.store.tables import GameRow, GameState, LeaseRow, SubmissionRow
from prime_orchestrator.verdicts import states
from prime_orchestrator.verdicts.states import Life, life_of

log = structlog.get_logger()

FAULTS_TO_HALT = 16  # more failed games than sound ones
BLAMELESS = (Reason.LATE, Reason.DISPUTED, Reason.UNCHECKED)
_EVENTS = ("begun", "ended", "failed", "passed-on", "stale", "given-up")
GAMES = counter_by("prime_orchestrator_episode_groups", "What happened to groups of episodes.", "event", _EVENTS)
_LIVE = select(GameRow.seed, GameRow.state, GameRow.node, GameRow.policy_version).where(
    GameRow.state.in_(sorted(set(GameState) - {GameState.STALE, GameState.ENDED}))
)


class LiveGame(NamedTuple):
    """One whose sessions may be needed for another turn."""

    seed: Hash
    state: str
    node: Address | None
    policy_version: int | None

    @property
    def is_with_node(self) -> bool:
        return self.state in (GameState.LEASED, GameState.STEPPING)


def live_games(db: Session, run: Run) -> list[LiveGame]:
    return list(map(LiveGame._make, remembered_rows(db, _LIVE))) if run.rules.episodes else []


def _all_turns(db: Session, game: Hash | None) -> dict[Hash, SubmissionRow]:
    query = select(SubmissionRow).where(SubmissionRow.game == game).options(joinedload(SubmissionRow.lease))
    return {row.hash: row for row in db.scalars(query)} if game else {}


def _line_to(tip: Hash | None, turns: dict[Hash, SubmissionRow]) -> list[SubmissionRow]:
    line = []
    while tip:
        line.append(turns[tip])
        tip = turns[tip].lease.follows
    return line[::-1]


def turns_of(db: Session, game: GameRow) -> list[SubmissionRow]:
    return _line_to(game.tip, _all_turns(db, game.seed))


def turns_up_to(db: Session, row: SubmissionRow) -> list[SubmissionRow]:
    """With `row` last. In a run without episodes, it is the only one."""
    return _line_to(row.hash, _all_turns(db, row.game)) if row.game else [row]


def game_with(db: Session, lease: LeaseRow) -> GameRow | None:
    """None unless the game still rests on that lease."""
    game = db.get(GameRow, lease.game) if lease.game else None
    if game and lease.hash != game.lease and all(turn.lease_hash != lease.hash for turn in turns_of(db, game)):
        return None
    return game


def read_record(run: Run, row: SubmissionRow) -> TurnOf:
    """The group as it stood once the environment had answered that turn."""
    return TurnOf.decode(run.groups.read(row.hash, row.record_hash))


def take_turn(db: Session, row: SubmissionRow) -> bool:
    """Holds it for the environment. False if its game has gone on without it: it is then only checked and paid."""
    game = db.get(GameRow, row.game)
    if game is None or game.lease != row.lease_hash:
        states.set_aside(row)
        return False
    states.hold(row)
    game.state, game.lease, game.tip, game.turn = GameState.STEPPING, None, row.hash, game.turn + 1
    return True


def set_down(db: Session, game: GameRow, state: GameState) -> None:
    """Its node gets no next turn, so the turns that it has go to a validator."""
    game.state, game.lease = state, None
    for turn in turns_of(db, game):
        if Life.HELD in life_of(turn):
            states.release(turn)


def end(db: Session, game: GameRow, fault: str | None = None, weight: int = 1) -> None:
    """A fault counts only once every turn is accepted, since forged tokens may have caused it."""
    set_down(db, game, GameState.ENDED)
    game.fault, game.fault_weight = fault, weight
    GAMES.labels("failed" if fault else "ended").inc()


def cut_back(db: Session, game: GameRow, kept: int, state: GameState) -> None:
    """Keeps that many turns. The others are still checked and paid."""
    set_down(db, game, state)
    turns = turns_of(db, game)
    for turn in turns[kept:]:
        if not life_of(turn) & Life.REFUSED:
            states.set_aside(turn)
    game.tip, game.turn, game.fault = turns[kept - 1].hash if kept else None, kept, None


def give_up(db: Session, game: GameRow) -> None:
    cut_back(db, game, 0, GameState.ENDED)
    db.delete(game)
    db.flush()
    GAMES.labels("given-up").inc()


def _is_spoiled(row: SubmissionRow) -> bool:
    return bool(life_of(row) & Life.REFUSED) and row.reason not in BLAMELESS


def own_spoiled_before(db: Session, row: SubmissionRow) -> Hash | None:
    """The first of its node's turns that it rests on and that is spoiled. Else a forged turn would buy long ones."""
    return next((turn.hash for turn in turns_up_to(db, row)[:-1] if turn.node == row.node and _is_spoiled(turn)), None)


def built_on(db: Session, row: SubmissionRow) -> list[SubmissionRow]:
    """Its node's later turns that are accepted and not yet settled, if `row` is spoiled."""
    turns = _all_turns(db, row.game if _is_spoiled(row) else None)
    unpaid = [turn for turn in turns.values() if life_of(turn) & (Life.ACCEPTED | Life.PAID) == Life.ACCEPTED]
    return [turn for turn in unpaid if turn.node == row.node and row in _line_to(turn.hash, turns)]


def note_accept(db: Session, row: SubmissionRow, verdict: Verdict, confirmed: bool) -> None:
    """With its last accept, a game is ready for a batch. An error in grading counts only if it is `confirmed`."""
    game = game_with(db, row.lease)
    if game is None or game.state != GameState.ENDED:
        return
    if row.grades:
        weight = 1 if verdict.reward_error is None else FAULTS_TO_HALT
        game.fault, game.fault_weight = verdict.grading_error, weight * confirmed
    turns = turns_of(db, game)
    if any(Life.ACCEPTED not in life_of(turn) for turn in turns):
        return
    _count_fault(db, game)
    if game.fault is None:
        states.complete(turns[-1])
    else:
        log.warning("a group of episodes is paid and left out", submission=game.tip, cause=printable(game.fault))
        give_up(db, game)


def note_reopened(db: Session, row: SubmissionRow) -> None:
    if (game := game_with(db, row.lease)) and game.state == GameState.ENDED:
        states.complete(db.get_one(SubmissionRow, game.tip), False)


def _count_fault(db: Session, game: GameRow) -> None:
    before = get_fact(db, "environment_faults") or 0
    faults = max(before + (-1 if game.fault is None else game.fault_weight), 0)
    if faults >= FAULTS_TO_HALT:
        failed = {"submission": game.tip, "summary": printable(game.fault or "").rstrip(".")}
        if game.fault_weight < FAULTS_TO_HALT:
            failed |= {"part": "environment", "summary": f"The environment keeps failing. {failed['summary']}"}
        set_fact(db, "reward_error", get_fact(db, "reward_error") or failed)
    if (faults := faults if faults < FAULTS_TO_HALT else 0) != before:
        set_fact(db, "environment_faults", faults)
