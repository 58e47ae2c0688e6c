"""Cheats that are too small to show in one group. They cost a node its leases for a while, and never its stake."""

from collections.abc import Sequence

from prime_common.protocol.base import Count, Document
from prime_common.protocol.judging import run_ratios
from prime_common.protocol.limits import Size, Staleness, Statistics
from prime_common.protocol.relative import Rounding
from prime_common.protocol.rules import Rules
from prime_common.protocol.verdict import Verdict

# Shares of a sum's limit. No group adds more than this, so only a steady excess gets there.
_LARGEST_STEP = 1 / 3
_LARGEST_FIXED_STEP = 1 / 4
# A long group is weighted down until this is its allowance. Else one clean group would wipe out any number of bad ones.
_LARGEST_ALLOWANCE = 1 / 4
_GAP_LIMIT_SCORE_ERRORS = 36
_STALE_LIMIT = 12  # in nats of evidence
# In units of a test's scatter. All of a version's honest slopes can lean to the old one, by up to about 0.1.
_SLOPE_MARGIN = 0.18
_SLOPE_DEVIATION = 0.2
_FIRST_TESTS = 4
_TEST_SHARE = 1 / 8


class Bias(Document):
    """A node's running sums of evidence, which never fall below 0 (CUSUMs)."""

    excess: Size = 0.0  # of its gaps over honest noise: in gaps under fixed limits, and else in score errors
    tokens: Count = 0  # since `excess` was last 0
    stale: Size = 0.0  # that it runs the version before its lease's
    stale_tests: Count = 0

    def add_verdict(self, verdict: Verdict, rules: Rules) -> "Bias":
        bias = self.add(verdict.statistics, rules, verdict.rounding) if verdict.statistics else self
        return bias.add_test(verdict.staleness) if verdict.staleness else bias

    def add_verdicts(self, verdicts: Sequence[Verdict], rules: Rules) -> "Bias":
        """Of several verdicts on one group, each sum takes the mildest, so one validator's figures cannot raise it."""
        sums = [self.add_verdict(verdict, rules) for verdict in verdicts]
        least, freshest = min(sums, key=lambda bias: bias.excess), min(sums, key=lambda bias: bias.stale)
        return least.model_copy(update={"stale": freshest.stale, "stale_tests": freshest.stale_tests})

    def wants_second_opinion(self, verdict: Verdict, rules: Rules) -> bool:
        """Whether the verdict raises a sum past a third of its limit, which one validator's word should not do."""
        if not rules.limits:
            return False
        after = self.add_verdict(verdict, rules)
        more_biased = after.excess > self.excess and after.wants_control(rules)
        return more_biased or after.stale > max(self.stale, _LARGEST_STEP * _STALE_LIMIT)

    def add(self, statistics: Statistics, rules: Rules, rounding: Rounding | None = None) -> "Bias":
        if rules.calibration:
            gaps, allowance = statistics.gap_sum, rules.calibration.bias.per_choice * statistics.choices
        else:
            assert rounding
            unit = rounding.score_error_mean + 1e-4
            gaps, allowance = statistics.gap_sum / unit, run_ratios(rules).bias * rounding.gap_expected / unit
        limit = _gap_limit(rules)
        weight = min(1, _LARGEST_ALLOWANCE * limit / allowance) if allowance else 1
        largest = (_LARGEST_FIXED_STEP if rules.calibration else _LARGEST_STEP) * limit
        excess = max(self.excess + min(weight * (gaps - allowance), largest), 0)
        return self.model_copy(update={"excess": excess, "tokens": self.tokens + statistics.tokens if excess else 0})

    def add_test(self, staleness: Staleness) -> "Bias":
        """Adds the log-likelihood ratio of a slope of 1 to one of 0, or less if honest slopes can lean near halfway."""
        threshold, deviation = max(0.5, _SLOPE_MARGIN * staleness.scatter), _SLOPE_DEVIATION * staleness.scatter
        evidence = (staleness.slope - threshold) / (deviation * deviation + 0.01)
        step = max(min(evidence, _LARGEST_STEP * _STALE_LIMIT), -_LARGEST_STEP * _STALE_LIMIT)
        return self.model_copy(update={"stale": max(self.stale + step, 0), "stale_tests": self.stale_tests + 1})

    def wants_control(self, rules: Rules) -> bool:
        """From here on each group gets its own control, so that no node is cut off for an error of the level."""
        return rules.limits is not None and self.excess > _LARGEST_STEP * _gap_limit(rules)

    def wants_stale_test(self, draw: float) -> bool:
        """`draw` is uniform from 0 to 1."""
        return self.stale > 0 or self.stale_tests < _FIRST_TESTS or draw < _TEST_SHARE

    def cause(self, rules: Rules) -> str | None:
        """Why the node should get no more leases."""
        if self.excess > _gap_limit(rules):
            return "This node's tokens steadily differ from the replay: check its weights, precision and driver."
        if self.stale > _STALE_LIMIT:
            return "This node's work steadily matches the version before its leases': check that it loads new weights."
        return None


def _gap_limit(rules: Rules) -> float:
    return rules.calibration.bias.burst if rules.calibration else _GAP_LIMIT_SCORE_ERRORS
