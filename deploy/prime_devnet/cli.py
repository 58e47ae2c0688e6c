"""prime-devnet."""

from pathlib import Path
from typing import Annotated

import typer

from prime_common.errors import PrimeError
from prime_common.runtime.cli import EXIT_INTERRUPTED, make_app, run_app, stop_on_signal
from prime_devnet.rogues import ROGUES

app = make_app("Runs the whole network on this machine.")


@app.command()
def up(
    folder: Annotated[Path, typer.Option("--dir", envvar="PRIME_DIR", help="The same folder resumes.")] = Path(
        ".devnet"
    ),
    config: Annotated[
        Path | None, typer.Option(envvar="PRIME_CONFIG", help="A run's TOML file, over the preset.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(envvar="PRIME_MODEL", help="A Hugging Face name, a folder, tiny or tiny-moe.")
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(envvar="PRIME_TASK", help="sums, or calculator for episodes with a tool.", show_default="sums"),
    ] = None,
    dataset: Annotated[str | None, typer.Option(envvar="PRIME_DATASET", help="A problem file.")] = None,
    steps: Annotated[int | None, typer.Option(envvar="PRIME_STEPS", min=1, max=100_000)] = None,
    workers: Annotated[
        int | None, typer.Option(envvar="PRIME_WORKERS", min=1, max=32, help="Honest workers.", show_default="2")
    ] = None,
    validators: Annotated[
        int | None,
        typer.Option(
            envvar="PRIME_VALIDATORS", min=1, max=9, help="Slashing needs 2.", show_default="2, or 3 if one is lazy"
        ),
    ] = None,
    islands: Annotated[
        int | None, typer.Option(envvar="PRIME_ISLANDS", min=1, max=8, help="Trainers that share each batch.")
    ] = None,
    cheater: Annotated[
        list[str] | None,
        typer.Option(envvar="PRIME_CHEATER", help="A kind, or none. Repeat it for more.", show_default="prefill"),
    ] = None,
    rogue: Annotated[
        str | None, typer.Option(envvar="PRIME_ROGUE", help=f"A dishonest role: {', '.join(ROGUES)}.")
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(
            envvar="PRIME_PRECISION",
            help="How the honest workers compute. bfloat16 has a GPU's noise.",
            show_default="float32, or bfloat16 with --gpu",
        ),
    ] = None,
    gpu: Annotated[
        bool, typer.Option("--gpu", envvar="PRIME_GPU", help="Every role computes on GPU 0, after a calibration there.")
    ] = False,
    seed: Annotated[int | None, typer.Option(envvar="PRIME_SEED", min=0, max=2**32 - 1)] = None,
    rpc_url: Annotated[
        str | None, typer.Option(envvar="PRIME_RPC_URL", help="anvil or Hardhat, in place of the embedded chain.")
    ] = None,
    stay: Annotated[
        bool, typer.Option("--stay", envvar="PRIME_STAY", help="Keep the network up after the run.")
    ] = False,
) -> None:
    """Start a chain and every role, train, pay the honest workers and slash the cheater."""
    from prime_common.runtime.files import own_folder
    from prime_devnet.layout import Layout
    from prime_devnet.network import Interrupted, run_devnet
    from prime_devnet.plan import TINY_MODELS, check_choices, choose_plan, read_cheaters

    cheaters = read_cheaters(cheater)
    check_choices(task, rogue, precision)
    if rpc_url is not None and not rpc_url.startswith(("http://", "https://")):
        raise PrimeError("--rpc-url must start with http:// or https://.")
    stop = stop_on_signal()
    with own_folder(folder.resolve()) as root:
        plan = choose_plan(
            root,
            config=str(config.resolve()) if config else None,
            model=model if model in TINY_MODELS else _absolute_if_local(model),
            task=task,
            dataset=_absolute_if_local(dataset),
            steps=steps,
            seed=seed,
            workers=workers,
            validators=validators,
            islands=islands,
            cheaters=cheaters,
            rogue=rogue,
            precision=precision,
            gpu=gpu or None,
            embedded_chain=rpc_url is None,
        )
        try:
            run_devnet(Layout(root, plan, rpc_url), stay, stop)
        except Interrupted:
            raise typer.Exit(EXIT_INTERRUPTED) from None


def _absolute_if_local(name: str | None) -> str | None:
    return str(Path(name).resolve()) if name and Path(name).exists() else name


def main() -> None:
    run_app(app)
