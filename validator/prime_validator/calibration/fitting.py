"""From honest samples to a calibration, and its fixed limits. Each follows the noisiest setup that was sampled."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import product
from statistics import fmean, linear_regression

from prime_common.errors import PrimeError
from prime_common.protocol.calibration import Calibration
from prime_common.protocol.limits import (
    BiasLimit,
    FraudLimits,
    MeanLimit,
    RejectLimits,
    Statistics,
    SumLimit,
    fraud_floor,
    shortness,
)
from prime_validator.calibration.ratios import fit_relative
from prime_validator.calibration.samples import MIN_GROUPS, Sample, Samples

# Each margin multiplies what honest groups showed.
_MEAN_MARGIN = 1.15  # on a setup's mean TOPLOC error, for checkpoints that drift from the calibrated one
_DEVIATIONS = 4.0  # of a group's mean from its setup's trend
_EXTREME_MARGIN = 2.5  # on the worst proof and the largest gap
_GAP_RATE_MARGIN = 3.0  # on the gap per token
_BIAS_RATE_MARGIN = 1.2  # on the gap per choice, once two standard errors are added to it
_BIAS_BURST_MARGIN = 6.0  # on the limit for one token's gap
_FRAUD_MARGIN = 4.0  # on the reject limits

Cohort = list[Statistics]


def fit(parts: Sequence[Samples]) -> Calibration:
    """With controls in the samples it has relative limits too. A run then ignores the fixed ones."""
    first, relative = parts[0], fit_relative([sample for part in parts for sample in part.samples])
    alike = [part for part in parts if (part.model_hash, part.temperature) == (first.model_hash, first.temperature)]
    if len(alike) < len(parts) and not relative:
        raise PrimeError("The samples are of different models or temperatures. Merge only those of one run.")
    samples = [sample for part in alike for sample in part.samples]
    engines = sorted({sample.setup.engine for sample in samples})
    device_classes = sorted({sample.setup.device_class for sample in samples})
    pairs = product(engines or ["torch"], device_classes or ["cpu"])
    platforms = [samples] if relative and samples else [_on_platform(samples, *pair) for pair in pairs]

    cohorts = _by_setup(samples)
    gap_rate = max(sum(s.gap_sum for s in cohort) / sum(s.tokens for s in cohort) for cohort in cohorts)
    reject = _reject_limits(cohorts, gap_rate, first.temperature)
    return Calibration(
        model_hash=first.model_hash,
        engines=tuple(engines),
        device_classes=tuple(device_classes),
        dtypes=tuple(sorted({sample.setup.dtype for sample in samples})),
        replay_dtype="float32" if all(sample.replay_dtype == "float32" for sample in samples) else "bfloat16",
        temperature=first.temperature,
        max_prompt_tokens=min(max(sample.statistics.prompt_tokens for sample in each) for each in platforms),
        max_tokens=min(max(sample.longest_completion for sample in each) for each in platforms),
        groups=len(samples),
        tokens=sum(sample.statistics.tokens for sample in samples),
        reject=reject,
        fraud=_fraud_limits(reject, first.temperature),
        # Any steady excess ends in a pause, so one task or machine must not average away another's noise.
        bias=_bias_limit([cohort for part in alike for cohort in _by_setup(part.samples)], reject.gap_max),
        relative=relative,
    )


def _by_setup(samples: Sequence[Sample]) -> list[Cohort]:
    cohorts: dict[object, Cohort] = defaultdict(list)
    for sample in samples:
        setup = sample.setup
        cohorts[setup.engine, setup.device_class, setup.dtype, sample.replay_dtype].append(sample.statistics)
    return list(cohorts.values())


def _on_platform(samples: Sequence[Sample], engine: str, device_class: str) -> list[Sample]:
    """Rules permit every engine on every device class, so each pair needs samples of its own."""
    found = [each for each in samples if (each.setup.engine, each.setup.device_class) == (engine, device_class)]
    if len(found) < MIN_GROUPS:
        raise PrimeError(
            f"There are {len(found)} groups of {engine!r} on {device_class!r}, and limits need {MIN_GROUPS}. "
            "Sample more with --groups, or add another machine's with --merge."
        )
    return found


def _reject_limits(cohorts: Sequence[Cohort], gap_rate: float, temperature: float) -> RejectLimits:
    # The lower bounds keep a lucky or noiseless sample from giving limits that the last bit of fp32 would break.
    everything = [statistics for cohort in cohorts for statistics in cohort]
    gap_max = max(_EXTREME_MARGIN * max(s.gap_max for s in everything), 0.05 / temperature)
    per_token = max(_GAP_RATE_MARGIN * gap_rate, gap_max**2 / 1000)
    burst = max(1.5 * gap_max, *(1.5 * s.gap_sum - per_token * s.tokens for s in everything))
    return RejectLimits(
        exponent_mismatches_mean=_mean_limit(
            cohorts, lambda s: s.exponent_mismatches_mean, MeanLimit(base=2, spread=32)
        ),
        exponent_mismatches_max=max(_EXTREME_MARGIN * max(s.exponent_mismatches_max for s in everything), 16),
        mantissa_error_mean=_mean_limit(cohorts, lambda s: s.mantissa_error_mean, MeanLimit(base=0.25, spread=2)),
        # An index that only the validator ranks in the top 128 gets a random value. One time in 256 its exponent
        # matches, and it adds up to 1 to that proof's mean.
        mantissa_error_max=_round(_EXTREME_MARGIN * max(s.mantissa_error_max for s in everything) + 2),
        gap_max=_round(gap_max),
        gap_sum=SumLimit(burst=_round(burst), per_token=_round(per_token)),
    )


def _mean_limit(cohorts: Sequence[Cohort], value: Callable[[Statistics], float], least: MeanLimit) -> MeanLimit:
    """Short groups have larger errors, and not only less steady ones. Fitting that trend keeps long ones tight."""
    base, spread = least.base, least.spread
    for cohort in cohorts:
        # value = level + rise / root, times root: every group's deviation then has the same variance.
        roots = [1 / shortness(s.tokens) for s in cohort]
        scaled = [value(s) * root for s, root in zip(cohort, roots, strict=True)]
        varied = max(roots) > 1.5 * min(roots)
        level, rise = linear_regression(roots, scaled) if varied else (fmean(map(value, cohort)), 0.0)
        deviations = [y - level * root - rise for root, y in zip(roots, scaled, strict=True)]
        typical = math.sqrt(fmean(deviation**2 for deviation in deviations))
        base = max(base, _MEAN_MARGIN * level)
        spread = max(spread, _MEAN_MARGIN * max(rise, 0) + max(_DEVIATIONS * typical, *deviations))
    return MeanLimit(base=_round(base), spread=_round(spread))


def _bias_limit(cohorts: Sequence[Cohort], gap_max: float) -> BiasLimit:
    """Few samples give a loose limit, and many a tight one."""

    def highest_rate(cohort: Cohort) -> float:
        choices = max(sum(s.choices for s in cohort), 1)
        rate = sum(s.gap_sum for s in cohort) / choices
        # Gaps are rare jumps, so a short sample can look steadier than it is. One more is allowed for.
        scatter = math.hypot(*(s.gap_sum - rate * s.choices for s in cohort), max(s.gap_max for s in cohort))
        return rate + 2 * scatter / choices

    per_choice = max(_BIAS_RATE_MARGIN * max(map(highest_rate, cohorts)), gap_max**2 / 1000)
    return BiasLimit(burst=_round(_BIAS_BURST_MARGIN * gap_max), per_choice=_round(per_choice))


def _fraud_limits(reject: RejectLimits, temperature: float) -> FraudLimits:
    def widen(limit: MeanLimit, least: MeanLimit) -> MeanLimit:
        return MeanLimit(base=max(_FRAUD_MARGIN * limit.base, least.base), spread=_FRAUD_MARGIN * limit.spread)

    floor = fraud_floor(temperature)
    return FraudLimits(
        exponent_mismatches_mean=widen(reject.exponent_mismatches_mean, floor.exponent_mismatches_mean),
        mantissa_error_mean=widen(reject.mantissa_error_mean, floor.mantissa_error_mean),
        gap_trimmed_sum=SumLimit(
            burst=max(_FRAUD_MARGIN * reject.gap_sum.burst, floor.gap_trimmed_sum.burst),
            per_token=max(_FRAUD_MARGIN * reject.gap_sum.per_token, floor.gap_trimmed_sum.per_token),
        ),
    )


def _round(value: float) -> float:
    return float(f"{value:.3g}")
