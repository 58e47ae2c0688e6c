"""The state that the orchestrator's parts are handed."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sqlalchemy.orm import Session

from prime_common.p2p.frames import Refused
from prime_common.protocol.admin import Mode
from prime_common.protocol.base import Address, Hash
from prime_common.protocol.charter import Charter
from prime_common.protocol.messages import PULSE_SECONDS, Gap, Outlook, RefusalCode
from prime_common.protocol.rules import Rules
from prime_common.protocol.signing import Domain, Key
from prime_common.runtime.run import RunSettings
from prime_contracts.client import Chain
from prime_contracts.records import FormerKey, PoolRun
from prime_orchestrator.members.appeals import Appeals
from prime_orchestrator.members.bans import Bans
from prime_orchestrator.members.membership import Members
from prime_orchestrator.members.news import News
from prime_orchestrator.members.presence import Presence
from prime_orchestrator.members.reputation import recall_records
from prime_orchestrator.settings import OrchestratorSettings
from prime_orchestrator.store.database import Database, get_fact
from prime_orchestrator.store.groups import GroupFiles
from prime_orchestrator.store.origin import OriginWeights
from prime_orchestrator.store.tables import ResultRow

VALIDATOR_SILENCE_SECONDS = 5 * PULSE_SECONDS


def group_files(plan: RunSettings) -> GroupFiles:
    return GroupFiles(plan.pool_path / "orchestrator" / "groups")


def database_url(plan: RunSettings, settings: OrchestratorSettings) -> str:
    url = settings.database_url
    return url.get_secret_value() if url else f"sqlite:///{plan.pool_path}/orchestrator/store.sqlite"


def read_gaps(db: Session) -> list[Gap]:
    return [Gap(**fields) for fields in get_fact(db, "gaps") or ()]


@dataclass(frozen=True)
class Run:
    """What is fixed while a run is served."""

    key: Key
    domain: Domain
    pool_id: int
    quorum: int
    min_stake: int
    evidence_seconds: int  # for how long after its lease a submission can open a case
    rules: Rules
    run_hash: Hash  # the pool's, on chain
    plan: RunSettings
    settings: OrchestratorSettings
    started_at: float  # nobody is blamed for the time before this, when the orchestrator was down
    charter: Charter | None = None
    number: int = 1
    former_keys: tuple[FormerKey, ...] = ()

    def is_own_key(self, signer: Address | None) -> bool:
        """A former key may be a thief's, so take its word only for a lease that the database has."""
        return signer == self.key.address or any(signer == key.address for key in self.former_keys)

    @cached_property
    def rules_hash(self) -> Hash | None:
        """How leases and messages name the run."""
        return self.rules.hash() if self.charter else None

    @property
    def origin_path(self) -> Path:
        """What the relays mirror. With a charter, it has the pool's documents and a link to each run's weights."""
        return self.plan.pool_path / "orchestrator" / "origin" if self.charter else self.plan.store_path

    @property
    def groups(self) -> GroupFiles:
        return group_files(self.plan)

    @property
    def lease_tokens(self) -> int:
        """The most that one lease can earn."""
        return self.rules.group_size * self.rules.max_tokens

    @property
    def paid_replays(self) -> int:
        """The most replays of one submission that are paid: as many as a split vote may take."""
        return 2 * self.quorum


class Context:
    """What peers' requests, duties and reports share. It holds state and no policy."""

    def __init__(self, run: Run, database: Database, chain: Chain, clock: Callable[[], float] = time.time) -> None:
        self.run, self.database, self.chain, self.clock = run, database, chain, clock
        self.members = Members(chain, run.pool_id, run.settings.chain_seconds)
        self.nodes = Presence(run.settings.silence_seconds, clock, staked=len(self.members.view.nodes))
        self.news = News(self.nodes, run.settings.silence_seconds)
        database.on_new_row(lambda row: self.news.tell(row.node) if isinstance(row, ResultRow) else None)
        self.validators = Presence(VALIDATOR_SILENCE_SECONDS, clock)
        self.appeals = Appeals(chain, run.key)
        self.weights = OriginWeights(run.plan, run.rules, run.settings.trainer_is_apart)
        self.outlook = Outlook(state="starting")  # the monitor renews it, so that a stranger's request costs no query
        self.read_orders()
        with database.transaction() as db:
            self.gaps = read_gaps(db)
            recall_records(db)

    @property
    def next_run(self) -> PoolRun | None:
        """Once the operator has opened it, this run gets no more leases, and is wound up."""
        newest = self.members.view.pool.run
        return newest if newest and newest.number > self.run.number else None

    def require_run(self, rules_hash: Hash | None) -> None:
        """Refuses a request that is of another of the pool's runs."""
        if rules_hash == self.run.rules_hash:
            return
        if (later := self.next_run) and later.rules_hash == rules_hash:
            raise Refused(RefusalCode.UNAVAILABLE, f"Run {later.number} is not served yet.")
        raise Refused(RefusalCode.INVALID, f"That is of another run. The pool now serves its run {self.run.number}.")

    def read_orders(self) -> None:
        """Puts in force what the operator's orders have left in the database."""
        with self.database.transaction() as db:
            self.mode: Mode = get_fact(db, "mode") or "running"
            self.bans = Bans(db)
