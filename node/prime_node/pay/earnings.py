"""What the node is owed by its signed verdicts, and the claim that the daemon has saved."""

import json
from collections.abc import Callable

from prime_common.protocol.base import Address
from prime_common.protocol.leases import Terms
from prime_common.protocol.messages import Result
from prime_common.protocol.reasons import Outcome
from prime_contracts.claims import Entitlement
from prime_node.state.ledger import Ledger


def saved_entitlement(ledger: Ledger) -> Entitlement | None:
    note = ledger.note("entitlement")
    return Entitlement.decode(json.dumps(note), "The node's saved claim") if note else None


def amount_owed(result: Result, owed_before: int, terms: Terms, is_validator: Callable[[Address], bool]) -> int:
    """The orchestrator alone can raise what it owes. Lowering it takes a validator's signed refusal of the work."""
    verdicts = [signed for signed in result.verdicts if signed.verdict.submission_hash == result.submission_hash]
    if result.outcome is Outcome.ACCEPT:
        tokens = max((signed.verdict.tokens for signed in verdicts), default=0)
        return max(owed_before, result.pay, tokens * terms.rules.price_per_token)
    signers = (signed.signer(terms.domain) for signed in verdicts if signed.verdict.outcome is not Outcome.ACCEPT)
    return 0 if not owed_before or any(signer and is_validator(signer) for signer in signers) else owed_before
