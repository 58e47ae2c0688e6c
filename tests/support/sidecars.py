"""The environments that `make test-verifiers` sets up, and the rewards that verifiers on its own gives in them."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from prime_common.environments import DataSettings
from prime_common.environments.bridge.confinement import choose_variables, confine
from prime_common.runtime.config import load_section

FOLDER = Path(os.environ.get("PRIME_VERIFIERS_FOLDER", "/missing"))
needs_sidecars = pytest.mark.skipif(
    not FOLDER.is_dir(), reason="needs verifiers in venvs of its own: make test-verifiers"
)


def source(name):
    return next(each for each in load_section(FOLDER / "run.toml", "data", DataSettings).sources if each.name == name)


def _as_message(turn):
    if isinstance(turn, str):
        return {"role": "assistant", "content": turn}
    function = {"name": turn[0], "arguments": json.dumps(turn[1])}
    return {"role": "assistant", "tool_calls": [{"index": 0, "id": "c", "type": "function", "function": function}]}


def ask_verifiers(name, groups, turns=8):
    """A group is a row's number, and a script for each episode. A turn is a text, or a tool's name and arguments.

    It too runs with no network, so on 0.4 it needs the stand-in for uv.
    """
    settings = source(name).verifiers
    job = settings.model_dump(mode="json") | {"max_turns": turns}
    job["groups"] = [(row, [[*map(_as_message, script)] for script in scripts]) for row, scripts in groups]
    prepare = "mkdir /tmp/bin; echo 'python -P /sidecar/inside/uv.py \"$@\"' >/tmp/bin/uv; chmod +x /tmp/bin/uv"
    program = (Path(__file__).parents[1] / "bridge" / "reference.py").read_text()
    command = [*confine(settings, "run"), "sh", "-c", f'{prepare}; python -c "$0"', program]
    variables = choose_variables(settings, "run")
    done = subprocess.run(command, input=json.dumps(job), env=variables, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return [*map(tuple, json.loads(done.stdout.splitlines()[-1]))]
