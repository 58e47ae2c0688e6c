"""prime-validator."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from prime_common.errors import PrimeError
from prime_common.protocol.group import Problem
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
from prime_common.runtime.config import load_section
from prime_common.runtime.files import write_atomically
from prime_common.runtime.run import RunSettings
from prime_contracts.options import DeploymentOption, NetworkOption, PoolOption, RpcUrlsOption

app = make_app("Replays workers' submissions, grades them and signs verdicts.")

_PROBLEMS_OF_A_RUN = 256

Gpus = Annotated[
    str | None,
    typer.Option(
        envvar="PRIME_GPUS", metavar="0,1", help="Split the model over these GPUs. Default: GPU 0, or the CPU."
    ),
]


def _devices(gpus: str | None) -> tuple[str, ...]:
    numbers = [part.strip() for part in (gpus or "").split(",") if part.strip()]
    if not all(number.isdecimal() and len(number) < 5 for number in numbers):
        raise PrimeError("--gpus takes GPU numbers with commas between them, as in --gpus 0,1.")
    from prime_common.policy import choose_devices

    return choose_devices([int(number) for number in numbers] or None)


@app.command()
def start(
    wallet: Annotated[Path, typer.Option(envvar="PRIME_WALLET", help="The key that the pool admitted and bonded.")],
    password_file: PasswordFile = None,
    deployment: DeploymentOption = None,
    network: NetworkOption = None,
    rpc_urls: RpcUrlsOption = None,
    pool: PoolOption = None,
    state_dir: Annotated[Path, typer.Option(envvar="PRIME_STATE_DIR", help="For weights and evidence.")] = Path(
        "~/.local/state/prime-swarm/validator"
    ),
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
    wallet: Annotated[Path, typer.Option(envvar="PRIME_WALLET", help="The key that validated. It pays the gas.")],
    password_file: PasswordFile = None,
    deployment: DeploymentOption = None,
    network: NetworkOption = None,
    rpc_urls: RpcUrlsOption = None,
    pool: PoolOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Claim the wallet's settled pay, and show what it has earned. Without --pool, from all of its pools."""
    from prime_common.runtime.wallets import load_wallet
    from prime_contracts.client import Chain
    from prime_contracts.deployment import load_deployment
    from prime_validator import claiming

    key = load_wallet(wallet, password_file)
    with Chain(load_deployment(deployment, network), rpc_urls or ()) as chain:
        result = claiming.claim(chain, key, pool)
    print_result(as_json, result, claiming.describe_pay(result))


@app.command()
def calibrate(
    out: Annotated[Path, typer.Option(help="Write the limits here, for `calibration` in the run's TOML file.")],
    model: Annotated[str | None, typer.Option(envvar="PRIME_MODEL", help="A Hugging Face name or a folder.")] = None,
    dataset: Annotated[Path | None, typer.Option(envvar="PRIME_DATASET", help="A problem file, for prompts.")] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="RUN.toml", help="Take the model, the prompts and the sizes from this run.")
    ] = None,
    temperature: Annotated[float, typer.Option(min=0.01, max=100)] = 0.6,
    group_size: Annotated[int, typer.Option(min=2, max=256)] = 16,
    max_tokens: Annotated[int, typer.Option(min=1, max=2**20)] = 4096,
    max_prompt_tokens: Annotated[
        int | None, typer.Option(min=1, max=2**20, help="Default: twice the longest prompt, and 32.")
    ] = None,
    groups: Annotated[int, typer.Option(min=1, max=100_000, help="How many honest groups to generate.")] = 48,
    seed: int = 0,
    gpus: Gpus = None,
    samples: Annotated[Path | None, typer.Option(help="Also save this machine's measurements, for --merge.")] = None,
    merge: Annotated[list[Path] | None, typer.Option(help="Saved measurements to include. Repeatable.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure honest work and write a run's limits. With only --merge, fit saved measurements."""
    from prime_common.environments import Dataset, DataSettings, read_problems
    from prime_validator.calibration.fitting import fit
    from prime_validator.calibration.samples import Samples

    parts = [Samples.decode(path.read_bytes(), str(path)) for path in merge or ()]
    problems: Sequence[Problem] = ()
    if config:
        if model or dataset:
            raise PrimeError("--config names the model and the problems. Leave out --model and --dataset.")
        run = load_section(config, "run", RunSettings)
        problems = Dataset(load_section(config, "data", DataSettings), run.seed).sample(_PROBLEMS_OF_A_RUN)
        model, temperature, group_size, max_tokens = run.model, run.temperature, run.group_size, run.max_tokens
        max_prompt_tokens = max_prompt_tokens or run.max_prompt_tokens
    elif model and dataset:
        problems = read_problems(dataset)
    if model and problems:
        devices = _devices(gpus)
        from prime_common.policy.base_model import write_base_model
        from prime_validator.calibration.measuring import collect_samples

        with tempfile.TemporaryDirectory() as scratch:
            measured = collect_samples(
                write_base_model(model, Path(scratch) / "model"),
                problems,
                temperature=temperature,
                group_size=group_size,
                max_tokens=max_tokens,
                max_prompt_tokens=max_prompt_tokens,
                groups=groups,
                seed=seed,
                devices=devices,
            )
        parts.append(measured)
        if samples:
            write_atomically(samples, measured.encode())
    elif model or dataset or samples or not parts:
        raise PrimeError(
            "Pass --config, or both --model and --dataset, to measure, or only --merge to fit saved measurements."
        )
    calibration = fit(parts)
    write_atomically(out, calibration.model_dump_json(indent=2).encode() + b"\n")
    if as_json:
        print_json(calibration.model_dump(mode="json"))
    else:
        print(
            f"Wrote {out} from {calibration.groups} honest groups. It covers {list(calibration.engines)} on "
            f"{list(calibration.device_classes)} at temperature {calibration.temperature}, with prompts of up to "
            f"{calibration.max_prompt_tokens} tokens and completions of up to {calibration.max_tokens}."
        )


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
