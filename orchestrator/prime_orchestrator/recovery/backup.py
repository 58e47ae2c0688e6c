"""A whole copy of the database as it was at one moment, made while the orchestrator runs."""

import os
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

from sqlalchemy import URL

from prime_common.errors import PrimeError
from prime_common.runtime.files import sync_folder
from prime_common.text import printable
from prime_orchestrator.store.database import parse_url


def back_up(database_url: str, target: Path) -> None:
    """The file appears whole or not at all, and never in place of another."""
    url = parse_url(database_url)
    if target.exists():
        raise PrimeError(f"{target} already exists. Give each backup a name of its own.")
    if not target.parent.is_dir():
        raise PrimeError(f"{target.parent} is not a folder.")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as folder:
        (draft := Path(folder) / "part").touch(0o600)
        (_copy_sqlite if url.get_backend_name() == "sqlite" else _dump_postgres)(url, draft)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.rename(target)
    sync_folder(target.parent)


def _copy_sqlite(url: URL, draft: Path) -> None:
    """It reads every row, so a file whose structure is damaged gives an error and no backup."""
    path = Path(url.database or "").resolve()
    if not path.is_file():
        raise PrimeError(f"{path} does not exist. Check [run] dir and pool_dir, and [orchestrator] database_url.")
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as source:
            source.execute("VACUUM INTO ?", (str(draft),))
    except sqlite3.DatabaseError as error:
        raise PrimeError(f"Cannot back up {path}: {error}.") from None


def _dump_postgres(url: URL, draft: Path) -> None:
    """The password goes in the environment, since every user of the machine can read a command line."""
    password = url.password or url.query.get("password")
    public = URL.create("postgresql", url.username, None, url.host, url.port, url.database, url.query)
    name = public.difference_update_query(["password", "sslpassword"]).render_as_string()
    command = ["pg_dump", "--format=custom", "--no-password", f"--file={draft}", f"--dbname={name}"]
    environment = os.environ | ({"PGPASSWORD": str(password)} if password else {})
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
    except FileNotFoundError:
        raise PrimeError("pg_dump is not installed. It comes with PostgreSQL's client programs.") from None
    if done.returncode:
        raise PrimeError(f"Cannot back up the database {url.database}: {printable(done.stderr.strip()[:500])}")
