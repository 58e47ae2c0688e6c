"""The real torch engine, watched and slowed, for the worker's tests."""

import time

from prime_common.engines.torch_engine import TorchEngine
from prime_common.policy.verifying.reference import is_reference_check


class Recording(TorchEngine):
    """It is its own factory. Each step takes `group_seconds` more for every leased group in it."""

    def __init__(self, group_seconds=0):
        super().__init__()
        self.group_seconds = group_seconds
        self.started, self.running = [], set()  # samplings and tickets, but for the reference check's
        self.steps = self.most_groups = 0

    def __call__(self, *_, **__):
        return self

    def add(self, sampling):
        ticket = super().add(sampling)
        if not is_reference_check(sampling):
            self.started.append(sampling)
            self.running.add(ticket)
            self.most_groups = max(self.most_groups, len(self.running))
        return ticket

    def drop(self, ticket):
        self.running.discard(ticket)
        super().drop(ticket)

    def step(self, cancel=None):
        time.sleep(self.group_seconds * len(self.running))
        ended = super().step(cancel)
        self.steps += bool(self.running)
        self.running -= set(ended)
        return ended
