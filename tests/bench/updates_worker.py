"""A worker's way to a version, in this release or in 0.1.0. It answers each version on stdin with what it cost."""

import json
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import structlog
import torch

from prime_common.protocol.group import PolicyVersion
from prime_common.runtime.interpreter import configure_interpreter


def spent():
    """CPU seconds of all threads, and every byte passed to `write`, whether or not it has reached the disk yet."""
    return time.process_time(), psutil.Process().io_counters().write_chars


def serve(kind, folder, url, publisher):
    rules = SimpleNamespace(publisher=publisher, limits=None)
    if kind == "0.1.0":
        from prime_node.engines.torch_engine import TorchEngine
        from prime_node.generator import Generator
        from prime_node.weights import Weights

        generator = Generator(TorchEngine, 1, None)
    else:
        from prime_common.engines.torch_engine import TorchEngine
        from prime_node.work.generator import Generator
        from prime_node.work.weights import Weights

        generator = Generator(TorchEngine, rules, None)
    weights = Weights(Path(folder), lambda: [url], rules, 2**40, threading.Event())
    for line in sys.stdin:
        version, before = PolicyVersion.decode(line), spent()
        generator.load(version, weights)
        print(json.dumps([now - then for now, then in zip(spent(), before, strict=True)]), flush=True)
    weights.close()


if __name__ == "__main__":
    structlog.configure(
        wrapper_class=structlog.make_filtering_bound_logger("warning"),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
    configure_interpreter()
    torch.set_num_threads(1)
    serve(*sys.argv[1:])
