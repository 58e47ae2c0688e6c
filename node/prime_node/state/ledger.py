"""The node's own records: its submissions (outbox first, then evidence) and the results that it was sent."""

import json
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from prime_common.errors import PrimeError
from prime_common.protocol.base import Hash
from prime_common.protocol.messages import Result
from prime_common.protocol.work import Receipt, Submission
from prime_node.state.efforts import Effort, Fate

KEPT_EFFORTS = 64  # pruning leaves at least this many decided groups
_FORMAT = 3
_EFFORTS = "SELECT made_at, dated_at, tokens, fate, cause FROM efforts"
_REVOKED = "outcome != 'accept' AND owed != '0'"
_RECORDS = {"submissions": "hash", "results": "submission_hash", "efforts": "submission_hash"}
# A group's run sets its price, and is kept until the last record of that group goes.
_FORGET_RUNS = "".join(
    f"CREATE TRIGGER IF NOT EXISTS {table}_gone AFTER DELETE ON {table} BEGIN "
    f"DELETE FROM group_runs WHERE submission_hash = OLD.{key}"
    + "".join(f" AND NOT EXISTS (SELECT 1 FROM {other} WHERE {name} = OLD.{key})" for other, name in _RECORDS.items())
    + "; END;"
    for table, key in _RECORDS.items()
)
# Amounts are text, because SQLite's integers end at 2**63. The same script brings every earlier format up to date.
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS submissions (
    hash TEXT PRIMARY KEY, assignment_hash TEXT NOT NULL UNIQUE, issued_at INTEGER NOT NULL,
    unsent INTEGER NOT NULL, receipt BLOB, body BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS outbox ON submissions (issued_at) WHERE unsent;
CREATE INDEX IF NOT EXISTS submissions_by_age ON submissions (issued_at);
CREATE TABLE IF NOT EXISTS results (
    submission_hash TEXT PRIMARY KEY, seen_at REAL NOT NULL, outcome TEXT NOT NULL, owed TEXT NOT NULL,
    body BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS results_by_age ON results (seen_at);
CREATE INDEX IF NOT EXISTS revoked ON results (seen_at) WHERE {_REVOKED};
CREATE TABLE IF NOT EXISTS efforts (
    submission_hash TEXT PRIMARY KEY, made_at REAL NOT NULL, dated_at REAL NOT NULL, tokens INTEGER NOT NULL,
    fate TEXT NOT NULL, cause TEXT NOT NULL
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS efforts_by_age ON efforts (dated_at);
CREATE TABLE IF NOT EXISTS group_runs (submission_hash TEXT PRIMARY KEY, rules_hash TEXT NOT NULL) WITHOUT ROWID;
{_FORGET_RUNS}
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);
PRAGMA user_version = {_FORMAT};
COMMIT;
"""


@dataclass(frozen=True)
class Totals:
    """Over the node's whole life: pruning leaves them alone."""

    submitted: int = 0
    accept: int = 0
    reject: int = 0
    fraud: int = 0
    owed: int = 0
    sequence: int = 0


class Ledger:
    """Thread-safe, and readable by another process while the daemon runs. A change is on disk when its call returns."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.RLock()
        with self._guard():
            self._db = sqlite3.connect(path, timeout=30, check_same_thread=False)
            found = self._db.execute("PRAGMA user_version").fetchone()[0]
            if found > _FORMAT:
                raise PrimeError(f"{path} was written by a newer release. Upgrade prime-swarm.")
            if found < _FORMAT:
                with FileLock(f"{path}.lock"):  # two that switch to WAL at once fail, whatever their timeout
                    self._db.executescript(_SCHEMA)
            self._db.executescript("PRAGMA wal_autocheckpoint = 64; PRAGMA journal_size_limit = 262144;")

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def add(self, submission_hash: Hash, submission: Submission, tokens: int) -> None:
        assignment, now = submission.assignment, time.time()
        with self._transaction() as db:
            row = (submission_hash, assignment.hash(), assignment.issued_at, submission.encode())
            db.execute("INSERT INTO submissions VALUES (?, ?, ?, 1, NULL, ?)", row)
            self._put_effort(submission_hash, Effort(now, now, tokens, Fate.PENDING))
            if assignment.rules_hash:
                db.execute("INSERT OR REPLACE INTO group_runs VALUES (?, ?)", (submission_hash, assignment.rules_hash))
            self._count(submitted=1)

    def run_of(self, submission_hash: Hash) -> Hash | None:
        """The rules hash in the group's lease. None in a pool with one run, and once nothing else of it is kept."""
        rows = self._rows("SELECT rules_hash FROM group_runs WHERE submission_hash = ?", submission_hash)
        return str(rows[0][0]) if rows else None

    def has_answered(self, assignment_hash: Hash) -> bool:
        return bool(self._rows("SELECT 1 FROM submissions WHERE assignment_hash = ?", assignment_hash))

    def outbox(self) -> list[Hash]:
        """The assignment hashes of the work that the orchestrator has not acknowledged."""
        return [row[0] for row in self._rows("SELECT assignment_hash FROM submissions WHERE unsent")]

    def next_unsent(self) -> Submission | None:
        rows = self._rows("SELECT body FROM submissions WHERE unsent ORDER BY issued_at LIMIT 1")
        return Submission.decode(rows[0][0], str(self._path)) if rows else None

    def mark_sent(self, submission_hash: Hash, receipt: Receipt | None) -> None:
        """The submission is kept, even without a receipt: whoever received it can use it in an accusation."""
        with self._transaction() as db:
            row = (receipt.encode() if receipt else None, submission_hash)
            db.execute("UPDATE submissions SET unsent = 0, receipt = ? WHERE hash = ?", row)

    def submission(self, submission_hash: Hash) -> Submission | None:
        rows = self._rows("SELECT body FROM submissions WHERE hash = ?", submission_hash)
        return Submission.decode(rows[0][0], str(self._path)) if rows else None

    def receipt(self, submission_hash: Hash) -> Receipt | None:
        rows = self._rows("SELECT receipt FROM submissions WHERE hash = ? AND receipt IS NOT NULL", submission_hash)
        return Receipt.decode(rows[0][0], str(self._path)) if rows else None

    def receipt_times(self) -> list[tuple[Hash, int]]:
        """Oldest first."""
        moment = "json_extract(CAST(receipt AS TEXT), '$.received_at')"
        return self._rows(f"SELECT hash, {moment} FROM submissions WHERE receipt IS NOT NULL ORDER BY 2")

    def filled_until(self) -> float:
        """The end of the last gap in the orchestrator's records whose work the node has shown it."""
        moment = float(self.note("filled_until") or 0)
        return moment if moment < time.time() + 86_400 else 0  # a date from a wrong clock must not hide later gaps

    def set_filled_until(self, moment: float) -> None:
        self.set_note("filled_until", moment)

    def result(self, submission_hash: Hash) -> Result | None:
        rows = self._rows("SELECT body FROM results WHERE submission_hash = ?", submission_hash)
        return Result.decode(rows[0][0], str(self._path)) if rows else None

    def record(self, result: Result, owed: int, now: float) -> None:
        """Replaces an earlier result on the same submission. If pay is still owed, the first date and verdicts stay."""
        with self._transaction() as db:
            query = "SELECT seen_at, outcome, owed, body FROM results WHERE submission_hash = ?"
            for seen_at, outcome, amount, body in self._rows(query, result.submission_hash):
                self._count(**{outcome: -1}, owed=-int(amount))
                if owed and int(amount):
                    proof = Result.decode(body, str(self._path)).verdicts
                    now, result = seen_at, result.model_copy(update={"verdicts": proof or result.verdicts})
            row = (result.submission_hash, now, result.outcome.value, str(owed), result.encode())
            db.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?, ?)", row)
            self._count(**{result.outcome.value: 1}, owed=owed, sequence=result.sequence - self.totals().sequence)

    def effort(self, submission_hash: Hash) -> Effort | None:
        return next(iter(self._efforts("submission_hash = ?", submission_hash)), None)

    def set_effort(self, submission_hash: Hash, effort: Effort) -> None:
        with self._transaction():
            self._put_effort(submission_hash, effort)

    def give_up(self, submission_hash: Hash, fate: Fate, cause: str) -> None:
        """For work that its sending showed to be unpaid. Its result may have come first, and an accept stands."""
        with self._lock:
            if (effort := self.effort(submission_hash)) and effort.fate in (Fate.PENDING, Fate.WITHHELD):
                self.set_effort(submission_hash, effort.after(fate, cause, time.time()))

    def decided(self, since: float, count: int) -> list[Effort]:
        """The newest."""
        return self._efforts("fate != 'pending' AND dated_at >= ? ORDER BY dated_at DESC LIMIT ?", since, count)

    def undecided(self, since: float, until: float, count: int) -> list[Effort]:
        query = "fate = 'pending' AND dated_at BETWEEN ? AND ? ORDER BY dated_at DESC LIMIT ?"
        return self._efforts(query, since, until, count)

    def made_since(self, moment: float) -> int:
        return int(
            self._rows("SELECT count(*) FROM efforts WHERE dated_at >= ? AND made_at >= ?", moment, moment)[0][0]
        )

    def count_efforts(self, fate: Fate) -> int:
        return int(self._rows("SELECT count(*) FROM efforts WHERE fate = ?", fate)[0][0])

    def expects(self, submission_hash: Hash) -> bool:
        """True for known work, and for any result while some are still due: its submission may have been pruned."""
        known = "SELECT 1 FROM submissions WHERE hash = ? UNION SELECT 1 FROM results WHERE submission_hash = ?"
        totals = self.totals()
        return (
            bool(self._rows(known, submission_hash, submission_hash))
            or totals.accept + totals.reject + totals.fraud < totals.submitted
        )

    def skip(self, result: Result) -> None:
        with self._transaction():
            self._count(sequence=result.sequence - self.totals().sequence)

    def owed_for(self, submission_hash: Hash) -> int:
        rows = self._rows("SELECT owed FROM results WHERE submission_hash = ?", submission_hash)
        return int(rows[0][0]) if rows else 0

    def was_accepted_before(self, submission_hash: Hash, moment: float) -> bool:
        query = "SELECT 1 FROM results WHERE submission_hash = ? AND outcome = 'accept' AND seen_at < ?"
        return bool(self._rows(query, submission_hash, moment))

    def owed_before(self, moment: float, made_before: float = 0) -> int:
        """The pay for work that stands accepted, and was accepted before `moment` or made before `made_before`."""
        recent = (
            "SELECT owed FROM results LEFT JOIN efforts USING (submission_hash) "
            "WHERE seen_at >= ? AND outcome = 'accept' AND coalesce(made_at, seen_at) >= ?"
        )
        with self._lock:
            rows = self._rows(recent, moment, made_before) + self._rows(f"SELECT owed FROM results WHERE {_REVOKED}")
            return self.totals().owed - sum(int(row[0]) for row in rows)

    def recent_results(self, count: int) -> list[tuple[float, Result]]:
        rows = self._rows("SELECT seen_at, body FROM results ORDER BY seen_at DESC, rowid DESC LIMIT ?", count)
        return [(seen_at, Result.decode(body, str(self._path))) for seen_at, body in rows]

    def totals(self) -> Totals:
        return Totals(**self.note("totals") or {})

    def prune(self, expired_before: float, settled_before: float, max_bytes: int) -> None:
        """Drops what is too old to be evidence, then the oldest records until the file fits.

        The outbox always stays, and so does the record of a debt: results from `settled_before` on, accepts that
        the orchestrator alone took back, and groups that are pending or withheld.
        """
        with self._transaction() as db:
            db.execute("DELETE FROM submissions WHERE NOT unsent AND issued_at < ?", (expired_before,))
            paid = f"seen_at < ? AND NOT ({_REVOKED})"
            db.execute(f"DELETE FROM results WHERE {paid}", (min(expired_before, settled_before),))
            kept_from = min((one.dated_at for one in self.decided(0, KEPT_EFFORTS)), default=0)
            closed = "DELETE FROM efforts WHERE fate IN ('accepted', 'excused') AND dated_at < ?"
            db.execute(closed, (min(settled_before, kept_from),))
            sent = "SELECT rowid FROM submissions WHERE NOT unsent ORDER BY issued_at LIMIT 4"
            settled = f"SELECT rowid FROM results WHERE {paid} ORDER BY seen_at LIMIT 4"
            while self.size_bytes() > max_bytes:
                dropped = db.execute(f"DELETE FROM submissions WHERE rowid IN ({sent})").rowcount
                dropped += db.execute(f"DELETE FROM results WHERE rowid IN ({settled})", (settled_before,)).rowcount
                if not dropped:
                    break

    def size_bytes(self) -> int:
        pages = "pragma_page_count, pragma_freelist_count, pragma_page_size"
        return int(self._rows(f"SELECT (page_count - freelist_count) * page_size FROM {pages}")[0][0])

    def note(self, name: str) -> Any:
        rows = self._rows("SELECT value FROM notes WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else None

    def set_note(self, name: str, value: Any) -> None:
        with self._transaction() as db:
            db.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", (name, json.dumps(value)))

    def _put_effort(self, submission_hash: Hash, effort: Effort) -> None:
        self._db.execute("INSERT OR REPLACE INTO efforts VALUES (?, ?, ?, ?, ?, ?)", (submission_hash, *effort))

    def _efforts(self, condition: str, *values: object) -> list[Effort]:
        rows = self._rows(f"{_EFFORTS} WHERE {condition}", *values)
        return [Effort(made_at, dated_at, tokens, Fate(fate), cause) for made_at, dated_at, tokens, fate, cause in rows]

    def _count(self, **changes: int) -> None:
        totals = {name: value + changes.get(name, 0) for name, value in vars(self.totals()).items()}
        self._db.execute("INSERT OR REPLACE INTO notes VALUES ('totals', ?)", (json.dumps(totals),))

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._guard():
            return self._db.execute(query, values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._guard(), self._db:
            yield self._db

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.OperationalError as error:
            raise PrimeError(
                f"Cannot use {self._path}: {error}. Check the disk's free space and permissions."
            ) from None
        except sqlite3.DatabaseError as error:
            if type(error) is not sqlite3.DatabaseError:
                raise
            raise PrimeError(f"{self._path} is damaged ({error}). Move it away; stake and pay are safe.") from None
