"""Builds the run's TOML file from a preset, the user's own file and the flags."""

import shutil
from pathlib import Path
from typing import Any

import tomli_w

from prime_common.environments import DataSettings, Grader
from prime_common.environments.bridge.installation import read_pin
from prime_common.errors import PrimeError
from prime_common.runtime.config import check_section, load_section, read_toml
from prime_common.runtime.files import write_atomically
from prime_common.runtime.run import RunSettings
from prime_devnet.cheaters import EPISODE_KINDS
from prime_devnet.islands import check_islands, wire_islands
from prime_devnet.layout import Layout
from prime_devnet.plan import DEFAULT_TASK, TASKS, TINY_MODELS
from prime_orchestrator.settings import OrchestratorSettings
from prime_trainer.job import Job
from prime_trainer.settings import TrainerSettings
from prime_validator.sidecars import locate_venv

Sections = dict[str, dict[str, Any]]

_HEADER = "# prime-devnet writes this file at every start. Change settings with --config.\n"
_SET_UP = ("run", *TINY_MODELS, "calibration.json", "calibration.json.partial")
_PRESETS = Path(__file__).parent / "configs"
_ORCHESTRATOR = {
    "lease_seconds": 300,
    "check_seconds": 120,
    "poll_seconds": 0.4,
    "chain_seconds": 1,
    "epoch_seconds": 60,
    "accusation_delay_seconds": 0,
}
# Worked answers are twenty times longer than the preset's, and a CPU needs about half a minute for a group of them.
_LONG_ANSWERS: Sections = {
    "run": {"max_tokens": 256, "max_prompt_tokens": 512, "groups_per_step": 2},
    "data": {"held_out": 16},
    "trainer": {"row_tokens": 1024, "eval_max_tokens": 256, "gradient_checkpointing": True},
    "orchestrator": {"give_up_factor": 4, "lease_seconds": 900},
}


def choose_sections(layout: Layout) -> Sections:
    """Checks every section, reads the problems and tries the graders, so that a fault shows before anything starts."""
    plan = layout.plan
    path = Path(plan.config) if plan.config else None
    own = _read(path) if path else {}
    flags: Sections = {"run": {"model": plan.model, "steps": plan.steps, "seed": plan.seed}}
    if plan.dataset:
        flags["data"] = {"sources": [plan.dataset]}
    if plan.gpu:
        flags["run"]["device_classes"], flags["trainer"] = ["cuda"], {"device": "cuda"}
    model = _merge(own, flags)["run"].get("model")
    if "forge-routes" in plan.cheaters and model in (None, "tiny"):
        raise PrimeError("--cheater forge-routes needs a mixture of experts. Add --model tiny-moe.")
    tiny = model in TINY_MODELS
    preset_name = TASKS[plan.task or DEFAULT_TASK][tiny]
    preset = _merge({"orchestrator": _ORCHESTRATOR}, _read(_PRESETS / f"{preset_name}.toml"))
    if plan.rogue == "hostile-weights":  # such a run may never finish, and only a finished run is settled early
        preset["orchestrator"]["epoch_seconds"] = 10
    if tiny and {"sitter", "abandon"} & set(plan.cheaters):  # or the run would be over before a lease expires
        preset["orchestrator"]["lease_seconds"] = 30
    chosen = _merge(preset, own, flags)
    check_islands(layout, chosen, path)
    check_section(chosen, "orchestrator", OrchestratorSettings, path)
    job = Job(
        check_section(chosen, "run", RunSettings, path),
        check_section(chosen, "data", DataSettings, path),
        check_section(chosen, "trainer", TrainerSettings, path),
    )
    if (for_episodes := EPISODE_KINDS & set(plan.cheaters)) and not job.data.has_episodes:
        raise PrimeError(
            f"The cheater {min(for_episodes)} needs episodes. Add --task calculator, or a config with tools."
        )
    with Grader(job.rewards) as grader:
        grader.check_ready(job.dataset.task_types - {each.task_type for each in job.data.sidecars})
    job.try_rewards()
    # Nothing says how long a reply must be for a researcher's own reward or tools, unless the researcher does.
    own_task = job.rewards or job.data.has_episodes
    sized = own_task and (tiny or "max_tokens" in own.get("run", {}) or (plan.task or DEFAULT_TASK) != DEFAULT_TASK)
    brief = sized or job.dataset.task_types == {"brief_arithmetic"}
    return _merge(preset, {} if brief else _LONG_ANSWERS, own, flags)


def start_afresh(layout: Layout) -> None:
    """Clears what an interrupted set-up left, which may be of another model. It never touches a user's own files."""
    if not (layout.config.is_file() and layout.config.read_bytes().startswith(_HEADER.encode())):
        if taken := [name for name in (layout.config.name, *_SET_UP) if (layout.folder / name).exists()]:
            raise PrimeError(f"{layout.folder / taken[0]} is not the devnet's own. Choose another --dir.")
        return
    if not layout.deployment.exists():
        for path in (layout.folder / name for name in _SET_UP):
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)


def write_config(layout: Layout, sections: Sections, pool_id: int | None = None) -> RunSettings:
    """What wires the processes together is the devnet's to choose, whatever the user's file says."""
    run = {"dir": "run", "deployment": layout.deployment.name, "pool": pool_id}
    if layout.plan.gpu or (layout.folder / "calibration.json").exists():  # release 0.1.0 measured one for each devnet
        run["calibration"] = "calibration.json"
    if (model := sections["run"]["model"]) in TINY_MODELS:
        run["model"] = str(layout.folder / model)
    orchestrator = {
        "listen": layout.endpoint,
        "admin_listen": f"/ip4/127.0.0.1/tcp/{layout.plan.ports['admin']}",
        "api_host": "127.0.0.1",
        "api_port": layout.plan.ports["api"],
        "origin_host": "127.0.0.1",
        "origin_port": layout.plan.ports["origin"],
        "min_nodes": len(layout.workers),
    }
    wired = _merge(sections, {"run": run, "orchestrator": orchestrator})
    text = _HEADER + tomli_w.dumps(_merge(wired, wire_islands(layout, sections)))
    write_atomically(layout.config, text.encode(), mode=0o600)  # a database URL may hold a password
    return load_section(layout.config, "run", RunSettings)


def share_sidecars(layout: Layout) -> None:
    """The validators' owner is the operator, so they use the venvs that `prime-trainer env setup` made."""
    for settings in load_section(layout.config, "data", DataSettings).sidecars:
        for link in (locate_venv(read_pin(settings), layout.folder / name) for name in layout.validators):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(settings.venv)


def _read(path: Path) -> Sections:
    """Problem and reward files become absolute, since the devnet's own file lies elsewhere."""
    sections = read_toml(path)
    if named := {"sources", "rewards", "tools"} & set(own := sections.get("data", {})):
        data = check_section({"data": {"sources": ["any"]} | own}, "data", DataSettings, path)
        own |= data.model_dump(mode="json", include=named, exclude_defaults=True)
    for wired in ("pool", "pool_dir", "rpc_urls", "calibration"):
        sections.get("run", {}).pop(wired, None)
    sections.get("trainer", {}).pop("eval_apart", None)
    return sections


def _merge(*layers: Sections) -> Sections:
    merged: Sections = {}
    for layer in layers:
        for name, section in layer.items():
            merged.setdefault(name, {}).update({key: value for key, value in section.items() if value is not None})
    return merged
