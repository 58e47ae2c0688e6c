"""A real PostgreSQL server on a Unix socket."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg
import pytest


class Postgres:
    """It has a folder of its own and no port, so several can run side by side."""

    def __init__(self, durable=False):
        self._options = () if durable else ("-F",)

    def __enter__(self):
        initdb = shutil.which("initdb") or next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None)
        if initdb is None:
            pytest.skip("PostgreSQL is not installed")
        self._programs, self._numbers = Path(initdb).resolve().parent, itertools.count()
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        self._folder = Path(tempfile.mkdtemp(dir="/tmp"))
        if self._user:
            shutil.chown(self._folder, self._user)
        assert self._spawn("initdb", "--auth=trust", "--username=test", "--no-sync").wait() == 0, self._log()
        self.start()
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()
        shutil.rmtree(self._folder)

    def start(self):
        self.process = self._spawn("postgres", "-k", self._folder, "-h", "", *self._options)
        while True:
            try:
                return self._connect().close()
            except psycopg.OperationalError:
                assert self.process.poll() is None, self._log()
                time.sleep(0.05)

    def new_url(self):
        """Of an empty database."""
        name = f"test{next(self._numbers)}"
        with self._connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"postgresql+psycopg://test@/{name}?host={self._folder}"

    def _connect(self):
        return psycopg.connect(host=str(self._folder), user="test", dbname="postgres", autocommit=True)

    def _spawn(self, name, *arguments):
        command = [self._programs / name, "-D", self._folder / "data", *arguments]
        with (self._folder / "log").open("ab") as log:
            return subprocess.Popen(
                command, user=self._user, cwd=self._folder, stdout=log, stderr=log, start_new_session=True
            )

    def _log(self):
        return (self._folder / "log").read_text()[-2000:]


@pytest.fixture(scope="session")
def new_postgres_url():
    """A function that gives the URL of an empty database."""
    with Postgres() as server:
        yield server.new_url
