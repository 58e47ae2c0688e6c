"""The compose files, the systemd units and the commands of docs/hosting.md, without starting anything."""

import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from functools import cache
from pathlib import Path

import pytest
import typer.main

from prime_orchestrator.settings import OrchestratorSettings
from tests.support.compose import ROOT, STACKS, read_stack
from tests.support.prometheus import DASHBOARDS, DEPLOY, read_yaml

ADDRESS = "0x" + "12" * 20
UNITS = sorted((DEPLOY / "systemd").glob("*.service"))
MANUAL = (ROOT / "docs/hosting.md").read_text()
SCRIPTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
METRICS_PORTS = {
    group["labels"]["job"]: group["targets"][0].removeprefix("127.0.0.1:")
    for path in (DEPLOY / "prometheus/targets").iterdir()
    for group in read_yaml(path)
}


@cache
def stack(name):
    return read_stack(DEPLOY / "compose" / name)


def parse(words, variables):
    """Gives the command's own parser the line, and refuses a PRIME_* variable that nothing would read."""
    program, *arguments = words
    command = typer.main.get_command(importlib.import_module(SCRIPTS[Path(program).name].partition(":")[0]).app)
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    read = {parameter.envvar for parameter in command.params}
    read |= {f"PRIME_ORCHESTRATOR_{field.upper()}" for field in OrchestratorSettings.model_fields}
    assert {name for name in variables if name.startswith("PRIME_")} <= read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", variables)
        return command.make_context(program, arguments).params


@pytest.mark.parametrize("name", STACKS)
def test_each_service_has_a_command_that_parses_and_the_port_that_prometheus_scrapes(name):
    services = stack(name)["services"]
    targets = [mount["source"] for mount in services["prometheus"]["volumes"] if "/targets/" in mount["target"]]
    roles = {group["labels"]["job"] for path in targets for group in read_yaml(Path(path))}
    assert roles == {role for role, service in services.items() if "build" in service} - {"owner"}
    for role in roles:
        parsed = parse(services[role]["command"], services[role]["environment"])
        assert str(parsed["metrics_port"]) == METRICS_PORTS[role]
        secrets = {secret["target"] for secret in services[role].get("secrets", ())}
        assert {str(parsed[name]) for name in ("wallet", "password_file") if parsed.get(name)} == secrets


@pytest.mark.parametrize("name", STACKS)
def test_each_service_is_unprivileged_and_watched(name):
    stages = re.findall(r"^FROM \S+ AS (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    for service in stack(name)["services"].values():
        assert service["user"].partition(":")[0] not in ("root", "0")
        assert (service["read_only"], service["cap_drop"]) == (True, ["ALL"])
        assert service["healthcheck"]["test"]
        assert all(Path(mount["source"]).exists() for mount in service["volumes"] if mount.get("read_only"))
        assert all(key.endswith("_FILE") for key in service.get("environment", ()) if "PASSWORD" in key)
        if build := service.get("build"):
            assert (Path(build["context"]), build["target"] in stages) == (ROOT.resolve(), True)


def test_the_manuals_overrides_apply(tmp_path):
    shutil.copytree(DEPLOY / "compose", tmp_path / "compose", ignore=shutil.ignore_patterns("secrets", "pool"))
    folder, services = tmp_path / "compose/validator", []
    for override in re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL):
        (folder / "compose.override.yaml").write_text(override)
        services.append(read_stack(folder)["services"]["validator"])
    on_cpu, sandboxed = services
    assert "deploy" not in on_cpu
    assert {"seccomp=unconfined", "no-new-privileges:true"} <= set(sandboxed["security_opt"])


def test_the_manuals_commands_parse():
    blocks = "".join(re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)).replace("\\\n", "")
    lines = re.findall(rf"^.*?(?<![\w-])((?:{'|'.join(SCRIPTS)}) (?!prime-)[a-z][^)\n]*)", blocks, re.MULTILINE)
    assert len(lines) >= 5
    for line in lines:
        words = shlex.split(line, comments=True)
        parse(words, {} if {"--wallet", "start", "backup"} & {*words} else {"PRIME_WALLET": "mounted.json"})


def test_grafana_finds_its_dashboards_and_they_find_prometheus():
    services = stack("operator")["services"]
    mounts = {mount["target"]: Path(mount["source"]) for mount in services["grafana"]["volumes"]}
    provisioning = mounts["/etc/grafana/provisioning"]
    (provider,) = read_yaml(provisioning / "dashboards/prime-swarm.yml")["providers"]
    assert sorted(mounts[provider["options"]["path"]].iterdir()) == DASHBOARDS
    (source,) = read_yaml(provisioning / "datasources/prometheus.yml")["datasources"]
    assert f"--web.listen-address={source['url'].removeprefix('http://')}" in services["prometheus"]["command"]
    for path in DASHBOARDS:
        panels = json.loads(path.read_text())["panels"]
        assert len({panel["id"] for panel in panels}) == len(panels)
        assert {panel["datasource"]["uid"] for panel in panels if panel["type"] != "row"} == {source["uid"]}


def test_every_role_has_a_unit_whose_command_parses():
    assert {unit.stem.removeprefix("prime-") for unit in UNITS} == set(METRICS_PORTS)
    for unit in UNITS:
        text = unit.read_text().replace("\\\n", "")
        pairs = " ".join(re.findall(r"^Environment=(.*)", text, re.MULTILINE)).split()
        variables = dict(pair.split("=", 1) for pair in pairs)
        variables |= dict.fromkeys(re.findall(r"It must set (\w+)", text), ADDRESS)
        parsed = parse(shlex.split(re.search(r"^ExecStart=(.*)", text, re.MULTILINE)[1]), variables)
        assert str(parsed["metrics_port"]) == METRICS_PORTS[unit.stem.removeprefix("prime-")]
        assert re.findall(r"CREDENTIALS_DIRECTORY}/(\w+)", text) == re.findall(r"LoadCredential=(\w+)", text)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_units(tmp_path):
    for unit in UNITS:
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/prime-swarm/.venv", sys.prefix))
    done = subprocess.run(["systemd-analyze", "verify", *tmp_path.iterdir()], capture_output=True, text=True)
    # An unknown setting is only a warning.
    assert (done.returncode, [line for line in done.stderr.splitlines() if "prime-" in line]) == (0, [])
