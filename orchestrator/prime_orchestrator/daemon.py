"""Checks a run against its pool, and serves it until stopped."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path

import structlog
from prometheus_client import Counter
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from prime_common import shardcast
from prime_common.environments import Dataset, DataSettings, Prompter
from prime_common.environments.episodes.interface import EpisodeEnvironment
from prime_common.environments.episodes.opening import EnvironmentCode, open_environment
from prime_common.environments.pinning import check_plug_ins
from prime_common.errors import Cancelled, PrimeError
from prime_common.p2p.server import Server
from prime_common.protocol.rules import Rules
from prime_common.protocol.signing import Key
from prime_common.runtime.config import load_section
from prime_common.runtime.files import own_folder
from prime_common.runtime.metrics import watch_disk
from prime_common.runtime.retrying import Chore, wait_for
from prime_common.runtime.run import RunSettings
from prime_common.runtime.tls import server_tls
from prime_contracts.client import Chain
from prime_contracts.deployment import load_deployment
from prime_contracts.errors import ChainUnavailable
from prime_contracts.pool_terms import read_terms, require_current
from prime_orchestrator.admin.orders import serve_admin
from prime_orchestrator.api.feed import Feed
from prime_orchestrator.api.process import serve_api
from prime_orchestrator.context import Context, Run, database_url, group_files
from prime_orchestrator.duties import Duties
from prime_orchestrator.episodes.conductor import Conductor
from prime_orchestrator.leasing.prompts import Prompts
from prime_orchestrator.leasing.seal import make_seal_secret
from prime_orchestrator.monitoring.vitals import Vitals
from prime_orchestrator.pay.settlement import restore_pay_rolls
from prime_orchestrator.peers.router import Router
from prime_orchestrator.recovery.catching_up import catch_up
from prime_orchestrator.runs import hand_over, is_wound_up, publish_run, read_earlier_run, record_run
from prime_orchestrator.settings import OrchestratorSettings
from prime_orchestrator.store.database import Database, count_rows, get_fact, set_fact
from prime_orchestrator.store.tables import SubmissionRow
from prime_orchestrator.verdicts.spot_checks import announce_spot_checks

log = structlog.get_logger()
_FAILURES = Counter("prime_orchestrator_duty_failures", "Failed rounds of background work.", ["duty"])

# Raise it when a release gets different problems from the same file. A run under way then goes on with the new ones.
_DATA_READER = 2


def orchestrate(config: Path, key: Key, stop: threading.Event) -> None:
    sys.setswitchinterval(0.001)  # after each query, a request waits this long for the thread that serves connections
    plan = load_section(config, "run", RunSettings)
    data = load_section(config, "data", DataSettings)
    settings = load_section(config, "orchestrator", OrchestratorSettings)
    server_tls(settings.tls_cert, settings.tls_key)  # only to refuse a bad pair now: the API's process loads its own
    rules = plan.read_rules()
    check_plug_ins(rules.grading)
    if bool(data.rewards) != bool(rules.grading and rules.grading.rewards):
        raise PrimeError(f"[data] rewards does not match {plan.rules_path}. Restore the settings of `prepare`.")
    dataset = Dataset(data, plan.seed)
    prompts = Prompts(dataset, Prompter.for_data(plan.base_model_path, data), data.budgets, rules.max_prompt_tokens)
    prompts.check()

    with (
        own_folder(plan.pool_path / "orchestrator"),
        # An island rewrites and prunes its store, which here is the pool's origin.
        own_folder(plan.dir / "trainer") if settings.island_network else nullcontext(),
        _run_environment(plan, data, rules) as environment,
        suppress(Cancelled),
    ):
        while _serve(key, plan, settings, prompts, environment, dataset.digest, stop):
            pass


@contextmanager
def _run_environment(plan: RunSettings, data: DataSettings, rules: Rules) -> Iterator[EpisodeEnvironment | None]:
    if (data.episode_rules(rules.max_tokens) if data.has_episodes else None) != rules.episodes:
        raise PrimeError(f"The episodes of [data] do not match {plan.rules_path}. Restore the settings of `prepare`.")
    if rules.episodes is None:
        yield None
        return
    (code := EnvironmentCode.read(data)).check(rules.grading)
    with open_environment(code, rules.episodes, plan.base_model_path, rules.model.stop_tokens) as environment:
        environment.check_ready()
        yield environment


def _serve(
    key: Key,
    plan: RunSettings,
    settings: OrchestratorSettings,
    prompts: Prompts,
    environment: EpisodeEnvironment | None,
    digest: str,
    stop: threading.Event,
) -> bool:
    """Serves the run until it is stopped. Or else takes the run before it one stage further, and returns True."""
    with ExitStack() as stack:
        url = database_url(plan, settings)
        database = stack.enter_context(closing(Database(url, group_files(plan), sole_writer=True)))
        chain = stack.enter_context(Chain(load_deployment(plan.deployment), plan.rpc_urls))

        def open_both() -> tuple[Run, Context]:
            run = read_run(chain, key, plan, settings)
            return run, open_context(database, run, chain, digest)

        run, context = wait_for("the chain", open_both, ChainUnavailable, stop, settings.chain_seconds)
        stack.callback(context.weights.close)
        winds_up = context.run is not run
        if winds_up and is_wound_up(context):
            with database.transaction() as db:
                hand_over(db, context.run, run)
            return True
        origin = shardcast.Store(run.origin_path)
        for each in (context.run, run):
            publish_run(origin, each)
        _start_services(stack, context, prompts, None if winds_up else environment, origin)
        if winds_up:
            log.warning("winding up the earlier run first", earlier=context.run.number, run=run.number)
        while not stop.wait(settings.chain_seconds):
            if any(key.address == former.address for former in context.members.view.pool.former_keys):
                raise PrimeError("The operator has replaced this key. Start the orchestrator with the new one.")
            with suppress(SQLAlchemyError):  # the run's health names the fault
                if winds_up and is_wound_up(context):
                    return True
        return False


def _start_services(
    stack: ExitStack,
    context: Context,
    prompts: Prompts,
    environment: EpisodeEnvironment | None,
    origin: shardcast.Store,
) -> None:
    run, settings = context.run, context.run.settings
    announce_spot_checks(run)
    restore_pay_rolls(context.database, origin)
    stack.enter_context(shardcast.serve(origin.path, host=settings.origin_host, port=settings.origin_port))
    router, duties, vitals = Router(context, prompts), Duties(context, origin), Vitals(context)
    conductor = Conductor(context, prompts, router.policy, environment) if run.rules.episodes else None
    server = stack.enter_context(Server(run.key, settings.listen, router.handle, router.max_bytes, hosts=router.hosts))
    admin = stack.enter_context(serve_admin(context, duties.monitor))
    feed = Feed(context, duties.watcher, duties.monitor)
    api_port = stack.enter_context(serve_api(feed, settings.api_host, settings.api_port))
    watch_disk(run.plan.pool_path)

    def start(duty: Callable[[], float | None]) -> Chore:
        watched, name = duties.monitor.rounds.watch(duty), duty.__name__
        return stack.enter_context(Chore(name, watched, settings.chain_seconds, _FAILURES.labels(name).inc))

    for duty in (*duties.all(), router.policy.call_nodes, vitals.measure, vitals.read_gas):
        start(duty)
    if conductor:
        conductor.wake = start(conductor.conduct_episodes).wake
    listening = {"endpoints": server.endpoints, "admin": admin.endpoints, "api_port": api_port}
    log.info("serving", pool=run.pool_id, run=run.number, **listening)


def read_run(chain: Chain, key: Key, plan: RunSettings, settings: OrchestratorSettings) -> Run:
    pool, rules = chain.choose_pool(plan.pool), plan.read_rules()
    if pool.orchestrator != key.address:
        raise PrimeError(f"Pool {pool.id}'s orchestrator is {pool.orchestrator}, but this wallet is {key.address}.")
    require_current(chain, pool, rules, plan.rules_path)
    charter = plan.read_charter() if pool.steward else None
    if charter and charter.hash() != pool.run_hash:
        raise PrimeError(f"Pool {pool.id} was not created from {plan.charter_path}. Check [run] pool and pool_dir.")
    read_terms(chain, pool, fetch={each.hash(): each.encode() for each in (rules, charter) if each}.__getitem__)
    terms = pool.id, pool.quorum, pool.min_stake, chain.parameters().evidence_max_age
    number = pool.run.number if pool.run else 1
    return Run(
        key, chain.domain, *terms, rules, pool.run_hash, plan, settings, time.time(), charter, number, pool.former_keys
    )


def open_context(
    database: Database, run: Run, chain: Chain, data_digest: str, clock: Callable[[], float] = time.time
) -> Context:
    """Of that run, or of the one before it while the database still serves that."""
    with database.transaction() as db:
        _claim_for_pool(db, run)
        earlier = read_earlier_run(db, run)
    if earlier is None:
        claim_database(database, run, data_digest)
    catch_up(database, earlier or run, chain, shardcast.Store(run.origin_path))
    return Context(earlier or run, database, chain, clock)


def _claim_for_pool(db: Session, run: Run) -> None:
    identity = [run.domain.chain_id, run.domain.contract, run.pool_id, run.run_hash]
    if get_fact(db, "identity") not in (None, identity):
        raise PrimeError("This database belongs to another pool. Give each pool its own [run] pool_dir or database.")
    # Without its files, work that has a receipt would be rejected for good.
    if not run.groups.folder.is_dir() and count_rows(db, SubmissionRow.payload_hash.is_not(None)):
        raise PrimeError(
            f"{run.groups.folder} is missing, and the database has groups whose files are there. Mount or restore "
            "it. If it is lost, create it empty: the work that has no verdict yet is then unpaid."
        )
    set_fact(db, "identity", identity)
    if run.charter or run.rules.episodes:
        make_seal_secret(db)


def claim_database(database: Database, run: Run, data_digest: str) -> None:
    """A database belongs to one pool. A run's problems are fixed too, or held-out ones could reach workers."""
    with database.transaction() as db:
        _claim_for_pool(db, run)
        if get_fact(db, "draws") is not None and get_fact(db, "data") != data_digest:
            if get_fact(db, "data_reader") == _DATA_READER:
                raise PrimeError("The problems, [data] or [run] seed changed since this run began. Put them back.")
            log.warning("the problems differ from those that an earlier release read, so the held-out ones may too")
        set_fact(db, "data_reader", _DATA_READER)
        set_fact(db, "data", data_digest)
        record_run(db, run)
