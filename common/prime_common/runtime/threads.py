"""Background threads whose death is never silent."""

import os
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

import structlog

from prime_common.errors import PrimeError

log = structlog.get_logger()
T = TypeVar("T")

THREAD_DIED_EXIT_CODE = 70  # EX_SOFTWARE: a supervisor starts the process again
_owns_process = False


@contextmanager
def end_process_if_a_thread_dies() -> Iterator[None]:
    """`run_app` runs every command in this. A program that only imports this package, such as pytest, lives on."""
    global _owns_process
    _owns_process = True
    try:
        yield
    finally:
        _owns_process = False


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Runs `target` on a daemon thread. If it raises, that is logged, and a command's process ends at once.

    A service that lost a thread would look healthy and leave that thread's duty undone.
    """

    def run() -> None:
        try:
            target()
        except BaseException:
            try:
                # Formatted here, because structlog's default would print local variables, and those include keys.
                log.critical("a background thread died", thread=name, exception=traceback.format_exc())
            finally:
                if _owns_process:
                    os._exit(THREAD_DIED_EXIT_CODE)
            raise

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


def beside(name: str, work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's, its thread does not keep a failed process alive while it waits for a peer."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            result = work()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(result)

    start_thread(name, run)
    return outcome


def check_alive(*threads: threading.Thread) -> None:
    """For library code, whose host program outlives a dead thread and must be told of it."""
    for thread in threads:
        if not thread.is_alive():
            raise PrimeError(f"The background thread {thread.name} died. Its traceback is in the log.")
