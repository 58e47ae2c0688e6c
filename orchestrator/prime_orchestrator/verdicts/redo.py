"""A lease whose group cannot be trained on goes to another node, with the same problem and seed.

So a node that drops, spoils or holds back a group only delays it. The second lease is made only once the first can no
longer be trained on. Any sooner, a node could have one group trained on twice, or be paid twice for computing it once.
A turn of a group of episodes goes on with the same prefixes and version too, for as long as that version is fresh.
"""

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from prime_common.protocol.base import Address
from prime_common.protocol.group import Sampling
from prime_common.protocol.work import SignedAssignment
from prime_orchestrator.context import Run
from prime_orchestrator.members.reputation import narrow_window
from prime_orchestrator.store.tables import GameRow, GameState, LeaseRow, LeaseState, NodeRow, RedoRow, SubmissionRow
from prime_orchestrator.verdicts import games
from prime_orchestrator.verdicts.states import Life, life_of

MAX_ATTEMPTS = 4  # a problem that no node can finish in time must not go round for ever


def pass_on(db: Session, lease: LeaseRow) -> None:
    """Safe to repeat."""
    if lease.passed_on:
        return
    game = games.game_with(db, lease)
    if lease.attempt >= MAX_ATTEMPTS or not (lease.document and lease.problem):
        if game:
            games.give_up(db, game)
        return
    lease.passed_on = True
    sampling, attempt = SignedAssignment.decode(lease.document).assignment.sampling.encode(), lease.attempt + 1
    if game:
        games.cut_back(db, game, lease.turn or 0, GameState.LEFT)
        game.node, game.attempt, game.sampling = lease.node, attempt, sampling
        games.GAMES.labels("passed-on").inc()
    elif not lease.game:
        given = {"target_tokens": lease.target_tokens, "problem": lease.problem, "sampling": sampling}
        db.add(RedoRow(node=lease.node, attempt=attempt, **given))


def start_again(db: Session, run: Run, game: GameRow, now: float) -> None:
    """Its version has gone stale, and the weights never change within an episode."""
    for turn in games.turns_of(db, game):
        if Life.USED not in life_of(turn):  # or else its batch has charged for it
            charge_if_held_back(db, turn, run, now)
    game.attempt += game.state != GameState.LEFT
    if game.attempt > MAX_ATTEMPTS:
        games.give_up(db, game)
        return
    games.cut_back(db, game, 0, GameState.STALE)
    game.policy_version, game.sampling = None, game.opening
    games.GAMES.labels("stale").inc()


def pass_on_stale(db: Session, run: Run, dropped: list[SubmissionRow], oldest_version: int, now: float) -> None:
    """After a batch: the groups that it `dropped` as stale, and the open leases that are too old for the next."""
    for row in dropped:
        if row.has_signal:
            pass_on(db, row.lease)
        charge_if_held_back(db, row, run, now)
    too_old = (LeaseRow.state == LeaseState.OPEN) & (LeaseRow.policy_version < oldest_version) & ~LeaseRow.passed_on
    for lease in db.scalars(select(LeaseRow).where(too_old).order_by(LeaseRow.issued_at)).all():
        pass_on(db, lease)


def charge_for_waste(node: NodeRow, row: SubmissionRow, run: Run, now: float, cause: str) -> None:
    """A pause lasts as long as the node kept the lease, so a useless answer at the deadline costs as much as none."""
    seconds = row.received_at - row.lease.issued_at if row.lease.issued_at >= run.started_at else 0
    narrow_window(node, now + max(seconds, run.settings.lease_seconds / 10), cause)


def charge_if_held_back(db: Session, row: SubmissionRow, run: Run, now: float) -> None:
    """The group stays paid, but what its accept added to the window is taken back first."""
    if not row.lease.held_back:
        return
    node = db.get_one(NodeRow, row.node)
    node.window = max(node.window - 1, 1)
    charge_for_waste(node, row, run, now, "This node's work keeps coming too late to be trained on.")


def forget_redo(db: Session, sampling: Sampling) -> None:
    """A restore lost work on that sampling. It may be waiting for another node, and must not be given out again."""
    if not sampling.episode:
        db.execute(delete(RedoRow).where(RedoRow.sampling == sampling.encode()))
    elif game := db.get(GameRow, sampling.episode):
        games.give_up(db, game)


def next_redo(db: Session, node: Address) -> RedoRow | None:
    """The oldest that another node left."""
    return db.scalar(select(RedoRow).where(RedoRow.node != node).order_by(RedoRow.sequence).limit(1))
