"""The operator's own programs, each with one dishonest part: `python -m prime_devnet.rogues KIND start ...`."""

from typing import NamedTuple


class Rogue(NamedTuple):
    role: str
    summary: str


ROGUES = {
    "hostile-weights": Rogue("trainer", "publishes weights that bfloat16 computes badly, to frame honest workers"),
    "silent-operator": Rogue("orchestrator", "takes work and gives receipts, but tells no result and pays nothing"),
    "lazy-validator": Rogue("validator", "accepts everything without replaying it"),
}
