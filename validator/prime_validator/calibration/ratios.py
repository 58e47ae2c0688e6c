"""From honest samples to relative limits: the shipped ratios, widened as far as the noisiest platform needs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from prime_common.errors import PrimeError
from prime_common.protocol.limits import Statistics
from prime_common.protocol.relative import SHIPPED_LIMITS, Ratios, RelativeLimits, Rounding, reject_limits
from prime_validator.calibration.samples import MIN_GROUPS, Sample

_MARGIN = 1.25  # on the worst group
_MAX_WIDENING = 8

Pair = tuple[Statistics, Rounding]


def fit_relative(samples: Sequence[Sample]) -> RelativeLimits | None:
    """None for the samples of release 0.1.0, which have no control."""
    # A mixture's groups count apart, so that a dense model's can neither make up their number nor hide their noise.
    platforms: dict[tuple[str, bool], list[Pair]] = defaultdict(list)
    for sample in samples:
        if sample.rounding:
            name = f"{sample.setup.engine}/{sample.setup.device_class}"
            platforms[name, bool(sample.statistics.routes)].append((sample.statistics, sample.rounding))
    if not platforms:
        return None
    shipped = SHIPPED_LIMITS
    needs = [
        _widening(f"{name} on a mixture" if mixture else name, pairs, shipped.ratios)
        for (name, mixture), pairs in platforms.items()
    ]
    ratios = {}
    for name, ratio in shipped.ratios:
        factor = round(max(1, *(need[name] for need in needs)), 2)
        ratios[name] = round(ratio * factor, 3) if isinstance(ratio, float) else ratio.times(factor)
    return RelativeLimits(
        platforms=tuple(sorted({*shipped.platforms, *(name for name, _ in platforms)})),
        groups=sum(map(len, platforms.values())),
        ratios=Ratios(**ratios),
        mixture_platforms=tuple(sorted(name for name, mixture in platforms if mixture)) or None,
    )


def _widening(platform: str, pairs: Sequence[Pair], ratios: Ratios) -> dict[str, float]:
    """The factor that each ratio needs."""
    if len(pairs) < MIN_GROUPS:
        raise PrimeError(
            f"There are {len(pairs)} groups of {platform}, and limits need {MIN_GROUPS}. "
            "Sample more with --groups, or add another machine's with --merge."
        )
    shares = [_shares_of_limits(*pair, ratios) for pair in pairs]
    needs = {name: _MARGIN * max(share[name] for share in shares) for name in shares[0]}
    # Gaps are rare jumps, so a short sample can look quieter than it is. One standard error is added.
    gaps, jump = sum(statistics.gap_sum for statistics, _ in pairs), fmean(each.gap_unit for _, each in pairs)
    needs["bias"] = (gaps + math.sqrt(gaps * jump)) / (sum(each.gap_expected for _, each in pairs) + jump)
    if max(needs.values()) > _MAX_WIDENING:
        raise PrimeError(
            f"The work of {platform} is {max(needs.values()):.0f} times past the shipped limits, which rounding cannot "
            "explain. Check that machine's GPU, driver and engine."
        )
    return needs


def _shares_of_limits(s: Statistics, rounding: Rounding, ratios: Ratios) -> dict[str, float]:
    limits = reject_limits(ratios, rounding)
    shares = {
        "exponent_mismatches_mean": s.exponent_mismatches_mean / limits.exponent_mismatches_mean.at(s.tokens),
        "exponent_mismatches_max": s.exponent_mismatches_max / limits.exponent_mismatches_max,
        "mantissa_error_mean": s.mantissa_error_mean / limits.mantissa_error_mean.at(s.tokens),
        "mantissa_error_max": s.mantissa_error_max / limits.mantissa_error_max,
        "gap_max": s.gap_max / limits.gap_max,
        "gap_sum": s.gap_sum / limits.gap_sum.at(s.tokens),
    }
    if (routes := s.routes) and limits.route_gap_max and limits.route_gap_sum:
        shares["gap_max"] = max(shares["gap_max"], routes.gap_max / limits.route_gap_max)
        shares["gap_sum"] = max(shares["gap_sum"], routes.gap_sum / limits.route_gap_sum.at(routes.positions))
    return shares
