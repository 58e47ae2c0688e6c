"""The validator's Prometheus metrics."""

from prometheus_client import Counter, Gauge, Histogram

from prime_common.runtime.metrics import counter_by, counter_by_outcome, reading

VERDICTS = counter_by_outcome("prime_validator_verdicts", "Verdicts signed.")
RETURNED = Counter("prime_validator_returned_checks", "Checks given back because of this validator's own fault.")
TOKENS = Counter("prime_validator_replayed_tokens", "Completion tokens replayed.")
SAMPLES = counter_by("prime_validator_samples", "Samples of groups replayed.", "outcome", ("accepted", "refused"))
ACCUSATIONS = Counter("prime_validator_accusations", "Accusations that this validator put on chain.")
POLICY_VERSION = Gauge("prime_validator_policy_version", "The policy version in memory.")
JOBS = Counter("prime_validator_jobs", "Replies from the orchestrator to a request for checks, empty ones too.")
GAS = reading("prime_validator_gas_eth", "The ETH on the validator's key, which accusations need.")
CHECK_SECONDS = Histogram(
    "prime_validator_check_seconds",
    "From a job's start, or its previous answer, to a verdict, with any download.",
    buckets=(0.05, 0.2, 1, 5, 20, 60, 300, 1200),
)
