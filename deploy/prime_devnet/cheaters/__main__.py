"""Runs prime-worker's own commands with a cheat inside."""

import os
import sys
from functools import partial

from prime_devnet.cheaters import KINDS


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in KINDS:
        kinds = "\n".join(f"  {kind:14}{summary}" for kind, summary in KINDS.items())
        print(f"Usage: python -m prime_devnet.cheaters KIND start [prime-worker's options]\n\n{kinds}", file=sys.stderr)
        sys.exit(0 if sys.argv[1:] == ["--help"] else 2)
    kind = sys.argv.pop(1)
    # A cheater that appealed would only lose its bond too.
    os.environ.setdefault("PRIME_AUTO_APPEAL", "0")

    from prime_devnet.cheaters.engine import Stoic, Withholder, abandon, make_engine
    from prime_devnet.cheaters.holding import Selector, Sitter
    from prime_devnet.replacing import replace_part
    from prime_node import stake
    from prime_node.cli import run_with

    replace_part(stake, Stoic)
    match kind:
        case "withhold":
            run_with(packer=Withholder())
        case "abandon":
            run_with(packer=abandon)
        case "sitter":
            replace_part(stake, Sitter)
            run_with(packer=lambda *_: b"x")
        case "hold-back":
            replace_part(stake, Selector)
            run_with()
        case _:
            run_with(engine_factory=partial(make_engine, kind))


main()
