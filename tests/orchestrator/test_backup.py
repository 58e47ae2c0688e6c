# ruff: noqa: F811
import sqlite3
import subprocess
import threading
from contextlib import closing

import pytest
from sqlalchemy import make_url
from typer.testing import CliRunner

from prime_common.errors import PrimeError
from prime_orchestrator.cli import app
from prime_orchestrator.recovery.backup import back_up
from prime_orchestrator.store.database import Database, set_fact
from tests.support.postgres import new_postgres_url  # noqa: F401
from tests.support.training import zero_some


@pytest.fixture
def store(tmp_path):
    (folder := tmp_path / "a run #1" / "orchestrator").mkdir(parents=True)
    with closing(Database(f"sqlite:///{folder}/store.sqlite", sole_writer=True)) as database:
        yield database


def test_backups_made_while_the_orchestrator_writes_each_hold_whole_transactions(store, tmp_path):
    def write(count):
        with store.transaction() as db:
            set_fact(db, "first", count)
            set_fact(db, "second", count)

    def keep_writing():
        for count in iter(lambda: not stop.is_set() and next(counts), False):
            write(count)

    (config := tmp_path / "run.toml").write_text('[run]\nmodel = "m"\ndir = "a run #1"\n')
    stop, counts = threading.Event(), iter(range(1, 10**9))
    write(0)
    (writer := threading.Thread(target=keep_writing)).start()
    try:
        for number in range(5):
            path = tmp_path / f"ledger {number}.sqlite"
            result = CliRunner().invoke(app, ["backup", "--config", str(config), str(path)], catch_exceptions=False)
            assert result.output.startswith(f"Wrote {path} (")
            with closing(sqlite3.connect(path)) as copy:
                (first,), (second,) = copy.execute("SELECT value FROM facts")
            assert first == second
            assert path.stat().st_mode & 0o077 == 0
    finally:
        stop.set()
        writer.join()


def test_no_file_is_replaced_and_no_part_is_left(store, tmp_path):
    url, folder = str(store.engine.url.database), tmp_path / "backups"
    with pytest.raises(PrimeError, match="backups is not a folder"):
        back_up(f"sqlite:///{url}", folder / "new")
    folder.mkdir()
    (folder / "old").write_text("last week's")
    with pytest.raises(PrimeError, match="already exists"):
        back_up(f"sqlite:///{url}", folder / "old")
    with pytest.raises(PrimeError, match=r"missing\.sqlite does not exist"):
        back_up(f"sqlite:///{tmp_path}/missing.sqlite", folder / "new")
    with store.transaction() as db:
        for number in range(2000):
            set_fact(db, f"fact {number}", "x" * 500)
    store.close()
    zero_some(tmp_path / url)
    with pytest.raises(PrimeError, match=r"Cannot back up .* malformed"):
        back_up(f"sqlite:///{url}", folder / "new")
    assert [(path.name, path.read_text()) for path in folder.iterdir()] == [("old", "last week's")]


@pytest.mark.parametrize("place", ["user", "query"])
def test_postgres_password_reaches_no_command_line_and_no_error(new_postgres_url, tmp_path, monkeypatch, place):
    url, calls, run = make_url(new_postgres_url()), [], subprocess.run
    url = url.set(password="s3cret") if place == "user" else url.update_query_dict({"password": "s3cret"})
    monkeypatch.setattr(
        subprocess, "run", lambda command, **more: calls.append((command, more)) or run(command, **more)
    )
    back_up(url.render_as_string(hide_password=False), tmp_path / "dump")
    assert (tmp_path / "dump").read_bytes().startswith(b"PGDMP")
    with pytest.raises(PrimeError, match='"absent" does not exist') as caught:
        back_up(url.set(database="absent").render_as_string(hide_password=False), tmp_path / "other")
    assert "s3cret" not in f"{caught.value} {[command for command, _ in calls]}"
    assert {more["env"]["PGPASSWORD"] for _, more in calls} == {"s3cret"}
    assert [path.name for path in tmp_path.iterdir()] == ["dump"]
