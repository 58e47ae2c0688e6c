"""The leases in the node's hand: those that wait, and those whose groups are in the engine."""

import threading
import time
from dataclasses import dataclass

import structlog

from prime_common.protocol.base import Hash
from prime_common.protocol.group import Completion
from prime_common.protocol.messages import Work
from prime_common.protocol.rules import Rules
from prime_common.protocol.work import SignedAssignment
from prime_node import metrics
from prime_node.pool.clock import Clock
from prime_node.work.episodes import OpenEpisodes
from prime_node.work.generator import Generator
from prime_node.work.speed import Speed, Timing, groups_in_time, least_seconds_left

log = structlog.get_logger()

LOOK_SECONDS = 0.25  # between two looks for groups that cannot make their deadline
_SLOW = "If this repeats, the machine is too slow for the pool's leases."


@dataclass(eq=False)
class _Task:
    lease: SignedAssignment
    due_at: float  # by the monotonic clock
    follows: bool  # it is the next turn of a group that this node has begun
    started_at: float = 0
    steps: int = 0
    group_seconds: float = 0  # the groups in the engine, integrated over its time there

    @property
    def episode(self) -> Hash | None:
        return self.lease.assignment.sampling.episode


class Hand:
    """Leases start in the order that they came, but for next turns. Only the work loop's thread uses it."""

    def __init__(self, generator: Generator, speed: Speed, clock: Clock, rules: Rules) -> None:
        self.episodes = OpenEpisodes(rules.episode_limits.turns, generator.free_cache)
        self._generator, self._speed, self._clock, self._max_tokens = generator, speed, clock, rules.max_tokens
        self._waiting: list[_Task] = []
        self._running: dict[int, _Task] = {}  # by the engine's tickets
        self._stepped_at = self._looked_at = self._busy_seconds = 0.0

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    @property
    def running_groups(self) -> int:
        return len(self._running)

    @property
    def next(self) -> SignedAssignment | None:
        return self._waiting[0].lease if self._waiting else None

    @property
    def next_follows(self) -> bool:
        return self._waiting[0].follows

    def names(self) -> list[Hash]:
        return [task.lease.assignment.hash() for task in (*self._running.values(), *self._waiting)]

    def room(self, lost_seconds: float = 0) -> int:
        """The groups that could start now, and finish in time even with `lost_seconds` of their leases gone."""
        running = len(self._running)
        in_time = groups_in_time(self._speed.timings, self._max_tokens, lost_seconds) - running
        room = max(min(self._generator.room(running), in_time), 0)
        metrics.BATCH_GROUPS.set(running + room)
        return room

    def spare_room(self, lost_seconds: float = 0) -> int:
        """The room for new groups. One that is between two turns needs no rows now, but will need its time."""
        between = len(self.episodes.names() - {task.episode for task in self._running.values()})
        in_time = groups_in_time(self._speed.timings, self._max_tokens, lost_seconds) - len(self._running)
        return max(min(self.room(lost_seconds), in_time - between), 0)

    def take(self, work: Work) -> None:
        # A deadline is a whole second of the orchestrator's, and work that arrives within it counts.
        ahead = time.monotonic() + 1 - self._clock.pool_time()
        for lease in sorted(work.leases, key=lambda lease: lease.assignment.policy_version):
            follows = self.episodes.take_turn(lease.assignment.sampling.episode)
            self._waiting.append(_Task(lease, lease.assignment.deadline + ahead, follows))
        self._waiting.sort(key=lambda task: not self._has_cache(task))
        if work.episodes is not None:
            self.episodes.end(self.episodes.names() - set(work.episodes))

    def start_next(self) -> None:
        task = self._waiting.pop(0)
        task.started_at = time.monotonic()
        if not self._running:
            self._stepped_at = task.started_at
        self._running[self._generator.add(task.lease.assignment.sampling)] = task
        if not task.follows:
            self.episodes.begin(task.episode)

    def step(self, cancel: threading.Event) -> list[tuple[SignedAssignment, list[Completion]]]:
        """One step of the engine's. Gives the groups that ended in it."""
        ended, before = self._generator.step(cancel), self._stepped_at
        self._stepped_at = time.monotonic()
        self._busy_seconds += self._stepped_at - before
        for task in self._running.values():
            task.steps += 1
            task.group_seconds += len(self._running) * (self._stepped_at - max(before, task.started_at))
        tasks = [(self._running.pop(ticket), group) for ticket, group in ended.items()]
        for task, group in tasks:
            self._time(task, max(len(completion.tokens) for completion in group))
            self.episodes.finish_turn(task.episode)
        return [(task.lease, group) for task, group in tasks]

    def take_busy_seconds(self) -> float:
        """The time with groups in the engine, since the last call."""
        seconds, self._busy_seconds = self._busy_seconds, 0
        return seconds

    def drop_hopeless(self) -> list[SignedAssignment]:
        """Gives up what cannot make its deadline, so that the rest can.

        The last one is kept until its deadline. It delays no other, and may show that the timings are out of date.
        """
        if (now := time.monotonic()) < self._looked_at + LOOK_SECONDS:
            return []
        self._looked_at, dropped = now, []
        for ticket, task in [*((None, task) for task in self._waiting), *self._running.items()]:
            if now + (least_seconds_left(self._speed.timings, task.steps) if len(self) > 1 else 0) < task.due_at:
                continue
            if ticket is None:
                self._waiting.remove(task)
            else:
                self._generator.engine().drop(ticket)
                self._time(self._running.pop(ticket), min(task.steps, self._max_tokens))
            dropped.append(task.lease)
            self.episodes.end([task.episode])
            metrics.LEASES_REFUSED.inc()
            log.warning("a group cannot make its deadline", assignment=task.lease.assignment.hash(), advice=_SLOW)
        return dropped

    def drop_version(self, version: int) -> list[SignedAssignment]:
        """Of the leases that wait."""
        dropped = [task.lease for task in self._waiting if task.lease.assignment.policy_version == version]
        self._waiting = [task for task in self._waiting if task.lease.assignment.policy_version != version]
        self.episodes.end(lease.assignment.sampling.episode for lease in dropped)
        return dropped

    def forget_waiting(self) -> None:
        """The pool repeats them at the next request."""
        self.episodes.end(task.episode for task in self._waiting)
        self._waiting = []

    def forget_all(self) -> None:
        tickets, self._waiting, self._running = list(self._running), [], {}
        self.episodes.end(self.episodes.names())
        for ticket in tickets:
            self._generator.engine().drop(ticket)

    def _has_cache(self, task: _Task) -> bool:
        loaded = self._generator.loaded
        return task.follows and loaded is not None and loaded.hash == task.lease.assignment.policy_hash

    def _time(self, task: _Task, tokens: int) -> None:
        if tokens and (seconds := self._stepped_at - task.started_at) > 0:
            assignment, groups = task.lease.assignment, task.group_seconds / seconds
            lease_seconds = assignment.deadline - assignment.issued_at
            self._speed.note(Timing(seconds=seconds, tokens=tokens, groups=groups, lease_seconds=lease_seconds))
