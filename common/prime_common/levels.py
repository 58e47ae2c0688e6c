"""The running level of rounding on each task, which spares most honest groups a control of their own."""

import random
from dataclasses import dataclass, field

from prime_common.protocol.base import Hash
from prime_common.protocol.limits import Statistics
from prime_common.protocol.relative import Rounding

CONTROL_SHARE = 0.05
_FIRST_CONTROLS = 4
_MEMORY_GROUPS = 16
_SUMS = ("gap_expected", "gap_trimmed_sum")  # these grow with a group's choices


@dataclass
class Level:
    """Each new policy version starts from the last one's level, and its first group gets a control."""

    chance: random.Random = field(default_factory=random.SystemRandom)
    _figures: dict[str, float] = field(default_factory=dict)
    _groups: int = 0
    _versions: list[Hash] = field(default_factory=list)

    def is_due(self, policy_hash: Hash) -> bool:
        """Whether the next group gets a control whatever it shows. Only such groups are a fair sample."""
        fresh = self._groups < _FIRST_CONTROLS or policy_hash not in self._versions
        return fresh or self.chance.random() < CONTROL_SHARE

    def add(self, policy_hash: Hash, statistics: Statistics, rounding: Rounding) -> None:
        self._groups += 1
        if policy_hash not in self._versions:
            self._versions = [policy_hash, *self._versions[:_MEMORY_GROUPS]]
        for name, value in (rounding.model_dump(exclude={"measured"}) | {"choices": statistics.choices}).items():
            level = self._figures.get(name, 0)
            self._figures[name] = level + (value - level) / min(self._groups, _MEMORY_GROUPS)

    def estimate(self, statistics: Statistics) -> Rounding:
        figures = dict(self._figures)
        size = statistics.choices / max(figures.pop("choices"), 1)
        return Rounding(**figures | {name: figures[name] * size for name in _SUMS}, measured=False)
