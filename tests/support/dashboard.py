"""What the dashboard's tests do with the text of a page."""

import shlex

from typer.testing import CliRunner

from prime_contracts.cli import app as contracts_app
from prime_node.cli import app as worker_app


def short(key):
    return key.address[-4:]


def run_copied(command, folder, monkeypatch, *more):
    """Runs it as the real program would, in a folder that has wallet.json or will."""
    monkeypatch.chdir(folder)
    program, *arguments = shlex.split(command)
    app = {"prime-worker": worker_app, "prime-contracts": contracts_app}[program]
    environment = {"PRIME_STATE_DIR": str(folder / "state")}
    return CliRunner().invoke(app, [*arguments, *more], env=environment, catch_exceptions=False)
