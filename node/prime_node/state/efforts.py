"""What became of each group that the node made."""

from enum import StrEnum
from typing import NamedTuple

_TAKEN_BACK = "taken back as "


class Fate(StrEnum):
    PENDING = "pending"
    ACCEPTED = "accepted"
    EXCUSED = "excused"  # unpaid, and a bonded validator's verdict or a late receipt shows why
    WITHHELD = "withheld"  # unpaid on the orchestrator's word alone, so still owed


class Effort(NamedTuple):
    """One group."""

    made_at: float
    dated_at: float  # when its fate counts from
    tokens: int
    fate: Fate
    cause: str = ""

    @property
    def taken_back(self) -> bool:
        """It counted as accepted before it was lost."""
        return self.fate is not Fate.ACCEPTED and self.cause.startswith(_TAKEN_BACK)

    def after(self, fate: Fate, cause: str, now: float) -> "Effort":
        """A loss is news whenever it comes. A changed decision is not, or old accepts could be used to bury losses."""
        if fate is not Fate.ACCEPTED and (self.fate is Fate.ACCEPTED or self.taken_back):
            cause = _TAKEN_BACK + cause
        if self.fate is Fate.PENDING or (self.fate is Fate.ACCEPTED and fate is not Fate.ACCEPTED):
            return self._replace(dated_at=now, fate=fate, cause=cause)
        restored = fate is Fate.ACCEPTED and self.fate is not Fate.ACCEPTED
        return self._replace(dated_at=self.made_at if restored else self.dated_at, fate=fate, cause=cause)
