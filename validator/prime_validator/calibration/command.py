"""prime-validator calibrate."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from prime_common.errors import PrimeError
from prime_common.protocol.group import Problem
from prime_common.runtime.cli import JsonFlag, print_json
from prime_common.runtime.config import load_section
from prime_common.runtime.files import write_atomically
from prime_common.runtime.run import RunSettings
from prime_validator.options import Gpus, gpu_numbers

_PROMPTS = 256


def calibrate(
    out: Annotated[Path, typer.Option(help="Write the limits here, for `calibration` in the run's TOML file.")],
    model: Annotated[str | None, typer.Option(envvar="PRIME_MODEL", help="A Hugging Face name or a folder.")] = None,
    dataset: Annotated[Path | None, typer.Option(envvar="PRIME_DATASET", help="A problem file, for prompts.")] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="RUN.toml", help="Take the model, prompts, sizes and engines from this run.")
    ] = None,
    engine: Annotated[
        list[str] | None, typer.Option(help="torch or vllm. Repeatable. Default: the run's engines, or torch.")
    ] = None,
    temperature: Annotated[float, typer.Option(min=0.01, max=100)] = 0.6,
    group_size: Annotated[int, typer.Option(min=2, max=256)] = 16,
    max_tokens: Annotated[int, typer.Option(min=1, max=2**20)] = 4096,
    max_prompt_tokens: Annotated[
        int | None, typer.Option(min=1, max=2**20, help="Default: twice the longest prompt, and 32.")
    ] = None,
    groups: Annotated[int, typer.Option(min=1, max=100_000, help="How many honest groups for each engine.")] = 48,
    seed: int = 0,
    gpus: Gpus = None,
    samples: Annotated[Path | None, typer.Option(help="Also save this machine's measurements, for --merge.")] = None,
    merge: Annotated[list[Path] | None, typer.Option(help="Saved measurements to include. Repeatable.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure an engine's honest work on this machine, and write limits. The same command resumes a stopped one."""
    from prime_common.environments import Dataset, DataSettings, Prompter, read_problems
    from prime_validator.calibration.fitting import fit
    from prime_validator.calibration.samples import Samples

    parts = [Samples.decode(path.read_bytes(), str(path)) for path in merge or ()]
    problems: Sequence[Problem] = ()
    data = run = None
    max_prefix_tokens = 0
    if config:
        if model or dataset:
            raise PrimeError("--config names the model and the problems. Leave out --model and --dataset.")
        run, data = load_section(config, "run", RunSettings), load_section(config, "data", DataSettings)
        problems = Dataset(data, run.seed).sample(_PROMPTS)
        model, temperature, group_size, max_tokens = run.model, run.temperature, run.group_size, run.max_tokens
        max_prompt_tokens = max_prompt_tokens or run.max_prompt_tokens
        if data.has_episodes:
            max_prefix_tokens = data.episode_rules(max_tokens).max_tokens - max_tokens
    elif model and dataset:
        problems = read_problems(dataset)
    progress = out.with_name(f"{out.name}.partial")
    if model and problems:
        from prime_common.engines import choose_engine
        from prime_common.policy.loading.base_model import write_base_model
        from prime_validator.calibration.measuring import collect_samples

        engines, numbers = dict.fromkeys(engine or (run.engines if run else ["torch"])), gpu_numbers(gpus)
        # Before hours go into the first engine, each must be able to run here.
        names = [choose_engine(name, numbers).name for name in engines]
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_base_model(model, Path(scratch) / "model")
            prompter = Prompter.for_data(folder, data) if data else Prompter(folder)
            prompts = [prompter.encode(problem) for problem in problems[:: -(-len(problems) // _PROMPTS)]]
            measured = [
                collect_samples(
                    folder,
                    prompts,
                    temperature=temperature,
                    group_size=group_size,
                    max_tokens=max_tokens,
                    max_prompt_tokens=max_prompt_tokens,
                    max_prefix_tokens=max_prefix_tokens,
                    groups=groups,
                    seed=seed,
                    engine=name,
                    gpus=numbers,
                    progress=progress,
                )
                for name in names
            ]
        parts.append(measured[0].model_copy(update={"samples": sum((each.samples for each in measured), ())}))
        if samples:
            write_atomically(samples, parts[-1].encode())
    elif model or dataset or samples or engine or not parts:
        raise PrimeError(
            "Pass --config, or both --model and --dataset, to measure, or only --merge to fit saved measurements."
        )
    calibration = fit(parts)
    write_atomically(out, calibration.model_dump_json(indent=2).encode() + b"\n")
    if problems:
        shutil.rmtree(progress)
    if as_json:
        print_json(calibration.model_dump(mode="json"))
    elif limits := calibration.relative:
        covered = f"{', '.join(limits.platforms)}, on any dense model"
        if limits.mixture_platforms:
            covered += f", and {', '.join(limits.mixture_platforms)} on any mixture"
        print(f"Wrote {out} from {limits.groups} honest groups. It covers {covered}.")
        mixture = any(sample.statistics.routes for sample in parts[-1].samples)  # a run's own come last
        if run and (unmeasured := limits.unmeasured(run.engines, run.device_classes, mixture)):
            print(f"The run also permits {', '.join(unmeasured)}. Measure there with --samples, and --merge that file.")
    else:
        print(
            f"Wrote {out} from {calibration.groups} honest groups. Its fixed limits cover {list(calibration.engines)} "
            f"on {list(calibration.device_classes)} at temperature {calibration.temperature}, with prompts of up to "
            f"{calibration.max_prompt_tokens} tokens and completions of up to {calibration.max_tokens}."
        )
