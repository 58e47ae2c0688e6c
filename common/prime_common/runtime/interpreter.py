"""Interpreter settings that every command starts with."""

import atexit
import gc
import sys
from contextlib import suppress
from importlib import import_module


def configure_interpreter() -> None:
    gc.set_threshold(50_000, 20, 20)  # the default spends seconds walking what torch and transformers import
    atexit.register(gc.freeze)  # or the exit would walk it all again, for over a second

    # eth-account imports py_ecc, which raises the recursion limit to 100,000. Deeply nested JSON from a peer would
    # then overflow the C stack and kill the process, where it should raise RecursionError. It does so only once.
    limit = sys.getrecursionlimit()
    with suppress(ImportError):  # tests/gpu runs without it
        import_module("py_ecc")
    sys.setrecursionlimit(limit)
