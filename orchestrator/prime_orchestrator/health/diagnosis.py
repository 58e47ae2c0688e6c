"""The one answer to "is the run moving, and if not, why?". It reads nothing but the facts that it is given.

Work flows from leases, through the queue, to the trainer. A cause `stops` the run once no work is left past it.
"""

from collections import defaultdict
from collections.abc import Iterator
from enum import StrEnum

from prime_common.protocol.messages import Cause, Health
from prime_contracts.records import PoolStatus
from prime_contracts.units import format_time
from prime_orchestrator.health.facts import Books, Facts, FailingDuty
from prime_orchestrator.store.origin import Holdup


class RunState(StrEnum):
    STARTING = "starting"
    TRAINING = "training"
    BLOCKED = "blocked"
    STALLED = "stalled"
    PAUSED = "paused"
    DRAINING = "draining"
    HALTED = "halted"
    ENDING = "ending"
    CLOSED = "closed"
    FINISHED = "finished"
    UNKNOWN = "unknown"


class Code(StrEnum):
    DATABASE_UNREADABLE = "database-unreadable"
    CHAIN_UNREADABLE = "chain-unreadable"
    DUTY_FAILING = "duty-failing"
    POOL_CLOSED = "pool-closed"
    NEXT_RUN_OPEN = "next-run-open"
    POOL_PAUSED = "pool-paused"
    OPERATOR_PAUSED = "operator-paused"
    REWARD_FAILED = "reward-failed"
    STOPPED_EARLY = "stopped-early"
    NO_POLICY = "no-policy"
    WEIGHTS_MISSING = "weights-missing"
    NO_VALIDATORS = "no-validators"
    CHECKS_RETURNED = "checks-returned"
    WORK_STRANDED = "work-stranded"
    ESCROW_EMPTY = "escrow-empty"
    NO_NODES = "no-nodes"
    WAITING_FOR_TRAINER = "waiting-for-trainer"
    WAITING_FOR_VERDICTS = "waiting-for-verdicts"
    WAITING_FOR_ENVIRONMENT = "waiting-for-environment"
    WAITING_FOR_WORK = "waiting-for-work"


_SUMMARIES = {
    RunState.STARTING: "The run is starting.",
    RunState.TRAINING: "The run is training.",
    RunState.BLOCKED: "The run is blocked.",
    RunState.STALLED: "The run has stalled.",
    RunState.PAUSED: "The run is paused.",
    RunState.DRAINING: "The run is draining.",
    RunState.HALTED: "The run is halted.",
    RunState.ENDING: "The run has made its last step, and the trainer has yet to evaluate the final model.",
    RunState.CLOSED: "The pool is closed, and the trainer has yet to write and evaluate the final model.",
    RunState.FINISHED: "The run is finished.",
    RunState.UNKNOWN: "The state of the run is unknown.",
}
_NO_LEASES = "No new work is leased. Leased work is still checked and paid."


def diagnose(facts: Facts) -> Health:
    faults = tuple(_faults(facts))
    duties = tuple(duty.name for duty in facts.failing_duties)
    if (books := facts.books) is None:
        unknown = _SUMMARIES[RunState.UNKNOWN]
        return Health(
            state=RunState.UNKNOWN, summary=unknown, causes=faults, ready=False, failing_duties=duties, time=facts.time
        )
    causes = [*faults, *_halts(facts, books), *_queue_causes(facts, books), *_lease_causes(facts, books)]
    blocked, stalled_since = any(cause.stops for cause in causes), _stalled_since(facts, books)
    if stalled_since is not None and not blocked:
        causes.append(_slowest_stage(facts, books))
    state, policy = _state(facts, books, blocked, stalled=stalled_since is not None), books.progress.policy
    return Health(
        state=state,
        summary=_SUMMARIES[state],
        causes=tuple(sorted(causes, key=lambda cause: not cause.stops)),
        ready=not faults,
        failing_duties=duties,
        policy_version=policy.version if policy else None,
        last_step_at=books.policy_at if policy and policy.version else None,
        stalled_since=stalled_since,
        nodes_online=books.nodes_online,
        validators_online=books.validators_online,
        verified_tokens_per_second=facts.verified_tokens_per_second,
        time=facts.time,
    )


def is_resting(mode: str, pool_status: PoolStatus) -> bool:
    """Whether the operator has stopped new leases. That is no stall."""
    return mode != "running" or pool_status is not PoolStatus.OPEN


def _state(facts: Facts, books: Books, blocked: bool, stalled: bool) -> RunState:
    progress = books.progress
    first_that_holds = (
        (progress.finished, RunState.FINISHED),
        (facts.pool_status is PoolStatus.CLOSED, RunState.CLOSED),
        (progress.ungraded, RunState.HALTED),
        (facts.mode == "draining" or facts.next_run, RunState.DRAINING),
        (is_resting(facts.mode, facts.pool_status), RunState.PAUSED),
        (stalled, RunState.STALLED),
        (progress.policy is None, RunState.STARTING),
        (blocked, RunState.BLOCKED),
        (not _needs_groups(facts, books) and not books.trainer_has_batch, RunState.ENDING),
    )
    return next((state for holds, state in first_that_holds if holds), RunState.TRAINING)


def _stalled_since(facts: Facts, books: Books) -> float | None:
    if books.progress.finished or facts.next_run or is_resting(facts.mode, facts.pool_status):
        return None
    since = max(books.policy_at or 0, facts.working_since)
    return books.announced_stall_since or (since if books.time - since > facts.stall_seconds else None)


def _needs_groups(facts: Facts, books: Books) -> bool:
    progress = books.progress
    return progress.policy is not None and not progress.stop_reason and progress.next_step <= facts.steps


def _trainer_waits(facts: Facts, books: Books) -> bool:
    return _needs_groups(facts, books) and not books.trainer_has_batch


def _has_run_dry(facts: Facts, books: Books) -> bool:
    """Nothing that is under way will reach the trainer."""
    checkable = books.validators_online and books.queue > books.returned + books.stranded
    return _trainer_waits(facts, books) and not (books.leases_coming or checkable)


def _faults(facts: Facts) -> Iterator[Cause]:
    """The orchestrator's own. Any of them makes it not ready."""
    if facts.books is None:
        text = f"The orchestrator cannot read its database: {facts.database_fault}."
        advice = "Check its server and its disk. If it is damaged, stop the orchestrator and restore a backup."
        yield Cause(code=Code.DATABASE_UNREADABLE, stops=True, text=text, advice=advice)
    if not facts.chain_readable:
        text = "The orchestrator cannot read the chain, and issues no leases. Stakes and cases may be out of date."
        stops = facts.books is not None and _has_run_dry(facts, facts.books)
        advice = "Check the RPC provider, or add another to rpc_urls."
        yield Cause(code=Code.CHAIN_UNREADABLE, stops=stops, text=text, advice=advice)
    by_fault: dict[str, list[FailingDuty]] = defaultdict(list)
    for duty in facts.failing_duties:
        by_fault[duty.fault].append(duty)
    for fault, duties in by_fault.items():
        names, since = ", ".join(duty.name for duty in duties), format_time(int(min(duty.since for duty in duties)))
        text = f"The orchestrator's background work ({names}) has been failing since {since}: {fault}."
        yield Cause(code=Code.DUTY_FAILING, stops=False, text=text, advice='Search its log for "chore_failed".')


def _halts(facts: Facts, books: Books) -> Iterator[Cause]:
    """What the operator, the trainer or the run itself has stopped."""
    progress = books.progress
    if facts.pool_status is PoolStatus.CLOSED:
        yield Cause(code=Code.POOL_CLOSED, stops=True, text=f"The pool is closed on chain. {_NO_LEASES}")
    if facts.next_run:
        text = f"The pool has opened its run {facts.next_run}, which waits until this one is settled. {_NO_LEASES}"
        advice = "If you have not yet, start the orchestrator with that run's config. It then goes on by itself."
        yield Cause(code=Code.NEXT_RUN_OPEN, stops=True, text=text, advice=advice)
    if facts.pool_status is PoolStatus.PAUSED:
        text = f"The pool is paused on chain. {_NO_LEASES}"
        yield Cause(code=Code.POOL_PAUSED, stops=True, text=text, advice="To go on: prime-contracts pool resume")
    if facts.mode != "running":
        text = f"The operator {'has paused' if facts.mode == 'paused' else 'is draining'} the run. {_NO_LEASES}"
        yield Cause(code=Code.OPERATOR_PAUSED, stops=True, text=text, advice="To go on: prime-orchestrator resume")
    if progress.ungraded:
        text = f"The run's {progress.failed_part} failed. {_NO_LEASES}"
        yield Cause(code=Code.REWARD_FAILED, stops=True, text=text, advice=progress.stop_reason)
    elif progress.stop_reason:
        yield Cause(code=Code.STOPPED_EARLY, stops=False, text=progress.stop_reason)
    if facts.holdup:
        text = f"The origin lacks the trainer's newest weights: {facts.holdup}."
        stops = facts.holdup is not Holdup.COPYING or progress.policy is None
        advice = 'Search the trainer\'s log for "waiting for the orchestrator".'
        yield Cause(code=Code.WEIGHTS_MISSING, stops=stops, text=text, advice=advice)
    elif progress.policy is None:
        yield Cause(code=Code.NO_POLICY, stops=True, text="The trainer has not published the first policy yet.")


def _queue_causes(facts: Facts, books: Books) -> Iterator[Cause]:
    if books.queue and not books.validators_online:
        text = f"No validator is online. Submissions that wait for a verdict: {books.queue}."
        advice = "Bring a validator back, or admit another."
        yield Cause(code=Code.NO_VALIDATORS, stops=_trainer_waits(facts, books), text=text, advice=advice)
        return
    if books.returned:
        text = f"Validators cannot check {books.returned} of the {books.queue} submissions that wait."
        advice = 'Search the log for "check returned". The usual causes are memory, a relay and the sandbox.'
        yield Cause(code=Code.CHECKS_RETURNED, stops=_has_run_dry(facts, books), text=text, advice=advice)
    if books.stranded:
        text = f"Submissions that wait for a validator that is away: {books.stranded}."
        advice = "Bring it back, admit another, or ban it."
        yield Cause(code=Code.WORK_STRANDED, stops=_has_run_dry(facts, books), text=text, advice=advice)


def _lease_causes(facts: Facts, books: Books) -> Iterator[Cause]:
    if not _needs_groups(facts, books) or is_resting(facts.mode, facts.pool_status):
        return
    stops = _has_run_dry(facts, books)
    if books.out_of_escrow:
        text, advice = "The pool's escrow cannot cover another lease.", "Add to it: prime-contracts pool fund AMOUNT"
        yield Cause(code=Code.ESCROW_EMPTY, stops=stops, text=text, advice=advice)
    if (able := books.nodes_online - books.nodes_benched) < books.nodes_needed:
        if books.nodes_needed > 1:
            text = f"The run starts once {books.nodes_needed} nodes ask for work. Nodes online: {able}."
        elif books.nodes_benched:
            text = f"Every node online is kept from work by its record. Nodes online: {books.nodes_online}."
        else:
            text = "No node is online."
        yield Cause(code=Code.NO_NODES, stops=stops, text=text)


def _slowest_stage(facts: Facts, books: Books) -> Cause:
    """Where a stalled run waits, when no fault is known."""
    if not _trainer_waits(facts, books):
        advice = "Check that it runs, and read its log. If a step takes this long, raise stall_seconds."
        return Cause(code=Code.WAITING_FOR_TRAINER, stops=True, text="It is waiting for the trainer.", advice=advice)
    if books.environment_owes:
        text = "It is waiting for the environment to begin a group of episodes, or to answer a turn."
        advice = "If the environment is slow, raise [orchestrator] episode_threads."
        return Cause(code=Code.WAITING_FOR_ENVIRONMENT, stops=True, text=text, advice=advice)
    if books.queue:
        text = f"Submissions that wait for a verdict: {books.queue}. Validators online: {books.validators_online}."
        return Cause(code=Code.WAITING_FOR_VERDICTS, stops=True, text=text, advice="Read the validators' logs.")
    text = f"It is waiting for work. Nodes online: {books.nodes_online}. Leases under way: {books.leases_coming}."
    advice = "On a node, `prime-worker status` says what it waits for."
    return Cause(code=Code.WAITING_FOR_WORK, stops=True, text=text, advice=advice)
