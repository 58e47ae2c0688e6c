"""Ends the games that can no longer be trained on, and lets no turn wait long for its verdict."""

from collections.abc import Mapping

from sqlalchemy import select
from sqlalchemy.orm import Session

from prime_common.protocol.base import Hash
from prime_orchestrator.context import Context
from prime_orchestrator.store.memory import remembered_rows
from prime_orchestrator.store.tables import GameRow, SubmissionRow
from prime_orchestrator.training.batches import Progress
from prime_orchestrator.verdicts import games, states
from prime_orchestrator.verdicts.redo import start_again

_HELD = select(SubmissionRow.hash, SubmissionRow.node, SubmissionRow.received_at, SubmissionRow.record_hash).where(
    states.IS_HELD
)


def sweep_games(db: Session, context: Context, progress: Progress, answering_since: Mapping[Hash, float]) -> None:
    run = context.run
    # A run that a failed reward has halted may be resumed.
    over = context.next_run or progress.next_step > run.plan.steps or (progress.stop_reason and not progress.ungraded)
    for live in games.live_games(db, run):
        if over and live.is_with_node:
            games.give_up(db, db.get_one(GameRow, live.seed))
        elif live.policy_version is not None and live.policy_version < progress.oldest_version:
            start_again(db, run, db.get_one(GameRow, live.seed), context.clock())
        else:
            continue
        if live.node:
            context.news.tell(live.node)
    _release_overdue(db, context, answering_since)


def _release_overdue(db: Session, context: Context, answering_since: Mapping[Hash, float]) -> None:
    """A node stops if its work stays undecided for long. A game goes on, though some of its turns have verdicts."""
    run, now = context.run, context.clock()
    patience_seconds = min(run.settings.lease_seconds, run.settings.epoch_seconds)
    for name, node, received_at, record_hash in remembered_rows(db, _HELD):
        if record_hash:
            overdue = now > received_at + patience_seconds or not context.nodes.may_be_present(node)
            if overdue and states.Life.HELD in states.life_of(row := db.get_one(SubmissionRow, name)):
                states.release(row)
        elif now > max(received_at, run.started_at) + run.settings.lease_seconds:
            game = db.get_one(GameRow, db.get_one(SubmissionRow, name).game)
            # One that mostly waited for a thread is no fault. Else forged turns that hold them all could halt the run.
            weight = int(now - answering_since.get(game.seed, now) > run.settings.lease_seconds / 2)
            games.end(db, game, "It gave no answer to a turn within [orchestrator] lease_seconds", weight)
            context.news.tell(node)
