"""Work that goes on beside a training step."""

from collections.abc import Callable
from concurrent.futures import Future

from prime_common.runtime.threads import start_thread


def beside(name: str, work: Callable[[], object]) -> Future[None]:
    """Unlike an executor's, its thread does not keep a failed trainer alive while it waits for the orchestrator."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    start_thread(name, run)
    return outcome
