"""Decides when a run is over: every party has met its fate, and nothing more is owed."""

import time

from prime_common.errors import PrimeError
from prime_contracts.errors import ChainUnavailable
from prime_contracts.records import CaseStatus, Node
from prime_devnet.chain import advance_time
from prime_devnet.layout import SILENCE_BORNE_SECONDS, Layout
from prime_devnet.view import View
from prime_devnet.watching import Watch, is_cut_off

_LONGEST_REAL_WAIT_SECONDS = 120  # for a case's deadline; the chain's clock is moved past a longer one
_STALL_SECONDS = 900
_IMPASSE_SECONDS = 15
_SLACK_SECONDS = 30


class Stalled(PrimeError):
    """Nothing has happened for a long time, and nobody has said why."""


class Referee:
    def __init__(self, layout: Layout, watch: Watch, view: View, lease_seconds: int) -> None:
        self.impasse: str | None = None  # why the last steps cannot be made
        self.stopped: dict[str, str] = {}  # read once, so that a decision and its report agree
        self._layout, self._watch, self._view, self._lease_seconds = layout, watch, view, lease_seconds
        self._progress, self._moved_at = "", time.monotonic()

    def note_progress(self) -> None:
        watch = self._watch
        if (latest := repr((watch.status, [node.accepted for node in watch.nodes]))) != self._progress:
            self._progress, self._moved_at = latest, time.monotonic()
        elif self._still_seconds() > _STALL_SECONDS:
            self._ask_workers()
            logs = self._layout.folder / "logs"
            raise Stalled(f"The run has not moved for {_STALL_SECONDS // 60} minutes. The logs are in {logs}.")

    def is_over(self, trainer_exited: bool) -> bool:
        if (status := self._watch.status) is None:
            return False
        finished = status.state == "finished"
        if not (trainer_exited if finished else self._may_be_stuck()):
            return False
        self._ask_workers()
        self.impasse = None if finished else "Every honest worker has stopped or is cut off."
        if not finished and self._has_honest_help():
            return False
        return not self._awaits_reaction() and self._is_settled()

    def _still_seconds(self) -> float:
        return time.monotonic() - self._moved_at

    def _ask_workers(self) -> None:
        self.stopped = {name: why for name in self._layout.workers if (why := self._layout.why_stopped(name))}

    def _may_be_stuck(self) -> bool:
        """Without a rogue, a worker stops only for a fault that may pass, such as a full disk."""
        status = self._watch.status
        assert status
        evaluating = status.stop_reason or (status.policy_version or 0) >= status.steps
        return bool(self._layout.plan.rogue) and not evaluating and self._still_seconds() > _IMPASSE_SECONDS

    def _has_honest_help(self) -> bool:
        layout = self._layout
        cut_off = {layout.names.get(node.owner) for node in self._watch.nodes if is_cut_off(node, _STALL_SECONDS)}
        return any(not (cheat or name in cut_off or name in self.stopped) for name, cheat in layout.workers.items())

    def _awaits_reaction(self) -> bool:
        """A short run can end before a sitter's first lease does, or before a worker misses its pay."""
        layout, waited_seconds = self._layout, self._still_seconds() - _SLACK_SECONDS
        for node in self._watch.nodes:
            if (name := layout.names.get(node.owner)) is None:
                continue
            if layout.workers[name] == "sitter" and not node.submitted and waited_seconds < self._lease_seconds:
                return True
            robbed = not layout.pays and not layout.workers[name] and node.submitted
            if robbed and waited_seconds < SILENCE_BORNE_SECONDS and name not in self.stopped:
                return True
        return False

    def _is_settled(self) -> bool:
        watch, status = self._watch, self._watch.status
        assert status
        if status.queue or status.leases_coming or (self._layout.pays and status.unsettled + status.unsettled_replays):
            return False
        if any(node.submitted > node.accepted + node.rejected + node.fraud for node in watch.nodes):
            return False  # it came in after the status was read
        try:
            cases = watch.chain.open_cases(status.pool_id)
            ahead_seconds = max((case.deadline for case in cases), default=0) - watch.chain.time()
            # Moving time sooner would put an accusation that is still on its way past the age limit on evidence.
            all_opened = all(node.open_case or not node.may_work for node in self._accused())
            if ahead_seconds > _LONGEST_REAL_WAIT_SECONDS and all_opened:
                waiting_for = "appeal" if cases[0].status is CaseStatus.OPEN else "ruling"
                self._view.say(f"Moving the chain's clock past the {waiting_for} window")
                advance_time(self._layout.rpc_url, ahead_seconds + 1)
        except ChainUnavailable:
            return False
        # The breaker holds accusations for the operator, and a devnet has none to ask.
        return not cases and (status.held_nodes > 0 or not status.accusations)

    def _accused(self) -> list[Node]:
        return [found for node in self._watch.nodes if node.fraud and (found := self._watch.chain.node(node.address))]
