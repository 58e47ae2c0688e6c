"""prime-trainer data."""

import sys
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from prime_common.errors import PrimeError
from prime_common.runtime.cli import JsonFlag, print_json, print_result
from prime_common.runtime.config import load_section, read_toml
from prime_common.runtime.run import RunSettings
from prime_common.text import escaped
from prime_trainer.cli.options import (
    Config,
    ModelFolder,
    ProblemFile,
    Samples,
    load_examiner,
    match_sources,
    read_job,
    spell_counts,
)

_SPACES_AND_JOINERS = "\n\t\u00a0\u200c\u200d\u202f\u3000"  # harmless, and part of many languages' spelling

data_app = typer.Typer(help="Check and filter problem files.", no_args_is_help=True)


class _PartialRun(RunSettings):
    model: str = ""


@data_app.command()
def check(
    file: Annotated[
        str | None,
        typer.Argument(metavar="[FILE]", help="A problem file or a Hugging Face dataset. Default: every source."),
    ] = None,
    config: Annotated[Path | None, typer.Option(metavar="RUN.toml", help="Read the file as this run would.")] = None,
    column: Annotated[
        list[str] | None, typer.Option(metavar="ROLE=NAME", help="The column for a role, such as prompt=Task.")
    ] = None,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="How many problems to show.")] = 3,
    json: JsonFlag = False,
) -> None:
    """Read every row, and show what the model will be given, its length, and the columns that nothing uses."""
    from prime_common.environments import DataSettings, Prompter
    from prime_common.environments.data.problems import as_source
    from prime_common.environments.preview import merge_previews, preview_source

    if not file and not config:
        raise PrimeError("Name a file to check, or pass --config to check every source of a run.")
    if config:
        has_sources = "sources" in read_toml(config).get("data", {})
        data = load_section(
            config, "data", DataSettings, sources=[as_source(file)] if file and not has_sources else None
        )
        run = load_section(config, "run", _PartialRun)
        folders = [run.base_model_path, *([Path(run.model).expanduser()] if run.model else [])]
    else:
        data, run, folders = DataSettings(sources=(as_source(str(file)),)), _PartialRun(), []
    folder = next((folder for folder in folders if (folder / "tokenizer.json").is_file()), None)
    prompter = Prompter.for_data(folder, data) if folder else None
    columns = _read_column_flags(column or [])
    previews = [
        preview_source(
            source.model_copy(update={"columns": source.columns | columns}), data, show, prompter, run.max_prompt_tokens
        )
        for source in (match_sources(file, data) if file else data.sources)
    ]
    if json:
        print_json(previews[0] if len(previews) == 1 else merge_previews(previews))
    else:
        text = escaped("\n\n".join(map(_spell_preview, previews)), keep=_SPACES_AND_JOINERS)
        print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


@data_app.command("filter")
def filter_problems(
    file: ProblemFile,
    output: Annotated[Path, typer.Argument(help="A new JSON Lines file, for the problems that are kept.")],
    config: Config,
    model: ModelFolder = None,
    samples: Samples = 8,
    min_rate: Annotated[float, typer.Option(min=0, max=1, help="The lowest solve rate to keep.")] = 0.125,
    max_rate: Annotated[float, typer.Option(min=0, max=1, help="The highest solve rate to keep.")] = 0.5,
    json: JsonFlag = False,
) -> None:
    """Keep the problems that a model solves sometimes. The default model is the run's base model."""
    from prime_common.environments import read_problems, write_problems

    if not min_rate <= max_rate:
        raise PrimeError("--min-rate is above --max-rate, so nothing would be kept.")
    if output.exists():
        raise PrimeError(f"{output} already exists. Choose another name.")
    if not output.name.endswith((".jsonl", ".jsonl.gz")):
        raise PrimeError("The output is JSON Lines. End its name in .jsonl or .jsonl.gz.")
    job = read_job(config, trainer={"eval_samples": samples, "eval_greedy": False, "eval_max_tokens": 0})
    problems = read_problems(match_sources(file, job.data)[0], own_rewards=bool(job.data.rewards))
    output.parent.mkdir(parents=True, exist_ok=True)
    examiner = load_examiner(model or job.run.base_model_path, job)
    from prime_trainer.evaluating.filtering import filter_by_solve_rate

    kept, counts = filter_by_solve_rate(examiner, problems, min_rate, max_rate)
    report = spell_counts(counts)
    if not kept:
        raise PrimeError(f"No problem is in the range ({report}). Widen it, or raise --samples.")
    write_problems(output, kept)
    print_result(json, counts, [f"{report}. Wrote {output}"])


def _read_column_flags(flags: list[str]) -> dict[str, tuple[str, ...]]:
    from prime_common.environments.data.source import Role

    columns: dict[str, tuple[str, ...]] = {}
    for flag in flags:
        role, equals, name = flag.partition("=")
        if not equals or role not in get_args(Role):
            raise PrimeError(f"--column {flag!r} must be ROLE=NAME. The roles are {', '.join(get_args(Role))}.")
        columns[role] = (*columns.get(role, ()), name)
    return columns


def _spell_preview(preview: dict[str, Any]) -> str:
    kinds = ", ".join(f"{count} {kind}" for kind, count in preview["task_types"].items())
    lines = [f"{preview['problems']} problems ({kinds}) in {preview['source']}", f"digest {preview['digest']}"]
    lengths = preview["lengths"]
    scope = f" ({lengths['measured']} measured)" if lengths["measured"] < preview["problems"] else ""
    lines += [
        f"prompt {unit}: {_spell_range(lengths[unit])}{scope}" for unit in ("characters", "tokens") if lengths[unit]
    ]
    if preview["left_out"]:
        lines.append(f"left out by `where`: {preview['left_out']} rows")
    if preview["tools"]:
        lines.append(f"tools: {', '.join(preview['tools'])}")
    lines.append(f"unused columns: {', '.join(map(repr, preview['unused_columns'])) or 'none'}")
    for number, sample in enumerate(preview["samples"], 1):
        lines += [f"\nProblem {number}", _indent(sample["prompt"])]
        if sample["answer"] is not None:
            lines += ["Answer", _indent(str(sample["answer"]))]
    return "\n".join(lines + [f"\nwarning: {warning}" for warning in preview["warnings"]])


def _indent(text: str) -> str:
    return "  " + text.replace("\n", "\n  ")


def _spell_range(lengths: dict[str, int]) -> str:
    return f"{lengths['min']} to {lengths['max']}, median {lengths['median']}"
