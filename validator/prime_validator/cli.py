"""prime-validator."""

from pathlib import Path
from typing import Annotated

import typer

from prime_common.runtime.cli import (
    JsonFlag,
    MetricsPort,
    PasswordFile,
    make_app,
    print_json,
    print_result,
    run_app,
    stop_on_signal,
)
from prime_contracts.options import (
    DeploymentOption,
    NetworkOption,
    PoolOption,
    RpcUrlsOption,
    SenderOption,
    UnsignedFlag,
)
from prime_validator.calibration.command import calibrate
from prime_validator.options import Gpus, gpu_numbers

app = make_app("Replays workers' submissions, grades them and signs verdicts.")
env_app = typer.Typer(help="The verifiers environments that a run needs.", no_args_is_help=True)
app.add_typer(env_app, name="env")

_StateDir = Annotated[Path, typer.Option(envvar="PRIME_STATE_DIR", help="For weights, evidence and environments.")]
_DEFAULT_STATE_DIR = Path("~/.local/state/prime-swarm/validator")


def _devices(gpus: str | None) -> tuple[str, ...]:
    numbers = gpu_numbers(gpus)
    from prime_common.policy import choose_devices

    return choose_devices(numbers)


@app.command()
def start(
    wallet: Annotated[Path, typer.Option(envvar="PRIME_WALLET", help="The key that the pool admitted and bonded.")],
    password_file: PasswordFile = None,
    deployment: DeploymentOption = None,
    network: NetworkOption = None,
    rpc_urls: RpcUrlsOption = None,
    pool: PoolOption = None,
    state_dir: _StateDir = _DEFAULT_STATE_DIR,
    gpus: Gpus = None,
    shadow: Annotated[
        bool, typer.Option("--shadow", envvar="PRIME_SHADOW", help="Reject what is fraud, and accuse nobody.")
    ] = False,
    metrics_port: MetricsPort = None,
) -> None:
    """Validate a pool's submissions until stopped."""
    from prime_common.runtime.metrics import serve_metrics
    from prime_common.runtime.wallets import load_wallet
    from prime_contracts.client import Chain
    from prime_contracts.deployment import load_deployment

    key = load_wallet(wallet, password_file)
    stop = stop_on_signal()
    with Chain(load_deployment(deployment, network), rpc_urls or ()) as chain:
        serve_metrics(metrics_port)
        devices = _devices(gpus)
        from prime_validator.daemon import validate

        validate(key, chain, pool, state_dir.expanduser(), devices, stop, shadow)


@app.command()
def claim(
    wallet: Annotated[
        Path | None, typer.Option(envvar="PRIME_WALLET", help="The key that validated. It pays the gas.")
    ] = None,
    password_file: PasswordFile = None,
    unsigned: UnsignedFlag = False,
    sender: SenderOption = None,
    deployment: DeploymentOption = None,
    network: NetworkOption = None,
    rpc_urls: RpcUrlsOption = None,
    pool: PoolOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Claim the wallet's settled pay, and show what it has earned. Without --pool, from all of its pools."""
    from prime_contracts.client import Chain
    from prime_contracts.deployment import load_deployment
    from prime_contracts.unsigned import load_signer, printing_unsent
    from prime_validator import claiming

    key = load_signer(wallet, password_file, unsigned, sender)
    with Chain(load_deployment(deployment, network), rpc_urls or ()) as chain, printing_unsent(as_json):
        result = claiming.claim(chain, key, pool)
        print_result(as_json, result, claiming.describe_pay(result))


@env_app.command()
def setup(
    packages: Annotated[
        list[str] | None, typer.Argument(help="As pip takes them. With none, it says what the run needs.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="Which environment, if the run's are in several packages.")] = None,
    fetch: Annotated[
        bool, typer.Option("--fetch", help="Let it use this machine's network once, with the operator's arguments.")
    ] = False,
    deployment: DeploymentOption = None,
    network: NetworkOption = None,
    rpc_urls: RpcUrlsOption = None,
    pool: PoolOption = None,
    state_dir: _StateDir = _DEFAULT_STATE_DIR,
    as_json: JsonFlag = False,
) -> None:
    """Install the packages that you name, outside any sandbox, and check them against the pool's newest run."""
    from prime_contracts.client import Chain
    from prime_contracts.deployment import load_deployment
    from prime_contracts.pool_terms import read_terms
    from prime_validator.sidecars import describe_pin, set_up_sidecars

    with Chain(load_deployment(deployment, network), rpc_urls or ()) as chain:
        rules = read_terms(chain, chain.choose_pool(pool)).rules
    pins = set_up_sidecars(rules, state_dir.expanduser(), packages or (), name, fetch)
    result = {"environments": [pin.model_dump(mode="json") for pin in pins]}
    print_result(as_json, result, [f"Set up {describe_pin(pin)}" for pin in pins])


app.command()(calibrate)


@app.command()
def audit(
    evidence: Annotated[Path, typer.Argument(help="A bundle's folder, or its evidence.json.")],
    checkpoint: Annotated[Path | None, typer.Option(help="The policy's folder, if the bundle lacks it.")] = None,
    gpus: Gpus = None,
    as_json: JsonFlag = False,
) -> None:
    """Replay an evidence bundle, offline. Exits with 3 if the outcome is not the recorded one."""
    from prime_validator.evidence import auditing

    result = auditing.audit(evidence, checkpoint, _devices(gpus))
    if as_json:
        print_json(result.model_dump(mode="json"))
    else:
        for name, value in result.model_dump(mode="json", exclude={"statistics"}, exclude_none=True).items():
            print(f"{name.replace('_', ' '):16} {value}")
    if result.outcome != result.recorded:
        raise typer.Exit(3)


@app.command()
def grade(
    file: Annotated[Path, typer.Argument(help="A problem file.")],
    completions: Annotated[Path, typer.Argument(help='JSON Lines of {"index": ROW, "completion": TEXT}.')],
    as_json: JsonFlag = False,
) -> None:
    """Print each completion's task reward, as a validator would give it."""
    from prime_common.environments import grade_file

    rewards = grade_file(file, completions)
    if as_json:
        print_json(rewards)
    else:
        for row in rewards:
            print(f"{row['index']}\t{row['reward']}")


def main() -> None:
    run_app(app)
