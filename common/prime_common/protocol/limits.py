"""What a replay measures, and the limits that honest runs put on it."""

import math
from typing import Annotated

from pydantic import Field

from prime_common.protocol.base import Count, Document, added_field

Size = Annotated[float, Field(ge=0)]
# No replay comes near the bound. It keeps the limits and sums that are made from a signed figure finite.
Figure = Annotated[float, Field(ge=0, le=1e100)]
Positive = Annotated[int, Field(ge=1, lt=2**63)]


class RouteGaps(Document):
    """How far a mixture's chosen experts lie below those that the replay would choose, in its routers' scores.

    There is one gap for each position and layer: that of the worst expert there.
    """

    positions: Positive  # those that completions share count once
    gap_max: Size
    gap_sum: Size


class Statistics(Document):
    """One group's distance from a replay.

    A token's gap is the replay's best sampling score less that token's: 0 when the replay draws the same token.
    Exponent mismatches and mantissa errors are TOPLOC's, one figure per proof.
    """

    prompt_tokens: Count
    tokens: Positive
    exponent_mismatches_mean: Size
    exponent_mismatches_max: Size
    mantissa_error_mean: Size
    mantissa_error_max: Size
    gap_max: Size
    gap_sum: Size
    gap_trimmed_sum: Size  # without the two largest, so that a glitch or two never amounts to fraud
    # Tokens, each weighted by the chance of drawing another. Noise changes a token only where there was a choice.
    choices: Size
    routes: RouteGaps | None = added_field()


class Staleness(Document):
    """The errors of a group's proofs, against the step from its lease's version back to the one before."""

    slope: float  # about 0 for work of the lease's version, and about 1 for work of the one before
    scatter: Figure  # the rest of the errors, in sizes of that step


def shortness(tokens: int) -> float:
    """Past 1,024 tokens a mean gets no steadier: what is left is the difference between prompts."""
    return 1 / math.sqrt(min(tokens, 1024))


class MeanLimit(Document):
    """A limit on a mean over proofs. It is wider for a group of few tokens, whose proofs are few and often alike."""

    base: Size
    spread: Size = 0.0

    def at(self, tokens: int) -> float:
        return self.base + self.spread * shortness(tokens)

    def times(self, factor: float) -> "MeanLimit":
        return MeanLimit(base=factor * self.base, spread=factor * self.spread)


class SumLimit(Document):
    """A limit on a sum of gaps. Honest gaps are rare jumps, so even a short group needs room for a few."""

    burst: Size
    per_token: Size

    def at(self, tokens: int) -> float:
        return self.burst + self.per_token * tokens


class BiasLimit(Document):
    """A limit on a node's gaps over any stretch of its groups."""

    burst: Size
    per_choice: Size


class RejectLimits(Document):
    """Past any of these, a group is unpaid and never trained on."""

    exponent_mismatches_mean: MeanLimit
    exponent_mismatches_max: Size
    mantissa_error_mean: MeanLimit
    mantissa_error_max: Size
    gap_max: Size
    gap_sum: SumLimit
    route_gap_max: Size | None = added_field()  # these two are for a mixture
    route_gap_sum: SumLimit | None = added_field()


class FraudLimits(Document):
    """Past any of these, a group is evidence against its node's stake."""

    exponent_mismatches_mean: MeanLimit
    mantissa_error_mean: MeanLimit
    gap_trimmed_sum: SumLimit


def reject_floor(temperature: float) -> RejectLimits:
    """The least that fixed limits may reject on. The last bit of fp32 would break anything tighter."""
    return RejectLimits(
        exponent_mismatches_mean=MeanLimit(base=2),
        exponent_mismatches_max=16,
        mantissa_error_mean=MeanLimit(base=0.25),
        mantissa_error_max=2,
        gap_max=0.049 / temperature,
        gap_sum=SumLimit(burst=0.049 / temperature, per_token=0),
    )


def fraud_floor(temperature: float) -> FraudLimits:
    """The least that any run may call fraud, whatever its calibration says.

    The TOPLOC floors are its published limits for one proof, applied to a group's mean. An error in the logits grows
    by 1 / temperature in the scores, and so does the chance that it changes a token.
    """
    return FraudLimits(
        exponent_mismatches_mean=MeanLimit(base=38),
        mantissa_error_mean=MeanLimit(base=10),
        gap_trimmed_sum=SumLimit(burst=1 / temperature, per_token=0.01 / temperature / temperature),
    )
