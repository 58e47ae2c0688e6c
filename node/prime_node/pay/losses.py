"""Pauses the node while too much of its recent work is unpaid, and tries the pool again with a few groups."""

import json
from collections import Counter
from collections.abc import Sequence

import structlog

from prime_common.protocol.base import Count, Document
from prime_contracts.units import format_time
from prime_node.state.efforts import Effort, Fate
from prime_node.state.ledger import KEPT_EFFORTS, Ledger

log = structlog.get_logger()

TRIAL_GROUPS = 4
_TRIAL_ACCEPTS = 3
_SUDDEN_GROUPS = 16
_MOST_GROUPS = 4096
_LEAST_LOSSES = 4  # fewer are bad luck
_WITHHELD_SHARE = 0.1
_LONGEST_WAIT_SECONDS = 86_400
_GRACES_TO_FORGIVE = 100  # or a pool could pay for a few groups between long spells of paying nothing


class Pause(Document):
    complaint: str | None = None  # it stands until a trial is passed
    retry_at: float | None = None
    on_trial: bool = False
    since: float = 0  # the last trial's start. Earlier losses no longer count.
    count: Count = 0  # pauses since the last long run of paid work


def saved_pause(ledger: Ledger) -> Pause:
    return Pause.decode(json.dumps(ledger.note("pause") or {}), "The node's saved pause")


class LossCheck:
    """It reads only the ledger, so it works while the chain, the relays or the heartbeat are down."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._pause = saved_pause(ledger)
        if self._pause.retry_at is not None:  # whoever restarts a paused node may have mended it
            self._pause = self._pause.model_copy(update={"retry_at": 0})

    def allowance(self) -> int | None:
        """How many more groups the node may make. None if there is no limit."""
        pause = self._pause
        if pause.retry_at is not None:
            return 0
        return max(TRIAL_GROUPS - self._ledger.made_since(pause.since), 0) if pause.on_trial else None

    @property
    def complaint(self) -> str | None:
        return self._pause.complaint

    def run(self, now: float, grace_seconds: float) -> None:
        """A group with no verdict after `grace_seconds` counts as unpaid."""
        before, pause = self._pause, self._next(self._pause, now, grace_seconds)
        if pause != before:
            self._pause = pause
            if pause.complaint != before.complaint:
                log.warning("unpaid work" if pause.complaint else "work is accepted again", detail=pause.complaint)
            self._ledger.set_note("pause", pause.model_dump(mode="json"))

    def _next(self, pause: Pause, now: float, grace_seconds: float) -> Pause:
        known = self._known(pause.since, now, grace_seconds)
        if pause.on_trial:
            tried = [one for one in known if one.made_at >= pause.since]
            if len(tried) - len(lost := _lost(tried)) >= _TRIAL_ACCEPTS:
                return Pause(since=pause.since, count=pause.count)
            fault = _describe(tried) if len(lost) > TRIAL_GROUPS - _TRIAL_ACCEPTS else None
        else:
            fault = find_losses(known, now, grace_seconds)

        if fault is None:
            if pause.on_trial:
                return pause.model_copy(update={"retry_at": None})
            forgiven = now - pause.since > _GRACES_TO_FORGIVE * grace_seconds
            return Pause(since=pause.since, count=0 if forgiven else pause.count)
        if pause.retry_at is None:
            # A node that was off has rested already.
            resting_since = min(now, max(one.made_at for one in known) + grace_seconds)
            retry_at = resting_since + min(grace_seconds / 4 * 2 ** min(pause.count, 32), _LONGEST_WAIT_SECONDS)
            complaint = (
                f"{fault} The node pauses, and tries {TRIAL_GROUPS} groups from {format_time(int(retry_at))} "
                "or when it is restarted."
            )
            return pause.model_copy(update={"complaint": complaint, "retry_at": retry_at, "count": pause.count + 1})
        if now < pause.retry_at:
            return pause
        complaint = f"{fault} The node is trying {TRIAL_GROUPS} groups, and works on if {_TRIAL_ACCEPTS} are accepted."
        return Pause(complaint=complaint, on_trial=True, since=now, count=pause.count)

    def _known(self, since: float, now: float, grace_seconds: float) -> list[Effort]:
        """The groups that are decided or overdue, in the order in which that happened."""
        overdue = [
            one._replace(dated_at=one.made_at + grace_seconds, cause="no verdict")
            for one in self._ledger.undecided(since, now - grace_seconds, _MOST_GROUPS)
        ]
        return sorted([*self._ledger.decided(since, _MOST_GROUPS), *overdue], key=lambda one: one.dated_at)


def find_losses(known: Sequence[Effort], now: float, grace_seconds: float) -> str | None:
    """Why the node should pause, given its decided and overdue groups, oldest first."""
    # The short view notices a sudden change, and the long one losses that come between many accepts.
    of_late = sum(one.dated_at >= now - grace_seconds for one in known)
    short, long = known[-_SUDDEN_GROUPS:], known[-max(of_late, KEPT_EFFORTS) :]
    withheld = [one for one in _lost(long) if one.fate is not Fate.EXCUSED]
    for view, lost, share in ((short, _lost(short), 0.5), (long, _lost(long), 0.5), (long, withheld, _WITHHELD_SHARE)):
        # An accept that is taken back is no new work. Else a pool could take back every one, and show half as paid.
        made = [one for one in view if not one.taken_back]
        # By tokens, or a pool could refuse only the longest groups.
        if len(lost) >= _LEAST_LOSSES and _tokens(lost) > share * _tokens(made):
            return _describe(view)
    # A slow node, or one that is given few leases, may never make enough groups for a share to show.
    last_paid = max((one.made_at for one in known if one.fate is Fate.ACCEPTED), default=0)
    stalled = [one for one in known if last_paid < one.made_at <= now - grace_seconds]
    return _describe(stalled) if len(stalled) > 1 or any(one.fate is Fate.PENDING for one in stalled) else None


def _lost(efforts: Sequence[Effort]) -> list[Effort]:
    return [one for one in efforts if one.fate is not Fate.ACCEPTED]


def _tokens(efforts: Sequence[Effort]) -> int:
    return sum(one.tokens for one in efforts)


def _describe(view: Sequence[Effort]) -> str:
    lost = _lost(view)
    causes = ", ".join(f"{count} {cause}" for cause, count in Counter(one.cause for one in lost).most_common(3))
    owed = sum(one.fate is not Fate.EXCUSED for one in lost)
    debt = f" For {owed} of them, no bonded validator's verdict shows a fault." if owed else ""
    return f"This node was not paid for {len(lost)} of its last {len(view)} groups ({causes}).{debt}"
