"""Builds the project and installs it as a user would, away from this checkout."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[2]
THIS_TORCH = f"torch=={version('torch').split('+')[0]}"  # the constraints alone would give vLLM's


def run(*command, cwd):
    variables = {name: text for name, text in os.environ.items() if not name.startswith(("PYTHON", "PRIME_"))}
    assert not Path(cwd).resolve().is_relative_to(ROOT)
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


def build_wheel(folder):
    """From only the files that .dockerignore lets into an image's build."""
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line.startswith("!"):
            source, target = ROOT / line[1:], folder / line[1:]
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(source, target)
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=folder)
    (wheel,) = (folder / "dist").glob("*.whl")
    return wheel


def make_venv(folder):
    run(sys.executable, "-m", "venv", folder, cwd=folder.parent)
    return folder


def pip_install(venv, *arguments):
    options = ("--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt")
    run(venv / "bin/pip", "install", *options, *arguments, cwd=venv)
