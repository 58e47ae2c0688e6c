import os
import subprocess
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement

from tests.support.installing import ROOT, build_wheel

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
# What only workers, validators, the trainer and the devnet use.
NOT_FOR_SERVERS = {"nvidia-ml-py", "py-evm", "safetensors", "tensorboardX", "tomli-w", "torch", "transformers"}


def test_the_wheel_holds_every_file_of_every_package(tmp_path):
    listed = subprocess.check_output(["git", "ls-files", "*/prime_*/*"], cwd=ROOT, text=True).splitlines()
    wanted = {path.partition("/")[2] for path in listed if (ROOT / path).exists()}
    assert {"prime_contracts/artifacts/Staking.json", "prime_devnet/tasks/tiny.jsonl"} < wanted
    with zipfile.ZipFile(build_wheel(tmp_path)) as wheel:
        assert wanted - set(wheel.namelist()) == set()


def test_the_servers_requirements_are_the_projects_less_the_model_code():
    project = PROJECT["project"]
    wanted = [line for line in project["dependencies"] if Requirement(line).name not in NOT_FOR_SERVERS]
    lines = (ROOT / "deploy/requirements-server.txt").read_text().splitlines()
    listed = [line for line in lines if not line.startswith("#")]
    assert sorted(listed) == sorted(wanted + project["optional-dependencies"]["postgres"])


def test_the_constraints_admit_what_vllm_demands():
    """The demands are those of the release that the extra names, and of the mistral-common that it needs."""
    assert PROJECT["project"]["optional-dependencies"]["vllm"] == ["vllm==0.35.0"]
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    allowed = {each.name: each.specifier for each in map(Requirement, lines)}
    assert "2.14.0" in allowed["torch"]
    for demand in map(Requirement, ["transformers<5.26", "fastapi<0.137", "numpy<2.4", "opentelemetry-sdk>=1.45.1"]):
        (pin,) = allowed[demand.name]
        assert pin.version in demand.specifier


@pytest.mark.parametrize(
    ("goal", "has_torch", "pinned"),
    [("install", False, True), ("install EXTRAS=gym,vllm", False, False), ("test-gpu", True, False)],
)
def test_make_names_a_torch_only_where_there_is_none_and_no_vllm(tmp_path, goal, has_torch, pinned):
    if has_torch:
        (tmp_path / "lib/python3.11/site-packages/torch").mkdir(parents=True)
    command = ["make", "--dry-run", f"VENV={tmp_path}", *goal.split()]
    lines = subprocess.check_output(command, cwd=ROOT, text=True, env={"PATH": os.environ["PATH"]}).splitlines()
    installs = [line for line in lines if "/pip install" in line]
    assert installs and all("--constraint constraints.txt" in line for line in installs)
    assert ("torch==2.13.0" in installs[0]) == pinned
