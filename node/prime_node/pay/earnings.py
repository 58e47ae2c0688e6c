"""What the node is owed by its signed verdicts, and the claim that the daemon has saved."""

import json
import math
from collections.abc import Callable

from prime_common.protocol.base import Address, Hash
from prime_common.protocol.judging import judge
from prime_common.protocol.leases import Terms
from prime_common.protocol.messages import Result
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.rules import Rules
from prime_common.protocol.verdict import Verdict
from prime_contracts.claims import Entitlement
from prime_node.state.efforts import Fate
from prime_node.state.ledger import Ledger


def saved_entitlement(ledger: Ledger) -> Entitlement | None:
    note = ledger.note("entitlement")
    return Entitlement.decode(json.dumps(note), "The node's saved claim") if note else None


def was_settled(ledger: Ledger, submission_hash: Hash) -> bool:
    """Whether the owner's leaf is more than the node's other accepted work explains. If so, that work was paid for."""
    best = saved_entitlement(ledger)
    settled = (best.cumulative if best else 0) - (ledger.note("earned_before_joining") or 0)
    return bool(settled > ledger.owed_before(math.inf) - ledger.owed_for(submission_hash))


def fate_of(result: Result, terms: Terms, is_validator: Callable[[Address], bool]) -> Fate:
    """The orchestrator alone can accept work. To refuse it takes a bonded validator's verdict, with its figures."""
    if result.outcome is Outcome.ACCEPT:
        return Fate.ACCEPTED
    refusals = (
        signed
        for signed in result.verdicts
        if signed.verdict.submission_hash == result.submission_hash and _shows_a_fault(signed.verdict, terms.rules)
    )
    signers = {signer for signed in refusals if (signer := signed.signer(terms.domain))}
    return Fate.EXCUSED if any(map(is_validator, signers)) else Fate.WITHHELD


def follows_own_fault(ledger: Ledger, result: Result) -> bool:
    """Whether it is a turn that was built on an earlier one of this node's, which a bonded validator refused."""
    if not result.follows or not (effort := ledger.effort(result.follows)) or effort.fate is not Fate.EXCUSED:
        return False
    refused, turn = ledger.submission(result.follows), ledger.submission(result.submission_hash)
    if not (refused and turn) or effort.cause == Reason.LATE:
        return False
    before, after = refused.assignment.sampling, turn.assignment.sampling
    if not before.episode or before.episode != after.episode:
        return False
    starts = before.contexts()
    return all(any(len(own) > len(it) and own[: len(it)] == it for it in starts) for own in after.contexts())


def _shows_a_fault(verdict: Verdict, rules: Rules) -> bool:
    """A verdict with no statistics calls the work malformed, which this node's work never is."""
    if verdict.outcome is Outcome.ACCEPT or not verdict.statistics or (rules.limits and not verdict.rounding):
        return False
    try:
        return judge(verdict.statistics, rules, verdict.rounding).outcome is not Outcome.ACCEPT
    except (ArithmeticError, ValueError):  # figures that no replay gives
        return False


def amount_owed(result: Result, fate: Fate, owed_before: int, own_tokens: int, rules: Rules) -> int:
    """The pay for work that was ever accepted. `own_tokens` is the node's count, or 0 if it has none."""
    if fate is not Fate.ACCEPTED:
        return owed_before if fate is Fate.WITHHELD else 0
    counts = (one.verdict.tokens for one in result.verdicts if one.verdict.submission_hash == result.submission_hash)
    return max(owed_before, result.pay, (own_tokens or max(counts, default=0)) * rules.price_per_token)
