"""prime-contracts pool ..."""

import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from prime_common.errors import PrimeError
from prime_common.protocol.judging import check_rules
from prime_common.protocol.rules import Rules
from prime_contracts.cli.session import Session, command
from prime_contracts.records import NOBODY, Pool, PoolRun, Requirements
from prime_contracts.units import format_time, format_tokens
from prime_contracts.unsigned import Unsigned
from prime_contracts.values import (
    check_endpoints,
    check_relays,
    parse_address,
    parse_amount,
    read_document,
    table,
    tokens,
)

app = typer.Typer(help="Create, fund, inspect and close pools.", no_args_is_help=True)

Endpoints = Annotated[
    list[str] | None,
    typer.Option("--endpoint", metavar="MULTIADDR", help="Where the orchestrator listens: /ip4/HOST/tcp/PORT."),
]
Relays = Annotated[list[str] | None, typer.Option("--relay", metavar="URL", help="A server of weights and documents.")]


def _least(help: str, bits: int) -> Any:
    return typer.Option(min=0, max=2**bits - 1, metavar="N", help=help, rich_help_panel="Least hardware of a node")


@command(app)
def create(
    session: Session,
    rules: Annotated[Path, typer.Option(metavar="FILE", help="The rules.json from prime-trainer prepare.")],
    orchestrator: Annotated[str, typer.Option(metavar="ADDRESS", help="The orchestrator's key. It cannot change.")],
    endpoints: Endpoints = None,
    relays: Relays = None,
    escrow: Annotated[str, typer.Option(metavar="SWARM", help="The first funding.")] = "0",
    min_stake: Annotated[str, typer.Option(metavar="SWARM", help="The least stake, and the least bond.")] = "100",
    quorum: Annotated[int, typer.Option(min=0, max=255, metavar="N", help="Validators that an accusation needs.")] = 2,
    gpus: Annotated[int, _least("GPUs.", 16)] = 0,
    gpu_memory_mib: Annotated[int, _least("Memory of each GPU.", 32)] = 0,
    cpu_cores: Annotated[int, _least("CPU cores.", 16)] = 0,
    memory_mib: Annotated[int, _least("Main memory.", 32)] = 0,
    disk_gib: Annotated[int, _least("Disk space.", 32)] = 0,
) -> None:
    """Create a pool for one run and one orchestrator's key. `prime-orchestrator open` makes one for many."""
    run_rules = read_document(rules, Rules)
    check_rules(run_rules)
    check_endpoints(endpoints or ())
    check_relays(relays or ())
    if isinstance(session.key, Unsigned) and parse_amount(escrow):
        # Another pool may take the next id first, and would get the escrow.
        session.key.note = f"The pool has no id until then, so fund it afterwards: prime-contracts pool fund {escrow}"
    pool = session.chain.create_pool(
        session.key,
        run_rules,
        orchestrator=parse_address(orchestrator, "orchestrator"),
        endpoints=endpoints or (),
        relays=relays or (),
        min_stake=parse_amount(min_stake),
        quorum=quorum,
        requirements=Requirements(gpus, gpu_memory_mib, cpu_cores, memory_mib, disk_gib),
        escrow=parse_amount(escrow),
    )
    with session.after_paying(f"Pool {pool.id} was created"):
        _show(session, pool, run_rules.validator_price_per_token)


def _show(session: Session, pool: Pool, validator_price: int | None = None) -> None:
    """The chain does not hold the validators' price: only the rules do."""
    wage = {"validator_price_per_token": validator_price} if validator_price else {}
    escrow, epoch = session.chain.escrow(pool.id), session.chain.latest_epoch(pool.id)
    runs = session.chain.runs(pool.id)
    least = ", ".join(f"{name} {value}" for name, value in asdict(pool.requirements).items() if value)
    rows = [
        ("pool", f"{pool.id} ({pool.status})"),
        ("operator", pool.operator),
        ("orchestrator", "none yet" if pool.orchestrator == NOBODY else pool.orchestrator),
        *_stewardship(pool, runs),
        ("charter hash" if pool.steward else "run hash", pool.run_hash),
        (
            "least price" if pool.steward else "price",
            f"{tokens(pool.price_per_token)} for each accepted completion token",
        ),
        *(
            ("validators' price", f"{tokens(price)} for each token replayed, also from escrow")
            for price in wage.values()
        ),
        ("least stake", tokens(pool.min_stake)),
        ("slash", f"{pool.slash_bps / 100:g}% of the stake, on the word of {pool.quorum} validators"),
        ("least hardware", f"{least} (self-reported)" if least else "any"),
        *(("endpoint", endpoint) for endpoint in pool.endpoints),
        *(("relay", relay) for relay in pool.relays),
        (
            "escrow",
            ", ".join(f"{tokens(getattr(escrow, n))} {n}" for n in ("funded", "settled", "paid", "refunded")),
        ),
        ("epochs", epoch.index if epoch else 0),
    ]
    session.show(asdict(pool) | wage | {"escrow": escrow, "latest_epoch": epoch, "runs": runs}, table(rows))


def _stewardship(pool: Pool, runs: list[PoolRun]) -> Iterator[tuple[str, str]]:
    if pool.steward is None:
        yield "steward", "none, so the pool has one run and one orchestrator's key"
        return
    yield from (("former key", f"{key.address}, until {format_time(key.replaced_at)}") for key in pool.former_keys)
    yield "steward", pool.steward
    cap = pool.cap
    yield "cap", f"{tokens(cap.amount)} settled every {cap.period_seconds} s" if cap else "none, so nothing is settled"
    for run in runs:
        yield f"run {run.number}", f"opened {format_time(run.opened_at)}, with the rules {run.rules_hash}"
        if run.finished:
            yield "", f"finished {format_time(run.finished_at)}, with the model {run.model_hash}"


def _newest_run(pool: Pool) -> str:
    if pool.run is None:
        return "none yet" if pool.steward else "its only one"
    return f"{pool.run.number}{', finished' if pool.run.finished else ''}"


@command(app, signs=False, in_pool=True)
def show(session: Session) -> None:
    """Show a pool's terms, escrow and runs."""
    _show(session, session.pool)


@command(app, "list", signs=False)
def list_pools(session: Session) -> None:
    """List every pool."""
    pools = session.chain.pools()
    rows = [
        (
            p.id,
            p.status,
            p.operator,
            *map(format_tokens, (p.price_per_token, p.min_stake)),
            p.steward or "none",
            _newest_run(p),
        )
        for p in pools
    ]
    heads = ("pool", "status", "operator", "least price", "least stake", "steward", "run")
    session.show(pools, table([heads, *rows]) if rows else "No pools.")


@command(app, in_pool=True)
def fund(session: Session, amount: Annotated[str, typer.Argument(metavar="SWARM")]) -> None:
    """Add to the escrow. What is never settled goes back to the operator, whoever paid it in."""
    units = parse_amount(amount)
    receipt = session.chain.fund_pool(session.key, session.pool.id, units)
    with session.after_paying(f"Transaction {receipt.tx_hash} funded the pool"):
        escrow = session.chain.escrow(session.pool.id)
    session.sent(receipt, f"Pool {session.pool.id} now has {tokens(escrow.unsettled)} unsettled.", escrow=escrow)


@command(app, "set-endpoints", in_pool=True)
def set_endpoints(session: Session, endpoints: Endpoints = None, relays: Relays = None) -> None:
    """Replace the endpoints, the relays or both. A list that is not given stays."""
    if not endpoints and not relays:
        raise PrimeError("Nothing to set. Pass --endpoint or --relay, once for each entry of the new list.")
    check_endpoints(endpoints or ())
    check_relays(relays or ())
    pool = session.pool
    receipt = session.chain.set_endpoints(session.key, pool.id, endpoints or pool.endpoints, relays or pool.relays)
    session.sent(receipt, f"Pool {pool.id} has its new endpoints and relays.")


@command(app, in_pool=True)
def pause(session: Session) -> None:
    """Stop new nodes from joining."""
    session.sent(session.chain.pause_pool(session.key, session.pool.id), f"Pool {session.pool.id} is paused.")


def _named_pool(session: Session) -> int:
    """The only open pool is never the one meant here."""
    if session.pool_id is None:
        raise PrimeError("Name the pool with --pool ID. See them with: prime-contracts pool list")
    return session.pool.id


@command(app, in_pool=True)
def resume(session: Session) -> None:
    """Open a paused pool again."""
    pool_id = _named_pool(session)
    session.sent(session.chain.pause_pool(session.key, pool_id, paused=False), f"Pool {pool_id} is open.")


@command(app, in_pool=True)
def close(session: Session, yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False) -> None:
    """End a pool for good. Settled pay stays claimable."""
    pool_id = session.pool.id
    if not (yes or session.unsigned) and not (
        sys.stdin.isatty() and typer.confirm(f"Close pool {pool_id} for good?", err=True)
    ):
        raise PrimeError(f"Pool {pool_id} was not closed. Closing cannot be undone: confirm it with --yes.")
    session.sent(
        session.chain.close_pool(session.key, pool_id),
        f"Pool {pool_id} is closed. Let the orchestrator post its last settlement, then run: "
        f"prime-contracts pool refund --pool {pool_id}",
    )


@command(app, in_pool=True)
def refund(session: Session) -> None:
    """Return a closed pool's unsettled escrow to its operator."""
    receipt = session.chain.refund(session.key, _named_pool(session))
    amount = receipt.event("Refunded").args["amount"]
    session.sent(receipt, f"{session.pool.operator} got {tokens(amount)} back.", amount=amount)
