"""Leases in a run with episodes: a game's first turn, its next one, and one that another node left."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from prime_common.protocol.base import Address, Hash
from prime_common.protocol.group import PolicyVersion, Sampling
from prime_common.protocol.work import SignedAssignment
from prime_orchestrator.context import Run
from prime_orchestrator.leasing.demand import Demand
from prime_orchestrator.leasing.issue import draw_of, new_seed, sign_lease
from prime_orchestrator.leasing.seal import mark
from prime_orchestrator.store.memory import remembered
from prime_orchestrator.store.tables import GameRow, GameState, LeaseRow, LeaseState, PolicyRow, SubmissionRow
from prime_orchestrator.training.batches import Progress
from prime_orchestrator.verdicts.games import LiveGame, live_games
from prime_orchestrator.verdicts.states import IN_QUEUE, IS_ACCEPTED, IS_PENDING, Condition

_WAITING = (GameState.PARKED, GameState.LEFT, GameState.STALE)
# No other node builds on such a turn: its node could choose the tokens that the other must sample after.
_HAS_UNCHECKED_TURN = exists().where(IS_PENDING, SubmissionRow.game == GameRow.seed)
# A game that was cut back past turns which are paid all the same waits for newer weights. With these, it would have
# the same leases again, and a node could be paid twice for computing them once.
_IS_AHEAD = (LeaseRow.policy_version == GameRow.policy_version) & (LeaseRow.turn > GameRow.turn)
_HAS_PAYABLE_TURN_AHEAD = exists().where(
    LeaseRow.state == LeaseState.OPEN, LeaseRow.game == GameRow.seed, _IS_AHEAD
) | exists().where(
    SubmissionRow.game == GameRow.seed, IN_QUEUE | IS_ACCEPTED, SubmissionRow.lease_hash == LeaseRow.hash, _IS_AHEAD
)


def games_of(db: Session, run: Run, node: Address) -> list[LiveGame]:
    return remembered(db, _games_by_node, run).get(node, []) if run.rules.episodes else []


def _games_by_node(db: Session, run: Run) -> dict[Address | None, list[LiveGame]]:
    by_node = defaultdict(list)
    for game in live_games(db, run):
        if game.is_with_node:
            by_node[game.node].append(game)
    return by_node


def count_new(db: Session, run: Run) -> int:
    return sum(game.state == GameState.NEW for game in live_games(db, run))


def within_stock(db: Session, run: Run, wanted: Demand) -> Demand:
    """Only the environment can make a prompt, so there are no more leases than games that it has begun."""
    if not run.rules.episodes:
        return wanted
    stock = remembered(db, count_new, run)
    for_anyone = min(wanted.for_anyone, stock)
    return replace(wanted, for_anyone=for_anyone, for_proven=min(wanted.for_proven, stock - for_anyone))


def read_policy(db: Session, version: int | None) -> PolicyVersion:
    return PolicyVersion.decode(db.get_one(PolicyRow, version).document)


def lease_games(
    db: Session, run: Run, node: Address, proven: bool, count: int, progress: Progress, now: float
) -> Iterator[SignedAssignment]:
    """All of a node's games have one version, since its engine holds one."""
    assert progress.policy is not None
    newest = progress.policy.version
    for _ in range(count):
        versions = [game.policy_version for game in games_of(db, run, node)[:1]]
        waiting: Condition = GameRow.policy_version.in_(versions or range(max(progress.oldest_version, 0), newest + 1))
        starting = versions in ([], [newest])
        if starting:
            waiting |= GameRow.state == GameState.STALE
        # As with any redo, only a proven node takes over what another left.
        may_take = (GameRow.state == GameState.PARKED) & (GameRow.node == node)
        if proven:
            may_take |= GameRow.state.in_(_WAITING) & (GameRow.node != node) & ~_HAS_UNCHECKED_TURN
        oldest = select(GameRow).order_by(GameRow.begun_at).limit(1)
        game = db.scalar(oldest.where(waiting, may_take, ~_HAS_PAYABLE_TURN_AHEAD))
        if game is None and starting and (game := db.scalar(oldest.where(GameRow.state == GameState.NEW))):
            # Seeded only now, so that a restore never leases the same tokens twice.
            opening = Sampling.decode(game.opening)
            game.opening = game.sampling = opening.model_copy(update={"seed": new_seed(draw_of(opening))}).encode()
        if game is None:
            return
        if game.policy_version is None:
            game.policy_version = newest
        yield lease_turn(db, run, game, node, now)


def turn_seed(db: Session, run: Run, opening: Sampling, turn: int) -> Hash:
    """No node can foresee it. It is the same at every attempt, so letting a game go stale rolls no new dice.

    But it changes with a restart. After a restore, a node would else be paid again for the lost turns that it has kept.
    """
    secret = mark(db, f"turn/{run.started_at}/{opening.seed}/{turn}".encode())
    return f"0x{secret[:24].hex()}{draw_of(opening):016x}"


def lease_turn(db: Session, run: Run, game: GameRow, node: Address, now: float) -> SignedAssignment:
    lease, row = sign_lease(db, run, game, node, read_policy(db, game.policy_version), now)
    row.game, row.turn, row.follows = game.seed, game.turn, game.tip
    game.state, game.node, game.lease = GameState.LEASED, node, row.hash
    return lease
