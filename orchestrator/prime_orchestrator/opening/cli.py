"""The commands `init` and `open`. Each imports what it needs, so that --help is quick."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from prime_common.runtime.cli import JsonFlag, PasswordFile, print_result
from prime_contracts.cli.session import WalletOption
from prime_contracts.options import SenderOption, UnsignedFlag
from prime_contracts.unsigned import load_signer, printing_unsent
from prime_contracts.values import table

app = typer.Typer()


def _port(help: str) -> Any:
    return typer.Option(min=1, max=65535, help=help)


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="[FOLDER]")] = Path(),
    host: Annotated[str, typer.Option(help="This server's public address or name.")] = "127.0.0.1",
    port: Annotated[int, _port("For workers, validators and the trainer.")] = 4001,
    origin_port: Annotated[int, _port("For weights and documents.")] = 8001,
    dataset: Annotated[
        str | None, typer.Option(metavar="FILE|NAME", help="Default: the folder's problems.jsonl, or sample sums.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME|FOLDER", help="Default: one that suits --device.")] = None,
    device: Annotated[Literal["cpu", "cuda"], typer.Option(help="What the pool computes on.")] = "cpu",
    validators: Annotated[int, typer.Option(min=0, max=16, help="How many validators' keys to make.")] = 2,
    password_file: PasswordFile = None,
    as_json: JsonFlag = False,
) -> None:
    """Make a pool's keys, and run.toml for its first run. It overwrites nothing."""
    from prime_orchestrator.opening.folder import NewFolder

    new = NewFolder(folder, host, port, origin_port, model, dataset, device, validators, password_file)
    addresses = new.fill()
    lines = [
        table((folder / f"{name}.json", address) for name, address in addresses.items()),
        f"Back these keys up, and read {new.config}. Send ETH to the operator, {addresses['operator']}.",
        f"Then, in {folder.resolve()}, deploy the contracts or save their deployment.json, and run:",
        "  prime-orchestrator open --wallet operator.json",
    ]
    print_result(as_json, {"config": str(new.config), "addresses": addresses}, lines)


@app.command("open")
def open_run(
    config: Annotated[Path, typer.Option(envvar="PRIME_CONFIG", help="The run's TOML file.")] = Path("run.toml"),
    wallet: WalletOption = None,
    password_file: PasswordFile = None,
    unsigned: UnsignedFlag = False,
    sender: SenderOption = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the terms and the cost. Send nothing.")] = False,
    cut_short: Annotated[bool, typer.Option("--cut-short", help="End the pool's current run for this one.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Prepare a run, and open it in its pool, which is created and funded if need be. Run it again to resume."""
    operator = load_signer(wallet, password_file, unsigned, sender)
    from prime_orchestrator.opening.command import Open

    with printing_unsent(as_json):
        done = Open(config, operator, password_file, yes, dry_run, cut_short).run()
        pool, cost = done.pool, done.cost
        run = pool.run.number if pool and pool.run and not dry_run else None
        facts: dict[str, Any] = {"pool": pool and pool.id, "run": run, "steps": [step.what for step in done.steps]}
        facts |= {"swarm": str(cost.swarm), "wei": str(cost.wei), "fee": str(cost.fee)}
        lines = _next_commands(config, pool.id, run) if pool and run else ["Dry run: nothing was sent."]
        print_result(as_json, facts, lines)


def _next_commands(config: Path, pool_id: int, run: int) -> Iterator[str]:
    from prime_common.runtime.config import load_section
    from prime_common.runtime.run import RunSettings
    from prime_orchestrator.opening.settings import PoolSettings

    settings, deployment = (
        load_section(config, "pool", PoolSettings),
        load_section(config, "run", RunSettings).deployment,
    )
    where = f"--deployment {_word(deployment or '')} --pool {pool_id}"
    yield f"Run {run} of pool {pool_id} is open. Start these{'' if run == 1 else ' in place of the last ones'}:"
    yield f"  prime-orchestrator start --config {_word(config)} --wallet {_word(config.with_name('orchestrator.json'))}"
    yield f"  prime-trainer start --config {_word(config)} --wallet {_word(settings.trainer_wallet)}"
    if run == 1:
        for path in settings.validator_wallets:
            state = _word(path.with_suffix("") if path.suffix else f"{path}.state")
            yield f"  prime-validator start {where} --wallet {_word(path)} --state-dir {state}"
        yield f"A GPU's owner joins with: prime-worker start {where} --wallet FILE"


def _word(path: Path | str) -> str:
    path = Path(path)
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))
