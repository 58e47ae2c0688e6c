"""What the terminal shows: a live view, or plain lines when output is not a terminal."""

import time
from collections.abc import Sequence
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from prime_contracts.records import Event
from prime_devnet.layout import Layout
from prime_devnet.summary import plain_table, print_summary, short_amount
from prime_devnet.watching import Watch
from prime_orchestrator.api.reports.run import StepReport

_BARS = " ▁▂▃▄▅▆▇█"
_CURVE_ROWS = 5
_EVENTS_SHOWN = 6


class View:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._started = time.monotonic()
        self._names = dict(layout.names)
        self._said: set[str] = set()

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    @property
    def clock(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        return f"{minutes}:{seconds:02}"

    def say(self, text: str) -> None:
        self._console.print(f"{self.clock:>5}  {text}", soft_wrap=True)

    def show(self, watch: Watch) -> None:
        self._names |= {e.args["node"]: self._name(e.args["owner"]) for e in watch.events if e.kind == "Joined"}
        if self._console.is_terminal:
            self._live.update(self._render(watch), refresh=True)
            return
        lines = {f"step {step.step}": _describe_step(step) for step in watch.steps}
        lines |= {event.tx_hash + event.kind: self._describe(event) for event in watch.events}
        for key, line in lines.items():
            if key not in self._said:
                self._said.add(key)
                self.say(line)

    def _render(self, watch: Watch) -> Group:
        status = watch.status
        title = (
            f"step {status.policy_version or 0}/{status.steps}  {status.state}  queue {status.queue}"
            if status
            else "starting"
        )
        if status and status.before:
            title += f"  held-out accuracy at the start {status.before.accuracy:.2f}"
        nodes = plain_table("node", "cheat", "submitted", "accepted", "rejected", "fraud", "earned", "last refusal")
        for node in sorted(watch.nodes, key=lambda node: self._name(node.owner)):
            name = self._name(node.owner)
            counts = map(str, (node.submitted, node.accepted, node.rejected, node.fraud))
            cells = (
                name,
                self._layout.workers.get(name) or "-",
                *counts,
                short_amount(node.earned),
                node.last_reason or "-",
            )
            nodes.add_row(*cells, style="red" if node.fraud else None)
        return Group(
            Text(f"\n{self.clock}  {title}\n", style="bold"),
            Text(_describe_step(watch.steps[-1]) if watch.steps else "waiting for the first batch"),
            Text(_curve([step.task_reward for step in watch.steps], self._console.width - 6), style="green"),
            nodes,
            Text("\nchain", style="bold"),
            *(Text(f"block {event.block:<5} {self._describe(event)}") for event in watch.events[-_EVENTS_SHOWN:]),
        )

    def _name(self, address: str) -> str:
        return self._names.get(address, address[:10])

    def _describe(self, event: Event) -> str:
        facts = event.args
        who = self._name(facts.get("node") or facts.get("owner") or facts.get("validator") or "")
        amount = short_amount(next((facts[key] for key in ("amount", "stake", "total") if key in facts), 0)) + " SWARM"
        return {
            "PoolCreated": f"pool {facts.get('pool_id')} created",
            "Funded": f"escrow funded with {amount}",
            "ValidatorAdmitted": f"{who} admitted",
            "Bonded": f"{who} bonded {amount}",
            "Joined": f"{who} staked {amount} and joined",
            "Settled": f"epoch {facts.get('epoch')} settled: {amount} in all",
            "Claimed": f"{who} claimed {amount}",
            "Accused": f"{who} accused by {len(facts.get('accusers', ()))} validators: case {facts.get('case_id')}",
            "Appealed": f"{who} appealed case {facts.get('case_id')}",
            "Slashed": f"{who} slashed: {amount} burned",
            "BondCut": f"{who} overturned: {amount} burned",
        }[event.kind]

    def summarise(self, report: dict[str, Any]) -> None:
        self._live.stop()
        print_summary(report, self._layout, self.clock)


def _describe_step(step: StepReport) -> str:
    update = f"{step.weights_bytes_sent / 1e6:.2f} of {step.weights_bytes_full / 1e6:.1f} MB"
    turns = "" if step.mean_turns is None else f", {step.mean_turns:.2f} turns"
    return f"step {step.step}: reward {step.task_reward:.2f}{turns}, lag {step.max_lag}, weights sent {update}"


def _curve(rewards: Sequence[float], width: int) -> str:
    """Rewards as bars, the newest on the right. The scale takes in 0 and 1."""
    low, high = min([0, *rewards]), max([1, *rewards])
    rewards = [(reward - low) / (high - low) for reward in rewards]
    lines = []
    for row in reversed(range(_CURVE_ROWS)):
        eighths = (min(max(round((reward * _CURVE_ROWS - row) * 8), 0), 8) for reward in rewards[-(width // 2) :])
        label = f"{high:.2g}" if row == _CURVE_ROWS - 1 else f"{low:.2g}" if row == 0 else ""
        lines.append(f"{label:>4} │" + "".join(_BARS[height] * 2 for height in eighths))
    return "\n".join(lines) + "\n"
