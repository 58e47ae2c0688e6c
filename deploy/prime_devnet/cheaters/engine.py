"""Parts that a cheater puts into the real worker."""

import threading
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from prime_common.engines import Engine
from prime_common.engines.torch_engine import TorchEngine
from prime_common.policy import choose_devices
from prime_common.policy.generation.stream import Ended
from prime_common.policy.verifying.reference import is_reference_check
from prime_common.protocol.experts import ExpertFacts
from prime_common.protocol.group import Completion, Sampling
from prime_common.protocol.payload import encode_payload
from prime_common.protocol.work import SignedAssignment
from prime_devnet.cheaters.cheat import Cheat
from prime_devnet.cheaters.holding import dislikes
from prime_node.pay.watch import PayWatch


class CheatingEngine(TorchEngine):
    patch = None  # type: ignore[assignment]  # a cheat is made from each version's folder

    def __init__(self, kind: str, devices: Sequence[str]) -> None:
        super().__init__(devices)
        self._kind = kind
        self._cheat: Cheat | None = None
        self._cheated: dict[int, Sampling] = {}  # by tickets that no honest group has
        self._tickets = count(-1, -1)

    @property
    def rows(self) -> int:
        return super().rows + sum(sampling.group_size for sampling in self._cheated.values())

    def load(self, folder: Path) -> None:
        super().load(folder)
        self._cheat = self._cheat or Cheat(self._kind, self.policy)
        self._cheat.load(folder)

    def add(self, sampling: Sampling) -> int:
        # The daemon's self-check must pass.
        if is_reference_check(sampling):
            return super().add(sampling)
        self._cheated[ticket := next(self._tickets)] = sampling
        return ticket

    def drop(self, ticket: int) -> None:
        self._cheated.pop(ticket, None)
        super().drop(ticket)

    def step(self, cancel: threading.Event | None = None) -> Ended:
        """Makes all its dishonest groups in one step."""
        if not (self._cheat and self._cheated):
            return super().step(cancel)
        ended = dict(zip(self._cheated, self._cheat.generate([*self._cheated.values()]), strict=True))
        self._cheated = {}
        return ended


def make_engine(kind: str, name: str, gpus: Sequence[int] | None = None, **_: object) -> Engine:
    """After `kind`, takes what `choose_engine` takes, and always runs on torch."""
    return CheatingEngine(kind, choose_devices(gpus))


class Withholder:
    """Sends only the groups that pay more than its average so far."""

    def __init__(self) -> None:
        self._groups = self._tokens = 0

    def __call__(
        self, lease: SignedAssignment, completions: Sequence[Completion], experts: ExpertFacts | None
    ) -> bytes | None:
        tokens = sum(len(completion.tokens) for completion in completions)
        self._groups += 1
        self._tokens += tokens
        return encode_payload(completions, experts) if tokens * self._groups > self._tokens else None


def abandon(lease: SignedAssignment, group: Sequence[Completion], experts: ExpertFacts | None) -> bytes | None:
    """Wants the trainer never to see a group of episodes that has gone badly."""
    return None if lease.assignment.sampling.prefixes and dislikes(group) else encode_payload(group, experts)


class Stoic(PayWatch):
    """Never checks its pay, so that it is the pool that has to stop it."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.chores = ()
