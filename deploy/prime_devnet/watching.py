"""Reads the run from the orchestrator's API, and its events from the chain."""

import time
from dataclasses import dataclass, field
from typing import Any

import httpx

from prime_common.protocol.base import Address
from prime_contracts.client import Chain
from prime_contracts.errors import ChainUnavailable
from prime_contracts.records import Event
from prime_orchestrator.api.reports.base import PAGE
from prime_orchestrator.api.reports.nodes import NodeSummary
from prime_orchestrator.api.reports.pool import PoolReport
from prime_orchestrator.api.reports.run import RunStatus, StepReport
from prime_orchestrator.api.reports.validators import ValidatorPay

# The events that make a transaction worth listing, and what the report calls it.
TRANSACTION_KINDS = {
    "PoolCreated": "create-pool",
    "Funded": "fund",
    "ValidatorAdmitted": "admit",
    "Bonded": "bond",
    "Joined": "register",
    "Settled": "settle",
    "Claimed": "claim",
    "Accused": "accuse",
    "Appealed": "appeal",
    "Slashed": "slash",
    "BondCut": "overturn",
}


def is_cut_off(node: NodeSummary, for_seconds: float = 0) -> bool:
    """Whether the pool gives this node no lease, now and for so long."""
    return node.banned or node.fraud > 0 or node.paused_until > time.time() + for_seconds


@dataclass
class Watch:
    api: httpx.Client
    chain: Chain
    status: RunStatus | None = None
    steps: list[StepReport] = field(default_factory=list)
    nodes: list[NodeSummary] = field(default_factory=list)
    validators: tuple[ValidatorPay, ...] = ()
    events: list[Event] = field(default_factory=list)
    next_block: int = 0

    def update(self) -> bool:
        """False while the orchestrator or the chain is down. The last figures stay."""
        try:
            self.status = RunStatus.model_validate(self._get("status"))
            while steps := self._get("steps", offset=self.steps[-1].step if self.steps else 0):
                self.steps += map(StepReport.model_validate, steps)
                if len(steps) < PAGE:
                    break
            self.nodes = [NodeSummary.model_validate(node) for node in self._pages("nodes")]
            self.validators = PoolReport.model_validate(self._get("pool")).validators_pay
            events, self.next_block = self.chain.events(self.next_block or self.chain.deployment.block)
        except (httpx.HTTPError, ChainUnavailable):
            return False
        self.events += [event for event in events if event.kind in TRANSACTION_KINDS]
        return True

    def earned(self, payee: Address) -> int:
        """By the orchestrator's books, as an owner and as a validator."""
        wages = sum(each.earned for each in self.validators if each.address == payee)
        return wages + sum(node.earned for node in self.nodes if node.owner == payee)

    def reread_events(self) -> None:
        """Forgets what a reorg may have replaced."""
        self.events, self.next_block = [], 0

    def _get(self, route: str, **query: int) -> Any:
        return self.api.get(f"/v1/{route}", params=query).raise_for_status().json()

    def _pages(self, route: str, offset: int = 0) -> list[Any]:
        items: list[Any] = self._get(route, offset=offset)
        return items if len(items) < PAGE else items + self._pages(route, offset + PAGE)
