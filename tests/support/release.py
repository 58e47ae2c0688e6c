"""Release 0.1.0, taken from git."""

import os
import subprocess
from pathlib import Path

import pytest

COMMIT = "24dc354"


def unpack_release(folder):
    """Gives the variables under which this installation's commands run the release's code."""
    archive = subprocess.run(["git", "-C", Path(__file__).parents[2], "archive", COMMIT], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {COMMIT}, which is release 0.1.0: run git fetch --unshallow")
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    roots = [folder, *(package.parent for package in folder.glob("*/prime_*"))]
    return {"PYTHONPATH": os.pathsep.join(map(str, roots))}
