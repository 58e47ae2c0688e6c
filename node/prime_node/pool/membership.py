"""What a node needs before it works: a pool whose rules it accepts, and a stake in it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from prime_common.protocol.base import Address
from prime_common.protocol.leases import Terms
from prime_common.protocol.rules import Rules
from prime_common.protocol.signing import Key
from prime_common.text import printable
from prime_contracts.client import Chain
from prime_contracts.pool_terms import with_keys
from prime_contracts.records import Node, Parameters, Pool
from prime_contracts.units import format_tokens
from prime_node.pool.runs import Runs
from prime_node.pool.standing import Standing
from prime_node.settings import WorkerSettings
from prime_node.state.folder import StateFolder


@dataclass(frozen=True)
class PoolMember:
    """A staked node. `pool` and `node` were read at the start, and `standing` has their current values."""

    settings: WorkerSettings
    state: StateFolder
    key: Key
    chain: Chain
    parameters: Parameters
    pool: Pool
    node: Node
    runs: Runs

    @cached_property
    def standing(self) -> Standing:
        return Standing(self.chain, self.parameters, self.pool, self.node)

    def terms_of(self, rules: Rules) -> Terms:
        pool = self.standing.pool
        return with_keys(Terms.of(self.chain.domain, pool.id, pool.orchestrator, rules, self.runs.charter), pool)

    def weights_path(self, rules: Rules) -> Path:
        """Each run numbers its versions afresh, so each has a folder of its own."""
        return self.state.path / f"weights-{rules.hash()[2:18]}" if self.pool.steward else self.state.weights_path

    def is_validator(self, address: Address) -> bool:
        validator = self.chain.validator(self.pool.id, address)
        return validator is not None and validator.can_vote(self.pool)


def describe_offer(pool: Pool, terms: Terms, parameters: Parameters, arbiter: Address) -> str:
    """What the owner agrees to."""
    rules = terms.rules
    penalty = pool.min_stake * pool.slash_bps // 10_000
    bond = penalty * parameters.appeal_bond_bps // 10_000
    risk = (
        f"{format_tokens(penalty)} SWARM are burned if {pool.quorum} validators find fraud in this node's work, "
        f"and {format_tokens(bond)} SWARM more if an appeal is lost. A case can be appealed for "
        f"{format_period(parameters.appeal_window)}."
    )
    unbonding = format_period(parameters.unbonding_period)
    is_operator = arbiter in (pool.operator, pool.orchestrator)
    conflict = ". WARNING: it is the operator, who could slash an honest node." if is_operator and penalty else ""
    lines = {
        "Pool": f"{pool.id}, which trains {printable(rules.model.name[:100])}; its operator is {pool.operator}",
        "Pay": f"{format_tokens(rules.price_per_token)} SWARM for each accepted completion token",
        **_describe_charter(pool, terms),
        "Stake": f"{format_tokens(pool.min_stake)} SWARM, back {unbonding} after leaving",
        "At risk": risk if penalty else "nothing: this pool does not slash",
        "Arbiter": f"{arbiter} rules on appeals{conflict}",
    }
    return "\n".join(f"{label:<9}{text}" for label, text in lines.items())


def _describe_charter(pool: Pool, terms: Terms) -> dict[str, str]:
    lines = {}
    if charter := terms.charter:
        lines["Runs"] = (
            f"the node follows the pool into later runs, at {format_tokens(charter.min_price_per_token)} SWARM a token "
            f"or more, on models of up to {charter.max_parameters:,} parameters"
        )
    if cap := pool.cap:
        lines["Cap"] = (
            f"the pool settles at most {format_tokens(cap.amount)} SWARM in {format_period(cap.period_seconds)}"
        )
    return lines


def format_period(seconds: int) -> str:
    for unit, size in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.3g} {unit}"
    return "1 second" if seconds == 1 else f"{seconds} seconds"
