"""Posts notices to the operator's URLs. They wait in the database, so a restart neither loses nor remakes them."""

from collections.abc import Callable, Sequence
from typing import Literal

import httpx
import structlog
from pydantic import SecretStr
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from prime_common.protocol.base import Address, Amount, Count, Document, Hash
from prime_common.protocol.messages import Dispute, HeldNode
from prime_common.protocol.signing import hash_bytes
from prime_common.runtime.metrics import counter_by
from prime_contracts.rpc.urls import is_loopback
from prime_orchestrator.store.database import Database
from prime_orchestrator.store.tables import NoticeRow

log = structlog.get_logger()

MAX_WAITING = 1000  # for each URL
KEEP_SECONDS = 86400
MAX_ATTEMPTS = 12
_FIRST_RETRY_SECONDS = 5  # it doubles, so the last attempt comes after about three hours
_REQUEST_SECONDS = 10
_PER_ROUND = 20
_NOTICES = counter_by("prime_orchestrator_webhooks", "Webhook notices.", "event", ("sent", "failed", "dropped"))

Event = Literal[
    "case.opened", "case.appealed", "case.ended", "run.stalled", "run.recovered",
    "accusations.held", "accusations.expired", "validators.disputing",
]  # fmt: skip


class CaseFacts(Document):
    id: Count
    node: Address
    status: str
    deadline: Count
    penalty: Amount
    submission_hash: Hash


class StallFacts(Document):
    since: Count
    policy_version: Count | None = None


class Notice(Document):
    """It holds no text that a peer wrote, so no peer can put a link or a mention in the operator's chat."""

    format: Literal[1] = 1
    id: str  # the same on a repeat
    event: Event
    time: Count
    chain_id: Count
    pool_id: Count
    text: str  # the field that Slack and Mattermost show
    content: str  # the same, for Discord
    case: CaseFacts | None = None
    stall: StallFacts | None = None
    held: tuple[HeldNode, ...] | None = None
    dispute: Dispute | None = None


class Webhooks:
    def __init__(self, database: Database, urls: Sequence[SecretStr], clock: Callable[[], float]) -> None:
        self._database = database
        self._clock = clock
        self._urls = {hash_bytes(url.get_secret_value().encode()): url for url in urls}

    def __bool__(self) -> bool:
        return bool(self._urls)

    def add(self, db: Session, notice: Notice) -> None:
        """Call it in the transaction that records the event as announced."""
        db.add_all(NoticeRow(hook=hook, made_at=self._clock(), document=notice.encode()) for hook in self._urls)

    def call_webhooks(self) -> None:
        """Each URL gets its notices in order. One that is down holds up no other for longer than a request."""
        with self._database.transaction() as db:
            self._trim(db)
        for number, (hook, url) in enumerate(self._urls.items(), 1):
            for _ in range(_PER_ROUND):
                if not self._send_next(number, hook, url):
                    break

    def _trim(self, db: Session) -> None:
        rows = db.execute(select(NoticeRow.sequence, NoticeRow.hook, NoticeRow.made_at, NoticeRow.attempts)).all()
        room, cutoff = dict.fromkeys(self._urls, MAX_WAITING), self._clock() - KEEP_SECONDS
        dropped = []
        for sequence, hook, made_at, attempts in sorted(rows, reverse=True):
            if room.get(hook) and made_at > cutoff and attempts < MAX_ATTEMPTS:
                room[hook] -= 1
            else:
                dropped.append(sequence)
        if dropped:
            db.execute(delete(NoticeRow).where(NoticeRow.sequence.in_(dropped)))
            _NOTICES.labels("dropped").inc(len(dropped))
            log.error("webhook notices dropped", count=len(dropped))

    def _send_next(self, number: int, hook: Hash, url: SecretStr) -> bool:
        with self._database.transaction() as db:
            row = db.scalar(select(NoticeRow).where(NoticeRow.hook == hook).order_by(NoticeRow.sequence).limit(1))
            if row is None or self._clock() < row.not_before:
                return False
            # Before the call, so that a process that keeps crashing does not repeat it for ever.
            row.not_before = self._clock() + _FIRST_RETRY_SECONDS * 2**row.attempts
            row.attempts += 1
        if cause := _post(url.get_secret_value(), row.document):
            _NOTICES.labels("failed").inc()
            log.warning("webhook failed", url_number=number, attempt=row.attempts, cause=cause)
            return False
        _NOTICES.labels("sent").inc()
        with self._database.transaction() as db:
            db.execute(delete(NoticeRow).where(NoticeRow.sequence == row.sequence))
        return True


def _post(url: str, body: bytes) -> str:
    """What went wrong, in words that hold no part of the URL. It follows no redirect, and reads no reply."""
    headers, local = {"content-type": "application/json"}, is_loopback(url)
    plain = local and url.startswith("http:")
    try:
        with httpx.stream(
            "POST", url, content=body, headers=headers, timeout=_REQUEST_SECONDS, trust_env=not local, verify=not plain
        ) as response:
            return "" if response.is_success else f"HTTP {response.status_code}"
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        return type(error).__name__
