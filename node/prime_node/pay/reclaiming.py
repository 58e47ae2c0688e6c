"""Shows the orchestrator the work that it may have lost to a restore from a backup, so that it is still paid."""

from collections.abc import Sequence

import structlog

from prime_common.p2p.client import Link, Refused
from prime_common.protocol.base import Hash
from prime_common.protocol.messages import Gap, Reclaim, RefusalCode
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.runtime.retrying import Chore
from prime_node.state.ledger import Ledger

log = structlog.get_logger()


class Reclaimer:
    """A daemon that is stopped halfway begins again, which does no harm."""

    def __init__(self, link: Link, ledger: Ledger) -> None:
        self.sender = Chore("reclaim", self._send_next, 30)
        self._link, self._ledger = link, ledger
        self._gaps: Sequence[Gap] = ()
        self._left: list[Hash] | None = None  # None until the gaps' receipts are listed

    def take(self, gaps: Sequence[Gap]) -> None:
        """Every heartbeat's reply repeats the gaps, until the ledger notes that they are filled."""
        if not self._gaps and (new := [gap for gap in gaps if gap.until > self._ledger.filled_until()]):
            self._gaps = new
            self.sender.wake()

    def _send_next(self) -> float:
        """Newest first: that work may lack a verdict, and then it needs weights that will be pruned."""
        if not (gaps := self._gaps):
            return 3600
        if self._left is None:
            times = self._ledger.receipt_times()
            self._left = [name for name, at in times if any(gap.since <= at <= gap.until for gap in gaps)]
        if self._left:
            self._send(self._left[-1])
            self._left.pop()
        else:
            self._ledger.set_filled_until(max(gap.until for gap in gaps))
            self._left, self._gaps = None, ()
        return 0

    def _send(self, name: Hash) -> None:
        submission, receipt = self._ledger.submission(name), self._ledger.receipt(name)
        result = self._ledger.result(name)
        judged = result and result.outcome is not Outcome.ACCEPT and result.reason != Reason.UNCHECKED
        if not submission or not receipt or judged:
            return
        verdicts = result.verdicts[: Reclaim.MAX_VERDICTS] if result else ()
        try:
            self._link.call(Reclaim(submission=submission, receipt=receipt, verdicts=verdicts))
        except Refused as refused:
            if refused.code not in (RefusalCode.INVALID, RefusalCode.TOO_LARGE):
                raise
            log.warning("the orchestrator does not take lost work back", submission=name, cause=str(refused))
