"""Keeps games ready to lease, and takes each from a submitted turn to its next lease, a thread for each."""

import secrets
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from functools import partial

import structlog
from prometheus_client import Histogram
from sqlalchemy.orm import Session

from prime_common.environments import RewardError
from prime_common.environments.episodes.interface import EpisodeEnvironment
from prime_common.environments.episodes.play import NotReplayed
from prime_common.errors import Cancelled, PrimeError
from prime_common.protocol.base import Hash
from prime_common.protocol.episode import TurnOf
from prime_common.protocol.group import Sampling
from prime_common.runtime.retrying import Backoff
from prime_common.runtime.threads import beside
from prime_common.text import printable
from prime_orchestrator.context import Context
from prime_orchestrator.episodes.stage import Cue, Stage
from prime_orchestrator.episodes.sweep import sweep_games
from prime_orchestrator.leasing.demand import can_cover_a_lease
from prime_orchestrator.leasing.games import count_new, lease_turn, turn_seed
from prime_orchestrator.leasing.issue import new_sampling
from prime_orchestrator.leasing.policy import LeasePolicy
from prime_orchestrator.leasing.prompts import Prompts
from prime_orchestrator.store.tables import GameRow, GameState, LeaseRow, SubmissionRow
from prime_orchestrator.training.batches import read_progress
from prime_orchestrator.verdicts import games, states

log = structlog.get_logger()

_MAX_LONG_IN_A_ROW = 200
_FAILURES_TO_TELL = 3  # in a row
_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120)
_SECONDS = Histogram("prime_orchestrator_turn_seconds", "From a turn's receipt to its answer.", buckets=_BUCKETS)
_SEE_THE_LOG = 'Search the orchestrator\'s log for "the environment failed"'  # the error may quote a problem


class _Crew:
    """Threads of one kind of work, a game each. After a failure, it starts no more for a while."""

    def __init__(self, size: int, wake: Callable[[], None]) -> None:
        self.tasks: dict[Hash, Future[None]] = {}
        self.fault: BaseException | None = None  # once its work keeps failing
        self._size, self._wake = size, wake
        self._failures, self._backoff, self._retry_at = 0, Backoff(), 0.0

    def collect(self) -> None:
        for seed in [seed for seed, task in self.tasks.items() if task.done()]:
            if error := self.tasks.pop(seed).exception():
                log.warning("work on a group of episodes failed", cause=printable(str(error)[:2000], keep="\n"))
                self._failures, self._retry_at = self._failures + 1, time.monotonic() + self._backoff.delay()
            else:
                self._failures, self._retry_at = 0, 0
                self._backoff.reset()
            self.fault = error if self._failures >= _FAILURES_TO_TELL else None

    def take(self, seeds: list[Hash]) -> list[Hash]:
        """Those that it has room for."""
        if not (seeds or self.tasks):
            self.fault = None
        return seeds[: self._size - len(self.tasks)] if time.monotonic() >= self._retry_at else []

    def start(self, work: Iterable[tuple[Hash, Callable[[], None]]]) -> None:
        for seed, task in work:
            self.tasks[seed] = beside("episodes", task)
            self.tasks[seed].add_done_callback(lambda _: self._wake())


class Conductor:
    """All that it knows is in the database, so a new one goes on where a killed one was."""

    def __init__(
        self, context: Context, prompts: Prompts, policy: LeasePolicy, environment: EpisodeEnvironment | None
    ) -> None:
        """It has no `environment` while it winds up an earlier run."""
        self._context, self._prompts, self._policy = context, prompts, policy
        self._stage = Stage(context.run, environment) if environment else None
        self.wake: Callable[[], None] = lambda: None  # asks for a round at once
        threads = context.run.settings.episode_threads
        self._stock = min(context.run.plan.groups_per_step, threads)
        self._crews = [_Crew(threads, lambda: self.wake()) for _ in range(3)]
        self._answering_since: dict[Hash, float] = {}
        context.database.on_new_row(lambda row: self.wake() if isinstance(row, SubmissionRow | LeaseRow) else None)

    def conduct_episodes(self) -> float:
        """A duty. Returns the seconds until its next round, unless it is woken."""
        context, run, stage = self._context, self._context.run, self._stage
        for crew in self._crews:
            crew.collect()
        answering, beginning, closing_down = self._crews
        busy = {seed for crew in self._crews for seed in crew.tasks}
        since = {seed: self._answering_since[seed] for seed in answering.tasks}
        with context.database.transaction() as db:
            progress = read_progress(db, run)
            sweep_games(db, context, progress, since)
            if stage is None:
                return run.settings.poll_seconds
            live = {game.seed: game.state for game in games.live_games(db, run)}
            due = [seed for seed, state in live.items() if state == GameState.STEPPING and seed not in busy]
            cues = [_read_cue(db, seed) for seed in answering.take(due)]
            coming = count_new(db, run) + len(beginning.tasks.keys() - live.keys())
            short = 0 if self._policy.why_halted(db, progress) else self._stock - coming
        self._answering_since = since | {cue.seed: context.clock() for cue in cues}
        for seed in answering.tasks:
            if live.get(seed) in (None, GameState.LEFT):
                stage.interrupt(seed)
        answering.start((cue.seed, partial(self._answer, stage, cue)) for cue in cues)
        seeds = beginning.take([f"0x{secrets.token_hex(32)}" for _ in range(short)])
        spent = closing_down.take([seed for seed in stage.games if seed not in live and seed not in busy])
        beginning.start((seed, partial(self._begin, stage, seed)) for seed in seeds)
        closing_down.start((seed, partial(stage.close, seed)) for seed in spent)
        for crew in self._crews:
            if crew.fault:
                raise crew.fault
        return run.settings.poll_seconds

    def wait(self, seconds: float) -> bool:
        """For the work that is under way. Returns whether there was any."""
        tasks = [task for crew in self._crews for task in crew.tasks.copy().values()]
        wait(tasks, seconds)
        return bool(tasks)

    def _begin(self, stage: Stage, seed: Hash) -> None:
        """A problem on which the environment fails is left out."""
        context, run = self._context, self._context.run
        for _ in range(_MAX_LONG_IN_A_ROW):
            with context.database.transaction() as db:
                prompt = self._prompts.take(db, secrets.SystemRandom().random())
            tokens = stage.begin(seed, prompt.problem, prompt.target_tokens)
            if len(tokens) <= run.rules.max_prompt_tokens:
                break
            stage.close(seed)
        else:
            raise PrimeError(f"{_MAX_LONG_IN_A_ROW} prompts in a row are too long. Raise [run] max_prompt_tokens.")
        opening = new_sampling(run, tokens, prompt.draw).model_copy(update={"episode": seed}).encode()
        problem = prompt.problem.model_dump_json().encode()  # `encode` would sort the keys of its tools
        with context.database.transaction() as db:
            given = {"problem": problem, "target_tokens": prompt.target_tokens, "opening": opening, "sampling": opening}
            db.add(GameRow(seed=seed, begun_at=context.clock(), **given))
        games.GAMES.labels("begun").inc()
        self._policy.call_nodes()

    def _answer(self, stage: Stage, cue: Cue) -> None:
        context, run, record, fault = self._context, self._context.run, None, None
        try:
            record = stage.answer(cue)
        except Cancelled:
            return  # by a stop, or because the game no longer waits for it
        except OSError:
            raise  # such as a full disk, so the turn is tried again
        except Exception as error:  # the tokens are unverified, and no turn may stop the pool
            cause = printable(str(fault := error)[-2000:], keep="\n")
            log.warning("the environment failed", submission=cue.turn.hash, kind=type(error).__name__, cause=cause)
        name = run.groups.put(cue.turn.hash, record.encode()) if record else None
        with context.database.transaction() as db:
            game = db.get(GameRow, cue.seed)
            if game is None or (game.state, game.tip) != (GameState.STEPPING, cue.turn.hash):
                return
            if record and name:
                states.record(db.get_one(SubmissionRow, cue.turn.hash), name, record.grades)
                self._go_on(db, game, cue, record)
            else:
                # An environment that cannot be replayed loses its games in a restart, which says nothing against it.
                excused = isinstance(fault, NotReplayed) and not (run.rules.episodes and run.rules.episodes.replayed)
                games.end(db, game, fault.summary if isinstance(fault, RewardError) else _SEE_THE_LOG, int(not excused))
        context.news.tell(cue.turn.node)
        _SECONDS.observe(context.clock() - cue.turn.received_at)

    def _go_on(self, db: Session, game: GameRow, cue: Cue, record: TurnOf) -> None:
        context, group = self._context, record.group
        assert group
        if record.grades:
            game.counts = [episode.count() for episode in group.episodes]
            games.end(db, game)
            return
        prefixes = tuple(group.episodes[index].tokens for index in group.running)
        seed = turn_seed(db, context.run, cue.opening, game.turn)
        turn = {"prefixes": prefixes, "group_size": len(prefixes), "seed": seed}
        game.sampling, game.state = cue.opening.model_copy(update=turn).encode(), GameState.PARKED
        node = context.members.view.nodes.get(cue.turn.node)
        if node and not self._policy.why_unfit(db, node) and can_cover_a_lease(db, context):
            lease_turn(db, context.run, game, node.address, context.clock())
        else:
            games.set_down(db, game, GameState.PARKED)


def _read_cue(db: Session, seed: Hash) -> Cue:
    game = db.get_one(GameRow, seed)
    turn = db.get_one(SubmissionRow, game.tip)
    before = db.get_one(SubmissionRow, turn.lease.follows) if turn.lease.follows else None
    return Cue(seed, game.turn - 1, turn, before, game.problem, game.target_tokens, Sampling.decode(game.opening))
