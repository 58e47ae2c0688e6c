"""From a replay's figures to an outcome; what a run may slash; and when two validators agree."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from prime_common.errors import PrimeError
from prime_common.protocol.base import Document
from prime_common.protocol.experts import MAX_ROUTE_BYTES
from prime_common.protocol.limits import FraudLimits, RejectLimits, RouteGaps, Statistics, fraud_floor, reject_floor
from prime_common.protocol.reasons import Outcome, Reason, ReplayFault
from prime_common.protocol.relative import (
    FRAUD_MARGIN,
    RATIO_FLOOR,
    Ratios,
    Rounding,
    fraud_limits,
    reject_limits,
    widen,
)
from prime_common.protocol.rules import Rules
from prime_common.protocol.verdict import Verdict
from prime_common.text import printable

_LEVEL_MARGIN = 0.85
_LEAST_TEMPERATURE = 1e-3  # below it, the floors and the scores are too large to compute with


class ProofDistance(Protocol):
    @property
    def exp_mismatches(self) -> int: ...
    @property
    def mant_err_mean(self) -> float: ...


class Replayed(Protocol):
    @property
    def gaps(self) -> Sequence[float]: ...
    @property
    def logprobs(self) -> Sequence[float]: ...
    @property
    def proofs(self) -> Sequence[ProofDistance]: ...


class Judgement(NamedTuple):
    outcome: Outcome
    reason: Reason | None = None
    detail: str = ""


def summarise(prompt_tokens: int, group: Sequence[Replayed], routes: RouteGaps | None = None) -> Statistics:
    """Takes the prompt's length and what `policy.replay` gives."""
    ordered = sorted(gap for completion in group for gap in completion.gaps)
    results = [result for completion in group for result in completion.proofs]
    choices = sum(-math.expm1(min(logprob, 0)) for completion in group for logprob in completion.logprobs)
    if not all(map(math.isfinite, [choices, *ordered])) or any(math.isnan(result.mant_err_mean) for result in results):
        raise ReplayFault("The replay gave NaN or infinity. Check this machine's device and its copy of the weights.")
    exponents = [result.exp_mismatches for result in results]
    mantissas = [result.mant_err_mean for result in results]
    return Statistics(
        prompt_tokens=prompt_tokens,
        tokens=len(ordered),
        exponent_mismatches_mean=sum(exponents) / len(results),
        exponent_mismatches_max=max(exponents),
        mantissa_error_mean=math.fsum(mantissas) / len(results),
        mantissa_error_max=max(mantissas),
        gap_max=ordered[-1],
        gap_sum=math.fsum(ordered),
        gap_trimmed_sum=math.fsum(ordered[:-2]),
        choices=choices,
        routes=routes,
    )


def judge(statistics: Statistics, rules: Rules, rounding: Rounding | None = None) -> Judgement:
    """Relative limits need `rounding`. Under fixed ones it can only turn fraud into a reject.

    Never says fraud unless the rules may slash, and a calibration saw a prompt as long as this one.
    """
    if fixed := rules.calibration:
        reject, fraud, covered = fixed.reject, fixed.fraud, statistics.prompt_tokens <= fixed.max_prompt_tokens
    else:
        assert rounding
        reject = reject_limits(run_ratios(rules), rounding)
        fraud, covered = fraud_limits(reject, rules.temperature), rounding.measured
    judgement = apply_limits(statistics, reject, fraud, covered and may_slash(rules))
    if judgement.outcome is Outcome.FRAUD and rounding and not _well_inside(rounding, fraud, statistics.tokens):
        detail = f"{judgement.detail}; not called fraud, as rounding alone comes near the limit on these weights"
        return Judgement(Outcome.REJECT, judgement.reason, detail)
    return judgement


def _well_inside(rounding: Rounding, fraud: FraudLimits, tokens: int) -> bool:
    """Training, or an operator's design, can give weights on which an honest worker would look like a cheater."""
    return (
        FRAUD_MARGIN * rounding.exponent_mismatches_mean <= fraud.exponent_mismatches_mean.at(tokens)
        and FRAUD_MARGIN * rounding.mantissa_error_mean <= fraud.mantissa_error_mean.at(tokens)
        and FRAUD_MARGIN * max(rounding.gap_trimmed_sum, rounding.gap_expected) <= fraud.gap_trimmed_sum.at(tokens)
    )


def is_typical(statistics: Statistics, rules: Rules, level: Rounding) -> bool:
    """Whether the running level may accept it. A group's own control could be quieter, so the limits are tighter."""
    return _is_within(statistics, widen(run_ratios(rules), _LEVEL_MARGIN), level, rules.temperature)


def is_close_call(verdict: Verdict, rules: Rules) -> bool:
    """Whether an honest validator could have accepted what this one rejects, or the reverse.

    Controls differ between machines and from the running level, and a node can aim its work between them.
    """
    if not (rules.limits and verdict.statistics and verdict.rounding):
        return False
    if verdict.outcome is Outcome.ACCEPT:
        return not is_typical(verdict.statistics, rules, verdict.rounding)
    return _is_within(verdict.statistics, widen(run_ratios(rules)), verdict.rounding, rules.temperature)


def _is_within(statistics: Statistics, ratios: Ratios, rounding: Rounding, temperature: float) -> bool:
    reject = reject_limits(ratios, rounding)
    return apply_limits(statistics, reject, fraud_floor(temperature), False).outcome is Outcome.ACCEPT


def run_ratios(rules: Rules) -> Ratios:
    """A node could claim any platform that the rules permit, so one that is not measured widens the limits of all."""
    assert rules.limits
    return widen(rules.limits.ratios) if _unmeasured(rules) else rules.limits.ratios


def _unmeasured(rules: Rules) -> list[str]:
    assert rules.limits
    return rules.limits.unmeasured(rules.engines, rules.device_classes, bool(rules.model.experts))


def apply_limits(statistics: Statistics, reject: RejectLimits, fraud: FraudLimits, slashable: bool) -> Judgement:
    s, toploc, sampling = statistics, Reason.TOPLOC_MISMATCH, Reason.SAMPLING_MISMATCH
    grave = (
        (toploc, "mean exponent mismatches", s.exponent_mismatches_mean, fraud.exponent_mismatches_mean.at(s.tokens)),
        (toploc, "mean mantissa error", s.mantissa_error_mean, fraud.mantissa_error_mean.at(s.tokens)),
        (sampling, "token gaps less the two largest", s.gap_trimmed_sum, fraud.gap_trimmed_sum.at(s.tokens)),
    )
    doubtful = (
        (toploc, "mean exponent mismatches", s.exponent_mismatches_mean, reject.exponent_mismatches_mean.at(s.tokens)),
        (toploc, "mean mantissa error", s.mantissa_error_mean, reject.mantissa_error_mean.at(s.tokens)),
        (toploc, "one proof's exponent mismatches", s.exponent_mismatches_max, reject.exponent_mismatches_max),
        (toploc, "one proof's mantissa error", s.mantissa_error_max, reject.mantissa_error_max),
        *_route_checks(s.routes, reject),
        (sampling, "one token's gap", s.gap_max, reject.gap_max),
        (sampling, "token gaps", s.gap_sum, reject.gap_sum.at(s.tokens)),
    )
    for outcome, checks in ((Outcome.FRAUD if slashable else Outcome.REJECT, grave), (Outcome.REJECT, doubtful)):
        for reason, name, value, limit in checks:
            if value > limit:
                return Judgement(outcome, reason, f"{name}: {value:.3g}, limit {limit:.3g}, in {s.tokens} tokens")
    return Judgement(Outcome.ACCEPT)


def _route_checks(routes: RouteGaps | None, reject: RejectLimits) -> Iterator[tuple[Reason, str, float, float]]:
    """These are never fraud: a router's scores have no scale on which the protocol could set a floor."""
    if routes and reject.route_gap_max is not None and reject.route_gap_sum:
        yield Reason.ROUTE_MISMATCH, "one expert's gap", routes.gap_max, reject.route_gap_max
        yield Reason.ROUTE_MISMATCH, "expert gaps", routes.gap_sum, reject.route_gap_sum.at(routes.positions)


def slashing_faults(rules: Rules) -> list[str]:
    """Why a fraud verdict under these rules could fall on an honest worker. Empty if it could not."""
    if rules.limits:
        unmeasured = ", ".join(map(printable, _unmeasured(rules)))
        what = " with a mixture of experts" if rules.model.experts else ""
        faults = [f"its limits were not measured on {unmeasured}{what}"] if unmeasured else []
        return faults + ([] if _has_floor(rules) else ["its limits are below the protocol's floor"])
    calibration, faults = rules.calibration, []
    assert calibration
    if calibration.model_hash != rules.model.hash:
        faults.append("the calibration is of another model")
    if engines := sorted(set(rules.engines) - set(calibration.engines)):
        faults.append(f"the calibration does not cover the engines {engines}")
    if devices := sorted(set(rules.device_classes) - set(calibration.device_classes)):
        faults.append(f"the calibration does not cover the device classes {devices}")
    if rules.max_tokens > calibration.max_tokens:
        faults.append(f"the calibration covers {calibration.max_tokens} tokens, not {rules.max_tokens}")
    if not math.isclose(rules.temperature, calibration.temperature):
        faults.append(f"the calibration is at temperature {calibration.temperature}, not {rules.temperature}")
    elif not _at_least(calibration.fraud, fraud_floor, calibration.temperature):
        faults.append("the fraud limits are below the protocol's floor")
    return faults


def _at_least(limits: Document, floor: Callable[[float], Document], temperature: float) -> bool:
    try:
        return figures_at_least(limits, floor(temperature))
    except ValueError:  # a temperature so near 0 that the floor is infinite
        return False


def figures_at_least(limits: Document, floor: Document) -> bool:
    pairs = ((getattr(limits, name), least) for name, least in floor if least is not None)
    return all(figures_at_least(own, least) if isinstance(own, Document) else own >= least for own, least in pairs)


def _has_floor(rules: Rules) -> bool:
    """Whether the reject limits leave room for honest noise."""
    if rules.calibration:
        return _at_least(rules.calibration.reject, reject_floor, rules.temperature)
    assert rules.limits
    return figures_at_least(rules.limits.ratios, RATIO_FLOOR) and rules.temperature > _LEAST_TEMPERATURE


def may_slash(rules: Rules) -> bool:
    """A run that may not slash still rejects."""
    return rules.slash_bps > 0 and not slashing_faults(rules)


def check_rules(rules: Rules) -> None:
    """Raises PrimeError for a run that would put an honest worker's stake or pay at risk."""
    if rules.model.experts and rules.calibration:
        raise PrimeError(
            "This run has only fixed limits, which cannot judge a mixture's expert routes. "
            "Its operator must calibrate again (prime-validator calibrate)."
        )
    if experts := rules.model.experts:
        size = rules.group_size * experts.row_bytes(rules.max_sequence_tokens)
        if size > MAX_ROUTE_BYTES:
            raise PrimeError(
                f"A group's expert routes could take {-(-size // 2**20)} MiB, and the most is {MAX_ROUTE_BYTES >> 20}. "
                "The run needs a smaller group_size, or fewer tokens."
            )
    if rules.slash_bps > 0 and (faults := slashing_faults(rules)):
        raise PrimeError(
            f"This run could slash an honest worker: {'; '.join(faults)}. "
            "Its operator must calibrate again (prime-validator calibrate) or set slash_bps = 0."
        )
    if not _has_floor(rules):
        raise PrimeError(
            "This run would reject honest work: its limits are below the protocol's floor. "
            "Its operator must calibrate again (prime-validator calibrate)."
        )


def compare_accepts(
    first: Verdict, first_logprobs: bytes, second: Verdict, second_logprobs: bytes, rules: Rules
) -> str | None:
    """How two validators' accepts of one submission disagree by more than honest noise, or None."""
    if first.tokens != second.tokens:
        return f"token counts differ: {first.tokens} and {second.tokens}"
    graded = first.grading_error is None and second.grading_error is None
    for ours, theirs in ((first.task_rewards, second.task_rewards), (first.rewards, second.rewards)) if graded else ():
        if len(ours) != len(theirs) or not all(map(_same_reward, ours, theirs)):
            return "rewards differ"
    if not len(first_logprobs) == len(second_logprobs) == 4 * first.tokens > 0:
        return "there is not one log-probability per token"
    layout = f"<{first.tokens}f"
    both = zip(struct.unpack(layout, first_logprobs), struct.unpack(layout, second_logprobs), strict=True)
    # After a spot check, only the tokens that both replayed can be compared. Any two samples share their first draw.
    errors = [
        abs(a - b) for a, b in both if not ((first.sample and math.isnan(a)) or (second.sample and math.isnan(b)))
    ]
    if not errors:
        return "they replayed different completions"
    if rules.calibration:
        noise = rules.calibration.reject.gap_max
    else:  # the smaller, so that one validator cannot make any figures agree by signing a noisy control
        noise = run_ratios(rules).gap_max * min(each.rounding.gap_unit for each in (first, second) if each.rounding)
    return _compare_logprobs(errors, noise)


def _same_reward(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-9, abs_tol=1e-6)


def _compare_logprobs(errors: Sequence[float], noise: float) -> str | None:
    """How two replays of the same tokens disagree by more than honest noise, or None."""
    if not all(map(math.isfinite, errors)):
        return "a log-probability is not finite"
    # Noise in the logits moves every log-probability but opens a gap at few tokens, so the limit on gaps is scaled.
    if max(errors) > 4 * noise or sum(errors) > noise * (4 + len(errors) / 4):
        return f"log-probabilities differ by {sum(errors) / len(errors):.3g} on average and {max(errors):.3g} at most"
    return None
