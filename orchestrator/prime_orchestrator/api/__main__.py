"""The API's process, which `process.py` starts. Its arguments are the descriptors of its sockets."""

import os
import pickle
import resource
import sys
import threading
from contextlib import suppress
from pathlib import Path

MAX_FILES = 2048  # bounds the connections, and so their memory. Further ones wait to be accepted.


def _end_with_the_writer() -> None:
    """The kernel closes the writer's end of the pipe, however it dies."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main() -> None:
    packed_setup = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_the_writer, daemon=True).start()  # before the imports: it holds the port already

    import asyncio
    import gc
    import socket

    import structlog

    from prime_common.errors import PrimeError
    from prime_common.runtime.logs import configure_logs

    gc.disable()  # it would only walk what is being imported
    from prime_orchestrator.api.server import serve

    gc.freeze()
    gc.enable()
    configure_logs()
    files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(files, MAX_FILES), most))
    with suppress(OSError):  # when CPU or memory runs short, the writer comes first
        os.nice(5)
        Path("/proc/self/oom_score_adj").write_text("1000")
    listener, *lines = (socket.socket(fileno=int(number)) for number in sys.argv[1:])
    try:
        asyncio.run(serve(pickle.loads(packed_setup), listener, lines, asyncio.Event().wait))
    except PrimeError as error:  # the certificate has gone bad since the writer checked it
        structlog.get_logger().error("the API cannot start", cause=str(error))
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
