"""Gives a node its share of the leases or the reason why it gets none, and calls a waiting node when its turn comes."""

from collections import Counter
from itertools import islice

from sqlalchemy import select
from sqlalchemy.orm import Session

from prime_common.protocol.base import Address
from prime_common.protocol.group import PolicyVersion
from prime_common.protocol.leases import MAX_PACE_SECONDS
from prime_common.protocol.messages import RequestWork, Work
from prime_common.protocol.work import SignedAssignment
from prime_contracts.records import Node
from prime_orchestrator.context import Context, Run
from prime_orchestrator.leasing.demand import Demand, read_demand
from prime_orchestrator.leasing.games import games_of, lease_games, read_policy, within_stock
from prime_orchestrator.leasing.issue import issue_lease
from prime_orchestrator.leasing.prompts import Prompts
from prime_orchestrator.leasing.turns import Turns
from prime_orchestrator.members.presence import pace_seconds
from prime_orchestrator.members.reputation import Record, enrol, held_leases
from prime_orchestrator.store.database import count_rows, get_fact
from prime_orchestrator.store.memory import remembered, remembered_rows
from prime_orchestrator.store.tables import FIRST_WINDOW, UNRESOLVED, AccusationRow, GameState, LeaseRow, SubmissionRow
from prime_orchestrator.training.batches import Progress, read_progress
from prime_orchestrator.verdicts.games import live_games
from prime_orchestrator.verdicts.states import IN_QUEUE

_IDLE_POLLS_PER_SECOND = 50  # of all nodes together
_SLOWEST_POLL_SECONDS = 10  # of release 0.1.0, whatever it is told. A dead one keeps its place for two.
_TOLD_AT_ONCE = 32  # nodes that hear of a new policy or a halt, or as many as a step has groups
_WINDOW_IS_FULL = "This node holds all the leases that it may. The limit grows as its work is accepted."
_HAS_OLDER_GAMES = "This node gets work of the new policy version once its groups of episodes have ended."
_HALTED = {
    "paused": "The operator has paused the pool. Leased work is still paid.",
    "draining": "The operator is draining the pool. Leased work is still paid.",
}
_QUEUE = select(SubmissionRow.node, SubmissionRow.suspect, SubmissionRow.game).where(IN_QUEUE)


class LeasePolicy:
    """Only a transaction guards its state."""

    def __init__(self, context: Context, prompts: Prompts) -> None:
        self._context, self._prompts, self._turns = context, prompts, Turns()
        self._asking: set[Address] = set()
        self._outpaced: dict[Address, Record] = {}  # waiting nodes that may become proven with no news of their own
        self._told_state: tuple[bool, str] | None = None
        self._told_policy: PolicyVersion | None = None

    def call_nodes(self) -> float:
        """A duty. Returns the seconds until its next round."""
        context, run = self._context, self._context.run
        with context.database.transaction() as db:
            progress = read_progress(db, run)
            halted = self.why_halted(db, progress)
            if (state := (progress.finished, halted)) != self._told_state:
                context.news.change_all_tags()  # so that each node asks again, and learns why it gets no work
            if (state, progress.policy) != (self._told_state, self._told_policy):
                self._told_state, self._told_policy = state, progress.policy
                count = max(_TOLD_AT_ONCE, run.plan.groups_per_step)
                context.news.tell_some(self._turns.first(count), count)
            if not halted and self._turns.first(1):
                wanted = within_stock(db, run, read_demand(db, context, progress))
                for node in self._turns.call(wanted, context.clock(), context.nodes.__contains__):
                    context.news.tell(node)
                self._call_newly_proven(wanted)
        return run.settings.poll_seconds

    def _call_newly_proven(self, wanted: Demand) -> None:
        """So that they line up for the work that only proven nodes get."""
        records = self._outpaced.values()
        proven = (it.address for it in records if wanted.is_proven(it.address, it.window, it.turnaround_seconds))
        for node in list(islice(proven, wanted.for_proven)):
            del self._outpaced[node]
            self._context.news.tell(node)

    def give_work(self, db: Session, node: Node, record: Record, request: RequestWork, progress: Progress) -> Work:
        context, run, now = self._context, self._context.run, self._context.clock()
        self._asking.add(node.address)
        self._outpaced.pop(node.address, None)
        retry_seconds = max(run.settings.poll_seconds, pace_seconds(len(context.nodes), _IDLE_POLLS_PER_SECOND))
        held, named = held_leases(db, node.address, now), set(request.held)
        lost = [name for name in held if name not in named][: None if run.rules.episodes else request.capacity]
        given = [SignedAssignment.decode(db.get_one(LeaseRow, name).document or b"") for name in lost]
        games = games_of(db, run, node.address)
        queued = remembered(db, _queue_by_node, run)[0][node.address]
        queued += sum(game.state == GameState.STEPPING for game in games)
        appetite = min(record.window - len(held) - queued, request.capacity - len(given))
        behind = progress.policy and any(game.policy_version != progress.policy.version for game in games)
        unfit = self.why_unfit(db, node) or (_HAS_OLDER_GAMES if behind else "")
        halted = self.why_halted(db, progress)
        if waits := not (unfit or request.only_turns) and appetite > 0:
            wanted = Demand() if halted else within_stock(db, run, read_demand(db, context, progress))
            poll_seconds = max(min(retry_seconds, _SLOWEST_POLL_SECONDS), run.settings.poll_seconds)
            until = None if context.news.listens(node.address) else now + 2 * poll_seconds + 1
            proven = wanted.is_proven(node.address, record.window, record.turnaround_seconds)
            if share := self._turns.share(node.address, proven, appetite, wanted, now, until):
                given += self._issue(db, node.address, proven, share, progress, now)
            if until is None and not given:  # one that is given leases is in no line, and it may refuse them
                retry_seconds = MAX_PACE_SECONDS
                if not proven and record.window > FIRST_WINDOW:
                    self._outpaced[node.address] = record
            idle_reason = halted or _why_none(wanted)
        else:
            idle_reason = unfit or halted or _WINDOW_IS_FULL
        if given or not waits:
            self._turns.leave(node.address)
        idle_reason = "" if given else idle_reason
        return Work(
            leases=tuple(given),
            policy=progress.policy,
            rules_hash=run.rules_hash,
            idle_reason=idle_reason,
            retry_seconds=retry_seconds,
            episodes=tuple(game.seed for game in games_of(db, run, node.address)) if run.rules.episodes else None,
            older=_older_versions(db, given, progress) if run.rules.episodes else None,
        )

    def _issue(
        self, db: Session, node: Address, proven: bool, count: int, progress: Progress, now: float
    ) -> list[SignedAssignment]:
        run = self._context.run
        assert progress.policy is not None
        if run.rules.episodes:
            return list(lease_games(db, run, node, proven, count, progress, now))
        return [issue_lease(db, run, self._prompts, node, proven, progress.policy, now) for _ in range(count)]

    def why_unfit(self, db: Session, node: Node) -> str:
        """What keeps this node from any new lease, even a next turn. Empty if nothing does."""
        context, now = self._context, self._context.clock()
        banned = context.bans.why_banned(node.address, node.owner)
        return (
            banned or context.members.why_no_work(node, now) or _why_benched(db, context.run, enrol(db, node, now), now)
        )

    def why_halted(self, db: Session, progress: Progress) -> str:
        """What keeps every node from new leases. Empty if nothing does."""
        mode, min_nodes = self._context.mode, self._context.run.settings.min_nodes
        if self._context.next_run:
            return "The pool's next run starts once this one's work is decided and settled."
        if progress.ungraded:
            return f"The run is halted, because its {progress.failed_part} failed. Leased work is still paid."
        if progress.finished or progress.stop_reason:
            return "The run is over."
        if mode != "running":
            return _HALTED[mode]
        if progress.policy is None:
            return "The trainer has not started."
        if len(self._asking) < min_nodes and get_fact(db, "draws") is None:
            return f"The run starts once {min_nodes} nodes ask for work."
        return ""


def _older_versions(
    db: Session, leases: list[SignedAssignment], progress: Progress
) -> tuple[PolicyVersion, ...] | None:
    versions = {lease.assignment.policy_version for lease in leases} - {progress.policy and progress.policy.version}
    return tuple(read_policy(db, version) for version in sorted(versions)[-16:]) or None


def _queue_by_node(db: Session, run: Run) -> tuple[Counter[Address], set[Address]]:
    """How many groups each node has only in the queue, and the nodes with one that a validator called fraud."""
    rows = remembered_rows(db, _QUEUE)
    games = {(node, game) for node, _, game in rows if game}
    games -= {(game.node, game.seed) for game in live_games(db, run) if game.is_with_node}
    queued = Counter(node for node, _, game in rows if not game) + Counter(node for node, _ in games)
    return queued, {node for node, suspect, _ in rows if suspect}


def _why_benched(db: Session, run: Run, node: Record, now: float) -> str:
    """What in its record keeps this node from new leases. Empty if nothing does."""
    if node.fraud and count_rows(db, UNRESOLVED & (AccusationRow.node == node.address)):
        return "Validators called one of this node's submissions fraud."
    if node.address in remembered(db, _queue_by_node, run)[1]:
        return "One of this node's submissions is being replayed by a second validator."
    if now < node.paused_until:
        return f"{node.paused_for} It gets another lease in {(node.paused_until - now) / 60:.0f} min."
    return ""


def _why_none(wanted: Demand) -> str:
    if wanted.for_anyone:
        return "Nodes take turns, and others have waited longer."
    if wanted.short_of_escrow:
        return "The pool's escrow cannot cover another lease."
    return "The trainer has all the work that it can use for now."
