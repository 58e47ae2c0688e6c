"""A row's columns as the run's own reward functions get them."""

import base64
import math
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

from prime_common.environments.data.limits import MAX_NESTING
from prime_common.environments.data.rows import Row


def export_columns(row: Row) -> dict[str, Any]:
    """Every named column, under the file's own name for it."""
    named = zip(row.names, row.values.values(), strict=True)
    return {name: make_json_safe(value) for name, value in named if name}


def make_json_safe(value: Any, depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise ValueError(f"a cell is nested over {MAX_NESTING} levels deep")
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {name: make_json_safe(field, depth + 1) for name, field in value.items()}
    if isinstance(value, list | tuple):
        return [make_json_safe(item, depth + 1) for item in value]
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    # A decimal stays text, because a float would lose digits.
    return format(value, "f") if isinstance(value, Decimal) else str(value)
