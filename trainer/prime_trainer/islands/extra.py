"""torchft, which only the `islands` extra installs."""

import logging
import os
import warnings
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

from prime_common.errors import FatalError

FOR_EVER = timedelta(days=30)  # torchft wants a limit for every wait


def require_torchft() -> None:
    if find_spec("torchft") is None:
        raise FatalError("Islands need torchft. Install it with: make install EXTRAS=islands")


def import_torchft() -> Any:
    require_torchft()
    os.environ.setdefault("RUST_LOG", "error")
    logging.getLogger("torchft").setLevel(logging.CRITICAL)  # it logs a traceback for every island that leaves
    warnings.filterwarnings("ignore", module="torchft")
    import torchft
    import torchft.checkpointing.pg_transport
    import torchft.coordination

    return torchft
