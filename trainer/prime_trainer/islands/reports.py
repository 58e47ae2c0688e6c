"""What each island tells the others when they meet, and what all of them work out from it alike."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from pydantic import BaseModel, ConfigDict


class IslandReport(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    terms: str  # a hash of all that the islands must have in common
    name: str
    ranks: int
    seasoned: bool = False  # its state comes from an outer step, and not from its own disk
    weights: str = ""  # the hash of those that it last agreed on or started from
    company: int = 0  # how many islands it last met
    speed: float | None = None  # tokens a second
    step: int = 0  # that it has trained up to
    cursor: str | None = None
    deal: str = ""  # names the meeting that gave it its share
    tokens: float = 0  # behind its pseudo-gradient
    metrics: dict[str, float] = {}


def counted_tokens(reports: Sequence[IslandReport]) -> list[float]:
    """An island that was cut off may have worked on samples that were dealt again. So only one deal's work counts."""
    totals: Counter[str] = Counter()
    for report in reports:
        totals[report.deal] += int(report.tokens)
    deal = totals.most_common(1)[0][0]
    return [report.tokens if report.deal == deal else 0 for report in reports]


def merge_metrics(reports: Sequence[IslandReport], tokens: Sequence[float]) -> dict[str, float]:
    """Means over the tokens that counted."""
    counted = [(report.metrics, weight) for report, weight in zip(reports, tokens, strict=True) if weight]
    merged = {}
    for name in dict.fromkeys(name for metrics, _ in counted for name in metrics):
        values, weights = zip(*((metrics[name], weight) for metrics, weight in counted if name in metrics), strict=True)
        merged[name] = fmean(values, weights)
    return merged | {"tokens": sum(tokens)}


def estimate_speeds(reports: Sequence[IslandReport]) -> tuple[float, ...]:
    """A newcomer's ranks are taken to be as fast as the others'."""
    rank_speed = fmean([report.speed / report.ranks for report in reports if report.speed] or [1])
    return tuple(report.speed or rank_speed * report.ranks for report in reports)


def deal_places(count: int, speeds: Sequence[float]) -> list[int]:
    """The island of each of a batch's samples: whichever would finish it soonest.

    Each first gets one, or a slow island's speed would never be measured again.
    """
    given, places = [0] * len(speeds), []
    for _ in range(count):
        place = min(range(len(speeds)), key=lambda each: (given[each] > 0, (given[each] + 1) / speeds[each]))
        given[place] += 1
        places.append(place)
    return places
