"""Fixed limits, for tests that need rules but replay nothing noisy."""

from pathlib import Path

from prime_common.protocol.calibration import Calibration
from prime_common.protocol.limits import BiasLimit, MeanLimit, RejectLimits, Statistics, SumLimit, fraud_floor
from prime_common.protocol.relative import SHIPPED_LIMITS, Rounding


def make_calibration(model_hash="0x" + "11" * 32, temperature=1.0, **changes):
    reject = RejectLimits(
        exponent_mismatches_mean=MeanLimit(base=6, spread=24),
        exponent_mismatches_max=30,
        mantissa_error_mean=MeanLimit(base=2, spread=6),
        mantissa_error_max=8,
        gap_max=0.4,
        gap_sum=SumLimit(burst=0.6, per_token=0.002),
    )
    fields = {
        "model_hash": model_hash,
        "engines": ("torch",),
        "device_classes": ("cpu",),
        "dtypes": ("bfloat16", "float32"),
        "temperature": temperature,
        "max_prompt_tokens": 4096,
        "max_tokens": 4096,
        "groups": 100,
        "tokens": 10_000,
        "reject": reject,
        "fraud": fraud_floor(temperature),
        "bias": BiasLimit(burst=2, per_choice=0.0012),
    }
    return Calibration(**fields | changes)


def released_limits():
    """The fixed limits that release 0.1.0 shipped for SmolLM2-135M."""
    return Calibration.decode(Path(__file__).with_name("fixed_limits.json").read_bytes())


def make_rounding(**changes):
    """About that of SmolLM2 on a short group."""
    errors = {"exponent_mismatches_mean": 2, "exponent_mismatches_max": 4, "mantissa_error_mean": 1.2}
    errors |= {"mantissa_error_max": 2, "score_error_mean": 0.04, "score_error_max": 0.08}
    return Rounding(**errors | {"gap_expected": 0.05, "gap_trimmed_sum": 0} | changes)


def relative_terms(**changes):
    """Changes to `make_rules` for the limits of a run that names no calibration."""
    return {"calibration": None, "limits": SHIPPED_LIMITS} | changes


def make_statistics(**changes):
    """Those of a perfect replay, unless changed."""
    sizes = {"prompt_tokens": 20, "tokens": 64, "choices": changes.get("tokens", 64) / 2}
    return Statistics(**dict.fromkeys(Statistics.model_fields.keys() - {"routes"}, 0) | sizes | changes)
