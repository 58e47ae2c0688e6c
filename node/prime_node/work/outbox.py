"""From a finished group to the orchestrator's receipt, by way of the disk."""

import time
from collections.abc import Callable, Sequence

import structlog

from prime_common.p2p.client import Link, Refused
from prime_common.protocol.experts import ExpertFacts
from prime_common.protocol.group import Completion
from prime_common.protocol.messages import RefusalCode, Submit
from prime_common.protocol.payload import encode_payload
from prime_common.protocol.reasons import Reason
from prime_common.protocol.work import SignedAssignment, check_deadline, sign_submission
from prime_common.runtime.retrying import Chore
from prime_node import metrics
from prime_node.pool.membership import PoolMember
from prime_node.state.efforts import Fate
from prime_node.state.ledger import Ledger

log = structlog.get_logger()

_DRAIN_SECONDS = 15
# Makes the payload that the node signs. None sends nothing.
Packer = Callable[[SignedAssignment, Sequence[Completion], ExpertFacts | None], bytes | None]


def pack(_: SignedAssignment, completions: Sequence[Completion], experts: ExpertFacts | None) -> bytes:
    return encode_payload(completions, experts)


class Outbox:
    def __init__(
        self, member: PoolMember, link: Link, ledger: Ledger, packer: Packer, on_stored: Callable[[], None]
    ) -> None:
        self.sender = Chore("send", self._send_next, 10)
        self._key, self._domain, self._standing = member.key, member.chain.domain, member.standing
        self._runs, self._skew_seconds = member.runs, member.parameters.clock_skew
        self._link, self._ledger, self._packer, self._on_stored = link, ledger, packer, on_stored

    def put(self, lease: SignedAssignment, group: Sequence[Completion]) -> bool:
        """Signs the group and stores it for sending. False if the packer holds it back."""
        rules = self._runs.named(self._standing.pool, lease.assignment.rules_hash) if group[0].routes else None
        if (payload := self._packer(lease, group, rules.model.experts if rules else None)) is None:
            return False
        submission = sign_submission(self._key, self._domain, lease, payload)
        self._ledger.add(submission.hash(self._domain), submission, sum(len(one.tokens) for one in group))
        self.sender.wake()
        self._on_stored()
        return True

    def _send_next(self) -> float:
        """Sends the oldest submission, and returns the seconds until the next. Raises if it must be sent again."""
        metrics.OUTBOX.set(self, len(self._ledger.outbox()))
        if (submission := self._ledger.next_unsent()) is None:
            return 60
        name = submission.hash(self._domain)
        try:
            receipt = self._link.call(Submit(submission=submission)).receipt
        except Refused as refused:
            if refused.code not in (RefusalCode.INVALID, RefusalCode.TOO_LARGE):
                raise
            log.warning("submission refused", submission=name, cause=str(refused))
            self._ledger.give_up(name, Fate.WITHHELD, "refused")
            self._ledger.mark_sent(name, None)
            return 0
        # The receipt is the node's proof that it was on time, so only a valid one is kept.
        pool = self._standing.pool  # its key may have been replaced since the reply
        keys = (pool.orchestrator, *(key.address for key in pool.former_keys))
        valid = receipt.submission_hash == name and receipt.signer(self._domain) in keys
        if not valid:
            log.warning("the orchestrator's receipt is not valid", submission=name)
        # The orchestrator dates its own receipts, so this machine's clock must not contradict one.
        elif check_deadline(submission.assignment, min(receipt.received_at, int(time.time()) + self._skew_seconds)):
            self._ledger.give_up(name, Fate.EXCUSED, Reason.LATE)
        self._ledger.mark_sent(name, receipt if valid else None)
        metrics.SUBMISSIONS.inc()
        return 0

    def drain(self) -> None:
        """What cannot be sent now stays for the next start."""
        until = time.monotonic() + _DRAIN_SECONDS
        while (unsent := self._ledger.outbox()) and not self.sender.fault and time.monotonic() < until:
            time.sleep(0.05)
        if unsent:
            log.warning("submissions wait for the next start", count=len(unsent))
