"""What an operator agrees to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from prime_common.errors import PrimeError
from prime_contracts.records import Pool
from prime_contracts.transactions.fees import l1_fee, quote_fees
from prime_contracts.units import format_tokens
from prime_contracts.values import table, tokens
from prime_orchestrator.opening.steps import Opening, Step

_STEP_GAS = 200_000  # above the mean of the steps, of which the creation is the dearest
_STEP_BYTES = bytes(range(256))


@dataclass(frozen=True)
class Cost:
    swarm: int
    wei: int  # given to the hot keys
    fee: int

    @classmethod
    def of(cls, opening: Opening, steps: Sequence[Step]) -> Self:
        state = opening.chain.state
        fee = len(steps) * (_STEP_GAS * quote_fees(state).max_fee + l1_fee(state, _STEP_BYTES))
        return cls(sum(step.swarm for step in steps), sum(step.wei for step in steps), fee)

    def check(self, opening: Opening) -> None:
        chain, address = opening.chain, opening.operator.address
        wei = self.wei + (0 if chain.state.code(address) else self.fee)  # a Safe's gas is paid by whoever executes
        wants = [
            f"{format_tokens(need)} {unit}, and holds {format_tokens(held)}"
            for unit, need, held in (
                ("SWARM", self.swarm, chain.token_balance(address)),
                ("ETH", wei, chain.gas_balance(address)),
            )
            if held < need
        ]
        if wants:
            raise PrimeError(
                f"Nothing was sent. {address} needs {'; it also needs '.join(wants)}. "
                "Send it more, or lower [pool] escrow or gas_eth."
            )


def describe_opening(opening: Opening, pool: Pool | None, steps: Sequence[Step], cost: Cost) -> str:
    rules, charter, terms, cap = opening.rules, opening.charter, pool or opening.settings, opening.cap(pool)
    slash = f"{charter.slash_bps / 100:g}% is burned if {terms.quorum} validators find fraud"
    fee = format_tokens(-(-cost.fee // 10**12) * 10**12)
    group = (
        f"{charter.max_group_size} replies of {charter.max_tokens} tokens, to a prompt of {charter.max_prompt_tokens}"
    )
    rows = [
        ("Pool", f"{pool.id if pool else 'new'}, at {', '.join(terms.endpoints)}"),
        ("Operator", opening.operator.address),
        ("Run", f"{opening.run.steps} steps on {rules.model.name}"),
        ("Price", f"{tokens(rules.price_per_token)} a token, and {tokens(rules.wage(1))} for each replay of it"),
        ("Charter", f"For good: every run pays at least {tokens(charter.min_price_per_token)} a token,"),
        ("", f"on a model of at most {charter.max_parameters:,} parameters,"),
        (
            "",
            f"in groups of at most {group}",
        ),
        ("Stake", f"{tokens(terms.min_stake)}; {slash if charter.slash_bps else 'no run of this pool can ever slash'}"),
        ("Escrow", f"{tokens(opening.escrow(pool))}. What is never settled comes back when the pool closes"),
        ("Stolen key", f"A thief with the orchestrator's key takes at most {tokens(cap.most_taken(0))} at once,"),
        ("", f"and {tokens(cap.most_taken(3600))} in an hour. Honest pay is settled no faster"),
        (
            "Cost",
            f"{tokens(cost.swarm)}, {format_tokens(cost.wei)} ETH for the hot keys, and up to {fee} ETH in fees",
        ),
    ]
    lines = [table(rows), "", *(f"{number:>2}. {step.what}" for number, step in enumerate(steps, 1))]
    if cap.amount >= opening.escrow(pool):
        lines.append(
            "\nThe cap is no less than the escrow, so a thief could take it all. To risk less, set [pool] cap_per_hour."
        )
    elif opening.settings.cap_per_hour is None and cap.amount < (usual := opening.usual_cap_amount(pool)):
        lines.append(
            f"\nThe pool keeps its cap, which may delay this run's pay: a new pool would get {tokens(usual)} an hour. "
            "To change it, set [pool] cap_per_hour."
        )
    named = {*opening.settings.validators, *(key.address for key in opening.validator_keys)}
    named |= {one.address for one in opening.chain.validators(pool.id) if one.admitted} if pool else set()
    if len(named) <= terms.quorum:
        lines.append(
            f"\nThe pool has {len(named)} validators. Admit {terms.quorum + 1}, so that one cannot shield cheats."
        )
    return "\n".join(lines)
