"""prime-orchestrator."""

from pathlib import Path
from typing import Annotated

import typer

from prime_common.protocol.admin import ACCUSATION_ACTIONS, Action
from prime_common.runtime.cli import MetricsPort, PasswordFile, make_app, run_app, stop_on_signal
from prime_contracts.cli.session import Session, command
from prime_contracts.values import parse_address
from prime_orchestrator.opening import cli as opening

app = make_app("Runs a pool: leases work, has it checked, feeds the trainer and settles pay.")
app.add_typer(opening.app)


@app.command()
def start(
    config: Annotated[Path, typer.Option(envvar="PRIME_CONFIG", help="The run's TOML file.")],
    wallet: Annotated[Path, typer.Option(envvar="PRIME_WALLET", help="The key of the pool's orchestrator.")],
    password_file: PasswordFile = None,
    metrics_port: MetricsPort = None,
) -> None:
    """Serve the run until SIGINT or SIGTERM. Starting again resumes it."""
    from prime_common.runtime.metrics import serve_metrics
    from prime_common.runtime.wallets import load_wallet
    from prime_orchestrator.daemon import orchestrate

    key = load_wallet(wallet, password_file)
    serve_metrics(metrics_port)
    orchestrate(config, key, stop_on_signal())


@app.command()
def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A new file.")],
    config: Annotated[Path, typer.Option(envvar="PRIME_CONFIG", help="The run's TOML file.")],
) -> None:
    """Copy the database, which is the pay ledger. It is safe during a run."""
    from prime_common.runtime.config import load_section
    from prime_common.runtime.run import RunSettings
    from prime_orchestrator.context import database_url
    from prime_orchestrator.recovery.backup import back_up
    from prime_orchestrator.settings import OrchestratorSettings

    settings = load_section(config, "orchestrator", OrchestratorSettings)
    back_up(database_url(load_section(config, "run", RunSettings), settings), file)
    typer.echo(f"Wrote {file} ({file.stat().st_size / 2**20:.1f} MiB).")


Config = Annotated[
    Path | None, typer.Option(envvar="PRIME_CONFIG", help="The run's TOML file, which names the pool and the endpoint.")
]
Endpoint = Annotated[
    str | None, typer.Option(metavar="MULTIADDR", help="The admin endpoint, if it is not [orchestrator] admin_listen.")
]
Target = Annotated[str, typer.Argument(metavar="ADDRESS", help="A node, an owner or a validator.")]
Accused = Annotated[
    str | None, typer.Argument(metavar="[ADDRESS]", help="A node or an owner. Without one, all that are held.")
]
Reason = Annotated[str, typer.Option(help="Kept in the record. That of a ban is public.")]


@command(app, signs=False, in_pool=True)
def status(session: Session, config: Config = None, endpoint: Endpoint = None) -> None:
    """Show whether the run is moving and why not, the work outstanding, the bans and the last orders."""
    from prime_orchestrator.admin.remote import reach

    with reach(session, config, endpoint) as remote:
        remote.show_status()


@command(app, in_pool=True, needs_key=True)
def pause(session: Session, reason: Reason = "", config: Config = None, endpoint: Endpoint = None) -> None:
    """Stop new leases. Leased work is still checked and paid."""
    _order(session, config, endpoint, "pause", reason)


@command(app, in_pool=True, needs_key=True)
def resume(session: Session, reason: Reason = "", config: Config = None, endpoint: Endpoint = None) -> None:
    """End a pause or a drain."""
    _order(session, config, endpoint, "resume", reason)


@command(app, in_pool=True, needs_key=True)
def drain(
    session: Session,
    wait: Annotated[bool, typer.Option(help="Return only when it is safe to stop.")] = True,
    reason: Reason = "",
    config: Config = None,
    endpoint: Endpoint = None,
) -> None:
    """Stop new leases, settle all leased work, and say when it is safe to stop."""
    _order(session, config, endpoint, "drain", reason, wait=wait)


@command(app, in_pool=True, needs_key=True)
def ban(
    session: Session, address: Target, reason: Reason = "", config: Config = None, endpoint: Endpoint = None
) -> None:
    """Give no more work to a node, an owner's nodes or a validator. It keeps its stake and its pay."""
    _order(session, config, endpoint, "ban", reason, address)


@command(app, in_pool=True, needs_key=True)
def unban(
    session: Session, address: Target, reason: Reason = "", config: Config = None, endpoint: Endpoint = None
) -> None:
    """Lift a ban, or restore a barred validator."""
    _order(session, config, endpoint, "unban", reason, address)


@command(app, signs=False, in_pool=True)
def accusations(session: Session, config: Config = None, endpoint: Endpoint = None) -> None:
    """List the accusations that the breaker holds, and when their evidence expires."""
    from prime_orchestrator.admin.remote import reach

    with reach(session, config, endpoint) as remote:
        remote.show_held(remote.state())


@command(app, in_pool=True, needs_key=True)
def release(
    session: Session, address: Accused = None, reason: Reason = "", config: Config = None, endpoint: Endpoint = None
) -> None:
    """Let held accusations go to the chain, where they can cost the nodes their stake."""
    _order(session, config, endpoint, "release", reason, address)


@command(app, in_pool=True, needs_key=True)
def dismiss(
    session: Session, address: Accused = None, reason: Reason = "", config: Config = None, endpoint: Endpoint = None
) -> None:
    """Give up held accusations for good. The nodes get work again, and the refused work stays unpaid."""
    _order(session, config, endpoint, "dismiss", reason, address)


def _order(
    session: Session,
    config: Path | None,
    endpoint: str | None,
    action: Action,
    reason: str,
    address: str | None = None,
    wait: bool = False,
) -> None:
    from prime_orchestrator.admin.remote import reach

    target = None if address is None else parse_address(address, "peer")
    with reach(session, config, endpoint) as remote:
        state = remote.order(action, target, reason)
        if action in ACCUSATION_ACTIONS:
            remote.show_held(state)
        else:
            remote.show(remote.wait_until_drained(state) if wait else state)


def main() -> None:
    run_app(app)
