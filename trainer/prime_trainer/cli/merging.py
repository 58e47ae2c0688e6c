"""prime-trainer merge."""

from pathlib import Path
from typing import Annotated

import typer

from prime_common.errors import PrimeError
from prime_common.runtime.cli import JsonFlag, print_result
from prime_trainer.merging.recipe import DEFAULT_DENSITY, MergeRecipe, Method


def merge(
    models: Annotated[list[str], typer.Argument(metavar="MODEL MODEL...", help="Folders, or Hugging Face names.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new or empty folder.")],
    method: Annotated[Method, typer.Option(help="Average the models, add their changes, or use TIES.")] = "mean",
    base: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="The model that they were trained from, for sum and ties.")
    ] = None,
    weight: Annotated[list[float] | None, typer.Option(help="Once for each model, in their order. Default: 1.")] = None,
    density: Annotated[
        float | None, typer.Option(help=f"The share of each tensor that ties keeps. Default: {DEFAULT_DENSITY}.")
    ] = None,
    scale: Annotated[float, typer.Option(help="Multiplies the merged change from --base.")] = 1.0,
    json: JsonFlag = False,
) -> None:
    """Merge models that were trained from one base, a tensor at a time."""
    recipe = MergeRecipe.from_flags(models, base, method, weight, density, scale)
    out = out.expanduser().resolve()
    _check_vacant(out)
    from prime_trainer.merging.merger import Merger

    merger = Merger(recipe)
    merger.write(out)
    counts = {"changed": merger.changed, "rounded_away": merger.rounded_away}
    lines = [f"Wrote {out}: {len(models)} models of {merger.parameters:,} weights, merged by {method}"]
    if base:
        lines.append(f"{merger.changed:,} differ from the base. Rounding undid {merger.rounded_away:,} more changes.")
    facts = {"path": str(out), "method": method, "parameters": merger.parameters}
    print_result(json, facts | (counts if base else dict.fromkeys(counts)), lines)


def _check_vacant(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise PrimeError(f"{out} already exists. Choose a new or empty folder for --out.")
    if out.is_mount() or out == Path.cwd():
        raise PrimeError(f"{out} cannot be replaced by the finished folder. Choose a new folder inside it for --out.")
