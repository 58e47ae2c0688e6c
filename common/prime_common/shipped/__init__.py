"""The limits of a run that names no calibration."""

from importlib.resources import files

from prime_common.protocol.relative import RelativeLimits


def shipped_limits() -> RelativeLimits:
    return RelativeLimits.decode(files(__name__).joinpath("limits.json").read_bytes())
