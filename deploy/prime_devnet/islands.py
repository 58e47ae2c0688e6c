"""A devnet whose trainers are islands. Each has a folder of its own, as on separate hosts."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from prime_common.errors import PrimeError
from prime_common.runtime.config import check_section
from prime_devnet.layout import Layout
from prime_trainer.islands.extra import require_torchft
from prime_trainer.islands.settings import IslandSettings

Sections = dict[str, dict[str, Any]]

_LOOPBACK = "127.0.0.1"
_TIMEOUT_SECONDS = 15
_OUTPUTS = ("final-model", "rollouts", "metrics.jsonl", "reward.svg", "tensorboard")


def wire_islands(layout: Layout, sections: Sections) -> Sections:
    if not layout.plan.islands:
        return {}
    interfaces = psutil.net_if_addrs().items()
    islands = {
        "lighthouse": f"{_LOOPBACK}:{layout.plan.ports['lighthouse']}",
        "interface": next(name for name, found in interfaces if any(each.address == _LOOPBACK for each in found)),
        "origin_url": layout.url("origin"),
        "start_with": layout.plan.islands,
        "timeout_seconds": sections.get("islands", {}).get("timeout_seconds", _TIMEOUT_SECONDS),
    }
    return {"islands": islands, "orchestrator": {"island_network": f"{_LOOPBACK}/32"}}


def check_islands(layout: Layout, sections: Sections, path: Path | None) -> None:
    if not layout.plan.islands:
        if "islands" in sections:
            raise PrimeError(f"{path} has an [islands] section. Add --islands 2, or remove the section.")
        return
    require_torchft()
    if layout.rogue_name == "trainer":
        raise PrimeError(f"--rogue {layout.plan.rogue} is a single trainer. Leave out --islands.")
    own = sections.get("islands", {}) | wire_islands(layout, sections)["islands"]
    check_section({"islands": own}, "islands", IslandSettings, path).for_pool()


def furnish_islands(layout: Layout) -> None:
    """Gives each what `prepare` made. The first one's outputs also appear in the run's folder."""
    if not layout.plan.islands:
        return
    run = layout.folder / "run"
    for folder in (layout.folder / name for name in layout.trainers):
        if not (folder / "rules.json").exists():
            for part in ("base-model", "origin"):
                shutil.copytree(run / part, folder / part, dirs_exist_ok=True)
            shutil.copyfile(run / "rules.json", folder / "rules.json")
    for name in _OUTPUTS:
        if not (run / name).is_symlink():
            (run / name).symlink_to(Path("..", layout.trainers[0], name))


def count_exchanges(layout: Layout) -> dict[str, int]:
    steps, sent = set(), 0
    for path in (layout.folder / name / "metrics.jsonl" for name in layout.trainers):
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError):  # a kill may have cut it short
                metrics = json.loads(line)
                steps.add(metrics["step"])
                sent += metrics["island_bytes_sent"]
    return {"count": len(layout.trainers), "outer_steps": len(steps), "bytes_sent": sent}
