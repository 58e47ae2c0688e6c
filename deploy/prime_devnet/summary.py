"""The terminal's closing summary of report.json."""

from collections.abc import Iterator

from rich.console import Console
from rich.table import Table

from prime_contracts.units import TOKEN
from prime_devnet.layout import Layout
from prime_devnet.report import Json
from prime_devnet.rogues import ROGUES


def print_summary(report: Json, layout: Layout, clock: str) -> None:
    out, steps = Console(markup=False, highlight=False, emoji=False), report["steps"]
    if report["stop_reason"]:
        out.print(f"\nStopped early. {report['stop_reason']}")
    out.print(f"\n{len(steps)} steps in {clock}, on {sum(len(step['groups']) for step in steps)} verified groups")
    out.print(*_scores(report["eval"]), *_turns(steps), *_islands(report["islands"]), "", sep="\n")
    nodes = plain_table("node", "cheat", "accepted", "rejected", "fraud", "trained", "stake", "claimed")
    for node in report["nodes"]:
        counts = (str(node[key]) for key in ("accepted", "rejected", "fraud", "trained_groups"))
        stake = f"{short_amount(node['stake_before'])} -> {short_amount(node['stake_after'])}"
        nodes.add_row(_name(node), node["cheat"] or "-", *counts, stake, short_amount(node["claimed"]))
    out.print(nodes)
    out.print("", *describe_fates(report, layout.rogue_name), sep="\n", soft_wrap=True)
    out.print(f"\nReport: {layout.folder / 'report.json'}", soft_wrap=True)
    if report["eval"]["after"] is not None:
        out.print(f"Model:  {layout.folder / 'run' / 'final-model'}", soft_wrap=True)
    if steps:
        out.print(f"What it wrote: prime-trainer rollouts --config {layout.config}", soft_wrap=True)


def _scores(scores: Json) -> Iterator[str]:
    if scores["after"] is None:
        yield "The trainer did not finish, so there is no final model or evaluation."
        return
    parts, change = scores["reward_parts"], f"{scores['before']:.2f} -> {scores['after']:.2f}"
    yield f"Held-out {'reward' if parts else 'accuracy'}, {scores['problems']} problems: {change}"
    lenient = {"before": scores["lenient_before"], "after": scores["lenient_after"]}
    for label, part in (parts or {"leaving out rules on form, such as brevity": lenient}).items():
        yield f"  {label}: {part['before']:.2f} -> {part['after']:.2f}"


def _turns(steps: list[Json]) -> Iterator[str]:
    if means := [step["mean_turns"] for step in steps if step["mean_turns"] is not None]:
        yield f"Turns in an episode, from the first step to the last: {means[0]:.2f} -> {means[-1]:.2f}"


def _islands(islands: Json) -> Iterator[str]:
    if steps := islands["outer_steps"]:
        yield f"{islands['count']} islands took {steps} outer steps, and sent {islands['bytes_sent'] / 1e6:,.1f} MB"


def describe_fates(report: Json, rogue_name: str | None) -> Iterator[str]:
    """A sentence for each party."""
    if report["rogue"]:
        yield f"{rogue_name} is a rogue: it {ROGUES[report['rogue']].summary}."
    for node in report["nodes"]:
        lost = int(node["stake_before"]) - int(node["stake_after"])
        fate = f"{_pay(node)}, and " + (
            f"lost {short_amount(lost)} SWARM of its stake." if lost > 0 else "kept its stake."
        )
        fate += " The pool cut it off." if node["cut_off"] else ""
        fate += f" It stopped working: {node['stopped']}" if node["stopped"] else ""
        yield f"{_name(node)} {fate}"
    for validator in report["validators"]:
        yield f"{_name(validator)} {_pay(validator)}." + (" The pool barred it." if validator["barred"] else "")


def _pay(party: Json) -> str:
    paid = f"was paid {short_amount(party['claimed'])} SWARM" if int(party["claimed"]) else "was paid nothing"
    owed = f" of the {short_amount(party['earned'])} SWARM it earned"
    return paid if party["claimed"] == party["earned"] else paid + owed


def _name(party: Json) -> str:
    return str(party["name"] or str(party.get("owner", party["address"]))[:10])


def plain_table(*columns: str) -> Table:
    return Table(*columns, box=None, pad_edge=False)


def short_amount(amount: int | str) -> str:
    return f"{int(amount) / TOKEN:,.3f}".rstrip("0").rstrip(".")
