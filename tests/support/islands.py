"""Islands' leaders as threads of a test, on real torchft and loopback sockets."""

import threading
from contextlib import ExitStack

import torch

from prime_common.runtime.threads import beside
from prime_devnet.plan import choose_ports
from prime_trainer.islands.lighthouse import serve_lighthouse
from prime_trainer.islands.meeting import Envoy
from prime_trainer.islands.reports import IslandReport
from prime_trainer.islands.settings import IslandSettings

SHAPES = {"matrix": torch.Size([30, 50]), "bias": torch.Size([7])}
NESTEROV = {"outer_learning_rate": 0.7, "outer_momentum": 0.9}


def free_place():
    return f"127.0.0.1:{choose_ports({}, ['lighthouse'])['lighthouse']}"


def together(*works):
    return [future.result(60) for future in [beside("island", work) for work in works]]


def learn(envoy, change, tokens=100, seconds=1.0, **metrics):
    """One round's work, as a function that hands it in."""
    envoy.change.values[:] = change
    step, metrics = envoy.outer.step + 1, {"tokens": tokens, "learn_seconds": seconds, **metrics}
    return lambda: envoy.contribute(step, f"after {step}", metrics)


class Archipelago(ExitStack):
    def __init__(self):
        super().__init__()
        self.place, self.stop = free_place(), threading.Event()
        self.callback(self.put_out_light)
        self.light()

    def light(self):
        self._dark = threading.Event()
        self._lighthouse = beside("lighthouse", lambda: serve_lighthouse(self.settings("lighthouse"), self._dark))

    def put_out_light(self):
        self._dark.set()
        self._lighthouse.result(10)

    def settings(self, name, **changes):
        return IslandSettings(lighthouse=self.place, interface="lo", name=name, timeout_seconds=3, **changes)

    def island(self, name, terms="run", **changes):
        report = IslandReport(terms=terms, name=name, ranks=1)
        envoy = Envoy(self.settings(name, **changes), SHAPES, report, torch.device("cpu"), self.stop)
        self.callback(envoy.group.close)
        return envoy

    def met(self, *names, **changes):
        """Islands that have all been dealt a share."""
        envoys = [self.island(name, **changes) for name in names]

        def arrive(envoy):
            while len(envoy.arrive(0, None).speeds) < len(names):
                pass

        together(*(lambda envoy=envoy: arrive(envoy) for envoy in envoys))
        return envoys
