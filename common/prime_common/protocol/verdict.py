"""A validator's signed judgement of one submission."""

from typing import Annotated, Literal

from pydantic import Field

from prime_common.protocol.base import Address, Count, Document, Hash, Signature, added_field
from prime_common.protocol.limits import Staleness, Statistics
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.relative import Rounding
from prime_common.protocol.signing import Domain, Key, hash_bytes, recover
from prime_common.protocol.work import Submission

MAX_REWARD_FUNCTIONS = 16
_VERDICT_TYPE = "Verdict(bytes32 submissionHash,uint8 outcome,bytes32 detailsHash)"
_OUTCOME_CODES = {Outcome.ACCEPT: 0, Outcome.REJECT: 1, Outcome.FRAUD: 2}
_Label = Annotated[str, Field(max_length=200)]
_Places = Annotated[tuple[Count, ...], Field(min_length=1, max_length=256)]
_Parts = Annotated[dict[_Label, tuple[float | None, ...]], Field(max_length=MAX_REWARD_FUNCTIONS)]


class Verdict(Document):
    """Only an accept carries `tokens`, the rewards (one per completion) and `logprobs_hash`.

    Of a group of episodes, only the turn that grades has rewards: one for each episode of the whole group.

    The log-probabilities travel beside the verdict, as little-endian float32, one per completion token, in order.
    They are of the logits divided by the temperature, and NaN for a completion that was not replayed.
    """

    format: Literal[1] = 1
    submission_hash: Hash
    outcome: Outcome
    reason: Reason | None = None
    detail: Annotated[str, Field(max_length=500)] = ""
    statistics: Statistics | None = None
    tokens: Count = 0
    task_rewards: tuple[float, ...] = ()
    rewards: tuple[float, ...] = ()  # the task reward less the length penalty
    logprobs_hash: Hash | None = None
    # The next four are only for a run whose rules have `limits`.
    rounding: Rounding | None = added_field()  # what the statistics were judged against
    staleness: Staleness | None = added_field()  # of an accept, if its check named the version before
    sample: _Places | None = added_field()  # of an accept on a spot check: the only completions that were replayed
    culprits: _Places | None = added_field()  # of a refusal: the completions that are past a fraud limit on their own
    # The next two are only for a run whose rules have `grading`.
    reward_parts: _Parts | None = added_field()  # of each function, before its weight
    # Where the run's own reward failed. The work is paid, but its rewards are all 0, so it is never trained on.
    reward_error: Annotated[str, Field(max_length=300)] | None = added_field()
    # The same for a group of episodes, where the environment did not do what the orchestrator recorded.
    environment_error: Annotated[str, Field(max_length=300)] | None = added_field()

    @property
    def grading_error(self) -> str | None:
        """Why its rewards are all 0, whatever the work."""
        return self.environment_error if self.reward_error is None else self.reward_error

    def details_hash(self) -> Hash:
        return hash_bytes(self.encode())

    def digest(self, domain: Domain) -> Hash:
        return domain.digest(_VERDICT_TYPE, self.submission_hash, _OUTCOME_CODES[self.outcome], self.details_hash())


class SignedVerdict(Document):
    """A fraud verdict's signature is also that validator's vote in an accusation on chain."""

    verdict: Verdict
    signature: Signature

    def signer(self, domain: Domain) -> Address | None:
        return recover(self.verdict.digest(domain), self.signature)


class Accusation(Document):
    """A submission and a quorum of independent fraud verdicts on it."""

    submission: Submission
    verdicts: tuple[SignedVerdict, ...]


def sign_verdict(key: Key, domain: Domain, verdict: Verdict) -> SignedVerdict:
    return SignedVerdict(verdict=verdict, signature=key.sign(verdict.digest(domain)))
