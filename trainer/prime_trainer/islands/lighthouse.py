"""torchft's lighthouse, which says which islands are alive. It stores nothing, and may be started again."""

import socket
import threading

import structlog

from prime_common.errors import PrimeError
from prime_trainer.islands.addresses import require_private
from prime_trainer.islands.extra import FOR_EVER, import_torchft
from prime_trainer.islands.settings import IslandSettings

log = structlog.get_logger()


def serve_lighthouse(settings: IslandSettings, stop: threading.Event) -> None:
    host, _, port = settings.lighthouse.rpartition(":")
    try:
        address = require_private(socket.gethostbyname(host), "[islands] lighthouse")
        server = import_torchft().coordination.LighthouseServer(
            bind=f"{address}:{port}",
            min_replicas=1,
            # With a limit, newcomers that wait through a long round would outvote the islands at work, and train apart.
            join_timeout_ms=int(FOR_EVER.total_seconds() * 1000),
            heartbeat_timeout_ms=settings.timeout_seconds * 1000,
        )
    except (OSError, RuntimeError) as error:
        raise PrimeError(
            f"Cannot listen on {settings.lighthouse}: {error}. Run this on the host that [islands] lighthouse names."
        ) from None
    log.info("the lighthouse is up", address=f"{address}:{port}")
    stop.wait()
    server.shutdown()
