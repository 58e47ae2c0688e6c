"""Whether a node could earn in a pool, and how much. Plain functions of what the chain shows and the pool claims."""

from enum import StrEnum
from typing import NamedTuple

from prime_common.protocol.leases import Terms
from prime_common.protocol.messages import Outlook
from prime_contracts.records import Pool, PoolStatus

HOUR_SECONDS = 3600


class PoolState(StrEnum):
    TRAINING = "training"
    UNKNOWN = "unknown"
    STARTING = "starting"
    PAUSED = "paused"
    STALLED = "stalled"
    NO_VALIDATORS = "no-validators"
    NO_ESCROW = "no-escrow"
    FINISHED = "finished"
    CLOSED = "closed"
    UNREACHABLE = "unreachable"
    OUTDATED = "outdated"
    UNSAFE = "unsafe"


class Prospect(NamedTuple):
    state: PoolState
    detail: str

    @property
    def may_earn(self) -> bool:
        return self.state in (PoolState.TRAINING, PoolState.UNKNOWN)


# The words are the node's own: an orchestrator only picks among them.
_CLAIMS = {
    PoolState.TRAINING: "Its run is training.",
    PoolState.STARTING: "Its run has not started.",
    PoolState.PAUSED: "Its operator has paused the run.",
    PoolState.STALLED: "Its run is not moving.",
    PoolState.NO_VALIDATORS: "None of its validators is online, so no work is accepted.",
    PoolState.NO_ESCROW: "Its escrow cannot pay for another lease.",
    PoolState.FINISHED: "Its run is finished.",
}


def bar_on_chain(pool: Pool) -> Prospect | None:
    """What the pool's own record rules out."""
    if pool.status is PoolStatus.CLOSED:
        return Prospect(PoolState.CLOSED, "It is closed.")
    if pool.status is PoolStatus.PAUSED:
        return Prospect(PoolState.PAUSED, "Its operator has paused it on chain.")
    if pool.steward and pool.run is None:
        return Prospect(PoolState.STARTING, "It has opened no run.")
    if pool.run and pool.run.finished:
        return _claim(PoolState.FINISHED)
    if pool.steward and pool.cap is None:
        return Prospect(PoolState.STARTING, "Its operator has set no cap, so it can settle no pay.")
    return None


def judge_pool(pool: Pool, terms: Terms, escrow_left: int, outlook: Outlook | None) -> Prospect:
    """`outlook` is None if the orchestrator answers, and gives none."""
    if bar := bar_on_chain(pool):
        return bar
    if outlook and outlook.state != PoolState.TRAINING:
        return _claim(PoolState(outlook.state) if outlook.state in _CLAIMS else PoolState.STALLED)
    if escrow_left < terms.rules.pay(terms.rules.group_size * terms.rules.max_tokens):
        return _claim(PoolState.NO_ESCROW)
    if outlook is None:
        return Prospect(PoolState.UNKNOWN, "Its orchestrator is of release 0.1.0, and does not say if the run goes on.")
    return _claim(PoolState.TRAINING)


def tokens_per_second(speed: float, outlook: Outlook | None, joined: bool = False) -> float:
    """The node's full speed while the pool wants more work than it gets, and otherwise an equal share of its work."""
    if outlook is None:
        return speed
    return min(speed, outlook.unmet_share * speed + outlook.tokens_per_second / max(outlook.nodes + (not joined), 1))


def pay_per_hour(pool: Pool, terms: Terms, escrow_left: int, outlook: Outlook, speed: float) -> int:
    """For one more node. It gets at most an equal share of what is left of the run, of the escrow and of the cap."""
    rules, nodes = terms.rules, outlook.nodes + 1
    limits = rules.episode_limits
    group_tokens = rules.group_size * min(limits.turns * limits.turn_tokens, limits.tokens)
    tokens_left = outlook.steps_left * outlook.groups_per_step * group_tokens
    money_left = min(escrow_left, pool.cap.most_taken(HOUR_SECONDS)) if pool.cap else escrow_left
    workers_part = money_left * rules.pay(1) // max(rules.pay(1) + rules.wage(1), 1)
    tokens = min(int(HOUR_SECONDS * tokens_per_second(speed, outlook)), tokens_left // nodes)
    return min(rules.pay(tokens), workers_part // nodes)


def _claim(state: PoolState) -> Prospect:
    return Prospect(state, _CLAIMS[state])
