"""Each way in which a run stops, as `status`, the API, the log and the alerts' gauges tell it."""

import errno
import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace

import httpx
import pytest
from prometheus_client import REGISTRY
from sqlalchemy import text
from sqlalchemy.exc import OperationalError
from structlog.testing import capture_logs
from typer.testing import CliRunner

from prime_common.errors import PrimeError
from prime_common.p2p.frames import Refused
from prime_common.protocol import messages
from prime_common.protocol.reasons import Outcome
from prime_contracts.errors import ChainUnavailable, OutOfGasFunds
from prime_contracts.units import TOKEN
from prime_orchestrator.admin.orders import Admin
from prime_orchestrator.cli import app
from prime_orchestrator.daemon import orchestrate
from prime_orchestrator.health import rounds
from prime_orchestrator.health.monitor import DATABASE_PATIENCE_SECONDS, SPEED_SECONDS
from prime_orchestrator.health.rounds import Rounds
from tests.orchestrator.conftest import PROBLEMS, one_database
from tests.orchestrator.test_admin import commands
from tests.orchestrator.test_rollouts import FAILED, OWN
from tests.support.api import api_of
from tests.support.chain import new_key
from tests.support.shardcast import free_port
from tests.support.waiting import eventually

EVALUATION = messages.Evaluation(problems=1, accuracy=1, lenient_accuracy=1)
ONE_GROUP = {"groups_per_step": 1}


def health(pool):
    pool.duties.monitor.observe()
    return pool.duties.monitor.answer()


def gist(pool):
    """The state, then each cause. Those that do not stop the run are in brackets."""
    found = health(pool)
    return " ".join([found.state, *(cause.code if cause.stops else f"({cause.code})" for cause in found.causes)])


def gauge(name, **labels):
    return REGISTRY.get_sample_value(f"prime_orchestrator_{name}", labels)


@contextmanager
def damaged(pool, table):
    def rename(old, new):
        with pool.database.transaction() as db:
            db.execute(text(f"ALTER TABLE {old} RENAME TO {new}"))

    rename(table, "hunter2")
    try:
        yield
    finally:
        rename("hunter2", table)


def test_a_stall_names_the_stage_that_the_run_waits_for_and_outlasts_a_restart(make_pool):
    pool = make_pool(validators=1, run=ONE_GROUP | {"steps": 1}, stall_seconds=100, lease_seconds=10_000)
    assert gist(pool) == "blocked no-nodes"
    (lease,) = pool.work(node := pool.add_node()).leases
    pool.ahead_seconds = 50
    assert gist(pool) == "training"
    pool.ahead_seconds = 101
    assert gist(pool) == "stalled waiting-for-work"
    pool.submit(node, lease)
    assert gist(pool) == "stalled no-validators"
    pool.job(pool.validators[0])
    assert gist(pool) == "stalled waiting-for-verdicts"
    pool.judge()
    assert gist(pool) == "stalled waiting-for-trainer"
    pool.batch(1)
    pool.duties.announcer.announce_stalls()
    pool.restart()
    assert (gist(pool), health(pool).last_step_at) == ("stalled waiting-for-trainer", None)

    before = pool.context.clock()
    pool.announce(1)
    pool.ahead_seconds = 150
    pool.restart()
    assert gist(pool) == "ending" and before <= health(pool).last_step_at < before + 40
    pool.call(pool.trainer, messages.ReportEvaluation(stage="after", version=1, evaluation=EVALUATION))
    pool.ahead_seconds = 1000
    assert gist(pool) == "finished"


@one_database
def test_a_stranger_learns_whether_a_new_node_could_earn(make_pool):
    pool = make_pool(validators=1, run=ONE_GROUP | {"steps": 1}, stall_seconds=100, lease_seconds=10_000)

    def outlook():
        pool.duties.monitor.observe()
        return pool.call(new_key(), messages.GetRules()).outlook

    pool.ahead_seconds = 101
    assert outlook().state == "no-validators"
    pool.job(pool.validators[0])
    found = outlook()  # stalled, but only for want of a node
    assert (found.state, found.steps_left, found.nodes, found.validators, found.unmet_share) == ("training", 1, 0, 1, 1)
    pool.order("pause")
    assert outlook().state == "paused"
    pool.order("resume")
    pool.accepted(pool.add_node())
    outlook()
    pool.ahead_seconds = 105
    assert (found := outlook()).tokens_per_second > 0 and found.unmet_share < 1
    pool.batch(1)
    assert (outlook().state, outlook().steps_left) == ("finished", 0)


@one_database
def test_validators_that_give_checks_back_block_the_run_and_their_words_stay_private(make_pool):
    pool = make_pool(run=ONE_GROUP)
    name = pool.submit(node := pool.add_node())
    for expected in ("training", "blocked checks-returned"):
        pool.call(pool.next_check()[0], messages.ReturnCheck(submission_hash=name, cause="no sandbox at /hunter2"))
        assert gist(pool) == expected
    assert "hunter2" not in health(pool).model_dump_json()
    pool.work(node)
    assert gist(pool) == "training (checks-returned)"


@one_database
def test_work_that_waits_for_an_absent_validator_blocks_the_run(pool):
    pool.only(pool.validators[0])
    pool.submit(pool.add_node())
    pool.judge(Outcome.FRAUD)
    assert gist(pool) == "blocked work-stranded"


@one_database
def test_too_few_nodes_and_nodes_that_may_not_work_block_the_run(make_pool):
    pool = make_pool(min_nodes=2, validators=1)
    first, second = pool.add_node(), pool.add_node()
    pool.work(first)
    assert health(pool).causes[0].text == "The run starts once 2 nodes ask for work. Nodes online: 1."
    pool.accepted(second, outcome=Outcome.REJECT)
    pool.order("ban", first.address)
    assert (gist(pool), health(pool).nodes_online) == ("training", 1)
    pool.accepted(second, outcome=Outcome.REJECT)
    assert gist(pool) == "blocked no-nodes" and "kept from work by its record" in health(pool).causes[0].text


@one_database
def test_a_failed_reward_halts_the_run_and_only_the_advice_quotes_the_validator(make_pool):
    pool = make_pool(rules=OWN)
    pool.accepted(pool.add_node(), **FAILED)
    pool.judge(**FAILED)
    assert gist(pool) == "halted reward-failed"
    (cause,) = health(pool).causes
    assert FAILED["reward_error"] in cause.advice and FAILED["reward_error"] not in cause.text


@one_database
def test_an_unreadable_chain_blocks_the_run_once_leased_work_is_used_up(pool):
    members, node = pool.context.members, pool.add_node()
    (lease,) = pool.work(node).leases
    members.view = replace(members.view, read_at=members.view.read_at - 1000)
    assert (gist(pool), health(pool).ready) == ("training (chain-unreadable)", False)
    pool.submit(node, lease)
    pool.judge()
    assert gist(pool) == "blocked chain-unreadable"


@one_database
def test_the_speed_is_of_what_was_verified_in_the_last_minute(pool):
    node = pool.add_node()
    for _ in range(2):
        pool.accepted(node)
    pool.ahead_seconds = 30
    assert 12 / SPEED_SECONDS < health(pool).verified_tokens_per_second <= 12 / 30
    pool.accepted(node, outcome=Outcome.FRAUD)  # takes both accepts back
    pool.ahead_seconds += SPEED_SECONDS
    assert health(pool).verified_tokens_per_second == 0


@pytest.mark.parametrize(
    ("error", "fault", "seconds"),
    [
        (OperationalError("hunter2", (), "hunter2"), "the database gives an error (OperationalError)", 0),
        (OSError(errno.ENOSPC, "hunter2", "/hunter2"), "no space left on device", 0),
        (OutOfGasFunds("hunter2"), "its key has too little ETH for gas", 0),
        (PrimeError("hunter2"), "an error of the kind PrimeError", 0),
        (ChainUnavailable("hunter2"), "the chain does not answer", rounds.CHAIN_PATIENCE_SECONDS),
    ],
)
def test_a_duty_that_keeps_failing_is_named_by_the_kind_of_its_fault(error, fault, seconds):
    watcher, outcomes = Rounds(lambda: 100), [error, error, None, error, error, error, None]

    @watcher.watch
    def settle():
        if outcome := outcomes.pop(0):
            raise outcome

    for failing in [False] * 5 + [True, False]:
        with suppress(type(error)):
            settle()
        assert watcher.failing(100 + seconds) == (rounds.FailingDuty("settle", 100, fault),) * failing
        assert not watcher.failing(99 + seconds)


def test_a_duty_that_hangs_is_noticed():
    watcher = Rounds(lambda: 0)

    @watcher.watch
    def prune():
        return [[duty.fault for duty in watcher.failing(rounds.HUNG_SECONDS + more)] for more in (0, 1)]

    assert prune() == [[], ["it hangs"]] and not watcher.failing(10**6)


def test_every_face_says_so_when_the_database_cannot_be_read(make_pool, tmp_path):
    pool = make_pool(admin_listen="/ip4/127.0.0.1/tcp/0")
    with api_of(pool) as api, commands(pool, tmp_path) as run:
        with damaged(pool, "submissions"), capture_logs() as logs:
            pool.duties.monitor.answer_afresh()
            for _ in range(2):
                pool.duties.reporter.report_health()
            assert [(line["log_level"], line["state"]) for line in logs] == [("error", "unknown")]
            assert gauge("cause", code="database-unreadable") == gauge("state", state="unknown") == 1
            ready, found = api.get("/readyz"), api.get("/v1/health").json()
            assert (ready.status_code, found["state"], found["nodes_online"]) == (503, "unknown", None)
            assert ready.text == found["causes"][0]["text"] and "cannot read its database" in ready.text
            result = CliRunner().invoke(app, ["status", "--json", "--config", str(tmp_path / "run.toml")])
            assert json.loads(result.stdout)["health"]["causes"] == found["causes"]
            assert "without the database" in str(result.exception)
        pool.duties.monitor.observe()
        assert api.get("/readyz").text == "ok" and "No node is online" in run("status", wallet=None)


@one_database
def test_a_database_that_hangs_does_not_hold_up_the_answer(pool, monkeypatch):
    snapshot, waiting, released = pool.database.snapshot, threading.Event(), threading.Event()
    with api_of(pool) as api:
        monkeypatch.setattr(pool.database, "snapshot", lambda: waiting.set() or (released.wait(60) and snapshot()))
        (observer := threading.Thread(target=pool.duties.monitor.observe)).start()
        assert waiting.wait(60) and api.get("/readyz").status_code == 200
        pool.ahead_seconds = DATABASE_PATIENCE_SECONDS + 1
        assert api.get("/readyz").text == "The orchestrator cannot read its database: it does not answer."
        released.set()
        observer.join()
        assert api.get("/readyz").status_code == 200


@one_database
def test_a_transaction_that_hangs_makes_it_not_ready_and_a_run_of_short_ones_does_not(pool):
    for _ in range(2):
        pool.ahead_seconds += DATABASE_PATIENCE_SECONDS + 1
        with pool.database.transaction():
            assert pool.duties.monitor.answer_afresh().ready
    with pool.database.transaction():
        pool.duties.monitor.observe()
        pool.ahead_seconds += DATABASE_PATIENCE_SECONDS + 1
        assert "holds up all others" in pool.duties.monitor.answer_afresh().causes[0].text
    assert pool.duties.monitor.answer().ready


@one_database
def test_status_still_reads_an_orchestrator_that_knows_nothing_of_health(make_pool, tmp_path, monkeypatch):
    def handle(admin, _, request):
        if isinstance(request, messages.GetHealth):
            raise Refused(messages.RefusalCode.INVALID, "It does not know that kind of request.")
        return admin._state().model_copy(update={"health": None})

    pool = make_pool(admin_listen="/ip4/127.0.0.1/tcp/0")
    monkeypatch.setattr(Admin, "handle", handle)
    with commands(pool, tmp_path) as run:
        assert run("status", wallet=None).startswith("The mode is running.\nOpen leases: 0.")


def daemon_config(pool):
    """The file with which a daemon serves the pool, and the port of its API."""
    folder, port = pool.plan.dir, free_port()
    pool.plan.base_model_path.symlink_to(pool.model)
    (config := folder / "run.toml").write_text(
        f'[run]\nmodel = "test"\ndir = "{folder}"\npool = {pool.on_chain.id}\n'
        f'deployment = "{pool.dev.deployment_path}"\nrpc_urls = ["{pool.dev.url}"]\n[data]\nsources = ["{PROBLEMS}"]\n'
        f'[orchestrator]\nlisten = "/ip4/127.0.0.1/tcp/0"\nadmin_listen = "/ip4/127.0.0.1/tcp/0"\norigin_port = 0\n'
        f'api_port = {port}\nchain_seconds = 0.5\ndatabase_url = "{pool.url}"\n'
    )
    return config, port


@one_database
def test_the_daemon_is_not_ready_while_a_damaged_row_fails_settlement(make_pool):
    pool, stop = make_pool(epoch_seconds=1e-6), threading.Event()
    pool.accepted(pool.add_node())
    pool.duties.settle()
    config, port = daemon_config(pool)

    def readiness():
        with suppress(httpx.TransportError):
            return api.get("/readyz").status_code

    def set_leaves(value):
        with pool.database.transaction() as db:
            db.execute(text(f"UPDATE epochs SET leaves = {value}"))

    with pool.database.snapshot() as db:
        leaves = db.scalar(text("SELECT hex(leaves) FROM epochs"))
    daemon = threading.Thread(target=orchestrate, args=(config, pool.orchestrator, stop))
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as api:
        daemon.start()
        try:
            eventually(lambda: readiness() == 200)
            set_leaves("zeroblob(100)")
            eventually(lambda: readiness() == 503 and gauge("duty_failing", duty="settle") == 1)
            assert api.get("/v1/health").json()["failing_duties"] == ["settle"]
            assert "(settle) has been failing since" in api.get("/readyz").text
            set_leaves(f"x'{leaves}'")
            eventually(lambda: readiness() == 200 and gauge("duty_failing", duty="settle") == 0)
        finally:
            stop.set()
            daemon.join()


@one_database
def test_status_names_an_empty_escrow_a_pause_and_a_closed_pool(make_pool, tmp_path):
    options = {"rules": {"max_tokens": 3}, "admin_listen": "/ip4/127.0.0.1/tcp/0", "stall_seconds": 1000}
    pool = make_pool(validators=1, escrow=6 * 10**15, **options)
    chain, node = pool.dev.chain, pool.add_node()
    (lease,) = pool.work(node, 2).leases
    assert gist(pool) == "training (escrow-empty)"
    pool.submit(node, lease)
    pool.judge()
    with commands(pool, tmp_path) as run:
        assert run("status", wallet=None).startswith("The run is blocked.\nThe pool's escrow cannot cover another")
        with capture_logs() as logs:
            pool.duties.reporter.report_health()
        assert (logs[0]["log_level"], gauge("stopped_by", code="escrow-empty")) == ("warning", 1)
        chain.fund_pool(pool.operator, pool.on_chain.id, TOKEN)
        pool.duties.read_chain()
        assert gist(pool) == "training"

        chain.pause_pool(pool.operator, pool.on_chain.id)
        pool.duties.read_chain()
        pool.ahead_seconds = 2000
        assert (gist(pool), health(pool).stalled_since) == ("paused pool-paused", None)
        chain.close_pool(pool.operator, pool.on_chain.id)
        pool.duties.read_chain()
        assert run("status", wallet=None).startswith("The pool is closed, and the trainer has yet to write")
        assert pool.batch(1).stop_reason
        pool.call(pool.trainer, messages.ReportEvaluation(stage="after", version=0, evaluation=EVALUATION))
        assert run("status", wallet=None).startswith("The run is finished.\nThe pool is closed on chain.")
