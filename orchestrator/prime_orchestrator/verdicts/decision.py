"""From the verdicts on one submission to a decision. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

from prime_common.protocol.base import Address
from prime_common.protocol.judging import compare_accepts, is_close_call
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.rules import Rules
from prime_common.protocol.verdict import SignedVerdict

STRIKES_TO_BAR = 3.0


@dataclass(frozen=True)
class Vote:
    validator: Address
    signed: SignedVerdict
    logprobs: bytes

    @property
    def outcome(self) -> Outcome:
        return self.signed.verdict.outcome


@dataclass(frozen=True)
class Decision:
    outcome: Outcome
    reason: Reason | None = None
    detail: str = ""
    backers: tuple[Vote, ...] = ()
    strikes: dict[Address, float] = field(default_factory=dict)  # against validators whom two others contradict
    contradictions: tuple[tuple[Vote, Vote], ...] = ()  # that no majority settled


def decide(
    votes: Sequence[Vote], *, quorum: int, audited: bool, needs_two: bool, more_to_come: bool, rules: Rules
) -> Decision | None:
    """None means that another validator must replay it. What stays in dispute is neither paid nor slashed."""
    if not votes:
        return None
    frauds = [vote for vote in votes if vote.outcome is Outcome.FRAUD]
    rejects = [vote for vote in votes if vote.outcome is Outcome.REJECT]
    accepts = [vote for vote in votes if vote.outcome is Outcome.ACCEPT]
    # A reward can fail on one machine only. That validator then vouches for the replay, and for nobody's rewards.
    ungraded = [vote for vote in accepts if vote.signed.verdict.grading_error is not None]
    graded = [vote for vote in accepts if vote not in ungraded] or ungraded
    agreed = max(([b for b in graded if _agree(a, b, rules)] for a in graded), key=len, default=[])
    if len(agreed) < len(graded) and graded is not ungraded:
        votes = [vote for vote in votes if vote not in ungraded]
    else:
        agreed += [vote for vote in ungraded if vote not in agreed and _agree(agreed[0], vote, rules)]

    if len(frauds) >= quorum and len(frauds) > len(accepts):
        return _backed_by(frauds, {vote.validator: STRIKES_TO_BAR for vote in accepts})
    if len(agreed) >= 2 and 2 * len(agreed) > len(votes):
        excused = rejects if _was_close(agreed, rules) else []
        dissent = [vote for vote in votes if vote not in agreed and vote not in excused]
        return _backed_by(agreed, {v.validator: STRIKES_TO_BAR if v in frauds else 1.0 for v in dissent})
    if len(rejects) >= 2 and 2 * len(rejects) > len(votes):
        return _backed_by(rejects, {} if _was_close(rejects, rules) else {vote.validator: 1.0 for vote in accepts})
    if len(votes) == 1 and not frauds and not ((audited or needs_two or ungraded) and more_to_come):
        if needs_two and accepts:
            return Decision(Outcome.REJECT, Reason.UNCHECKED, "it needed two accepts, and no second validator came")
        return _backed_by(votes, {})
    # Twice the quorum at most, so that a split vote does not go round every validator.
    if more_to_come and len(votes) < 2 * quorum:
        return None
    if accepts:
        pairs = [(a, b) for a, b in combinations(accepts, 2) if not _agree(a, b, rules)]
        pairs += [(accept, refusal) for accept in accepts for refusal in (*rejects, *frauds)]
        return Decision(Outcome.REJECT, Reason.DISPUTED, "validators disagreed", (*rejects, *frauds), {}, tuple(pairs))
    return replace(_backed_by([*rejects, *frauds], {}), outcome=Outcome.REJECT)


def _agree(a: Vote, b: Vote, rules: Rules) -> bool:
    return a is b or compare_accepts(a.signed.verdict, a.logprobs, b.signed.verdict, b.logprobs, rules) is None


def _was_close(majority: Sequence[Vote], rules: Rules) -> bool:
    return any(is_close_call(vote.signed.verdict, rules) for vote in majority)


def _backed_by(votes: Sequence[Vote], strikes: dict[Address, float]) -> Decision:
    verdict = votes[0].signed.verdict
    return Decision(verdict.outcome, verdict.reason, verdict.detail, tuple(votes), strikes)
