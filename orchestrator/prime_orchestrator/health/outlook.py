"""What the pool tells a node that thinks of joining: whether it could earn now, and how much work there is."""

import math

from prime_common.protocol.messages import Health, Outlook
from prime_common.runtime.run import RunSettings
from prime_orchestrator.health.diagnosis import Code, RunState
from prime_orchestrator.health.facts import Books

MEMORY_SECONDS = 1800  # demand comes in bursts, one for each step

_RESTING = {RunState.STARTING: "starting", RunState.PAUSED: "paused", RunState.DRAINING: "paused"}
_MENDED_BY_A_NODE = (Code.NO_NODES, Code.WAITING_FOR_WORK)


class Outlooks:
    """Keeps running means of the pool's speed, and of the time in which it wanted more work than it had."""

    def __init__(self) -> None:
        self._last: Books | None = None
        self._seconds = self._tokens = self._unmet_seconds = 0.0

    def read(self, plan: RunSettings, books: Books | None, health: Health) -> Outlook:
        if books is None:
            return Outlook(state="stalled")
        if (last := self._last) and (seconds := books.time - last.time) > 0:
            kept = math.exp(-seconds / MEMORY_SECONDS)
            self._seconds = kept * self._seconds + seconds
            self._tokens = kept * self._tokens + max(books.accepted_tokens - last.accepted_tokens, 0)
            self._unmet_seconds = kept * self._unmet_seconds + seconds * (last.leases_wanted > 0)
        self._last, progress = books, books.progress
        over = progress.finished or (progress.stop_reason and not progress.ungraded)
        steps_left = 0 if over else max(plan.steps - progress.next_step + 1, 0)
        alone = books.leases_wanted > 0 and not (self._seconds and books.nodes_online)
        return Outlook(
            state=_state(books, health, steps_left),
            steps_left=steps_left,
            groups_per_step=plan.groups_per_step,
            nodes=books.nodes_online,
            validators=books.validators_online,
            tokens_per_second=self._tokens / (self._seconds or 1),
            unmet_share=1 if alone else min(self._unmet_seconds / (self._seconds or 1), 1),
        )


def _state(books: Books, health: Health, steps_left: int) -> str:
    if not steps_left or health.state == RunState.CLOSED:
        return "finished"
    if resting := _RESTING.get(RunState(health.state)):
        return resting
    first_that_holds = (
        (not books.validators_online, "no-validators"),
        (books.out_of_escrow and not books.leases_coming, "no-escrow"),
        (any(cause.stops and cause.code not in _MENDED_BY_A_NODE for cause in health.causes), "stalled"),
        (books.nodes_needed > books.nodes_online + 1, "starting"),
    )
    return next((state for holds, state in first_that_holds if holds), "training")
