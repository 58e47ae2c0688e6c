"""Runs the commands of a rogue's role, with the rogue inside."""

import sys
from importlib import import_module

from prime_devnet.rogues import ROGUES


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in ROGUES:
        kinds = "\n".join(f"  {kind:17}the {role} {summary}" for kind, (role, summary) in ROGUES.items())
        print(f"Usage: python -m prime_devnet.rogues KIND start [its role's options]\n\n{kinds}", file=sys.stderr)
        sys.exit(0 if sys.argv[1:] == ["--help"] else 2)
    kind = sys.argv.pop(1)
    import_module(f"prime_devnet.rogues.{kind.replace('-', '_')}").install()
    import_module(f"prime_{ROGUES[kind].role}.cli").main()


main()
