import shutil
import time
from contextlib import closing, suppress
from dataclasses import replace
from importlib.resources import files

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, create_engine, delete, insert, select, text
from sqlalchemy.exc import DisconnectionError, IntegrityError

from prime_common.errors import PrimeError
from prime_common.protocol.signing import hash_bytes
from prime_orchestrator.daemon import claim_database
from prime_orchestrator.store.database import Database, get_fact, set_fact
from prime_orchestrator.store.groups import GroupFiles
from prime_orchestrator.store.tables import NodeRow, ResultRow, SubmissionRow, Table
from tests.formats.conftest import RELEASES


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_the_migrations_give_the_schema_and_a_newer_one_is_refused(kind, tmp_path, request):
    database_url = f"sqlite:///{tmp_path}/new" if kind == "sqlite" else request.getfixturevalue("new_postgres_url")()
    store = Database(database_url)
    with store.engine.begin() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Table.metadata) == []
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    store.close()
    with pytest.raises(PrimeError, match="newer release"):
        Database(database_url)


def read_all(url):
    engine, schema = create_engine(url), MetaData()
    with engine.connect() as connection:
        schema.reflect(connection)
        found = {
            table.name: [dict(row) for row in connection.execute(select(table).order_by(*table.primary_key)).mappings()]
            for table in schema.sorted_tables
            if table.name != "alembic_version"
        }
    engine.dispose()
    return found


def write_first_schema(url, rows):
    engine, schema, config = create_engine(url), MetaData(), Config()
    config.set_main_option("script_location", str(files("prime_orchestrator.store") / "migrations"))
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "0001")
        schema.reflect(connection)
        for name in filter(rows.get, rows):
            connection.execute(insert(schema.tables[name]), rows[name])
        connection.execute(text("SELECT setval('results_sequence_seq', max(sequence)) FROM results"))
    engine.dispose()


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_the_first_releases_store_loses_only_the_dropped_columns(kind, tmp_path, request):
    url = f"sqlite:///{shutil.copy(RELEASES / '0.1.0/run/orchestrator/store.sqlite', tmp_path)}"
    rows = read_all(url)
    if kind == "postgresql":
        write_first_schema(url := request.getfixturevalue("new_postgres_url")(), rows)
        rows = read_all(url)  # in this database's order
    for name, column in (("results", "reason"), ("validators", "verdicts"), ("nodes", "banned")):
        assert [row.pop(column) for row in rows[name]]
    payloads, logprobs = rows.pop("payloads"), [(vote["submission"], vote.pop("logprobs")) for vote in rows["votes"]]
    with pytest.raises(PrimeError, match="Start its orchestrator"):
        Database(url)
    with closing(Database(url, groups := GroupFiles(tmp_path / "groups"))) as database:
        assert payloads and any(data for _, data in logprobs)
        assert all(groups.read(name, hash_bytes(data)) == data for name, data in logprobs if data)
        with database.transaction() as db:
            for old in payloads:
                assert groups.read_submission(db.get_one(SubmissionRow, old["submission"])).encode() == old["document"]
        migrated = read_all(url)
        for name, old in rows.items():  # later releases add tables and columns
            assert [{column: row[column] for column in old[0]} for row in migrated[name]] == old
        with database.transaction() as db:
            assert compare_metadata(MigrationContext.configure(db.connection()), Table.metadata) == []
            db.execute(delete(ResultRow))
            db.add(result := ResultRow(node="", document=b""))
        assert result.sequence == rows["results"][-1]["sequence"] + 1
        with pytest.raises(IntegrityError), database.transaction() as db:
            db.execute(delete(NodeRow))


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_a_second_orchestrator_is_refused_until_the_first_has_stopped(kind, tmp_path, request):
    url = f"sqlite:///{tmp_path}/store" if kind == "sqlite" else request.getfixturevalue("new_postgres_url")()
    with closing(Database(url, sole_writer=True)) as first, first.snapshot() as reading, first.transaction() as db:
        assert get_fact(reading, "mode") is get_fact(db, "mode") is None
        (tmp_path / "link").symlink_to(tmp_path / "store")
        with pytest.raises(PrimeError, match="Another orchestrator"):
            Database(url.replace("/store", "/link"), sole_writer=True)
    open_when_free(url).close()


def open_when_free(url):
    """PostgreSQL frees a lock a moment after its connection has closed."""
    for _ in range(100):
        with suppress(PrimeError):
            return Database(url, sole_writer=True)
        time.sleep(0.1)
    pytest.fail("the lock was never freed")


def test_an_orchestrator_that_lost_its_connection_writes_nothing_while_another_has_taken_over(new_postgres_url):
    with closing(Database(url := new_postgres_url(), sole_writer=True)) as first:
        with first.transaction() as db:
            backend = db.scalar(text("SELECT pg_backend_pid()"))
        with first.snapshot() as db:
            assert db.scalar(text(f"SELECT pg_terminate_backend({backend}, 30000)"))
        with closing(Database(url, sole_writer=True)) as second:
            with pytest.raises(PrimeError, match="Another orchestrator"), first.transaction() as db:
                set_fact(db, "mode", "paused")
            with second.transaction() as db:
                assert get_fact(db, "mode") is None


def test_what_was_remembered_before_another_orchestrator_ran_is_never_written_back(new_postgres_url):
    def draw(database):
        with database.transaction() as db:
            set_fact(db, "draws", (drawn := get_fact(db, "draws") or 0) + 1)
        return drawn

    with closing(Database(url := new_postgres_url(), sole_writer=True)) as first:
        with first.transaction() as db:
            assert get_fact(db, "draws") is None
            backend = db.scalar(text("SELECT pg_backend_pid()"))
        with first.snapshot() as db:
            assert db.scalar(text(f"SELECT pg_terminate_backend({backend}, 30000)"))
        with closing(Database(url, sole_writer=True)) as second:
            assert draw(second) == 0
            with second.transaction() as db:
                db.execute(text("SELECT pg_advisory_unlock_all()"))  # closing frees it only a moment later
        with pytest.raises(DisconnectionError):
            draw(first)
        assert draw(first) == 1


def test_a_bad_database_is_named_and_its_password_is_not(tmp_path):
    (tmp_path / "junk").write_bytes(b"not a database" * 100)
    with pytest.raises(PrimeError, match="not a database"):
        Database(f"sqlite:///{tmp_path}/junk")
    for url in (f"postgresql+psycopg://me:hunter2@/name?host={tmp_path}", "hunter2"):
        with pytest.raises(PrimeError) as caught:
            Database(url)
        assert "hunter2" not in str(caught.value)


def test_a_database_serves_one_pool_and_one_set_of_problems(pool):
    pool.work(pool.add_node())
    with pytest.raises(PrimeError, match="another pool"):
        claim_database(pool.database, replace(pool.context.run, pool_id=7), pool.dataset.digest)
    with pytest.raises(PrimeError, match="changed since"):
        claim_database(pool.database, pool.context.run, "other")


def test_a_run_of_an_earlier_release_goes_on_although_its_file_is_now_read_better(pool):
    pool.work(pool.add_node())
    with pool.database.transaction() as db:
        set_fact(db, "data_reader", None)
    claim_database(pool.database, pool.context.run, "read better")
    with pytest.raises(PrimeError, match="changed since"):
        claim_database(pool.database, pool.context.run, "edited")
