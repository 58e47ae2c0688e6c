"""From `[run]` to the terms in a run's rules."""

from pathlib import Path
from typing import Any

import structlog

from prime_common.errors import PrimeError
from prime_common.protocol.calibration import Calibration
from prime_common.protocol.relative import SHIPPED_LIMITS
from prime_common.protocol.rules import Rules
from prime_common.runtime.config import decode_text
from prime_common.runtime.run import RunSettings

log = structlog.get_logger()

_SETTINGS = frozenset(RunSettings.model_fields) & frozenset(Rules.model_fields) - {"model", "calibration"}
_CHOSEN_IF_UNSET = frozenset({"slash_bps", "validator_price_per_token"})


def choose_terms(run: RunSettings, mixture: bool = False) -> dict[str, Any]:
    """What the settings leave open stays as in the run's rules, if it has any: a later release may choose otherwise."""
    terms = {name: getattr(run, name) for name in _SETTINGS}
    fixed = run.read_rules() if run.rules_path.exists() else None
    calibration = _read_calibration(run.calibration) if run.calibration else None
    if calibration and not calibration.relative:
        terms["calibration"] = calibration
    else:
        terms["limits"] = limits = (calibration and calibration.relative) or (fixed and fixed.limits) or SHIPPED_LIMITS
        terms["validator_price_per_token"] = run.validator_price
        if "slash_bps" not in run.model_fields_set and (
            unmeasured := limits.unmeasured(run.engines, run.device_classes, mixture)
        ):
            terms["slash_bps"] = 0
            log.warning(
                "this run will reject on wide limits and never slash. For both, run prime-validator calibrate there",
                unmeasured=unmeasured,
            )
    if fixed:
        terms |= {name: getattr(fixed, name) for name in _CHOSEN_IF_UNSET - run.model_fields_set}
    return terms


def changed_terms(run: RunSettings, rules: Rules) -> list[str]:
    names = _SETTINGS - (_CHOSEN_IF_UNSET - run.model_fields_set)
    return sorted(name for name in names if getattr(rules, name) != getattr(run, name))


def _read_calibration(path: Path) -> Calibration:
    if not path.is_file():
        raise PrimeError(
            f"{path} does not exist. Make it with prime-validator calibrate, or leave out [run] calibration."
        )
    try:
        return Calibration.decode(decode_text(path.read_bytes()), str(path))
    except UnicodeDecodeError:
        raise PrimeError(f"{path} is not text. Make it with: prime-validator calibrate") from None
