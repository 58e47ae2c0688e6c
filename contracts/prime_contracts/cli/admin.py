"""prime-contracts admin ..."""

from typing import Annotated

import typer

from prime_contracts.cli.session import Session, command
from prime_contracts.values import parse_address

app = typer.Typer(help="Pause the network, or hand over the admin role.", no_args_is_help=True)


@command(app)
def pause(session: Session) -> None:
    """Stop new pools, funding, joins, bonds and accusations. Withdrawals, claims and appeals go on."""
    session.transact("The network is paused.", "Registry", "pause")


@command(app)
def resume(session: Session) -> None:
    """Lift the pause."""
    session.transact("The network is running.", "Registry", "unpause")


@command(app)
def offer(session: Session, address: Annotated[str, typer.Argument(metavar="ADDRESS")]) -> None:
    """Offer the admin role. Nothing changes until that address accepts."""
    address = parse_address(address, "new admin")
    text = f"{address} can now run: prime-contracts admin accept"
    session.transact(text, "Registry", "transferOwnership", address)


@command(app)
def accept(session: Session) -> None:
    """Take the admin role that was offered to the wallet."""
    session.transact("The wallet is now the admin.", "Registry", "acceptOwnership")
