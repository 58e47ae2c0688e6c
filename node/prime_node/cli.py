"""prime-worker. Each command imports what it needs, so that --help is quick."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from prime_common.errors import PrimeError
from prime_common.runtime.cli import (
    MetricsPort,
    PasswordFile,
    make_app,
    print_result,
    run_app,
    stop_on_signal,
    with_options,
)
from prime_common.runtime.wallets import load_wallet, refuse_secret_arguments, refuse_typed_secret
from prime_contracts.unsigned import printing_unsent
from prime_node.commands import options as opt
from prime_node.commands.options import Given
from prime_node.commands.wallet import make_wallet
from prime_node.settings import parse_gpus

if TYPE_CHECKING:
    from prime_node.work.generator import EngineFactory
    from prime_node.work.outbox import Packer

app = make_app("Earn SWARM by generating rollouts for a prime-swarm pool.")
wallet_app = typer.Typer(help="Make a wallet, or show its address.", no_args_is_help=True)
app.add_typer(wallet_app, name="wallet")

_replacements: dict[str, Any] = {}


def main() -> None:
    # CUDA numbers GPUs fastest first unless told otherwise, and NVML and nvidia-smi by their slots.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    try:
        refuse_secret_arguments(sys.argv[1:])
    except PrimeError as error:
        sys.exit(f"error: {error}")
    run_app(app)


def run_with(engine_factory: "EngineFactory | None" = None, packer: "Packer | None" = None) -> None:
    """Runs this command line with another engine, or another way from a finished group to its payload."""
    parts = {"engine_factory": engine_factory, "packer": packer}
    _replacements.update({name: part for name, part in parts.items() if part})
    main()


@app.command()
@with_options(Given, "as_json")
def start(
    given: Given,
    wallet: opt.OptionalWallet = None,
    engine: opt.EngineName = None,
    gpus: opt.Gpus = None,
    yes: opt.Yes = False,
    wait: opt.Wait = None,
    dry_run: opt.DryRun = False,
    metrics_port: MetricsPort = None,
    max_disk_gib: opt.MaxDiskGib = None,
    batch_groups: opt.BatchGroups = None,
    auto_appeal: opt.AutoAppeal = None,
    auto_claim: opt.AutoClaim = None,
    gas: opt.Gas = None,
) -> None:
    """Stake if this node has not yet, then work until stopped. Only the first start needs the wallet."""
    chosen = {"engine": engine, "max_disk_gib": max_disk_gib, "batch_groups": batch_groups, "auto_appeal": auto_appeal}
    settings = given.settings(gpus=parse_gpus(gpus), auto_claim=auto_claim, gas_eth=gas, wait=wait, **chosen)
    if wallet:
        refuse_typed_secret(wallet)
    remote = given.signer(wallet) if given.unsigned or given.sender else None
    stop = stop_on_signal()
    from prime_node.commands.start import Start

    choices = (settings, given.network, wallet, given.password_file, yes, dry_run, metrics_port)
    Start(*choices, remote_owner=remote, **_replacements).run(stop)


@app.command()
@with_options(Given, "unsigned", "sender", "password_file", "pool")
def pools(
    given: Given, engine: opt.EngineName = None, gpus: opt.Gpus = None, max_disk_gib: opt.MaxDiskGib = None
) -> None:
    """List the pools, with what each would pay this machine, the best first. Needs no wallet."""
    from prime_node.commands.pools import describe_pools, list_pools

    rows = list_pools(given.settings(gpus=parse_gpus(gpus), engine=engine, max_disk_gib=max_disk_gib), given.network)
    print_result(given.as_json, rows, describe_pools(rows))


@app.command()
@with_options(Given, "unsigned", "sender")
def check(
    given: Given,
    wallet: opt.OptionalWallet = None,
    engine: opt.EngineName = None,
    gpus: opt.Gpus = None,
    max_disk_gib: opt.MaxDiskGib = None,
    wait: opt.Wait = None,
) -> None:
    """Check this machine, the wallet and the pool, and say how to fix each fault. Sends no transaction."""
    from prime_node.commands.check import report_checks, run_checks

    settings = given.settings(gpus=parse_gpus(gpus), engine=engine, max_disk_gib=max_disk_gib, wait=wait)
    owner = load_wallet(wallet, given.password_file).address if wallet else None
    report_checks(run_checks(settings, given.network, owner), given.as_json)


@app.command()
@with_options(Given, "unsigned", "sender")
def status(
    given: Given,
    wallet: opt.OptionalWallet = None,
    owner: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Show this owner, with no wallet.")] = None,
) -> None:
    """Am I earning, and if not, why? Adds up all of the owner's pools. On a machine without a node, pass --owner."""
    from prime_contracts.values import parse_address
    from prime_node.commands.status import read_status
    from prime_node.commands.status_text import describe_status

    named = None if owner is None else parse_address(owner, "owner")
    find_owner = (lambda: load_wallet(wallet, given.password_file).address) if wallet else None
    result = read_status(given.settings(), given.network, find_owner, named)
    print_result(given.as_json, result, describe_status(result))


@app.command()
@with_options(Given)
def claim(given: Given, wallet: opt.OptionalWallet = None) -> None:
    """Collect the settled pay of all of this wallet's nodes, in every pool."""
    from prime_node.commands import funds

    owner = given.signer(wallet)
    settings = given.settings()
    with funds.connect(settings, given.network) as (chain, state), printing_unsent(given.as_json):
        result = funds.claim(chain, owner, settings.pool_id, state)
        print_result(given.as_json, result, funds.describe_pay(result))


@app.command()
@with_options(Given, "pool")
def appeal(
    given: Given,
    wallet: opt.OptionalWallet = None,
    case: Annotated[int | None, typer.Option(min=1, max=2**48, help="Needed if several are open.")] = None,
    signature: Annotated[str | None, typer.Option(help="Relay a node's signed appeal, with any wallet.")] = None,
) -> None:
    """Appeal a case. Its bond comes from the stake, and is burned only if the appeal is lost."""
    from prime_node.commands import funds

    signature = funds.parse_signature(signature)
    sender = given.signer(wallet)
    with funds.connect(given.settings(), given.network) as (chain, _), printing_unsent(given.as_json):
        result = funds.appeal(chain, sender, case, signature)
        print_result(given.as_json, result, funds.describe_appeal(result))


@app.command()
@with_options(Given, "pool")
def leave(
    given: Given,
    wallet: opt.OptionalWallet = None,
    nodes: opt.Nodes = None,
    every: Annotated[bool, typer.Option("--all", help="Every node of this wallet.")] = False,
    # It has no variable: one that is set for `start` must not choose what leaves.
    pool: Annotated[int | None, typer.Option(min=1, metavar="ID", help="Only a node in this pool.")] = None,
) -> None:
    """Stop a node's work for good, and start to unbond its stake."""
    from prime_node.commands import funds

    owner = given.signer(wallet)
    with funds.connect(given.settings(), given.network) as (chain, state), printing_unsent(given.as_json):
        result = funds.leave(chain, owner, nodes or (), every, pool, state)
        print_result(given.as_json, result, funds.describe_leaving(result))


@app.command()
@with_options(Given, "pool")
def withdraw(given: Given, wallet: opt.OptionalWallet = None, nodes: opt.Nodes = None) -> None:
    """Take back the stake of every node that has unbonded, and its key's leftover gas."""
    from prime_node.commands import funds

    owner = given.signer(wallet)
    with funds.connect(given.settings(), given.network) as (chain, state), printing_unsent(given.as_json):
        result = funds.withdraw(chain, owner, nodes or (), state)
        print_result(given.as_json, result, funds.describe_withdrawals(result))


@wallet_app.command("new")
def new_wallet(wallet: opt.Wallet = Path("wallet.json"), password_file: PasswordFile = None) -> None:
    """Write a new wallet, and print its address. Given a password it is a keystore, and otherwise a hex key."""
    make_wallet(wallet, password_file)


@wallet_app.command("address")
def wallet_address(wallet: opt.Wallet, password_file: PasswordFile = None) -> None:
    """Print the wallet's address."""
    print(load_wallet(wallet, password_file).address)
