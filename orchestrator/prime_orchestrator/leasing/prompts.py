"""Which training problem the next lease gets."""

from dataclasses import dataclass

from prometheus_client import Counter
from sqlalchemy.orm import Session

from prime_common.environments import Dataset, Prompter
from prime_common.protocol.group import Problem
from prime_orchestrator.store.database import get_fact, set_fact

_LONG_PROMPTS = Counter("prime_orchestrator_long_prompts", "Problems passed over for the length of their prompt.")


@dataclass(frozen=True)
class Prompt:
    draw: int
    problem: Problem
    target_tokens: int | None
    tokens: tuple[int, ...]


class Prompts:
    """With thinking budgets, a short queue of draws lets long ones go to fast nodes.

    Every draw is still leased, and none waits long, so the mix that the trainer sees is the dataset's.
    """

    def __init__(self, dataset: Dataset, prompter: Prompter, budgets: tuple[int, ...], max_prompt_tokens: int) -> None:
        self._dataset = dataset
        self._prompter = prompter
        self._budgets = sorted(budgets)
        self._max_prompt_tokens = max_prompt_tokens
        self.conversation = prompter.messages
        self.sorts_by_speed = len(budgets) > 1
        self._queue_length = 4 * len(budgets) if self.sorts_by_speed else 1

    def check(self) -> None:
        """Fails at start, and not at the first lease, if no prompt fits."""
        self._first_fit(0)

    def take(self, db: Session, speed_rank: float) -> Prompt:
        """`speed_rank` runs from 0 for the slowest node to 1 for the fastest."""
        position = get_fact(db, "draws") or {"next": 0, "waiting": []}
        upcoming, waiting = position["next"], list(position["waiting"])
        while len(waiting) < self._queue_length:
            waiting.append(self._first_fit(upcoming))
            upcoming = waiting[-1] + 1
        chosen = waiting[0]
        if len(waiting) > 1 and upcoming - chosen < 4 * self._queue_length:
            ideal = self._budgets[min(int(speed_rank * len(self._budgets)), len(self._budgets) - 1)]
            chosen = min(waiting, key=lambda draw: abs((self._dataset.draw(draw)[1] or 0) - ideal))
        waiting.remove(chosen)
        set_fact(db, "draws", {"next": upcoming, "waiting": waiting})
        return self.at(chosen)

    def at(self, draw: int) -> Prompt:
        problem, target_tokens = self._dataset.draw(draw)
        return Prompt(draw, problem, target_tokens, self._prompter.encode(problem, target_tokens))

    def _first_fit(self, start: int) -> int:
        draw = self._dataset.first_fit(start, self._prompter, self._max_prompt_tokens)
        _LONG_PROMPTS.inc(draw - start)
        return draw
