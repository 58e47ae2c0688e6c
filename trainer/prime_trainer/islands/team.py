"""What a training loop sees of the other islands. It is the same for every objective."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Protocol, TypeVar

from prime_trainer.islands.settings import IslandSettings
from prime_trainer.learning.ranks import Ranks
from prime_trainer.learning.trainee import Trainee

T = TypeVar("T")


class Team(Protocol):
    """Every rank makes every call. After a stop, `join` and `agree` may raise Cancelled.

    With islands, a trainee is fit to save or publish only straight after one of those two has returned. Both may move
    its `step` and `cursor` forward, to where the others are.
    """

    inner_steps: int  # the loop calls `agree` after each step that this divides, and after the last
    alone: bool

    def join(self, trainee: Trainee, afresh: bool = False) -> None:
        """`afresh` says that its weights have come from a model's files, and not from a checkpoint."""

    def take(self, batch: Sequence[T]) -> Sequence[T]:
        """This island's part of a batch that every island has. It may be empty."""

    def agree(self, trainee: Trainee, metrics: Mapping[str, float]) -> dict[str, float]:
        """Gives all islands the same weights, and returns their metrics as one.

        `metrics` cover the steps since the last call. They include `tokens` and `learn_seconds`.
        """


class Alone:
    inner_steps, alone = 1, True

    def join(self, trainee: Trainee, afresh: bool = False) -> None:
        pass

    def take(self, batch: Sequence[T]) -> Sequence[T]:
        return batch

    def agree(self, trainee: Trainee, metrics: Mapping[str, float]) -> dict[str, float]:
        return dict(metrics)


@contextmanager
def open_team(
    settings: IslandSettings | None, trainee: Trainee, run_hash: str, ranks: Ranks, stop: threading.Event
) -> Iterator[Team]:
    """Open it before a checkpoint is restored into `trainee`, and `join` afterwards."""
    if settings is None:
        yield Alone()
        return
    from prime_trainer.islands.island import Island  # imports torchft

    with closing(Island(settings, trainee, run_hash, ranks, stop)) as island:
        yield island
