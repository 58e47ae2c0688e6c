"""prime-trainer rollouts."""

import sys
from collections.abc import Iterable
from itertools import chain, groupby, islice
from typing import Annotated

import typer

from prime_common.errors import PrimeError
from prime_common.protocol.reasons import Outcome
from prime_common.runtime.cli import JsonFlag
from prime_common.runtime.config import load_section
from prime_common.runtime.run import RunSettings
from prime_common.text import printable
from prime_trainer.cli.options import Config, Output
from prime_trainer.records.exporting import Record, check_output, export_records, json_array

_GROUPS_SHOWN = 8
_CHARACTERS_SHOWN = 600


def rollouts(
    config: Config,
    step: Annotated[int | None, typer.Option(min=1, help="Only this step.")] = None,
    outcome: Annotated[Outcome | None, typer.Option(help="Only work with this verdict.")] = None,
    min_reward: Annotated[float | None, typer.Option(help="Only completions with this reward or more.")] = None,
    out: Output = None,
    json: JsonFlag = False,
) -> None:
    """Show what the model wrote in the newest step. --json and --out give every step."""
    from prime_trainer.records.rollouts import kept_steps, read_rollouts

    folder = load_section(config, "run", RunSettings).dir
    if out:
        check_output(out)
    if not (kept := kept_steps(folder)):
        raise PrimeError(
            f"{folder} has no rollouts. They are kept from the first step on, unless [trainer] keep_rollouts is false. "
            "For a devnet, pass the run.toml in its folder."
        )
    if step and step not in kept:
        raise PrimeError(f"{folder} has no rollouts of step {step}. It has steps {kept[0]} to {kept[-1]}.")

    def read(steps: Iterable[int]) -> Iterable[Record]:
        for row in chain.from_iterable(read_rollouts(folder, number) for number in steps):
            enough = min_reward is None or (row["reward"] is not None and row["reward"] >= min_reward)
            if enough and outcome in (None, row["outcome"]):
                yield row

    steps = [step] if step else kept
    if out:
        graded = (row["reward_parts"] or {} for row in read(steps) if row["reward"] is not None)
        written = export_records(out, read(steps), next(graded, {}))
        if not json:
            print(f"Wrote {written} rollouts to {out}")
    if json:
        sys.stdout.writelines(json_array(read(steps)))
    elif not out:
        _show(next((rows for number in reversed(steps) if (rows := list(read([number])))), []))


def _show(rows: list[Record]) -> None:
    groups = [list(group) for _, group in groupby(rows, lambda row: (row["submission"], row["problem"]))]
    for group in islice(groups, _GROUPS_SHOWN):
        first = group[0]
        verdict = ", ".join(filter(None, (first["outcome"], first["reason"], first["use"], first["node"])))
        print(_shorten(f"step {first['step']}, problem {first['problem']}: {verdict}"))
        print(f"> {_shorten(first['prompt'])}")
        for row in group:
            reward = "-" if row["reward"] is None else f"{row['reward']:.2f}"
            parts = [f"{name} {value:.2f}" for name, value in (row["reward_parts"] or {}).items() if value is not None]
            notes = [*(parts if len(parts) > 1 else ()), *(() if row["stopped"] else ["cut off"])]
            notes += [f"out of {row['ended_by']}"] if row.get("ended_by") in ("turns", "tokens") else []
            print(
                f"{reward:>7}  {_shorten(_spell_turns(row))}" + (_shorten(f"  [{', '.join(notes)}]") if notes else "")
            )
        print()
    print(f"{min(len(groups), _GROUPS_SHOWN)} of this step's {len(groups)} groups. For all of them: --out FILE")


def _spell_turns(row: Record) -> str:
    """An episode's turns, with an arrow before each of the environment's messages and a bar before the model's."""
    if "turns" not in row:
        return str(row["completion"])
    starts = [place for place, message in enumerate(row["messages"]) if message["role"] == "assistant"]
    first, *later = row["messages"][starts[-row["turns"]] :]
    return str(first["content"]) + "".join(
        (" | " if message["role"] == "assistant" else " -> ") + message["content"] for message in later
    )


def _shorten(text: str) -> str:
    """One line. An answer stands at the end, so it is the middle that goes."""
    half = _CHARACTERS_SHOWN // 2
    text = text if len(text) <= _CHARACTERS_SHOWN else f"{text[:half]} [...] {text[-half:]}"
    return printable(text.replace("\n", "\\n"))
