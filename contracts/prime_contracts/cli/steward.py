"""prime-contracts pool ...: the commands of a pool that has a steward."""

from pathlib import Path
from typing import Annotated, Any

import typer

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address
from prime_common.protocol.merkle import Shares
from prime_common.runtime.files import write_atomically
from prime_common.shardcast import content_hash, fetch_document
from prime_contracts.cli.session import Session, command
from prime_contracts.records import Cap, PoolRun
from prime_contracts.units import format_time
from prime_contracts.values import parse_address, parse_amount, read_document, table, tokens

app = typer.Typer()


@command(app, "replace-key", in_pool=True)
def replace_key(session: Session, address: Annotated[str, typer.Argument(metavar="ADDRESS")]) -> None:
    """Make ADDRESS the orchestrator's key. The old one can do nothing more, and peers follow by themselves."""
    pool, new = session.pool, parse_address(address, "orchestrator")
    receipt = session.chain.replace_orchestrator(session.key, pool.id, new)
    text = f"Pool {pool.id}'s orchestrator is now {new}. Send it ETH, and start the orchestrator with its wallet."
    session.sent(receipt, text, orchestrator=new)


@command(app, "set-cap", in_pool=True)
def set_cap(
    session: Session,
    amount: Annotated[str, typer.Argument(metavar="SWARM")],
    period_seconds: Annotated[
        int | None, typer.Option(min=1, max=86_400, metavar="N", help="Default: the pool's, or an hour.")
    ] = None,
) -> None:
    """Set how much the orchestrator's key may settle in a period. A thief gets no more, and more pay must wait."""
    pool = session.pool
    cap = Cap(parse_amount(amount), period_seconds or (pool.cap or Cap(0)).period_seconds)
    receipt = session.chain.set_cap(session.key, pool.id, cap)
    text = (
        f"Pool {pool.id} may settle {tokens(cap.amount)} at once, and as much again every {cap.period_seconds} s. "
        f"A key that is stolen for a day can take {tokens(cap.most_taken(86_400))} of the escrow at most."
    )
    session.sent(receipt, text, cap=cap)


@command(app, "strike-outcome", in_pool=True)
def strike_outcome(session: Session, run: Annotated[int, typer.Argument(metavar="RUN", min=1)]) -> None:
    """Erase a false record of a run's model and shares. Replace the key that made it first."""
    receipt = session.chain.strike_outcome(session.key, session.pool.id, run)
    session.sent(receipt, f"Run {run} has no outcome now. An orchestrator that still serves it records the true one.")


@command(app, signs=False, in_pool=True)
def share(
    session: Session,
    owner: Annotated[str | None, typer.Argument(metavar="[OWNER]", help="Default: list every owner.")] = None,
    number: Annotated[
        int | None, typer.Option("--run", min=1, metavar="N", help="Default: the last that finished.")
    ] = None,
    model: Annotated[Path | None, typer.Option(metavar="DIR", help="Check that this is the run's model.")] = None,
    shares_path: Annotated[
        Path | None, typer.Option("--shares", metavar="FILE", help="A copy of the shares, in place of the relays.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Keep a copy of the shares.")] = None,
) -> None:
    """Check a finished run's model hash, and an owner's share of it, against the chain."""
    pool, run = session.pool, _finished_run(session, number)
    if shares_path:
        shares = read_document(shares_path, Shares)
    else:
        shares = Shares.decode(fetch_document(pool.relays, str(run.shares_hash)), f"The shares of run {run.number}")
    if shares.pool_id != pool.id or not run.records(shares):
        raise PrimeError(f"These shares are not what the chain records for run {run.number} of pool {pool.id}.")
    if model and (not model.is_dir() or content_hash(model) != run.model_hash):
        raise PrimeError(f"{model} is not a folder with the model of run {run.number}, whose hash is {run.model_hash}.")
    owners = [parse_address(owner, "owner")] if owner else sorted(shares.tokens, key=lambda one: -shares.tokens[one])
    parts = [_prove(session, shares, owners[0])] if owner else [_part(shares, one) for one in owners]
    if out:
        write_atomically(out, shares.encode())
    replaced = " (since replaced)" if run.recorded_by != pool.orchestrator else ""
    rows = [
        ("run", f"{run.number} of pool {pool.id}"),
        ("recorded", f"{format_time(run.finished_at)}, by {run.recorded_by}{replaced}"),
        ("model", f"{run.model_hash}, version {shares.policy_version}{f', as in {model}' if model else ''}"),
        *((part["owner"], f"{part['share']:.2%}: {part['tokens']:,} of {shares.total():,} tokens") for part in parts),
    ]
    session.show(
        {"pool_id": pool.id, "run": run, "policy_version": shares.policy_version, "owners": parts}, table(rows)
    )


def _finished_run(session: Session, number: int | None) -> PoolRun:
    session.chain.require_steward(pool_id := session.pool.id)
    if runs := [run for run in session.chain.runs(pool_id) if run.finished and number in (None, run.number)]:
        return runs[-1]
    raise PrimeError(f"Pool {pool_id} has recorded no outcome of {f'a run {number}' if number else 'any run'}.")


def _part(shares: Shares, owner: Address) -> dict[str, Any]:
    count = shares.tokens.get(owner, 0)
    return {"owner": owner, "tokens": count, "share": count / (shares.total() or 1)}


def _prove(session: Session, shares: Shares, owner: Address) -> dict[str, Any]:
    """With the proof that `Steward.hasShares` takes. An owner with no share has none."""
    if owner not in shares.tokens:
        return _part(shares, owner)
    proof = shares.tree().proof(owner)
    if not session.chain.has_shares(shares.pool_id, shares.run, owner, shares.tokens[owner], proof):
        raise PrimeError(f"The steward refuses the proof of {owner}'s share: the outcome has just changed. Try again.")
    return _part(shares, owner) | {"proof": proof}
