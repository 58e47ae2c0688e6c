import json
import os
import subprocess
import sys
import venv
from importlib import metadata

import psutil
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.gpu.report.__main__ import ROOT, SECONDS, run_part


def bare_python(folder, *names):
    """A new environment with these packages and their needs, linked from this one's, and nothing else."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    pending, linked = list(names), {"kernels", "pydantic"}  # older releases of transformers and typer need neither
    while pending:
        if (name := canonicalize_name(pending.pop())) in linked:
            continue
        linked.add(name)
        package = metadata.distribution(name)
        needs = map(Requirement, package.requires or ())
        pending += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
    (site / "tests").mkdir()  # as some packages leave behind
    (site / "tests/__init__.py").touch()
    return folder / "bin/python"


@pytest.mark.slow
def test_the_cpu_mode_needs_only_torch_and_transformers(tmp_path):
    python, out = bare_python(tmp_path / "bare", "torch", "transformers", "pytest"), tmp_path / "report.json"
    command = ["make", "gpu-report", f"PYTHON={python}", f"VENV={tmp_path / 'none'}", f"ARGS=--cpu --out {out}"]
    variables = {"PATH": os.environ["PATH"], "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr + out.read_text()
    report = json.loads(out.read_text())
    assert {name: report[name]["status"] for name in SECONDS} == dict.fromkeys(SECONDS, "ok") | {"vllm": "skipped"}
    assert report["machine"]["stand_ins"] == ["pydantic", "coincurve", "eth_hash"]
    assert report["tests"]["counts"]["skipped"] > 10
    assert report["torch"]["tokens_per_second"] > 0 and report["torch"]["reference_check"] == "passed"
    assert report["verification"]["torch"]["outcomes"] == {"accept": 4}
    assert 0.5 < report["verification"]["torch"]["state_error_over_control"]["mean"] < 1.5
    assert report["training"]["updates"] == 1 and 0.5 < report["training"]["planned_over_peak"] < 2


def test_the_parts_end_within_ten_minutes():
    assert sum(SECONDS.values()) <= 570


def test_a_part_that_fails_keeps_its_findings_and_its_log(tmp_path):
    findings = tmp_path / "part.jsonl"
    part = run_part(
        [sys.executable, "-c", f"""open({str(findings)!r}, "w").write('{{"a": 1}}\\n{{"b'); 1/0"""], findings, 60
    )
    assert (part["status"], part["a"], "ZeroDivisionError" in part["log"]) == ("failed", 1, True)


def test_a_part_that_hangs_is_ended_with_its_children(tmp_path):
    findings = tmp_path / "part.jsonl"
    part = run_part(["sh", "-c", f"""sleep 100 & echo '{{"child":' $! '}}' > {findings}; wait"""], findings, 2)
    assert part["status"] == "timed out"
    if psutil.pid_exists(part["child"]):
        child = psutil.Process(part["child"])
        assert not psutil.wait_procs([child], 5)[1] or child.status() == psutil.STATUS_ZOMBIE
