"""prime-contracts case ..."""

import re
from pathlib import Path
from typing import Annotated

import typer

from prime_common.errors import PrimeError
from prime_common.protocol.verdict import Accusation
from prime_contracts.cli.session import Session, command
from prime_contracts.records import Case, CaseStatus
from prime_contracts.units import format_time
from prime_contracts.values import parse_address, read_document, table, tokens

app = typer.Typer(help="Open, appeal and close cases against nodes.", no_args_is_help=True)

CaseId = Annotated[int, typer.Argument(metavar="CASE", min=1, max=2**48 - 1)]


def _next_step(case: Case) -> str:
    if case.closed:
        return ""
    return f"{'appeal' if case.status is CaseStatus.OPEN else 'ruling'} by {format_time(case.deadline)}"


@command(app, "list", signs=False, in_pool=True)
def list_cases(
    session: Session, node: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Only this node's.")] = None
) -> None:
    """List cases, of every pool unless --pool is given."""
    cases = session.chain.cases_of(parse_address(node, "node")) if node else session.chain.cases()
    cases = [case for case in cases if session.pool_id in (None, case.pool_id)]
    rows = [(c.id, c.pool_id, c.node, c.status, tokens(c.penalty), _next_step(c)) for c in cases]
    session.show(cases, table([("case", "pool", "node", "status", "penalty", ""), *rows]) if rows else "No cases.")


@command(app, signs=False)
def show(session: Session, case_id: CaseId) -> None:
    """Show a case."""
    case = session.chain.require_case(case_id)
    rows = [
        ("case", f"{case.id} in pool {case.pool_id}"),
        ("status", f"{case.status}; {_next_step(case)}".removesuffix("; ")),
        ("node", case.node),
        ("opened", format_time(case.opened_at)),
        ("submission", case.submission_hash),
        ("penalty", f"{tokens(case.penalty)}, and {tokens(case.appeal_bond)} more if an appeal is lost"),
        *(("accuser", accuser) for accuser in case.accusers),
    ]
    session.show(case, table(rows))


@command(app)
def accuse(session: Session, accusation: Annotated[Path, typer.Argument(metavar="FILE")]) -> None:
    """Open a case from a JSON file with a signed submission and a quorum of fraud verdicts."""
    receipt = session.chain.accuse(session.key, read_document(accusation, Accusation))
    case = session.chain.require_case(receipt.event("Accused").args["case_id"])
    session.sent(receipt, f"Case {case.id} is open against {case.node}: {_next_step(case)}.", case=case)


@command(app)
def appeal(
    session: Session,
    case_id: CaseId,
    signature: Annotated[str | None, typer.Option(metavar="HEX", help="Relay the node key's signed appeal.")] = None,
) -> None:
    """Appeal as the node's owner. The bond comes from the stake, and is burned only if the appeal is lost."""
    if signature is None:
        receipt = session.chain.appeal(session.key, case_id)
    elif re.fullmatch(r"0x[0-9a-fA-F]{130}", signature):
        receipt = session.chain.relay_appeal(session.key, case_id, signature)
    else:
        raise PrimeError("A signature is 0x and 130 hex digits. Copy it again.")
    case = session.chain.require_case(case_id)
    session.sent(receipt, f"Case {case_id} is appealed: {_next_step(case)}.", case=case)


@command(app)
def rule(
    session: Session,
    case_id: CaseId,
    slash: Annotated[bool, typer.Option("--slash", help="The node cheated: burn the penalty and appeal bond.")] = False,
    overturn: Annotated[bool, typer.Option("--overturn", help="It did not: cut the accusers' bonds.")] = False,
) -> None:
    """As the arbiter, decide an appeal."""
    if slash == overturn:
        raise PrimeError("Pass either --slash or --overturn.")
    text = f"Case {case_id} is {'upheld: the node is slashed' if slash else 'overturned: the stake is intact'}."
    session.transact(text, "Staking", "rule", case_id, slash)


@command(app)
def execute(session: Session, case_id: CaseId) -> None:
    """Burn the penalty of a case that nobody appealed in time. Anyone may."""
    receipt = session.chain.execute(session.key, case_id)
    amount = receipt.event("Slashed").args["amount"]
    session.sent(receipt, f"Case {case_id} is executed: {tokens(amount)} are burned.", amount=amount)


@command(app)
def dismiss(session: Session, case_id: CaseId) -> None:
    """End an appealed case at no cost to anyone. The arbiter may at any time, and anyone after the deadline."""
    session.transact(f"Case {case_id} is dismissed.", "Staking", "dismiss", case_id)
