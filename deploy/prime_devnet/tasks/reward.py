"""The calculator task's reward. It serves any problems whose `target` column is a number."""

import math
import re


def correct(completions: list[str], target: list[str], **columns: object) -> list[float]:
    """1 if the answer, which is the episode's last turn, ends on the right number."""
    said = (re.findall(r"(?:(?<![\w)])-)?\d+(?:\.\d+)?", re.sub(r",(?=\d{3})", "", text)) for text in completions)
    return [
        float(any(math.isclose(float(last), float(right), rel_tol=1e-6) for last in numbers[-1:]))
        for numbers, right in zip(said, target, strict=True)
    ]
