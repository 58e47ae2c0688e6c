"""Notices cases, stalls and what waits for the operator, and hands each to the webhooks once."""

from datetime import UTC, datetime
from typing import Any

import structlog
from sqlalchemy.orm import Session

from prime_common.protocol.messages import HeldNode
from prime_contracts.records import Case, CaseStatus
from prime_contracts.units import format_tokens
from prime_orchestrator.cases.breaker import describe_held, read_held
from prime_orchestrator.cases.watcher import CaseWatcher
from prime_orchestrator.context import Context
from prime_orchestrator.health.diagnosis import RunState
from prime_orchestrator.health.monitor import Monitor
from prime_orchestrator.monitoring.webhooks import CaseFacts, Event, Notice, StallFacts, Webhooks
from prime_orchestrator.store.database import get_fact, set_fact
from prime_orchestrator.verdicts.disputes import describe_dispute, read_disputes
from prime_orchestrator.verdicts.queue import read_panel, voters

log = structlog.get_logger()

_ENDINGS = {
    CaseStatus.EXECUTED: "nobody appealed, and the node is slashed",
    CaseStatus.UPHELD: "the arbiter upheld it, and the node is slashed",
    CaseStatus.OVERTURNED: "the arbiter overturned it, and the accusers' bonds are cut",
    CaseStatus.DISMISSED: "it is dismissed, at no cost to anyone",
}


class Announcer:
    def __init__(self, context: Context, watcher: CaseWatcher, monitor: Monitor, webhooks: Webhooks) -> None:
        self._context, self._watcher, self._monitor, self._webhooks = context, watcher, monitor, webhooks

    def announce_cases(self) -> None:
        """A case that opened and ended while the orchestrator was down is still announced, stage by stage."""
        context, known = self._context, self._watcher.cases
        with context.database.transaction() as db:
            before = get_fact(db, "cases_told")
            if before and not self._webhooks:
                set_fact(db, "cases_told", None)
            if not self._webhooks or known is None:
                return
            start, told = (before["start"], before["events"]) if before else (0, [])
            mine = [case for case in known[start:] if case.pool_id == context.run.pool_id]
            start += self._watcher.first_live(known[start:])
            events = []
            for case in mine:
                for event, text in _stages(case):
                    name = f"{event}-{case.id}-{case.submission_hash[:10]}"  # a reorg can give an id to another case
                    # A new URL is told of the open cases, and not of all that ever were.
                    if name not in told and (before or not case.closed):
                        self._tell(db, name, event, text, case=CaseFacts.model_validate(case, from_attributes=True))
                    if case.id > start:
                        events.append(name)
            if (after := {"start": start, "events": events}) != before:
                set_fact(db, "cases_told", after)

    def announce_stalls(self) -> None:
        if (health := self._monitor.answer()).state == RunState.UNKNOWN:
            return
        version = health.policy_version
        with self._context.database.transaction() as db:
            if told := get_fact(db, "stall"):
                stall = StallFacts(**told)
                if health.state == RunState.FINISHED or version != stall.policy_version:
                    set_fact(db, "stall", None)
                    text = f"The run has recovered, and is at policy version {version}."
                    self._tell(db, f"run.recovered-{stall.since}", "run.recovered", text, stall=stall)
            elif health.stalled_since is not None:
                stall = StallFacts(since=int(health.stalled_since), policy_version=version)
                set_fact(db, "stall", stall.model_dump())
                causes = " ".join(cause.text for cause in health.causes)
                text = f"The run has made no step since {_when(stall.since)}. {causes}"
                self._tell(db, f"run.stalled-{stall.since}", "run.stalled", text, stall=stall)

    def announce_troubles(self) -> None:
        """What only the operator can end: held accusations, and validators that contradict each other."""
        context, now = self._context, self._context.clock()
        with context.database.transaction() as db:
            told = get_fact(db, "troubles_told") or []
            names: list[str] = []
            held = read_held(db, context.run)
            expired = tuple(each for each in held if each.expires_at < now)
            lapse = f"Held nodes whose evidence has expired: {len(expired)}. They get no work until you dismiss them."
            stages: list[tuple[Event, tuple[HeldNode, ...], str]] = [
                ("accusations.held", held, describe_held(held, now)),
                ("accusations.expired", expired, lapse),
            ]
            for event, nodes, text in stages:
                by_name = {f"{event}-{each.submissions[0][:18]}": each for each in nodes}
                names += by_name
                if new := {name: each for name, each in by_name.items() if name not in told}:
                    log.error(event.replace(".", " "), nodes=[each.node for each in new.values()], advice=text)
                    self._tell(db, next(iter(new)), event, text, held=tuple(new.values()))
            for dispute in read_disputes(db, voters(db, read_panel(context)), now):
                names.append(name := f"validators.disputing-{'-'.join(dispute.validators)}-{dispute.since}")
                if name not in told:
                    log.error("validators keep contradicting each other", advice=describe_dispute(dispute))
                    self._tell(db, name, "validators.disputing", describe_dispute(dispute), dispute=dispute)
            if names != told:
                set_fact(db, "troubles_told", names)

    def _tell(self, db: Session, name: str, event: Event, text: str, **facts: Any) -> None:
        run, now = self._context.run, int(self._context.clock())
        pool, text = {"chain_id": run.domain.chain_id, "pool_id": run.pool_id}, f"Pool {run.pool_id}: {text}"
        self._webhooks.add(db, Notice(id=name, event=event, time=now, text=text, content=text, **pool, **facts))


def _stages(case: Case) -> list[tuple[Event, str]]:
    """What has happened to the case so far. Its deadline is that of its present stage."""
    name = f"Case {case.id} against node {case.node}"
    opened, appealed = f"{name} opened, for {format_tokens(case.penalty)} SWARM.", f"{name} was appealed."
    if case.status is CaseStatus.OPEN:
        return [("case.opened", f"{opened} It can be appealed until {_when(case.deadline)}.")]
    stages: list[tuple[Event, str]] = [("case.opened", opened)]
    if case.status is CaseStatus.APPEALED:
        return [*stages, ("case.appealed", f"{appealed} The arbiter can rule until {_when(case.deadline)}.")]
    if case.status is not CaseStatus.EXECUTED:
        stages.append(("case.appealed", appealed))
    return [*stages, ("case.ended", f"{name} has ended: {_ENDINGS[case.status]}.")]


def _when(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"
