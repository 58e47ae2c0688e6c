"""Limits that are multiples of what rounding alone does to the same tokens, so they fit any model, task and version."""

from collections.abc import Iterable
from itertools import product

from prime_common.protocol.base import Count, Document, added_field
from prime_common.protocol.limits import Figure, FraudLimits, MeanLimit, RejectLimits, Size, SumLimit, fraud_floor

# Fraud is this many times further than a reject, and than what the control itself drew. No operator can change it.
FRAUD_MARGIN = 4
_WIDE_MARGIN = 3
_ROUTE_TAIL = 3  # one touchy token can give a worker several times the largest router error of the control


class Rounding(Document):
    """The distance of a *control*, which replays a group's tokens in bf16, from their exact replay.

    An honest bf16 worker is about as far. A score is a logit divided by the temperature.
    """

    exponent_mismatches_mean: Figure
    exponent_mismatches_max: Figure
    mantissa_error_mean: Figure
    mantissa_error_max: Figure
    gap_expected: Figure  # of the sum of gaps. Under shared noise, a token's is KL(control || exact).
    gap_trimmed_sum: Figure  # of the tokens that the control itself draws
    score_error_mean: Figure  # the standard deviation among a token's likeliest rivals
    score_error_max: Figure
    measured: bool = True  # or else it is the running level of other groups, which can only accept
    # The next two are of a mixture's routers, while the control uses the worker's experts.
    route_error_max: Figure | None = added_field()  # the standard deviation among a position's best experts
    route_gap_mean: Figure | None = added_field()  # of the experts that it would choose, for each position

    # A control can be luckily quiet. Each unit keeps a limit above the last bit of its figure.

    @property
    def exponent_unit(self) -> float:
        return self.exponent_mismatches_mean + 1

    @property
    def worst_exponent_unit(self) -> float:
        return self.exponent_mismatches_max + 4

    @property
    def mantissa_unit(self) -> float:
        return self.mantissa_error_mean + 0.05

    @property
    def worst_mantissa_unit(self) -> float:
        return self.mantissa_error_max + 1

    @property
    def gap_unit(self) -> float:
        return self.score_error_max + 1e-3

    @property
    def route_unit(self) -> float:
        return (self.route_error_max or 0) + 1e-4


class Ratios(Document):
    """How many times the control's distance a group may show. Past any of these it is unpaid."""

    exponent_mismatches_mean: MeanLimit
    exponent_mismatches_max: Size
    mantissa_error_mean: MeanLimit
    mantissa_error_max: Size
    gap_max: Size  # this and the next are for the gaps of tokens, and for those of a mixture's routes
    gap_sum: Size  # times the expected sum, on top of room for a few of the largest gaps
    bias: Size  # times the expected sum, over any stretch of a node's groups


def name_platforms(engines: Iterable[str], device_classes: Iterable[str]) -> set[str]:
    return {f"{engine}/{device}" for engine, device in product(engines, device_classes)}


class RelativeLimits(Document):
    """The ratios of the noisiest platform that was measured. A platform is "engine/device class"."""

    platforms: tuple[str, ...]
    groups: Count
    ratios: Ratios
    mixture_platforms: tuple[str, ...] | None = added_field()  # those that were measured on a mixture of experts

    def unmeasured(self, engines: Iterable[str], device_classes: Iterable[str], mixture: bool = False) -> list[str]:
        """A dense model cannot show whether an engine reports its routes truly."""
        measured = {*self.platforms}
        if mixture:
            measured &= {*SHIPPED_LIMITS.platforms, *(self.mixture_platforms or ())}
        return sorted(name_platforms(engines, device_classes) - measured)


# No run may reject on less: an honest bf16 worker is as noisy as the control, and single groups scatter.
RATIO_FLOOR = Ratios(
    exponent_mismatches_mean=MeanLimit(base=1.3, spread=10),
    exponent_mismatches_max=2.5,
    mantissa_error_mean=MeanLimit(base=1.2, spread=4),
    mantissa_error_max=2,
    gap_max=5,
    gap_sum=3,
    bias=1.35,
)
# For a run that names no calibration. The floor was set from these groups.
SHIPPED_LIMITS = RelativeLimits(platforms=("torch/cpu",), groups=400, ratios=RATIO_FLOOR)


def widen(ratios: Ratios, factor: float = _WIDE_MARGIN) -> Ratios:
    """By default, as far as a platform that nobody has measured needs."""
    return Ratios(
        exponent_mismatches_mean=ratios.exponent_mismatches_mean.times(factor),
        exponent_mismatches_max=factor * ratios.exponent_mismatches_max,
        mantissa_error_mean=ratios.mantissa_error_mean.times(factor),
        mantissa_error_max=factor * ratios.mantissa_error_max,
        gap_max=factor * ratios.gap_max,
        gap_sum=factor * ratios.gap_sum,
        bias=factor * ratios.bias,
    )


def reject_limits(ratios: Ratios, rounding: Rounding) -> RejectLimits:
    gap_max, route_max = ratios.gap_max * rounding.gap_unit, _ROUTE_TAIL * ratios.gap_max * rounding.route_unit
    return RejectLimits(
        exponent_mismatches_mean=ratios.exponent_mismatches_mean.times(rounding.exponent_unit),
        exponent_mismatches_max=ratios.exponent_mismatches_max * rounding.worst_exponent_unit,
        mantissa_error_mean=ratios.mantissa_error_mean.times(rounding.mantissa_unit),
        mantissa_error_max=ratios.mantissa_error_max * rounding.worst_mantissa_unit,
        gap_max=gap_max,
        gap_sum=SumLimit(burst=1.5 * gap_max + ratios.gap_sum * rounding.gap_expected, per_token=0),
        route_gap_max=route_max,
        route_gap_sum=SumLimit(burst=1.5 * route_max, per_token=ratios.gap_sum * (rounding.route_gap_mean or 0)),
    )


def fraud_limits(reject: RejectLimits, temperature: float) -> FraudLimits:
    def beyond(limit: MeanLimit, least: MeanLimit) -> MeanLimit:
        return MeanLimit(base=max(FRAUD_MARGIN * limit.base, least.base), spread=FRAUD_MARGIN * limit.spread)

    floor = fraud_floor(temperature)
    return FraudLimits(
        exponent_mismatches_mean=beyond(reject.exponent_mismatches_mean, floor.exponent_mismatches_mean),
        mantissa_error_mean=beyond(reject.mantissa_error_mean, floor.mantissa_error_mean),
        gap_trimmed_sum=SumLimit(
            burst=max(FRAUD_MARGIN * reject.gap_sum.burst, floor.gap_trimmed_sum.burst),
            per_token=max(FRAUD_MARGIN * reject.gap_sum.per_token, floor.gap_trimmed_sum.per_token),
        ),
    )
