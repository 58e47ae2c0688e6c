"""Checks every root of a pool. Roots never expire and draw on one balance, so one false root endangers all pay."""

import time

import structlog
from pydantic import Field

from prime_common.errors import PrimeError, TooNew
from prime_common.protocol.base import Amount, Count, Document, Hash
from prime_common.runtime.files import write_atomically
from prime_common.shardcast import Unavailable
from prime_contracts.claims import read_leaves
from prime_contracts.client import Chain
from prime_contracts.records import Epoch, Pool
from prime_contracts.units import format_tokens
from prime_node.state.folder import StateFolder
from prime_node.state.ledger import Ledger

log = structlog.get_logger()

EPOCHS_AT_ONCE = 64
MAX_OWNERS = 250_000
_MARKS_KEPT = 16
_LONGEST_PATIENCE_SECONDS = 600
_Mark = tuple[Hash, Hash, Amount, Count]


class CheckedRoots(Document):
    """Only a cache: without it, the check starts again at the first epoch."""

    pool: str = ""
    epochs: Count = 0
    marks: tuple[_Mark, ...] = ()  # of the last epochs, to notice a reorganisation
    highest: dict[str, Amount] = Field(default_factory=dict)  # by owner: the most that any root lets it claim


class FalseRoot(PrimeError):
    """A root on chain may pay out what is owed to others."""


class RootAudit:
    """Reads each pay roll once, and keeps one figure for each owner."""

    def __init__(self, chain: Chain, state: StateFolder) -> None:
        self._chain, self._path = chain, state.roots_path
        self.checked = CheckedRoots()
        try:
            self.checked = CheckedRoots.decode(self._path.read_bytes(), str(self._path))
        except (OSError, PrimeError) as error:
            if not isinstance(error, FileNotFoundError):
                log.warning("the pool's roots will be checked again", cause=str(error))

    def advance(self, pool: Pool) -> bool:
        """Checks the next epochs. True once none is left. Raises FalseRoot, or why a pay roll cannot be read."""
        if pool.steward:  # it builds every root, and settles the sum of each owner's highest leaf
            return True
        name = f"{self._chain.deployment.chain_id}/{self._chain.deployment.rewards}/{pool.id}"
        checked = self.checked if self.checked.pool == name else CheckedRoots(pool=name)
        kept = len(checked.marks)
        page = self._chain.epochs(pool.id, checked.epochs - kept, kept + EPOCHS_AT_ONCE)
        seen = tuple(map(_mark, page[:kept]))
        # An RPC node that lags lacks the last few epochs. That is no reason to start again, unless one was false.
        lags = seen and seen == checked.marks[: len(seen)] and _excess(checked) <= 0
        if seen != checked.marks and not lags:
            self.checked = CheckedRoots(pool=name)
            return self.advance(pool)
        self.checked = checked
        if fresh := page[kept:]:
            self._take(pool, fresh)
        if len(fresh) == EPOCHS_AT_ONCE:
            return False
        if (excess := _excess(self.checked)) > 0:
            raise FalseRoot(
                f"The roots of pool {pool.id} together let owners claim {format_tokens(excess)} SWARM more than it "
                "has settled, so whoever claims last is not paid."
            )
        return True

    def finish(self, pool: Pool) -> None:
        while not self.advance(pool):
            log.info("checking the pool's roots", epochs=self.checked.epochs)

    def _take(self, pool: Pool, epochs: list[Epoch]) -> None:
        """What was checked before a fault is kept."""
        highest, marks = dict(self.checked.highest), []
        try:
            for epoch in epochs:
                try:
                    leaves = read_leaves(pool, epoch).leaves
                except (Unavailable, TooNew):
                    raise
                except PrimeError as error:
                    raise FalseRoot(str(error)) from None
                risen = {
                    owner: leaf.cumulative
                    for leaf in leaves
                    if leaf.cumulative > highest.get(owner := leaf.owner.lower(), 0)
                }
                if len(highest) + len(risen.keys() - highest.keys()) > MAX_OWNERS:
                    raise FalseRoot(f"The pool's roots name over {MAX_OWNERS:,} owners, which is too many to check.")
                highest |= risen
                marks.append(_mark(epoch))
        finally:
            if marks:
                last = (*self.checked.marks, *marks)[-_MARKS_KEPT:]
                changes = {"epochs": self.checked.epochs + len(marks), "marks": last, "highest": highest}
                self.checked = self.checked.model_copy(update=changes)
                self._save()

    def _save(self) -> None:
        try:
            write_atomically(self._path, self.checked.encode())
        except OSError as error:
            log.warning("cannot save which roots were checked", cause=error.strerror)


class RootCheck:
    """The daemon's use of the audit. A relay may be down for a while, but roots must not stay unchecked."""

    def __init__(self, audit: RootAudit, ledger: Ledger) -> None:
        self.complaint: str | None = ledger.note("root_complaint")
        self._audit, self._ledger = audit, ledger
        self._behind_since: float | None = None

    def run(self, pool: Pool, grace_seconds: float) -> bool:
        """True if more epochs can be checked at once. If the chain cannot be read, the last complaint stands."""
        now, done, missing = time.monotonic(), False, None
        try:
            done = self._audit.advance(pool)
        except FalseRoot as error:
            self._complain(f"Claim your pay now (prime-worker claim --wallet FILE), and leave. {error}")
            return False
        except (Unavailable, TooNew) as error:
            missing = error
        if done:
            self._behind_since = None
            self._complain(None)
        elif self._behind_since is None:
            self._behind_since = now
        elif now - self._behind_since > min(grace_seconds, _LONGEST_PATIENCE_SECONDS) and not self.complaint:
            self._complain(
                "Claim your pay now (prime-worker claim --wallet FILE). The node works again once it has checked the "
                f"root of epoch {self._audit.checked.epochs + 1} and those after it. {missing or ''}".strip()
            )
        return not done and not missing

    def _complain(self, complaint: str | None) -> None:
        if complaint != self.complaint:
            self.complaint = complaint
            log.warning("unsafe roots" if complaint else "the pool's roots are sound", detail=complaint)
            self._ledger.set_note("root_complaint", complaint)


def _mark(epoch: Epoch) -> _Mark:
    return epoch.root, epoch.leaves_hash, epoch.total, epoch.settled_at


def _excess(checked: CheckedRoots) -> int:
    """An owner can take its highest leaf, whichever root has it. So a leaf that falls or vanishes frees nothing."""
    return sum(checked.highest.values()) - checked.marks[-1][2] if checked.marks else 0
