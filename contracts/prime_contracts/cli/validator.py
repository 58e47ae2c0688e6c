"""prime-contracts validator ..."""

from dataclasses import asdict
from typing import Annotated

import typer

from prime_contracts.cli.session import Session, command
from prime_contracts.records import Pool, Validator
from prime_contracts.values import parse_address, parse_amount, table, tokens

app = typer.Typer(help="Admit validators, and manage a validator's bond.", no_args_is_help=True)

AddressArgument = Annotated[str, typer.Argument(metavar="ADDRESS")]


def _standing(validator: Validator | None, pool: Pool) -> str:
    if validator is None or not validator.admitted:
        return "not admitted"
    if validator.can_vote(pool):
        return "voting"
    return "unbonding" if validator.unbonding else f"{tokens(pool.min_stake - validator.bond)} short of a full bond"


def _report(session: Session, address: str) -> str:
    pool = session.pool
    return f"In pool {pool.id}, {address} is {_standing(session.chain.validator(pool.id, address), pool)}."


@command(app, "list", signs=False, in_pool=True)
def list_validators(session: Session) -> None:
    """List the validators that the pool ever admitted."""
    pool, validators = session.pool, session.chain.validators(session.pool.id)
    rows = [(one.address, tokens(one.bond), one.open_cases, _standing(one, pool)) for one in validators]
    session.show(
        [asdict(one) | {"can_vote": one.can_vote(pool)} for one in validators],
        table([("validator", "bond", "open cases", "standing"), *rows]) if rows else "No validators.",
    )


@command(app, in_pool=True)
def admit(session: Session, address: AddressArgument) -> None:
    """As the operator, let a validator vote once it has bonded."""
    address = parse_address(address, "validator")
    receipt = session.chain.admit_validator(session.key, session.pool.id, address)
    session.sent(receipt, _report(session, address))


@command(app, in_pool=True)
def remove(session: Session, address: AddressArgument) -> None:
    """As the operator, stop a validator's votes from counting. Its bond stays its own."""
    address = parse_address(address, "validator")
    receipt = session.chain.remove_validator(session.key, session.pool.id, address)
    session.sent(receipt, _report(session, address))


@command(app, in_pool=True)
def bond(
    session: Session,
    amount: Annotated[str | None, typer.Argument(metavar="[SWARM]", help="Default: what a full bond lacks.")] = None,
) -> None:
    """Add to the wallet's bond. This cancels any unbonding."""
    pool, address = session.pool, session.key.address
    mine = session.chain.validator(pool.id, address)
    missing = pool.min_stake - (mine.bond if mine else 0)
    if amount is None and missing <= 0:
        return session.show(mine, f"The bond is already full, so nothing was sent. {_report(session, address)}")
    units = missing if amount is None else parse_amount(amount)
    receipt = session.chain.bond_validator(session.key, pool.id, units)
    with session.after_paying(f"Transaction {receipt.tx_hash} added to the bond"):
        return session.sent(receipt, f"Bonded {tokens(units)}. {_report(session, address)}", amount=units)


@command(app, in_pool=True)
def unbond(session: Session) -> None:
    """Stop voting, so that the bond can be withdrawn once its open cases close."""
    receipt = session.chain.unbond_validator(session.key, session.pool.id)
    session.sent(receipt, f"Unbonded. Next run: prime-contracts validator withdraw --pool {session.pool.id}")


@command(app, in_pool=True)
def withdraw(session: Session) -> None:
    """Take back the wallet's bond, after unbonding."""
    receipt = session.chain.withdraw_bond(session.key, session.pool.id)
    amount = receipt.event("BondWithdrawn").args["amount"]
    session.sent(receipt, f"{session.key.address} got {tokens(amount)} back.", amount=amount)
