"""All that the API's process knows besides the database. It is listed field by field, so that no secret comes along."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prime_common.protocol.base import Address
from prime_common.protocol.charter import Charter
from prime_common.protocol.messages import Outlook
from prime_common.protocol.rules import Rules
from prime_contracts.deployment import Deployment
from prime_contracts.records import Case, Node, Parameters, Pool, PoolRun, Validator


@dataclass(frozen=True)
class RunTerms:
    """What is fixed for the run."""

    run: int
    rules: Rules
    charter: Charter | None
    groups_per_step: int
    epoch_seconds: float
    lease_seconds: int
    memory_bytes: dict[str, int]  # that a worker needs, by device class
    deployment: Deployment  # as anyone may have it
    parameters: Parameters
    arbiter: Address


@dataclass(frozen=True)
class ApiSetup:
    terms: RunTerms
    database_url: str = field(repr=False)
    tls_cert: Path | None
    tls_key: Path | None


@dataclass(frozen=True)
class WriterView:
    """The writer's memory at one moment."""

    terms: RunTerms
    time: float
    pool: Pool
    runs: tuple[PoolRun, ...]
    outlook: Outlook
    funded: int
    chain_readable: bool
    nodes: dict[Address, Node]
    present: frozenset[Address]
    unsaved_seconds: float  # how far the stored uptime of a present node may be behind
    bans: dict[Address, str]  # the operator's reason for each
    bonds: dict[Address, Validator]
    validators: int
    validators_present: frozenset[Address]
    cases: list[Case] | None  # None until they are read

    def why_banned(self, *addresses: Address) -> str | None:
        """The reason may be empty. None if none of them is banned."""
        return next((self.bans[address] for address in addresses if address in self.bans), None)

    def changes_since(self, old: "WriterView | None") -> dict[str, Any]:
        """Of `nodes`, those that changed, with None for one that is gone. Of `present`, those that came or went."""
        if old is None:
            return vars(self)
        changes = {name: new for name, new in vars(self).items() if _differs(new, getattr(old, name))}
        if "nodes" in changes:
            changed = {address: node for address, node in self.nodes.items() if _differs(node, old.nodes.get(address))}
            changes["nodes"] = changed | dict.fromkeys(old.nodes.keys() - self.nodes.keys())
        if "present" in changes:
            changes["present"] = self.present ^ old.present
        return changes


def apply_changes(old: WriterView | None, changes: dict[str, Any]) -> WriterView:
    if old is None:
        return WriterView(**changes)
    fields = vars(old) | changes
    if "nodes" in changes:
        fields["nodes"] = {address: node for address, node in (old.nodes | changes["nodes"]).items() if node}
    if "present" in changes:
        fields["present"] = old.present ^ changes["present"]
    return WriterView(**fields)


def _differs(new: object, old: object) -> bool:
    return new is not old and new != old
