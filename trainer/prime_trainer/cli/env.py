"""prime-trainer env."""

from typing import Annotated

import typer

from prime_common.errors import PrimeError
from prime_common.runtime.cli import JsonFlag, print_result
from prime_common.runtime.config import load_section
from prime_trainer.cli.options import Config, ModelFolder, read_job, spell_counts

env_app = typer.Typer(help="Set up and check multi-turn environments.", no_args_is_help=True)


@env_app.command()
def setup(
    config: Config,
    fetch: Annotated[
        bool, typer.Option("--fetch", help="Let the environments use the network this once, to download their data.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Install the run's verifiers environments, each in its venv, and store their problems."""
    from prime_common.environments import DataSettings, read_problems
    from prime_common.environments.bridge.installation import read_pin, set_up

    data = load_section(config, "data", DataSettings)
    if not data.sidecars:
        raise PrimeError(f"No source in {config} is a `verifiers` environment, so there is nothing to set up.")
    done = []
    for source, settings in zip(data.sources, data.sidecars, strict=True):
        set_up(settings, config.resolve().parent, fetch)
        done.append({"name": settings.name, "problems": len(read_problems(source)), "hash": read_pin(settings).code})
    lines = [f"{each['name']}: {each['problems']} problems, hash {each['hash']}" for each in done]
    print_result(json, {"environments": done}, [*lines, f"Next: prime-trainer env check --config {config}"])


@env_app.command()
def check(
    config: Config,
    model: ModelFolder = None,
    problems: Annotated[int, typer.Option(min=1, max=256, help="How many problems to play, of each environment.")] = 4,
    samples: Annotated[int, typer.Option(min=1, max=256, help="Episodes per problem.")] = 2,
    json: JsonFlag = False,
) -> None:
    """Play a few episodes, and say whether the environment can be replayed. The default model is the base model."""
    job = read_job(config)
    if not job.data.has_episodes:
        raise PrimeError(f"{config} has no multi-turn environment. Give [data] `tools`, or a `verifiers` source.")
    if model and not model.is_dir():
        raise PrimeError(f"{model} is not a folder. Pass --model with a model's folder.")
    from prime_trainer.evaluating.checking import check_environment

    report = check_environment(job, model, problems, samples)
    lines = [f"{report['episodes']} episodes"]
    if report["episodes"]:
        lines = [
            "{episodes} episodes. Means: reward {mean_reward:.3f}, {mean_turns:.1f} turns, "
            "{mean_tool_calls:.1f} tool calls, {mean_tool_errors:.1f} tool errors".format(**report),
            f"Ended by: {spell_counts(report['ended_by'])}",
        ]
    lines += [f"Failed: {cause}" for cause in report["failures"]]
    if report["differences"]:
        lines += ["The environment cannot be replayed:", *(f"  {cause}" for cause in report["differences"])]
        lines.append("A pool runs it only with [data.episodes] replayed = false, and then nobody checks its rewards.")
    elif report["replayable"]:
        lines.append("The environment can be replayed: the same turns gave the same responses and rewards.")
        if not report["responses"]:
            lines.append("No episode had a second turn, so that covers only its prompts and rewards.")
    print_result(json, report, lines)
    if report["failures"] or not report["replayable"]:
        raise typer.Exit(1)
